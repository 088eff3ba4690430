package ratelimit

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	configv3 "github.com/envoyproxy/go-control-plane/envoy/config/ratelimit/v3"
	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	globalv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ratelimit/v3"
	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/callout"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/ratelimit"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/tasks"
	"github.com/sendling/sendling/internal/telemetry/format"
)

const (
	hitsKey = "envoy.ratelimit.hits_addend"
	// maxReports bounds the calls that are under way for exchanges that have ended.
	maxReports = 1024
	// reportTimeout applies to those calls if the filter has no timeout.
	reportTimeout = time.Minute
)

// Global registers the ratelimit HTTP filter.
func Global() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&globalv3.RateLimit{},
				"domain", "stage", "request_type", "timeout", "failure_mode_deny", "rate_limited_as_resource_exhausted", "rate_limit_service",
				"enable_x_ratelimit_headers", "disable_x_envoy_ratelimited_header", "rate_limited_status", "response_headers_to_add",
				"status_on_error", "stat_prefix", "filter_enabled", "filter_enforced", "failure_mode_deny_percent", "rate_limits",
				"metadata_namespace", "enable_retry_after_header"),
			support.Honour(&globalv3.RateLimitPerRoute{}, "vh_rate_limits", "override_option", "rate_limits", "domain"),
			support.Honour(&configv3.RateLimitServiceConfig{}, "grpc_service").Only("transport_api_version", "AUTO", "V3"),
		},
		HTTPFilter: extension.NewFactory(compileGlobal),
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *globalv3.RateLimitPerRoute) message.FilterConfig {
			return globalRoute{
				domain:        cfg.GetDomain(),
				rules:         ratelimit.CompileOwnRules(ctx.Scope.Field("rate_limits"), cfg.GetRateLimits()),
				virtualHost:   commonv3.VhRateLimitsOptions(cfg.GetVhRateLimits()),
				whenOutranked: cfg.GetOverrideOption(),
			}
		}),
	}
}

type globalRoute struct {
	domain        string
	rules         ratelimit.Rules
	virtualHost   commonv3.VhRateLimitsOptions
	whenOutranked globalv3.RateLimitPerRoute_OverrideOptions
}

func (globalRoute) IsFilterConfig() {}

// Outranked refuses an override_option where it would make a difference. Envoy does not act on it,
// so neither merging the levels nor leaving one out would do what both the field and Envoy say.
func (r globalRoute) Outranked(s compile.Scope) {
	if r.whenOutranked > globalv3.RateLimitPerRoute_OVERRIDE_POLICY {
		s.Failf("remove that override_option, and list here all the rules that are to apply",
			"this replaces a less specific configuration, which has override_option: %v", r.whenOutranked)
	}
}

type globalFilter struct {
	cfg                          *globalv3.RateLimit
	name, sourceCluster          string
	clusters                     extension.Clusters
	service                      service
	rules                        ratelimit.Rules
	refusal                      *refusal
	errorStatus                  int
	enabled, enforced, failsShut runtimekeys.FractionValue

	life    context.Context
	reports tasks.Group
	room    chan struct{}
}

func compileGlobal(ctx extension.Context, cfg *globalv3.RateLimit) message.Filter {
	var denyPercent uint32
	if cfg.GetFailureModeDeny() {
		denyPercent = 100
	}
	life, end := context.WithCancel(context.Background())
	f := &globalFilter{
		cfg: cfg, name: ctx.FilterName, sourceCluster: ctx.Node.GetCluster(), clusters: ctx.Clusters,
		service:     compileService(ctx, cfg),
		rules:       ratelimit.CompileOwnRules(ctx.Scope.Field("rate_limits"), cfg.GetRateLimits()),
		refusal:     compileRefusal(ctx.Scope, cfg.GetRateLimitedStatus(), cfg),
		enabled:     runtimekeys.FractionOr(ctx.Scope, cfg.GetFilterEnabled(), "ratelimit.http_filter_enabled", 100),
		enforced:    runtimekeys.FractionOr(ctx.Scope, cfg.GetFilterEnforced(), "ratelimit.http_filter_enforcing", 100),
		failsShut:   runtimekeys.FractionOr(ctx.Scope, cfg.GetFailureModeDenyPercent(), "", denyPercent),
		errorStatus: callout.StatusOnError(ctx.Scope, cfg.GetStatusOnError(), 500),
		life:        life,
		room:        make(chan struct{}, maxReports),
	}
	f.reports.Start()
	ctx.OnRelease(func() {
		end()
		f.reports.Close()
	})
	return f
}

