package overload

import (
	"context"
	"log/slog"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"

	overloadv3 "github.com/envoyproxy/go-control-plane/envoy/config/overload/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Actions are those that others carry out. Each is nil unless it is configured.
type Actions struct {
	StopAcceptingRequests, DisableKeepalive     *Action
	StopAcceptingConnections, RejectConnections *Action
	// ShedConnections and ShedRequests are load shed points.
	ShedConnections, ShedRequests *Action
}

// Action is an overload action or a load shed point. A nil one never acts.
type Action struct {
	name     string
	triggers []trigger
	// level holds a float64 from 0 to 1: the share of work that the action applies to.
	level atomic.Uint64
	// relieved is nil unless the level is 1, and is closed when it falls.
	relieved atomic.Pointer[chan struct{}]

	percent *stats.Gauge
	// An action has active, and a load shed point has shed.
	active *stats.Gauge
	shed   *stats.Counter
}

// trigger rises from 0 to 1 as pressure goes from from to to. A threshold has the two equal.
type trigger struct {
	*monitor
	from, to float64
}

func (t trigger) level() float64 {
	switch {
	case t.pressure >= t.to:
		return 1
	case t.pressure <= t.from:
		return 0
	}
	return (t.pressure - t.from) / (t.to - t.from)
}

// Applies draws whether the action applies to one connection or request.
func (a *Action) Applies() bool { return a != nil && a.draw() }

func (a *Action) draw() bool {
	level := math.Float64frombits(a.level.Load())
	applies := level > 0 && rand.Float64() < level
	if applies && a.shed != nil {
		a.shed.Inc()
	}
	return applies
}

// AwaitRelief returns once the action is not saturated, or ctx has ended.
func (a *Action) AwaitRelief(ctx context.Context) {
	if a == nil {
		return
	}
	if relieved := a.relieved.Load(); relieved != nil {
		select {
		case <-*relieved:
		case <-ctx.Done():
		}
	}
}

func (a *Action) refresh(log *slog.Logger) {
	var level float64
	for _, t := range a.triggers {
		level = max(level, t.level())
	}
	a.level.Store(math.Float64bits(level))
	switch relieved := a.relieved.Load(); {
	case level == 1 && relieved == nil:
		a.relieved.Store(new(make(chan struct{})))
		log.Warn("the proxy is overloaded, and an action has begun", "action", a.name)
	case level < 1 && relieved != nil:
		a.relieved.Store(nil)
		close(*relieved)
		log.Info("an overload action has eased", "action", a.name)
	}
	a.percent.Set(int64(level * 100))
	if a.active != nil {
		a.active.Set(int64(level))
	}
}

func (m *Manager) compileActions(s compile.Scope, scope stats.Scope, list []*overloadv3.OverloadAction) {
	const prefix = "envoy.overload_actions."
	for i, cfg := range list {
		at, own := s.Index(i), scope.Sub(cfg.GetName())
		action := m.compileAction(at, own, cfg.GetName(), cfg.GetTriggers())
		action.active = own.Gauge("active")
		switch cfg.GetName() {
		case prefix + "shrink_heap":
			compileShrinking(at.Field("typed_config"), own, cfg.GetTypedConfig(), action)
			continue
		case prefix + "stop_accepting_requests":
			m.StopAcceptingRequests = action
		case prefix + "disable_http_keepalive":
			m.DisableKeepalive = action
		case prefix + "stop_accepting_connections":
			m.StopAcceptingConnections = action
		case prefix + "reject_incoming_connections":
			m.RejectConnections = action
		default:
			at.Field("name").Failf("use "+prefix+" and one of stop_accepting_requests, disable_http_keepalive, stop_accepting_connections, reject_incoming_connections and shrink_heap",
				"action %q is not supported", cfg.GetName())
			continue
		}
		if cfg.GetTypedConfig() != nil {
			at.Field("typed_config").Fail("this action has no settings", "remove typed_config")
		}
	}
}

func (m *Manager) compileShedPoints(s compile.Scope, scope stats.Scope, list []*overloadv3.LoadShedPoint) {
	const accept, headers = "envoy.load_shed_points.tcp_listener_accept", "envoy.load_shed_points.http_connection_manager_decode_headers"
	for i, cfg := range list {
		own := scope.Sub(cfg.GetName())
		point := m.compileAction(s.Index(i), own, cfg.GetName(), cfg.GetTriggers())
		point.shed = own.Counter("shed_load_count")
		switch cfg.GetName() {
		case accept:
			m.ShedConnections = point
		case headers:
			m.ShedRequests = point
		default:
			s.Index(i).Field("name").Failf("use "+accept+" or "+headers, "load shed point %q is not supported", cfg.GetName())
		}
	}
}

func (m *Manager) compileAction(s compile.Scope, scope stats.Scope, name string, triggers []*overloadv3.Trigger) *Action {
	if slices.ContainsFunc(m.actions, func(other *Action) bool { return other.name == name }) {
		s.Field("name").Failf("merge their triggers", "%q is configured twice", name)
	}
	action := &Action{name: name, percent: scope.Gauge("scale_percent")}
	for i, cfg := range triggers {
		at := s.Field("triggers").Index(i)
		t := trigger{m.monitorNamed(cfg.GetName()), cfg.GetThreshold().GetValue(), cfg.GetThreshold().GetValue()}
		if scaled := cfg.GetScaled(); scaled != nil {
			if t.from, t.to = scaled.GetScalingThreshold(), scaled.GetSaturationThreshold(); t.from >= t.to {
				at.Field("scaled").Fail("scaling_threshold is not below saturation_threshold", "lower it, or use a threshold trigger")
			}
		}
		if t.monitor == nil {
			at.Field("name").Failf("name one of resource_monitors", "no resource monitor is named %q", cfg.GetName())
			continue
		}
		t.onset = min(t.onset, t.from)
		action.triggers = append(action.triggers, t)
	}
	m.actions = append(m.actions, action)
	return action
}
