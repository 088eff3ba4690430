package ratelimit

import (
	"runtime"
	"strconv"
	"sync"
	"time"
	"weak"

	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	localv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/local_ratelimit/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/ratelimit"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Local registers the local_ratelimit HTTP filter.
func Local() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&localv3.LocalRateLimit{},
				"stat_prefix", "status", "token_bucket", "filter_enabled", "filter_enforced", "request_headers_to_add_when_not_enforced",
				"response_headers_to_add", "descriptors", "stage", "local_rate_limit_per_downstream_connection", "enable_x_ratelimit_headers",
				"vh_rate_limits", "always_consume_default_token_bucket", "rate_limited_as_resource_exhausted", "rate_limits",
				"max_dynamic_descriptors", "enable_retry_after_header").
				Refused("divide the limit by the number of replicas, or use a rate limit service", "local_cluster_rate_limit"),
			support.Honour(&commonv3.LocalRateLimitDescriptor{}, "entries", "token_bucket", "shadow_mode"),
		},
		HTTPFilter: extension.NewFactory(func(ctx extension.Context, cfg *localv3.LocalRateLimit) message.Filter {
			return &localFilter{name: ctx.FilterName, own: compileLocal(ctx, cfg)}
		}),
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *localv3.LocalRateLimit) message.FilterConfig {
			if cfg.GetTokenBucket() == nil {
				ctx.Fail("a route's limit has no bucket", "set token_bucket")
			}
			return compileLocal(ctx, cfg)
		}),
	}
}

type localLimit struct {
	cfg               *localv3.LocalRateLimit
	sourceCluster     string
	clusters          extension.Clusters
	enabled, enforced runtimekeys.FractionValue
	rules             ratelimit.Rules
	refusal           *refusal
	notEnforced       headeredit.Edits
	plan              *bucketPlan

	shared *buckets
	// byConnection maps a weak pointer to a connection to its *buckets.
	byConnection sync.Map

	consulted, allowed, limited, refused, shadowed *stats.Counter
}

func (*localLimit) IsFilterConfig() {}

func compileLocal(ctx extension.Context, cfg *localv3.LocalRateLimit) *localLimit {
	scope := ctx.HoldStats(ctx.RootStats.Labelled("envoy_local_http_ratelimit_prefix", cfg.GetStatPrefix()).Sub("http_local_rate_limit"))
	l := &localLimit{
		cfg:           cfg,
		sourceCluster: ctx.Node.GetCluster(),
		clusters:      ctx.Clusters,
		enabled:       runtimekeys.Fraction(ctx.Scope, cfg.GetFilterEnabled()),
		enforced:      runtimekeys.Fraction(ctx.Scope, cfg.GetFilterEnforced()),
		rules:         ratelimit.CompileOwnRules(ctx.Scope.Field("rate_limits"), cfg.GetRateLimits()),
		refusal:       compileRefusal(ctx.Scope, cfg.GetStatus(), cfg),
		plan:          compileBucketPlan(ctx.Scope, cfg),
		consulted:     scope.Counter("enabled"),
		allowed:       scope.Counter("ok"),
		limited:       scope.Counter("rate_limited"),
		refused:       scope.Counter("enforced"),
		shadowed:      scope.Counter("shadow_mode"),
	}
	l.shared = l.plan.newBuckets()
	l.notEnforced.Add(ctx.Scope.Field("request_headers_to_add_when_not_enforced"), cfg.GetRequestHeadersToAddWhenNotEnforced(), headerAdvice)
	for i, rule := range cfg.GetRateLimits() {
		if rule.GetLimit() != nil || rule.GetApplyOnStreamDone() {
			ctx.Field("rate_limits").Index(i).Fail("limit and apply_on_stream_done are for a rate limit service", "remove them")
		}
	}
	if cfg.GetTokenBucket() != nil && cfg.GetFilterEnabled() == nil {
		ctx.Warn("filter_enabled is 0% unless it is set, so nothing is limited; set it and filter_enforced")
	}
	return l
}

type localFilter struct {
	name string
	own  *localLimit
}

// RoundTrip takes the request's tokens, or refuses it.
func (f *localFilter) RoundTrip(req *message.Request, next message.Handler) (resp *message.Response, err error) {
	l := extension.PerRoute(req, f.name, f.own)
	if !l.enabled.Draw() {
		return next.RoundTrip(req)
	}
	l.consulted.Inc()
	outcome := l.bucketsOf(req.Info.Conn).charge(l.describe(req))
	var left uint64
	var wait time.Duration
	if outcome.bucket != nil {
		left, wait = outcome.bucket.Level()
	}
	if l.judge(req, outcome) {
		if resp, err = next.RoundTrip(req); err != nil {
			return nil, err
		}
	} else {
		resp = l.refusal.reply(req, "local_rate_limited", "local_rate_limited")
		l.refusal.finish(req, resp, wait)
	}
	byDefault := l.cfg.GetEnableXRatelimitHeaders() == commonv3.XRateLimitHeadersRFCVersion_DRAFT_VERSION_03
	if outcome.bucket != nil && outcome.descriptor.ShowsQuota(byDefault) {
		showQuota(&resp.Header, strconv.FormatUint(uint64(outcome.bucket.Max), 10), left, wait)
	}
	return resp, nil
}

// judge counts an outcome, and reports whether the request may pass.
func (l *localLimit) judge(req *message.Request, outcome outcome) bool {
	if outcome.shadowed {
		l.shadowed.Inc()
	}
	if !outcome.limited {
		l.allowed.Inc()
		return true
	}
	l.limited.Inc()
	if !l.enforced.Draw() {
		l.notEnforced.Apply(&req.Header, format.Input{Request: req, Info: req.Info})
		return true
	}
	l.refused.Inc()
	return false
}

func (l *localLimit) describe(req *message.Request) []ratelimit.Descriptor {
	if len(l.cfg.GetDescriptors()) == 0 {
		return nil
	}
	ofRoute, _ := ratelimit.For(req)
	return ofRoute.Describe(l.rules, l.cfg.GetVhRateLimits(), ratelimit.Subject{
		Input: format.Input{Request: req, Info: req.Info}, Clusters: l.clusters, SourceCluster: l.sourceCluster, Stage: l.cfg.GetStage(),
	})
}

func (l *localLimit) bucketsOf(conn *message.Conn) *buckets {
	if conn == nil || !l.cfg.GetLocalRateLimitPerDownstreamConnection() {
		return l.shared
	}
	key := weak.Make(conn)
	own, found := l.byConnection.Load(key)
	if !found {
		if own, found = l.byConnection.LoadOrStore(key, l.plan.newBuckets()); !found {
			// An HTTP filter is not told of a connection's end.
			runtime.AddCleanup(conn, func(key weak.Pointer[message.Conn]) { l.byConnection.Delete(key) }, key)
		}
	}
	return own.(*buckets)
}
