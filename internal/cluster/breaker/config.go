package breaker

import (
	"cmp"
	"math"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Envoy's defaults.
const (
	defaultLimit         = 1024
	defaultRetries       = 3
	defaultBudgetPercent = 20
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&clusterv3.CircuitBreakers{}, "thresholds", "per_host_thresholds"),
		support.Honour(&clusterv3.CircuitBreakers_Thresholds{}, "priority", "max_connections",
			"max_pending_requests", "max_requests", "max_retries", "retry_budget", "track_remaining").
			Harmless("the number of idle pools has a fixed bound", "max_connection_pools"),
		support.Honour(&clusterv3.CircuitBreakers_Thresholds_RetryBudget{}, "budget_percent", "budget_interval", "min_retry_concurrency"),
	}
}

// Set holds a cluster's breakers for both routing priorities.
type Set struct{ normal, high *Breakers }

// For returns the breakers of one priority.
func (s Set) For(highPriority bool) *Breakers {
	if highPriority {
		return s.high
	}
	return s.normal
}

// NewSet returns breakers that have counted nothing. They need [Set.Apply] before use.
func NewSet() Set { return Set{normal: new(Breakers), high: new(Breakers)} }

// Apply puts limits into force, and shows the breakers' state below the cluster's scope.
func (s Set) Apply(limits Limits, cluster stats.Scope) {
	scope := cluster.Sub("circuit_breakers")
	s.normal.apply(limits.normal, scope.Sub("default"))
	s.high.apply(limits.high, scope.Sub("high"))
}

// Limits are what one version of a cluster allows.
type Limits struct{ normal, high thresholds }

type thresholds struct {
	connections, pending, requests, retries, connectionsPerHost uint32
	// budget is nil if the number of retries is fixed.
	budget         *typev3.Percent
	budgetInterval time.Duration
	trackRemaining bool
}

// Compile returns the limits that cfg, which may be nil, describes.
func Compile(s compile.Scope, cfg *clusterv3.CircuitBreakers) Limits {
	for i, perHost := range cfg.GetPerHostThresholds() {
		perHost.ProtoReflect().Range(func(field protoreflect.FieldDescriptor, _ protoreflect.Value) bool {
			if name := string(field.Name()); name != "priority" && name != "max_connections" {
				s.Field("per_host_thresholds").Index(i).Field(name).Fail("only max_connections can be limited per host", "move it to thresholds")
			}
			return true
		})
	}
	return Limits{
		normal: compilePriority(cfg, corev3.RoutingPriority_DEFAULT),
		high:   compilePriority(cfg, corev3.RoutingPriority_HIGH),
	}
}

func compilePriority(all *clusterv3.CircuitBreakers, priority corev3.RoutingPriority) thresholds {
	cfg := firstFor(priority, all.GetThresholds())
	t := thresholds{
		connections:        compile.Uint32(cfg.GetMaxConnections(), defaultLimit),
		pending:            compile.Uint32(cfg.GetMaxPendingRequests(), defaultLimit),
		requests:           compile.Uint32(cfg.GetMaxRequests(), defaultLimit),
		retries:            compile.Uint32(cfg.GetMaxRetries(), defaultRetries),
		connectionsPerHost: compile.Uint32(firstFor(priority, all.GetPerHostThresholds()).GetMaxConnections(), math.MaxUint32),
		trackRemaining:     cfg.GetTrackRemaining(),
	}
	if budget := cfg.GetRetryBudget(); budget != nil {
		t.retries = compile.Uint32(budget.GetMinRetryConcurrency(), defaultRetries)
		t.budgetInterval = compile.Duration(budget.GetBudgetInterval(), 0)
		t.budget = cmp.Or(budget.GetBudgetPercent(), &typev3.Percent{Value: defaultBudgetPercent})
	}
	return t
}

func (b *Breakers) apply(t thresholds, scope stats.Scope) {
	// A gauge that an earlier version made is still shown, and so must stay right.
	b.tracked = b.tracked || t.trackRemaining
	gaugesFor := func(open, remaining string) gauges {
		g := gauges{open: scope.Gauge(open)}
		if b.tracked {
			g.remaining = scope.Gauge(remaining)
		}
		return g
	}
	b.connectionsPerHost.Store(int64(t.connectionsPerHost))
	b.Connections.apply(t.connections, gaugesFor("cx_open", "remaining_cx"))
	b.Pending.apply(t.pending, gaugesFor("rq_pending_open", "remaining_pending"))
	b.Requests.apply(t.requests, gaugesFor("rq_open", "remaining_rq"))

	if t.budgetInterval <= 0 {
		b.recent.Store(nil)
	} else if w, old := newWindow(t.budgetInterval), b.recent.Load(); old == nil || old.part != w.part {
		b.recent.Store(w)
	}
	b.retries.mu.Lock()
	b.retries.floor, b.retries.budgetPercent = int64(t.retries), t.budget.GetValue()
	b.retries.gauges = gaugesFor("rq_retry_open", "remaining_retries")
	b.retries.mu.Unlock()
	b.changeRetries(0)
}

func (l *Limit) apply(limit uint32, g gauges) {
	l.bound.Store(&bound{max: int64(limit), gauges: g})
	l.publish()
}

// Proto returns the limits of both priorities, with the defaults filled in.
func (l Limits) Proto() *clusterv3.CircuitBreakers {
	return &clusterv3.CircuitBreakers{Thresholds: []*clusterv3.CircuitBreakers_Thresholds{
		l.normal.proto(corev3.RoutingPriority_DEFAULT), l.high.proto(corev3.RoutingPriority_HIGH),
	}}
}

func (t thresholds) proto(priority corev3.RoutingPriority) *clusterv3.CircuitBreakers_Thresholds {
	return &clusterv3.CircuitBreakers_Thresholds{
		Priority:           priority,
		MaxConnections:     wrapperspb.UInt32(t.connections),
		MaxPendingRequests: wrapperspb.UInt32(t.pending),
		MaxRequests:        wrapperspb.UInt32(t.requests),
		MaxRetries:         wrapperspb.UInt32(t.retries),
	}
}

func firstFor(priority corev3.RoutingPriority, list []*clusterv3.CircuitBreakers_Thresholds) *clusterv3.CircuitBreakers_Thresholds {
	for _, entry := range list {
		if entry.GetPriority() == priority {
			return entry
		}
	}
	return nil
}
