// Package overload is Envoy's overload manager: it counts downstream connections, measures
// resources, and says when listeners and connection managers should turn work away.
package overload

import (
	"context"
	"log/slog"
	"math"
	"sync"
	"sync/atomic"
	"time"

	overloadv3 "github.com/envoyproxy/go-control-plane/envoy/config/overload/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// connectionLimitKey limits connections where no resource monitor does.
const connectionLimitKey = "overload.global_downstream_max_connections"

// Manager is one proxy's overload manager. The zero value limits nothing.
type Manager struct {
	Actions

	connections atomic.Uint64
	// monitoredLimit is zero unless a resource monitor limits connections.
	monitoredLimit uint64
	// runtimeLimit is nil in the zero value.
	runtimeLimit *runtimekeys.UintValue

	monitors []*monitor
	actions  []*Action
	log      *slog.Logger
}

// Configure compiles overload_manager, which may be nil. It comes before any listener is compiled.
func (m *Manager) Configure(s compile.Scope, root stats.Scope, cfg *overloadv3.OverloadManager) {
	m.runtimeLimit = new(runtimekeys.Uint(s, connectionLimitKey, math.MaxUint64))
	if cfg == nil {
		return
	}
	m.log = s.Log().With("component", "overload")
	scope := root.Sub("overload")
	m.compileMonitors(s.Field("resource_monitors"), scope, cfg.GetResourceMonitors())
	m.compileActions(s.Field("actions"), scope, cfg.GetActions())
	m.compileShedPoints(s.Field("loadshed_points"), scope, cfg.GetLoadshedPoints())

	interval := compile.Duration(cfg.GetRefreshInterval(), time.Second)
	if interval < time.Millisecond {
		s.Field("refresh_interval").Fail("the interval is under a millisecond", "give a longer one, such as 0.25s")
	}
	// A connection limit alone needs no measuring.
	if len(m.actions) > 0 || len(m.monitors) > 1 || len(m.monitors) == 1 && m.monitoredLimit == 0 {
		every(s, interval, m.refresh)
	}
}

// every calls tick at an interval, from the start of s's resource until its release.
func every(s compile.Scope, interval time.Duration, tick func()) {
	life, end := context.WithCancel(context.Background())
	var running sync.WaitGroup
	s.OnStart(func() error {
		running.Go(func() {
			ticker := time.NewTicker(interval)
			defer ticker.Stop()
			for {
				select {
				case <-ticker.C:
					tick()
				case <-life.Done():
					return
				}
			}
		})
		return nil
	})
	s.OnRelease(func() {
		end()
		running.Wait()
	})
}

func (m *Manager) refresh() {
	for _, resource := range m.monitors {
		resource.refresh(m.log)
	}
	for _, action := range m.actions {
		action.refresh(m.log)
	}
}

// Exemption is what a listener has opted out of.
type Exemption struct {
	// FromLimit is ignore_global_conn_limit, and FromManager is bypass_overload_manager.
	FromLimit, FromManager bool
}

// Enter counts a new downstream connection, unless there are too many. Those that are exempt count too.
func (m *Manager) Enter(exempt Exemption) bool {
	limit := uint64(math.MaxUint64)
	switch {
	case exempt.FromLimit:
	case m.monitoredLimit > 0 && !exempt.FromManager:
		limit = m.monitoredLimit
	case m.runtimeLimit != nil:
		limit = m.runtimeLimit.Load()
	}
	return Take(&m.connections, limit)
}

// Leave follows an Enter that succeeded, once the connection has closed.
func (m *Manager) Leave() { Return(&m.connections) }

// Take adds one to count unless it has reached limit.
func Take(count *atomic.Uint64, limit uint64) bool {
	for {
		n := count.Load()
		if n >= limit {
			return false
		}
		if count.CompareAndSwap(n, n+1) {
			return true
		}
	}
}

// Return undoes a Take.
func Return(count *atomic.Uint64) { count.Add(math.MaxUint64) }