// RoundTrip asks the service before the request goes on, and tells it of the rules that wait for the exchange's end.
func (f *globalFilter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	ofRoute, forwards := ratelimit.For(req)
	if !forwards || !f.covers(req) {
		return next.RoundTrip(req)
	}
	settings := extension.PerRoute(req, f.name, globalRoute{})
	settings.domain = cmp.Or(settings.domain, f.cfg.GetDomain())
	if len(settings.rules) == 0 {
		settings.rules = f.rules
	}
	describe := func(resp *message.Response, done bool) []ratelimit.Descriptor {
		return ofRoute.Describe(settings.rules, settings.virtualHost, ratelimit.Subject{
			Input:    format.Input{Request: req, Response: resp, Info: req.Info},
			Clusters: f.clusters, SourceCluster: f.sourceCluster, Stage: f.cfg.GetStage(), Done: done,
		})
	}
	resp, err := f.check(req, next, ofRoute.Cluster, settings.domain, describe(nil, false))
	bodyedit.AfterExchange(resp, func(*message.Header, bool) {
		if descriptors := describe(resp, true); len(descriptors) > 0 {
			f.report(req, ofRoute.Cluster, question(req, settings.domain, descriptors))
		}
	})
	return resp, err
}

func (f *globalFilter) covers(req *message.Request) bool {
	switch kind := f.cfg.GetRequestType(); {
	case kind == "internal" && !req.Info.Internal, kind == "external" && req.Info.Internal:
		return false
	}
	return f.enabled.Draw()
}

func question(req *message.Request, domain string, descriptors []ratelimit.Descriptor) *rlsv3.RateLimitRequest {
	q := &rlsv3.RateLimitRequest{Domain: domain}
	if text, found := req.Info.State.Lookup(hitsKey); found {
		n, _ := strconv.ParseUint(text, 10, 32)
		q.HitsAddend = uint32(n)
	}
	for _, d := range descriptors {
		q.Descriptors = append(q.Descriptors, d.RateLimitDescriptor)
	}
	return q
}

func (f *globalFilter) check(req *message.Request, next message.Handler, cluster, domain string, descriptors []ratelimit.Descriptor) (resp *message.Response, err error) {
	if len(descriptors) == 0 {
		return next.RoundTrip(req)
	}
	answer, err := f.service.ask(f.service.server.Context(req.Context(), req, nil), question(req, domain, descriptors))
	if err != nil {
		return f.withoutAnswer(req, next, cluster)
	}
	for key, value := range answer.GetDynamicMetadata().GetFields() {
		req.Info.SetMetadata(cmp.Or(f.cfg.GetMetadataNamespace(), "envoy.filters.http.ratelimit"), key, value)
	}
	if isOver(answer) {
		f.count(cluster, "over_limit")
	} else {
		f.count(cluster, "ok")
	}
	if isOver(answer) && f.enforced.Draw() {
		resp = f.refuse(req, answer)
	} else {
		addHeaders(&req.Header, answer.GetRequestHeadersToAdd())
		if resp, err = next.RoundTrip(req); err != nil {
			return nil, err
		}
		addHeaders(&resp.Header, answer.GetResponseHeadersToAdd())
	}
	if isOver(answer) && !f.cfg.GetDisableXEnvoyRatelimitedHeader() {
		resp.Header.Set("x-envoy-ratelimited", "true")
	}
	showQuotas(&resp.Header, answer.GetStatuses(), descriptors, f.cfg.GetEnableXRatelimitHeaders() == globalv3.RateLimit_DRAFT_VERSION_03)
	return resp, nil
}

func (f *globalFilter) refuse(req *message.Request, answer *rlsv3.RateLimitResponse) *message.Response {
	resp := f.refusal.reply(req, string(answer.GetRawBody()), "request_rate_limited")
	namesType := func(h *corev3.HeaderValue) bool { return strings.EqualFold(h.GetKey(), "content-type") }
	headers := answer.GetResponseHeadersToAdd()
	if req.IsGRPC() {
		headers = slices.DeleteFunc(headers, namesType)
	} else if slices.ContainsFunc(headers, namesType) {
		resp.Header.Del("content-type")
	}
	addHeaders(&resp.Header, headers)
	f.refusal.finish(req, resp, longestWait(answer))
	return resp
}

func (f *globalFilter) withoutAnswer(req *message.Request, next message.Handler, cluster string) (*message.Response, error) {
	if err := req.Err(); err != nil {
		return nil, err
	}
	f.count(cluster, "error")
	if !f.failsShut.Draw() {
		f.count(cluster, "failure_mode_allowed")
		return next.RoundTrip(req)
	}
	req.Info.Flags |= message.RateLimitServiceError
	return message.LocalReply(req, f.errorStatus, "", "rate_limiter_error"), nil
}

// report does not keep the client waiting.
func (f *globalFilter) report(req *message.Request, cluster string, q *rlsv3.RateLimitRequest) {
	select {
	case f.room <- struct{}{}:
	default:
		f.count(cluster, "error")
		return
	}
	f.reports.Spawn(f.service.server.Context(f.life, req, nil), func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, reportTimeout)
		defer cancel()
		if _, err := f.service.ask(ctx, q); err != nil {
			f.count(cluster, "error")
		}
		<-f.room
	})
}

func (f *globalFilter) count(cluster, event string) {
	c, found := f.clusters.Get(cluster)
	if !found {
		return
	}
	scope := c.Stats().Sub("ratelimit")
	if prefix := f.cfg.GetStatPrefix(); prefix != "" {
		scope = scope.Labelled("envoy_ratelimit_prefix", prefix)
	}
	scope.Counter(event).Inc()
}
