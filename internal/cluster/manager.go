// Package cluster sends requests and connections to upstream endpoints. It joins the
// packages below it: dns finds the endpoints, health and outlier judge them, balancer
// picks one, pool lends a connection to it, and breaker bounds them all.
package cluster

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"

	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/cluster/dns"
	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Manager holds one proxy's clusters, and owns their connections. Whatever changes it
// runs under the configuration lock; whatever reads it may run at any time.
type Manager struct {
	log     *slog.Logger
	root    stats.Scope
	group   *pool.Group
	tunnels tunnelPools
	// dnsCaches serve dynamic forward proxy clusters and filters.
	dnsCaches *dns.Caches
	slots     sync.Map // name → *slot

	// These are set while the bootstrap compiles.
	allowLate    bool
	localCluster string
	binding      binding
	reportsLoad  bool
	// outlierEvents is nil without an event log.
	outlierEvents *accesslog.EventLog

	// fleet is the local cluster's latest membership.
	fleet atomic.Pointer[balancer.Fleet]
	// arrival is closed, and replaced, whenever a name gets a cluster.
	arrival atomic.Pointer[chan struct{}]
}

var _ extension.Clusters = (*Manager)(nil)

// slot is a name that the configuration defines, and the cluster that now bears it.
type slot struct {
	cluster atomic.Pointer[Cluster]
	fromCDS bool
}

// NewManager returns a manager with no clusters.
func NewManager(log *slog.Logger, root stats.Scope) *Manager {
	m := &Manager{log: log, root: root, group: pool.NewGroup(), dnsCaches: dns.NewCaches(root)}
	m.arrival.Store(new(make(chan struct{})))
	return m
}

// Configure takes the bootstrap's cluster_manager, which may be nil, at s. Call it once
// the static clusters are declared, and before any is compiled.
func (m *Manager) Configure(s compile.Scope, cfg *bootstrapv3.ClusterManager) {
	m.binding = compileBinding(s.Field("upstream_bind_config"), cfg.GetUpstreamBindConfig(), binding{})
	if m.localCluster = cfg.GetLocalClusterName(); m.localCluster != "" && !m.isDeclared(m.localCluster) {
		s.Field("local_cluster_name").Failf("define it under static_resources.clusters, since CDS cannot send the local cluster",
			"there is no cluster named %q", m.localCluster)
	}
}

// ConfigureReports takes what the same message says of load reports and the outlier event log.
// Call it beside [Manager.Configure].
func (m *Manager) ConfigureReports(ctx extension.Context, cfg *bootstrapv3.ClusterManager) {
	if path := cfg.GetOutlierDetection().GetEventLogPath(); path != "" {
		m.outlierEvents = ctx.LogSinks.CompileEventLog(ctx.Scope.Field("outlier_detection").Field("event_log_path"), path)
	}
	if source := cfg.GetLoadStatsConfig(); source != nil {
		m.compileLoadReports(ctx.Field("load_stats_config"), source)
	}
}

// AllowLate says that CDS may bring more clusters. Call it once the static clusters are
// declared, and before anything compiles.
func (m *Manager) AllowLate() { m.allowLate = true }

// Declare makes a name known before its cluster is in service, so that others may refer to it.
func (m *Manager) Declare(name string) { m.declare(name) }

func (m *Manager) declare(name string) *slot {
	found, _ := m.slots.LoadOrStore(name, &slot{fromCDS: m.allowLate})
	return found.(*slot)
}

func (m *Manager) isDeclared(name string) bool {
	_, ok := m.slots.Load(name)
	return ok
}

// inService returns nil if no cluster bears the name now.
func (m *Manager) inService(name string) *Cluster {
	if found, ok := m.slots.Load(name); ok {
		return found.(*slot).cluster.Load()
	}
	return nil
}

// all returns the clusters in service, sorted by name.
func (m *Manager) all() (clusters []*Cluster) {
	for _, s := range m.slots.Range {
		if c := s.(*slot).cluster.Load(); c != nil {
			clusters = append(clusters, c)
		}
	}
	slices.SortFunc(clusters, func(a, b *Cluster) int { return cmp.Compare(a.name, b.name) })
	return clusters
}

