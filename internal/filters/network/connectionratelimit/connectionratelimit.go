// Package connectionratelimit is the network filter that limits how fast connections may come.
package connectionratelimit

import (
	limitv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/local_ratelimit/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/ratelimit"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Extension registers envoy.filters.network.local_ratelimit.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:        []support.Table{support.Honour(&limitv3.LocalRateLimit{}, "stat_prefix", "token_bucket", "runtime_enabled", "share_key")},
		NetworkFilter: extension.NewFactory(make(sharedBuckets).build),
	}
}

// sharedBuckets are one proxy's, under the configuration's lock.
type sharedBuckets map[shareKey]*sharedBucket

type shareKey struct {
	name string
	rate ratelimit.Rate
}

type sharedBucket struct {
	*ratelimit.Bucket
	users int
}

func (all sharedBuckets) acquire(s compile.Scope, key shareKey) *ratelimit.Bucket {
	if key.name == "" {
		return key.rate.NewBucket()
	}
	shared := all[key]
	if shared == nil {
		shared = &sharedBucket{Bucket: key.rate.NewBucket()}
		all[key] = shared
	}
	shared.users++
	s.OnRelease(func() {
		if shared.users--; shared.users == 0 {
			delete(all, key)
		}
	})
	return shared.Bucket
}

type filter struct {
	enabled runtimekeys.BoolValue
	bucket  *ratelimit.Bucket
	limited *stats.Counter
}

func (all sharedBuckets) build(ctx extension.Context, cfg *limitv3.LocalRateLimit) message.NetworkFilter {
	scope := ctx.HoldStats(ctx.RootStats.Sub("local_rate_limit").Labelled("envoy_local_network_ratelimit_prefix", cfg.GetStatPrefix()))
	rate := ratelimit.CompileBucket(ctx.Scope.Field("token_bucket"), cfg.GetTokenBucket())
	return &filter{
		enabled: runtimekeys.Flag(ctx.Scope, cfg.GetRuntimeEnabled()),
		bucket:  all.acquire(ctx.Scope, shareKey{cfg.GetShareKey(), rate}),
		limited: scope.Counter("rate_limited"),
	}
}

func (f *filter) Serve(conn *message.Conn, next message.ConnHandler) {
	if f.enabled.Load() && !f.bucket.Take(1) {
		f.limited.Inc()
		conn.Outcome = &message.Info{Flags: message.UpstreamRetryLimitExceeded}
		return
	}
	next.Serve(conn)
}
