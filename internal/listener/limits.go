package listener

import (
	"math"
	"sync/atomic"

	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/overload"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// limits decide whether a listener has room for a connection. An internal listener has none, which is nil.
type limits struct {
	global *overload.Manager
	exempt overload.Exemption
	// actions are empty for a listener that bypasses the overload manager.
	actions overload.Actions
	// open is shared by the versions of a listener.
	open *atomic.Uint64
	most runtimekeys.UintValue

	overflowed, overflowedGlobally, rejected *stats.Counter
}

func (m *Manager) compileLimits(ctx extension.Context, name string, cfg *listenerv3.Listener) *limits {
	if ctx.InInternalListener {
		return nil
	}
	l := &limits{
		global:             &ctx.Overload,
		exempt:             overload.Exemption{FromLimit: cfg.GetIgnoreGlobalConnLimit(), FromManager: cfg.GetBypassOverloadManager()},
		open:               new(atomic.Uint64),
		most:               runtimekeys.Uint(ctx.Scope, "envoy.resource_limits.listener."+name+".connection_limit", math.MaxUint64),
		overflowed:         ctx.Stats.Counter("downstream_cx_overflow"),
		overflowedGlobally: ctx.Stats.Counter("downstream_global_cx_overflow"),
		rejected:           ctx.Stats.Counter("downstream_cx_overload_reject"),
	}
	if !l.exempt.FromManager {
		l.actions = ctx.Overload.Actions
	}
	for _, v := range m.set.Entry(name).Versions() {
		if former := v.Compiled.settings.limits; former != nil {
			l.open = former.open
		}
	}
	return l
}

// enter counts a new connection, or why it must be closed.
func (l *limits) enter() bool {
	switch {
	case l == nil:
		return true
	case l.actions.ShedConnections.Applies() || l.actions.RejectConnections.Applies():
		l.rejected.Inc()
	case !l.global.Enter(l.exempt):
		l.overflowedGlobally.Inc()
	case !overload.Take(l.open, l.most.Load()):
		l.global.Leave()
		l.overflowed.Inc()
	default:
		return true
	}
	return false
}

// leave follows an enter that succeeded, once the connection has closed.
func (l *limits) leave() {
	if l != nil {
		overload.Return(l.open)
		l.global.Leave()
	}
}

// awaitCapacity is awaitTarget, but also waits while the overload manager has stopped listeners from accepting.
func (b *boundSocket) awaitCapacity() *listener {
	l := b.awaitTarget()
	if l == nil || l.settings.limits == nil || l.settings.limits.actions.StopAcceptingConnections == nil {
		return l
	}
	l.settings.limits.actions.StopAcceptingConnections.AwaitRelief(b.open)
	return b.awaitTarget()
}
