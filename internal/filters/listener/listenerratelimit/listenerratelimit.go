// Package listenerratelimit is the listener filter that limits how fast connections may come.
package listenerratelimit

import (
	"errors"

	limitv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/listener/local_ratelimit/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/ratelimit"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

var errLimited = errors.New("connections are coming faster than local_ratelimit allows")

// Extension registers envoy.filters.listener.local_ratelimit.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:         []support.Table{support.Honour(&limitv3.LocalRateLimit{}, "stat_prefix", "token_bucket", "runtime_enabled")},
		ListenerFilter: extension.NewFactory(build),
	}
}

type filter struct {
	enabled runtimekeys.BoolValue
	bucket  *ratelimit.Bucket
	limited *stats.Counter
}

func build(ctx extension.Context, cfg *limitv3.LocalRateLimit) message.ListenerFilter {
	scope := ctx.HoldStats(ctx.RootStats.Sub("listener_local_ratelimit").Labelled("envoy_local_listener_ratelimit_prefix", cfg.GetStatPrefix()))
	return &filter{
		enabled: runtimekeys.Flag(ctx.Scope, cfg.GetRuntimeEnabled()),
		bucket:  ratelimit.CompileBucket(ctx.Scope.Field("token_bucket"), cfg.GetTokenBucket()).NewBucket(),
		limited: scope.Counter("rate_limited"),
	}
}

func (f *filter) Inspect(*message.Arrival) error {
	if f.enabled.Load() && !f.bucket.Take(1) {
		f.limited.Inc()
		return errLimited
	}
	return nil
}
