package breaker

import (
	"testing"
	"testing/synctest"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func TestBudgetCountsTheRequestsOfItsInterval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		set := NewSet()
		set.Apply(Compile(compiletest.NewResource(t).Scope(), compiletest.Parse(t, &clusterv3.CircuitBreakers{},
			"thresholds { retry_budget { budget_percent { value: 50 } min_retry_concurrency {} budget_interval { seconds: 10 } } }")), new(stats.Store).Root())
		b := set.For(false)
		for _, step := range []struct {
			wait              time.Duration
			requests, retries int
		}{{0, 4, 2}, {6 * time.Second, 2, 3}, {5 * time.Second, 0, 1}, {time.Hour, 0, 0}} {
			time.Sleep(step.wait)
			for range step.requests {
				b.CountRequest()
			}
			got := 0
			for got < 10 && b.TakeRetry() {
				got++
			}
			for range got {
				b.ReleaseRetry()
			}
			if got != step.retries {
				t.Errorf("after another %v, %d retries are allowed, want %d", step.wait, got, step.retries)
			}
		}
	})
}
