package breaker

import (
	"math"
	"strings"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/reflect/protoreflect"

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
		support.Honour(&clusterv3.CircuitBreakers_Thresholds_RetryBudget{}, "budget_percent", "min_retry_concurrency"),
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

// Compile returns the breakers that cfg, which may be nil, describes. Their gauges go
// below the cluster's scope.
func Compile(s compile.Scope, cfg *clusterv3.CircuitBreakers, cluster stats.Scope) Set {
	for i, thresholds := range cfg.GetPerHostThresholds() {
		thresholds.ProtoReflect().Range(func(field protoreflect.FieldDescriptor, _ protoreflect.Value) bool {
			if name := string(field.Name()); name != "priority" && name != "max_connections" {
				s.Field("per_host_thresholds").Index(i).Field(name).Fail("only max_connections can be limited per host", "move it to thresholds")
			}
			return true
		})
	}
	return Set{
		normal: compilePriority(cfg, corev3.RoutingPriority_DEFAULT, cluster),
		high:   compilePriority(cfg, corev3.RoutingPriority_HIGH, cluster),
	}
}

func compilePriority(all *clusterv3.CircuitBreakers, priority corev3.RoutingPriority, cluster stats.Scope) *Breakers {
	cfg := firstFor(priority, all.GetThresholds())
	scope := cluster.Sub("circuit_breakers").Sub(strings.ToLower(priority.String()))
	gauges := func(openName, remainingName string, room int64) (open, remaining *stats.Gauge) {
		open = scope.Gauge(openName)
		if cfg.GetTrackRemaining() {
			remaining = scope.Gauge(remainingName)
		}
		setGauges(open, remaining, room)
		return open, remaining
	}
	setUp := func(l *Limit, name, remainingName string, limit uint32) {
		l.max = int64(limit)
		l.open, l.remaining = gauges(name, remainingName, l.max)
	}

	perHost := firstFor(priority, all.GetPerHostThresholds()).GetMaxConnections()
	b := &Breakers{ConnectionsPerHost: int64(compile.Uint32(perHost, math.MaxUint32))}
	setUp(&b.Connections, "cx_open", "remaining_cx", compile.Uint32(cfg.GetMaxConnections(), defaultLimit))
	setUp(&b.Pending, "rq_pending_open", "remaining_pending", compile.Uint32(cfg.GetMaxPendingRequests(), defaultLimit))
	setUp(&b.Requests, "rq_open", "remaining_rq", compile.Uint32(cfg.GetMaxRequests(), defaultLimit))

	b.retries.floor = int64(compile.Uint32(cfg.GetMaxRetries(), defaultRetries))
	if budget := cfg.GetRetryBudget(); budget != nil {
		b.retries.floor = int64(compile.Uint32(budget.GetMinRetryConcurrency(), defaultRetries))
		b.retries.budgetPercent = defaultBudgetPercent
		if percent := budget.GetBudgetPercent(); percent != nil {
			b.retries.budgetPercent = percent.GetValue()
		}
	}
	b.retries.open, b.retries.remaining = gauges("rq_retry_open", "remaining_retries", b.retries.floor)
	return b
}

func firstFor(priority corev3.RoutingPriority, list []*clusterv3.CircuitBreakers_Thresholds) *clusterv3.CircuitBreakers_Thresholds {
	for _, thresholds := range list {
		if thresholds.GetPriority() == priority {
			return thresholds
		}
	}
	return nil
}
