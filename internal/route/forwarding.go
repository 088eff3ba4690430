package route

import (
	"cmp"
	"math"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/cors"
	"github.com/sendling/sendling/internal/hashpolicy"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/ratelimit"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// Forwarding is how a route sends requests to a cluster. It must not be changed.
type Forwarding struct {
	// ClusterNotFoundStatus answers a request whose cluster does not exist.
	ClusterNotFoundStatus int
	HighPriority          bool
	AutoHostRewrite       bool
	// Retry is never nil: without a configured policy it holds the defaults, and no condition.
	Retry *RetryPolicy
	// These ask for x-envoy-attempt-count and x-envoy-is-timeout-retry.
	AttemptCountInRequest, AttemptCountInResponse, TimeoutRetryHeader bool
	Mirrors                                                           []*Mirror
	// Redirects is nil if every redirect goes to the client.
	Redirects *RedirectPolicy
	// Hedged lets an attempt go on, beside its retry, once its per-try timeout has passed.
	Hedged bool
	// CORS is the older cors field of the route and its virtual host, or nil.
	CORS *cors.Policy

	cluster, clusterHeader string
	requestEdits           headerEdits
	// weightedHost is a weighted cluster's host_rewrite_literal, which the route's own rewrite overrides.
	weightedHost             string
	rewriteHost, rewritePath rewrite
	appendForwardedHost      bool
	upgrades                 map[string]bool
	termination              termination
	limits                   timeLimits
	bufferLimit              optional[uint64]
	hashPolicies             hashpolicy.Policies
	subset                   *structpb.Struct
	rateLimits               ratelimit.Rules
	includeHostLimits        bool
}

// Cluster returns the name of the request's cluster.
func (f *Forwarding) Cluster(req *message.Request) string {
	if f.clusterHeader != "" {
		return firstValue(req, f.clusterHeader)
	}
	return f.cluster
}

// BufferLimit returns how much of the request's body may be kept for a retry, a mirror or a redirect.
func (f *Forwarding) BufferLimit(req *message.Request) int {
	if limit, ok := f.bufferLimit.get(); ok {
		return int(min(limit, math.MaxInt))
	}
	return req.Info.BufferLimit
}

// EditRequest makes the configured changes to headers, host and path, in that order. With
// keepOriginals, the old host and path go into x-envoy-original-* headers. It returns
// false if the new host or path would not be valid, and the request must then not be sent.
func (f *Forwarding) EditRequest(req *message.Request, keepOriginals bool) bool {
	f.limits.passOnGRPCTimeout(req)
	f.requestEdits.apply(&req.Header, format.Input{Request: req, Info: req.Info})
	return f.editHost(req, keepOriginals) && f.editPath(req, keepOriginals)
}

func (f *Forwarding) editHost(req *message.Request, keepOriginal bool) bool {
	if f.weightedHost != "" {
		req.Authority = f.weightedHost
	}
	if f.AutoHostRewrite {
		f.recordHost(req, keepOriginal) // The cluster rewrites it, once it has picked an endpoint.
	}
	if f.rewriteHost == nil {
		return true
	}
	host, ok := f.rewriteHost(req)
	if !ok || !httpguts.ValidHostHeader(host) {
		return false
	}
	if host != "" {
		f.recordHost(req, keepOriginal)
		req.Authority = host
	}
	return true
}

func (f *Forwarding) recordHost(req *message.Request, keepOriginal bool) {
	if req.Authority == "" {
		return
	}
	if keepOriginal {
		req.Header.Set("x-envoy-original-host", req.Authority)
	}
	if f.appendForwardedHost {
		hosts, _ := req.Header.Joined("x-forwarded-host")
		if last := headeredit.TrimSpace(hosts[strings.LastIndexByte(hosts, ',')+1:]); last != req.Authority {
			headeredit.AppendToLine(&req.Header, message.Field{Name: "x-forwarded-host", Value: req.Authority})
		}
	}
}

func (f *Forwarding) editPath(req *message.Request, keepOriginal bool) bool {
	if f.rewritePath == nil || req.Path == "" {
		return true
	}
	path, ok := f.rewritePath(req)
	if path == "" {
		path = "/"
	}
	if !ok || path[0] != '/' || !isPathText(path) {
		return false
	}
	// Rewriting /files to /public/ must not turn /files../key into /public/../key.
	if old, _ := req.SplitPath(); hasParentSegment(path) && !hasParentSegment(old) {
		return false
	}
	if keepOriginal {
		req.Header.Set("x-envoy-original-path", req.Path)
	}
	req.Path = path + rawQuery(req)
	return true
}

// compileForwarding compiles all of a route's action but its choice of cluster. s is the action's position.
func compileForwarding(s compile.Scope, cfg *routev3.Route, match *Match, in inherited) *Forwarding {
	action := cfg.GetRoute()
	if action.GetRetryPolicy() != nil {
		in.retry = compileRetryPolicy(s.Field("retry_policy"), action.GetRetryPolicy())
	}
	if prefix := action.GetPrefixRewrite(); prefix != "" && prefix[0] != '/' {
		s.Field("prefix_rewrite").Failf(`start it with "/"`, "%q cannot begin a path", prefix)
	}
	return &Forwarding{
		ClusterNotFoundStatus:  clusterNotFoundStatus(action.GetClusterNotFoundResponseCode()),
		HighPriority:           action.GetPriority() == corev3.RoutingPriority_HIGH,
		AutoHostRewrite:        action.GetAutoHostRewrite().GetValue(),
		Retry:                  in.retry,
		AttemptCountInRequest:  in.host.GetIncludeRequestAttemptCount(),
		AttemptCountInResponse: in.host.GetIncludeAttemptCountInResponse(),
		TimeoutRetryHeader:     in.host.GetIncludeIsTimeoutRetryHeader(),
		requestEdits:           in.requestEdits,
		rewriteHost:            compileHostRewrite(s, action),
		rewritePath:            compileRoutePathRewrite(s, cfg, match),
		appendForwardedHost:    action.GetAppendXForwardedHost(),
		upgrades:               compileUpgrades(s.Field("upgrade_configs"), action.GetUpgradeConfigs()),
		termination:            compileTermination(s.Field("upgrade_configs"), action.GetUpgradeConfigs()),
		limits:                 compileTimeLimits(action, in.retry),
		bufferLimit:            in.bufferLimit,
		Mirrors:                in.mirrors,
		Redirects:              compileRedirectPolicy(s, action),
		Hedged:                 cmp.Or(action.GetHedgePolicy(), in.host.GetHedgePolicy()).GetHedgeOnPerTryTimeout(),
		CORS:                   compileCORS(s, action.GetCors(), in.cors),
		hashPolicies:           hashpolicy.Compile(s.Field("hash_policy"), action.GetHashPolicy()),
		subset:                 Subset(nil, action.GetMetadataMatch()),
		rateLimits:             ratelimit.CompileRules(s.Field("rate_limits"), action.GetRateLimits()),
		includeHostLimits:      action.GetIncludeVhRateLimits().GetValue(),
	}
}

func clusterNotFoundStatus(code routev3.RouteAction_ClusterNotFoundResponseCode) int {
	switch code {
	case routev3.RouteAction_NOT_FOUND:
		return 404
	case routev3.RouteAction_INTERNAL_SERVER_ERROR:
		return 500
	}
	return 503
}

func compileUpgrades(s compile.Scope, list []*routev3.RouteAction_UpgradeConfig) map[string]bool {
	if len(list) == 0 {
		return nil
	}
	upgrades := make(map[string]bool, len(list))
	for i, cfg := range list {
		kind := matcher.LowerASCII(cfg.GetUpgradeType())
		if _, listed := upgrades[kind]; listed {
			s.Index(i).Field("upgrade_type").Failf("keep one of them", "upgrade %q is listed twice", kind)
		}
		upgrades[kind] = compile.Bool(cfg.GetEnabled(), true)
	}
	return upgrades
}

// optional is a setting for which zero and unset differ.
type optional[T any] struct {
	value T
	set   bool
}

func (o optional[T]) get() (T, bool) { return o.value, o.set }
