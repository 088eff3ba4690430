package healthcheck

import (
	"testing"
	"testing/synctest"
	"time"

	healthcheckv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/health_check/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func compileFilter(t *testing.T, config string) (message.Filter, *compile.Resource) {
	resource := compiletest.NewResource(t)
	ctx := extension.Context{
		Scope: resource.Scope(), Stats: new(stats.Store).Root(),
		Services: &extension.Services{HealthCheckFailed: func() bool { return false }},
	}
	return newFilter(ctx, compiletest.Parse(t, &healthcheckv3.HealthCheck{}, config)), resource
}

func TestCachedAnswerExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, _ := compileFilter(t, "pass_through_mode { value: true } cache_time { seconds: 10 }")
		for i, step := range []struct {
			wait           time.Duration
			upstream, want int
		}{{0, 200, 200}, {9 * time.Second, 503, 200}, {time.Second, 503, 503}, {9 * time.Second, 200, 503}} {
			time.Sleep(step.wait)
			upstream := message.HandlerFunc(func(*message.Request) (*message.Response, error) { return message.NewResponse(step.upstream), nil })
			if resp, err := f.RoundTrip(message.NewRequest(t.Context(), "GET", "a", "/"), upstream); err != nil || resp.Status != step.want {
				t.Errorf("check %d got %v, %v, want status %d", i, resp, err, step.want)
			}
		}
	})
}

func TestCacheNeedsPassThrough(t *testing.T) {
	_, resource := compileFilter(t, "pass_through_mode {} cache_time { seconds: 10 }")
	compiletest.WantProblem(t, resource, "only an upstream's answers are cached")
}
