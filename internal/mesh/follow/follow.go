// Package follow keeps a mesh's directory and policies up to date from a control plane.
package follow

import (
	"context"
	"errors"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/mesh/directory"
	"github.com/sendling/sendling/internal/mesh/policy"
	"github.com/sendling/sendling/internal/mesh/workloadpb"
	"github.com/sendling/sendling/internal/tasks"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
	"github.com/sendling/sendling/internal/xds"
)

// MaxMessageSize is what to put in the control plane's envoy_grpc.max_receive_message_length,
// since a whole mesh comes as one message.
const MaxMessageSize = 200 << 20

// Options say what to follow.
type Options struct {
	Client *xds.Client
	// Source must be DELTA_GRPC, by the aggregated stream or by its own.
	Source *corev3.ConfigSource
	// Static is a whole mesh in the YAML of ztunnel's LOCAL_XDS. It takes the place of Client and Source.
	Static []byte
	// Directory's Fetch and OnSelf are overwritten.
	Directory directory.Options
	// OnDemand asks for addresses as connections need them. Policies always come whole.
	OnDemand bool
	// Stats gets the gauges workloads, services and policies, and the scopes address,
	// authorization and on_demand.
	Stats stats.Scope
}

// Mesh is what is known of a mesh. It is safe for concurrent use.
type Mesh struct {
	Directory *directory.Directory
	Policies  *policy.Engine

	addresses, authorizations *consumer
	// lookups is nil unless addresses come on demand.
	lookups *lookups
	stats   stats.Scope
}

// Compile returns a mesh that is followed from the start of s, the ConfigSource's position,
// to its release. It is called under the lock for configuration, and reports problems at s.
func Compile(s compile.Scope, opts Options) *Mesh {
	m := &Mesh{Policies: policy.New(), stats: opts.Stats}
	s.OnRelease(m.Policies.Close)
	m.addresses = newConsumer("workloads and services", opts.Stats.Sub("address"), m.applyAddresses)
	m.authorizations = newConsumer("authorization policies", opts.Stats.Sub("authorization"), m.applyPolicies)
	opts.Directory.OnSelf, opts.Directory.Fetch = m.setSelf, nil
	if opts.OnDemand {
		m.lookups = newLookups(opts.Stats.Sub("on_demand"))
		opts.Directory.Fetch = m.lookups.fetch
		if self := opts.Directory.Self; self.Node == "" && len(self.Addresses) == 0 {
			s.Fail("on demand, the control plane would never send our own workload", "give its address or its node, or turn on-demand off")
		}
	}
	m.Directory = directory.New(opts.Directory)
	if opts.Static != nil {
		if opts.Source != nil || opts.OnDemand {
			s.Fail("a static mesh cannot also follow a control plane", "give one or the other")
		}
		m.load(s, opts.Static)
		return m
	}
	if opts.Source.GetConfigSourceSpecifier() == nil {
		s.Fail("no source is given for the mesh", "use ads, or an api_config_source of type DELTA_GRPC")
	}
	source := opts.Client.Compile(s, opts.Source)
	if source == nil {
		return m
	}
	addresses := source.Subscribe(s, xds.Watch{
		Type:     xds.ForeignType(workloadpb.AddressURL, "mesh resource", (*workloadpb.Address)(nil)),
		OnDemand: opts.OnDemand, Consumer: m.addresses, Stats: m.addresses.stats,
	})
	source.Subscribe(s, xds.Watch{
		Type:     xds.ForeignType(workloadpb.AuthorizationURL, "authorization", (*workloadpb.Authorization)(nil)),
		Consumer: m.authorizations, Stats: m.authorizations.stats,
	})
	if opts.OnDemand {
		m.lookups.server = addresses
		var seeking tasks.Group
		ctx, cancel := context.WithCancel(context.Background())
		seeking.Spawn(ctx, m.seekSelf)
		s.OnStart(func() error { seeking.Start(); return nil })
		s.OnRelease(func() { cancel(); seeking.Close() })
	}
	return m
}

// seekSelf asks for our workload whenever it is unknown.
func (m *Mesh) seekSelf(ctx context.Context) {
	for ctx.Err() == nil {
		self, changed := m.Directory.Self()
		if self == nil {
			_, _ = m.Directory.AwaitSelf(ctx) // It fails only when ctx ends.
			continue
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

func (m *Mesh) setSelf(self *directory.Workload) {
	if self == nil {
		m.Policies.SetWorkload(nil)
	} else {
		m.Policies.SetWorkload(&policy.Workload{Namespace: self.Namespace, Policies: self.Policies})
	}
}

func (m *Mesh) applyAddresses(update xds.Update) []error {
	changes := make([]directory.Change, len(update.Changed))
	for i, r := range update.Changed {
		changes[i] = directory.Change{Name: r.Name, Address: r.Message.(*workloadpb.Address), Err: r.Err}
	}
	rejections := m.Directory.Apply(changes, update.Removed)
	workloads, services := m.Directory.Size()
	m.stats.Gauge("workloads").Set(int64(workloads))
	m.stats.Gauge("services").Set(int64(services))
	if m.lookups != nil {
		m.lookups.answer(update)
	}
	return rejections
}

func (m *Mesh) applyPolicies(update xds.Update) []error {
	changes := make([]policy.Change, len(update.Changed))
	for i, r := range update.Changed {
		changes[i] = policy.Change{Name: r.Name, Authorization: r.Message.(*workloadpb.Authorization), Err: r.Err}
	}
	rejections := m.Policies.Apply(changes, update.Removed)
	m.stats.Gauge("policies").Set(int64(m.Policies.Size()))
	return rejections
}

// Gates returns one for addresses and one for policies. Each opens with its first response,
// even if part of that is rejected, and is never given up. Until then its String says why.
func (m *Mesh) Gates() []*warmup.Gate { return []*warmup.Gate{m.addresses.gate, m.authorizations.gate} }

// Dump is a mesh, to be written as JSON in the shape of ztunnel's /config_dump.
type Dump struct {
	directory.Dump
	Policies []*policy.Policy `json:"policies"`
}

// Dump returns all that is held.
func (m *Mesh) Dump() Dump { return Dump{m.Directory.Dump(), m.Policies.Dump()} }

// consumer takes the updates of one type.
type consumer struct {
	apply    func(xds.Update) (rejections []error)
	gate     *warmup.Gate
	stats    stats.Scope
	rejected *stats.Counter
}

func newConsumer(subject string, scope stats.Scope, apply func(xds.Update) []error) *consumer {
	c := &consumer{apply: apply, gate: warmup.NewGate(subject), stats: scope, rejected: scope.Counter("resources_rejected")}
	c.gate.SetObstacle("no answer yet from the control plane")
	return c
}

func (c *consumer) Apply(update xds.Update) error {
	rejections := c.apply(update)
	c.rejected.Add(uint64(len(rejections)))
	c.gate.Open()
	const maxTold = 20
	return errors.Join(rejections[:min(len(rejections), maxTold)]...)
}

func (c *consumer) Rejected(_ string, err error) { c.Stalled(err) }

func (c *consumer) Stalled(err error) { c.gate.SetObstacle(err.Error()) }
