// Package cluster sends requests and connections to upstream endpoints. It joins the
// packages below it: dns finds the endpoints, balancer picks one, pool lends a
// connection to it, and breaker bounds them all.
package cluster

import (
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
)

// Manager holds one proxy's clusters, and owns their connections.
type Manager struct {
	log   *slog.Logger
	root  stats.Scope
	group *pool.Group
	slots sync.Map // name → *slot

	added  *stats.Counter
	active *stats.Gauge
}

var _ extension.Clusters = (*Manager)(nil)

// slot is a name that the configuration defines, and the cluster that now bears it.
type slot struct {
	cluster atomic.Pointer[Cluster]
	// filled opens when there is a cluster.
	filled *warmup.Gate
}

// NewManager returns a manager with no clusters.
func NewManager(log *slog.Logger, root stats.Scope) *Manager {
	own := root.Sub("cluster_manager")
	return &Manager{
		log:    log,
		root:   root,
		group:  pool.NewGroup(),
		added:  own.Counter("cluster_added"),
		active: own.Gauge("active_clusters"),
	}
}

// Declare makes a name known before its cluster is compiled, so that others may refer to it.
func (m *Manager) Declare(name string) { m.declare(name) }

func (m *Manager) declare(name string) *slot {
	found, _ := m.slots.LoadOrStore(name, &slot{filled: warmup.NewGate(fmt.Sprintf("cluster %q", name))})
	return found.(*slot)
}

func (m *Manager) slot(name string) (*slot, bool) {
	found, ok := m.slots.Load(name)
	if !ok {
		return nil, false
	}
	return found.(*slot), true
}

// Add puts c into service. It is warm once all of its resource's gates are settled.
// A cluster that it replaces drains when its own resource is released.
func (m *Manager) Add(c *Cluster, resource *compile.Resource) {
	c.gates = resource.Gates()
	s := m.declare(c.name)
	if s.cluster.Swap(c) == nil {
		m.added.Inc()
		m.active.Add(1)
	}
	s.filled.Open()
}

// Get implements [extension.Clusters].
func (m *Manager) Get(name string) (extension.Cluster, bool) {
	if s, ok := m.slot(name); ok {
		if c := s.cluster.Load(); c != nil {
			return c, true
		}
	}
	return nil, false
}

// Require implements [extension.Clusters]. It also warns if a resource that injects a
// credential relies on a cluster, compiled earlier, that verifies nothing.
func (m *Manager) Require(s compile.Scope, name string) {
	if defined, ok := m.slot(name); ok {
		if c := defined.cluster.Load(); c != nil && s.CarriesCredential() && c.unverifiedTLS() {
			s.Warn(fmt.Sprintf("a credential is injected here, but cluster %q does not verify its upstream's certificate, so "+
				"whoever intercepts the connection gets all that is sent to it; give it a validation_context with trusted_ca and a SAN matcher", name))
		}
		return
	}
	var known []string
	for name := range m.slots.Range {
		known = append(known, fmt.Sprintf("%q", name))
	}
	slices.Sort(known)
	fix := "define it under static_resources.clusters"
	if worthListing := 8; len(known) > 0 && len(known) <= worthListing {
		fix += ", or name one of " + strings.Join(known, ", ")
	}
	s.Failf(fix, "there is no cluster named %q", name)
}

// Handler implements [extension.Clusters].
func (m *Manager) Handler(name string) message.Handler {
	return message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
		c, err := m.awaitWarm(req, name)
		if err != nil {
			return nil, err
		}
		if req.Scheme == "" {
			req.Scheme = c.connector.scheme()
		}
		return c.Send(req, extension.SendOptions{})
	})
}

func (m *Manager) awaitWarm(req *message.Request, name string) (*Cluster, error) {
	s, ok := m.slot(name)
	if !ok {
		return nil, fmt.Errorf("there is no cluster named %q", name)
	}
	if err := awaitGates(req, s.filled); err != nil {
		return nil, err
	}
	c := s.cluster.Load()
	return c, awaitGates(req, c.gates...)
}

func awaitGates(req *message.Request, gates ...*warmup.Gate) error {
	for _, gate := range gates {
		if gate.IsSettled() {
			continue
		}
		if err := warmup.Wait(req.Context(), []*warmup.Gate{gate}, false); err != nil {
			return fmt.Errorf("waiting for %v: %w", gate, err)
		}
	}
	return nil
}

// Close stops resolving names, ends every connection and waits for them. The responses
// that they carry must be closed for it to return.
func (m *Manager) Close() {
	for _, s := range m.slots.Range {
		if c := s.(*slot).cluster.Load(); c != nil {
			c.members.stop()
		}
	}
	m.group.Close()
}