// Add puts c, which was compiled into resource, into service. The proxy's own requests
// wait for the resource's gates. A cluster that c replaces still serves the requests that
// have found it, and drains when its own resource is released.
func (m *Manager) Add(c *Cluster, resource *compile.Resource) {
	c.gates, c.credentials = resource.Gates(), resource.Credentials()
	s := m.declare(c.name)
	previous := s.cluster.Load()
	c.enterService(previous)
	s.cluster.Store(c)
	if previous == nil {
		close(*m.arrival.Swap(new(make(chan struct{}))))
	}
}

// Remove forgets a name, whether or not it has a cluster yet. That cluster drains when
// its resource is released.
func (m *Manager) Remove(name string) {
	if c := m.inService(name); c != nil {
		c.leaveService()
	}
	m.slots.Delete(name)
}

// Get implements [extension.Clusters].
func (m *Manager) Get(name string) (extension.Cluster, bool) {
	if c := m.inService(name); c != nil {
		return c, true
	}
	return nil, false
}

// Credentials returns the secrets that the cluster in service under this name holds.
func (m *Manager) Credentials(name string) []compile.Credential {
	if c := m.inService(name); c != nil {
		return c.credentials
	}
	return nil
}

// Expect implements [extension.Clusters].
func (m *Manager) Expect(s compile.Scope, name string) {
	if !m.allowLate || m.isDeclared(name) {
		m.Require(s, name)
	}
}

// Require implements [extension.Clusters]. It also warns if a resource that injects a
// credential relies on a cluster, compiled earlier, that verifies nothing.
func (m *Manager) Require(s compile.Scope, name string) {
	if !m.isDeclared(name) {
		s.Failf(m.fixForUnknown(), "there is no cluster named %q", name)
		return
	}
	if c := m.inService(name); c != nil && s.CarriesCredential() {
		c.warnOfReliance(s)
		for member := range c.aggregate.members() {
			member.warnOfReliance(s)
		}
	}
}

func (c *Cluster) warnOfReliance(s compile.Scope) {
	switch name := c.name; {
	case c.unverifiedTLS():
		s.Warn(fmt.Sprintf("a credential is injected here, but cluster %q does not verify its upstream's certificate, so "+
			"whoever intercepts the connection gets all that is sent to it; give it a validation_context with trusted_ca and a SAN matcher", name))
	case c.sockets.areMixed():
		s.Warn(fmt.Sprintf("a credential is injected here, but cluster %q sends it in plaintext to some endpoints, "+
			"as their metadata says; give it TLS in each of transport_socket_matches and in transport_socket", name))
	case c.goesAnywhere():
		s.Warn(fmt.Sprintf("a credential is injected here, but cluster %q sends a request to whichever address its client asks for; "+
			"turn injection off on its routes, or give it TLS with trusted_ca and a SAN matcher", name))
	}
}

// RequireStatic is Require for a discovery server, which Envoy reaches only through a cluster of the bootstrap.
func (m *Manager) RequireStatic(s compile.Scope, name string) {
	const fix = "define it under static_resources.clusters, where Envoy too needs a discovery server's cluster"
	switch found, declared := m.slots.Load(name); {
	case declared && found.(*slot).fromCDS:
		s.Failf(fix, "cluster %q comes from CDS", name)
	case !declared && m.allowLate:
		s.Failf(fix, "there is no cluster named %q", name)
	default:
		m.Require(s, name)
	}
}

func (m *Manager) fixForUnknown() string {
	const worthListing = 8
	fix := "define it under static_resources.clusters"
	if m.allowLate {
		fix = "send it over CDS first, " + fix
	}
	var known []string
	for name := range m.slots.Range {
		if known = append(known, fmt.Sprintf("%q", name)); len(known) > worthListing {
			return fix
		}
	}
	if known != nil {
		slices.Sort(known)
		fix += ", or name one of " + strings.Join(known, ", ")
	}
	return fix
}

// Close stops finding endpoints, ends every connection and waits for them. The responses
// that they carry must be closed for it to return.
func (m *Manager) Close() {
	for _, c := range m.all() {
		if c.stopDiscovery != nil {
			c.stopDiscovery()
		}
	}
	m.dnsCaches.Close()
	m.group.Close()
	m.tunnels.close()
}
