package breaker

import (
	"sync"
	"testing"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func compileText(t *testing.T, text string) (Set, stats.Scope) {
	set, root := NewSet(), new(stats.Store).Root()
	set.Apply(limitsOf(t, text), root)
	return set, root.Sub("circuit_breakers")
}

func limitsOf(t *testing.T, text string) Limits {
	resource := compiletest.NewResource(t)
	limits := Compile(resource.Scope(), compiletest.Parse(t, &clusterv3.CircuitBreakers{}, text))
	compiletest.Start(t, resource)
	return limits
}

func TestGaugesSurviveChangesOfLimits(t *testing.T) {
	set, root := NewSet(), new(stats.Store).Root()
	tight := limitsOf(t, "thresholds { max_requests { value: 2 } track_remaining: true }")
	loose := limitsOf(t, "thresholds { max_requests { value: 5 } }")
	set.Apply(tight, root)
	limit := &set.For(false).Requests
	limit.Take()

	var requests sync.WaitGroup
	for range 4 {
		requests.Go(func() {
			for range 2000 {
				limit.Take()
				limit.Release()
			}
		})
	}
	for range 200 {
		set.Apply(tight, root)
		set.Apply(loose, root)
	}
	requests.Wait()
	scope := root.Sub("circuit_breakers.default")
	if open, remaining := scope.Gauge("rq_open").Value(), scope.Gauge("remaining_rq").Value(); open != 0 || remaining != 4 {
		t.Errorf("open = %d and remaining = %d, want 0 and 4", open, remaining)
	}
}

func TestLimitAndItsGauges(t *testing.T) {
	set, scope := compileText(t, "thresholds { priority: HIGH max_requests { value: 2 } track_remaining: true }")
	limit := &set.For(true).Requests
	for i, step := range []struct {
		do              func()
		open, remaining int64
	}{{limit.Take, 0, 1}, {limit.Take, 1, 0}, {limit.Take, 1, 0}, {limit.Release, 1, 0}, {limit.Release, 0, 1}, {limit.Release, 0, 2}} {
		step.do()
		open, remaining := scope.Gauge("high.rq_open").Value(), scope.Gauge("high.remaining_rq").Value()
		if open != step.open || remaining != step.remaining || limit.Full() != (step.open == 1) {
			t.Errorf("step %d: open = %d, remaining = %d, full = %v", i, open, remaining, limit.Full())
		}
	}
	if got := set.For(false).Requests.bound.Load().max; got != 1024 {
		t.Errorf("the other priority's limit = %d, want the default", got)
	}
}

func TestRetries(t *testing.T) {
	tests := []struct {
		name, config   string
		requests, want int
	}{
		{"default", "", 100, 3},
		{"first thresholds win", "thresholds { max_retries { value: 1 } } thresholds { max_retries { value: 9 } }", 0, 1},
		{"budget", "thresholds { max_retries { value: 1 } retry_budget {} }", 100, 20},
		{"budget's floor", "thresholds { retry_budget { budget_percent { value: 1 } min_retry_concurrency { value: 5 } } }", 100, 5},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			set, scope := compileText(t, tt.config)
			b, got := set.For(false), 0
			for range tt.requests {
				b.Requests.Take()
			}
			for got < 1000 && b.TakeRetry() {
				got++
			}
			if open := scope.Gauge("default.rq_retry_open").Value(); got != tt.want || open != 1 {
				t.Errorf("%d retries were allowed and open = %d, want %d and 1", got, open, tt.want)
			}
			if b.ReleaseRetry(); !b.TakeRetry() {
				t.Error("a released place was not free")
			}
		})
	}
}
