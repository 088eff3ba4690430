package cluster

import (
	"cmp"
	"slices"
	"sync"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
)

// freshAssignment is how long a changed cluster waits for the assignment that a control
// plane may be about to send with it, before it takes the one that is already held.
const freshAssignment = time.Second

// edsFeed gives a cluster the assignments that EDS sends.
type edsFeed struct {
	cluster  *Cluster
	services *extension.Services

	empty, unchanged, withExpiry, expired *stats.Counter

	// mu orders an expiry against the next assignment.
	mu sync.Mutex
	// latest is nil until there is an assignment, and once it has gone stale.
	latest   *endpointv3.ClusterLoadAssignment
	resource *compile.Resource
	version  string
	updated  time.Time
	expiry   *time.Timer
}

func (c *Cluster) compileEDS(ctx extension.Context, cfg *clusterv3.Cluster) {
	c.members.assign(emptyAssignment())
	if cfg.GetLoadAssignment() != nil {
		ctx.Field("load_assignment").Warn("an EDS cluster has only the endpoints that are discovered")
	}
	eds := cfg.GetEdsClusterConfig()
	if eds.GetEdsConfig() == nil {
		ctx.Field("type").Fail("an EDS cluster needs a source of endpoints", "set eds_cluster_config.eds_config, for example to {ads: {}}")
		return
	}
	at := ctx.Scope.Field("eds_cluster_config").Field("eds_config")
	source := ctx.Discovery.Compile(at, eds.GetEdsConfig())
	if source == nil {
		return
	}
	scope := c.stats.scope
	c.serviceName = eds.GetServiceName()
	c.eds = &edsFeed{
		cluster: c, services: ctx.Services,
		empty:      scope.Counter("update_empty"),
		unchanged:  scope.Counter("update_no_rebuild"),
		withExpiry: scope.Counter("assignment_timeout_received"),
		expired:    scope.Counter("assignment_stale"),
	}
	ctx.OnRelease(c.eds.release)
	subscription := source.Subscribe(at, xds.Watch{
		Type: xds.EndpointType(), Names: []string{c.assignmentName()}, Consumer: c.eds, Stats: scope, Fresh: freshAssignment,
	})
	ctx.Await(subscription.Gate())
}

func (c *Cluster) assignmentName() string { return cmp.Or(c.serviceName, c.name) }

// Apply implements [xds.Consumer]. As in Envoy, the resource's removal leaves the endpoints as they are.
func (f *edsFeed) Apply(update xds.Update) error {
	if len(update.Changed) == 0 {
		f.empty.Inc()
		return nil
	}
	// The watch has one name.
	received := update.Changed[0]
	cfg := received.Message.(*endpointv3.ClusterLoadAssignment)

	f.mu.Lock()
	defer f.mu.Unlock()
	if proto.Equal(cfg, f.latest) {
		f.unchanged.Inc()
	} else if err := f.admit(cfg); err != nil {
		return err
	}
	f.latest, f.version, f.updated = cfg, cmp.Or(received.Version, update.Version), time.Now()
	f.expireAfter(cfg.GetPolicy().GetEndpointStaleAfter().AsDuration())
	return nil
}

func (f *edsFeed) admit(cfg *endpointv3.ClusterLoadAssignment) error {
	var a *assignment
	resource, err := f.services.Admit("endpoints", f.cluster.assignmentName(), cfg, func(ctx extension.Context) {
		a = f.cluster.compileAssignment(ctx.Scope, cfg, false)
	})
	if err != nil {
		return err
	}
	a.targets = withoutRepeats(a.targets)
	if !f.cluster.members.assign(a) {
		f.unchanged.Inc()
	}
	if f.resource != nil {
		f.resource.Release()
	}
	f.resource = resource
	return nil
}

// withoutRepeats keeps the first entry for each address.
func withoutRepeats(targets []*target) []*target {
	seen := make(map[string]bool, len(targets))
	return slices.DeleteFunc(targets, func(t *target) bool {
		address := t.addresses[0].String()
		repeated := seen[address]
		seen[address] = true
		return repeated
	})
}

// expireAfter replaces the timer. Zero is never.
func (f *edsFeed) expireAfter(staleAfter time.Duration) {
	if f.expiry != nil {
		f.expiry.Stop()
		f.expiry = nil
	}
	if staleAfter <= 0 {
		return
	}
	f.withExpiry.Inc()
	var timer *time.Timer
	timer = time.AfterFunc(staleAfter, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.expiry != timer {
			return
		}
		f.cluster.connector.log.Warn("endpoints are dropped, since no assignment came within endpoint_stale_after", "after", staleAfter)
		f.latest = nil
		f.cluster.members.assign(emptyAssignment())
		f.expired.Inc()
	})
	f.expiry = timer
}

func (f *edsFeed) release() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.expireAfter(0)
	if f.resource != nil {
		f.resource.Release()
	}
}

// received returns the version of the latest assignment, and when it came, or zeros.
func (f *edsFeed) received() (version string, at time.Time) {
	if f == nil {
		return "", time.Time{}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.version, f.updated
}
