// Package listener accepts connections and runs each through its listener filters, TLS and its
// network filters.
// It keeps sockets and connections across updates wherever it can, and drains the rest.
package listener

import (
	"context"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/staging"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Options are what the command line says about listeners.
type Options struct {
	// DrainTime is how long the connections of a replaced filter chain may stay.
	DrainTime time.Duration
	// DrainAtOnce asks each of them to close at its next response, rather than at a random one.
	DrainAtOnce bool
	// FreePorts binds a free loopback port in place of each IP address.
	FreePorts bool
	// Listen, if set, opens the sockets.
	Listen func(network, address string) (net.Listener, error)
}

type version = staging.Version[*listenerv3.Listener, *listener]

// Manager holds one proxy's listeners. Its methods take the configuration's lock themselves.
type Manager struct {
	options Options
	log     *slog.Logger
	panics  *panics.Reporter
	update  func(func())
	set     *staging.Set[*listenerv3.Listener, *listener]
	// These three are under the configuration's lock.
	sockets  map[socketKey]*boundSocket
	retiring map[*listener]bool
	// lingering are QUIC sockets that take no new connections.
	lingering map[*boundSocket]bool
	// socketsMu is held too to change sockets, so that connections can read it under this alone.
	socketsMu sync.RWMutex

	serving            chan struct{}
	external, internal tier
	closing            context.Context
	startClosing       context.CancelFunc
	inbound, others    direction
	unhealthy          atomic.Bool
	lastID             atomic.Uint64
	// timers holds what waits out a drain.
	timers sync.WaitGroup

	workersStarted, connections       *stats.Gauge
	drainingListeners, drainingChains *stats.Gauge
	stoppedCount, updatedInPlace      *stats.Counter
}

// tier is the listeners with sockets, or the internal ones, which serve those and so stop after them.
type tier struct {
	draining      context.Context
	startDraining context.CancelFunc
	// running holds the accept loops and the connections.
	running sync.WaitGroup
}

func (m *Manager) tierOf(s *settings) *tier {
	if s.internal {
		return &m.internal
	}
	return &m.external
}

// NewManager returns a manager whose listeners bind when they start, so that a taken port
// shows at once, but accept nothing before Serve.
func NewManager(services *extension.Services, options Options) *Manager {
	scope := services.RootStats.Sub("listener_manager")
	m := &Manager{
		options:   options,
		panics:    services.Panics,
		log:       services.Env.Log.With("component", "listener"),
		update:    services.Discovery.Update,
		sockets:   make(map[socketKey]*boundSocket),
		retiring:  make(map[*listener]bool),
		lingering: make(map[*boundSocket]bool),
		serving:   make(chan struct{}),

		workersStarted:    scope.Gauge("workers_started"),
		connections:       services.RootStats.Sub("server").Gauge("total_connections"),
		drainingListeners: scope.Gauge("total_listeners_draining"),
		drainingChains:    scope.Gauge("total_filter_chains_draining"),
		stoppedCount:      scope.Counter("listener_stopped"),
		updatedInPlace:    scope.Counter("listener_in_place_updated"),
	}
	m.external.draining, m.external.startDraining = context.WithCancel(context.Background())
	m.internal.draining, m.internal.startDraining = context.WithCancel(context.Background())
	m.closing, m.startClosing = context.WithCancel(context.Background())
	m.set = staging.NewSet[*listenerv3.Listener, *listener]("listener", kind{m}, services, staging.Stats{
		Added:    scope.Counter("listener_added"),
		Modified: scope.Counter("listener_modified"),
		Removed:  scope.Counter("listener_removed"),
		Accepted: scope.Counter("listener_create_success"),
		Refused:  scope.Counter("listener_create_failure"),
		Active:   scope.Gauge("total_listeners_active"),
		Warming:  scope.Gauge("total_listeners_warming"),
	})
	return m
}

// Set returns the listeners, which the bootstrap and LDS add to.
func (m *Manager) Set() *staging.Set[*listenerv3.Listener, *listener] { return m.set }

// Serve starts accepting connections.
func (m *Manager) Serve() {
	m.workersStarted.Set(1)
	close(m.serving)
}

// Bound is a listener that is in service, and its addresses, where port 0 has become a real one.
type Bound struct {
	Name  string
	Bound []net.Addr
}

// Bound lists the listeners that are in service, by name.
func (m *Manager) Bound() (list []Bound) {
	m.update(func() {
		for _, e := range m.set.Entries() {
			if e.Active == nil {
				continue
			}
			bound := Bound{Name: e.Name}
			for _, b := range e.Active.Compiled.sockets {
				bound.Bound = append(bound.Bound, b.addr())
			}
			list = append(list, bound)
		}
	})
	return list
}

// kind is the Manager as its set sees it.
type kind struct{ *Manager }

func (k kind) Compile(ctx extension.Context, name string, cfg *listenerv3.Listener) *listener {
	return k.compile(ctx, name, cfg)
}

func (k kind) Accepted(name string, v *version) {
	if active := k.set.Entry(name).Active; active != nil && proto.Equal(active.Compiled.settings.config, v.Compiled.settings.config) {
		k.updatedInPlace.Inc()
	}
}

func (kind) Activate(v *version) {
	l := v.Compiled
	l.version = v
	for i, b := range l.sockets {
		if err := b.setMode(l.addresses[i].mode); err != nil {
			l.settings.log.Error("cannot change the socket's mode; remove the listener and add it again", "error", err)
		}
		b.retarget(l)
	}
}

func (kind) Removed(string) {}

func (kind) Warming(bool) {}
