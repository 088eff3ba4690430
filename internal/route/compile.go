package route

import (
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/cors"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/ratelimit"
	"github.com/sendling/sendling/internal/telemetry/tracing"
)

const defaultMaxDirectResponseBody = 4096

// Options are what depends on where a route configuration came from.
type Options struct {
	// ValidateClusters applies if the configuration does not set validate_clusters.
	ValidateClusters bool
	// CallerFollowsVHDS says that the caller acts on vhds, which is refused otherwise.
	CallerFollowsVHDS bool
}

// Compile compiles the route configuration at ctx.
func Compile(ctx extension.Context, cfg *routev3.RouteConfiguration, opts Options) *Table {
	t := &Table{ignorePort: cfg.GetIgnorePortInHostMatching(), settings: settings{
		validateClusters: compile.Bool(cfg.GetValidateClusters(), opts.ValidateClusters),
		mostSpecificWins: cfg.GetMostSpecificHeaderMutationsWins(),
		maxBody:          compile.Uint32(cfg.GetMaxDirectResponseBodySizeBytes(), defaultMaxDirectResponseBody),
		matchOptions:     matchOptions{ignorePathParameters: cfg.GetIgnorePathParametersInPathMatching(), dice: newDice()},
		mirrorDice:       newDice(),
		plugins:          cfg.GetClusterSpecifierPlugins(),
	}}
	if cfg.GetVhds() != nil && !opts.CallerFollowsVHDS {
		ctx.Field("vhds").Fail("only a route configuration that comes from RDS can discover virtual hosts",
			"deliver it through rds, or list the hosts in virtual_hosts")
	}
	for i, name := range cfg.GetInternalOnlyHeaders() {
		t.internalOnly = append(t.internalOnly, compile.HeaderName(ctx.Scope.Field("internal_only_headers").Index(i), name))
	}
	if name := matcher.LowerASCII(cfg.GetVhostHeader()); name != "" && name != "host" && name != ":authority" {
		t.hostHeader = compile.HeaderName(ctx.Scope.Field("vhost_header"), name)
	}
	c := newCompiler(t.settings)
	t.top = c.descend(ctx, cfg, inherited{retry: compileRetryPolicy(ctx.Scope, nil)})
	t.top.mirrors = c.mirrors(ctx, cfg.GetRequestMirrorPolicies(), nil)
	for i, hostConfig := range cfg.GetVirtualHosts() {
		at := ctx.Field("virtual_hosts").Index(i)
		host := c.virtualHost(at, hostConfig, t.top)
		for j, domain := range hostConfig.GetDomains() {
			if !t.hosts.add(domain, host) {
				at.Field("domains").Index(j).Failf("list each domain once in a route configuration", "domain %q is already taken", domain)
			}
		}
	}
	return t
}

// settings are the fields of a route configuration that bear on how its routes compile.
type settings struct {
	validateClusters bool
	mostSpecificWins bool
	maxBody          uint32
	matchOptions     matchOptions
	// mirrorDice are apart from those that pick the route, so that a share is one of that route's requests.
	mirrorDice dice
	plugins    []*routev3.ClusterSpecifierPlugin
}

type compiler struct {
	settings
	// strayNames are the keys of typed_per_filter_config that name no filter. Each earns one warning.
	strayNames map[string]bool
}

func newCompiler(s settings) *compiler {
	return &compiler{settings: s, strayNames: make(map[string]bool)}
}

// inherited is what the levels compiled so far hand down to a route.
type inherited struct {
	requestEdits, responseEdits headerEdits
	filters                     filterSettings
	retry                       *RetryPolicy
	bufferLimit                 optional[uint64]
	host                        *routev3.VirtualHost
	facts                       *hostFacts
	mirrors                     []*Mirror
	cors                        *cors.Policy
}

// level is a route configuration, a virtual host, a route or a weighted cluster.
type level interface {
	GetRequestHeadersToAdd() []*corev3.HeaderValueOption
	GetRequestHeadersToRemove() []string
	GetResponseHeadersToAdd() []*corev3.HeaderValueOption
	GetResponseHeadersToRemove() []string
	GetTypedPerFilterConfig() map[string]*anypb.Any
}

func compileLevelEdits(s compile.Scope, cfg level) (request, response headerEdits) {
	return compileEdits(s, "request", cfg.GetRequestHeadersToAdd(), cfg.GetRequestHeadersToRemove()),
		compileEdits(s, "response", cfg.GetResponseHeadersToAdd(), cfg.GetResponseHeadersToRemove())
}

// descend adds a level's header edits and filter settings to those above it.
func (c *compiler) descend(ctx extension.Context, cfg level, in inherited) inherited {
	request, response := compileLevelEdits(ctx.Scope, cfg)
	in.requestEdits, in.responseEdits = c.order(in.requestEdits, request), c.order(in.responseEdits, response)
	in.filters = c.filterSettings(ctx.Field("typed_per_filter_config"), cfg.GetTypedPerFilterConfig(), in.filters)
	return in
}

// order puts last the level that is to win.
func (c *compiler) order(outer, inner headerEdits) headerEdits {
	switch {
	case len(inner) == 0:
		return outer
	case c.mostSpecificWins:
		return slices.Concat(outer, inner)
	}
	return slices.Concat(inner, outer)
}

func (c *compiler) virtualHost(ctx extension.Context, cfg *routev3.VirtualHost, in inherited) *virtualHost {
	in = c.descend(ctx, cfg, in)
	in.host, in.bufferLimit = cfg, bufferLimit(cfg, in.bufferLimit)
	in.facts = &hostFacts{
		name:            cfg.GetName(),
		metadata:        cfg.GetMetadata().GetFilterMetadata(),
		rateLimits:      ratelimit.CompileRules(ctx.Scope.Field("rate_limits"), cfg.GetRateLimits()),
		virtualClusters: compileVirtualClusters(ctx, cfg),
	}
	in.mirrors, in.cors = c.mirrors(ctx, cfg.GetRequestMirrorPolicies(), in.mirrors), compileCORS(ctx.Scope, cfg.GetCors(), nil)
	if cfg.GetRetryPolicy() != nil {
		in.retry = compileRetryPolicy(ctx.Scope.Field("retry_policy"), cfg.GetRetryPolicy())
	}
	host := &virtualHost{internalPlaintext: cfg.GetRequireTls() == routev3.VirtualHost_EXTERNAL_ONLY}
	if cfg.GetRequireTls() != routev3.VirtualHost_NONE {
		host.tlsRedirect = &Entry{
			host:  in.facts,
			reply: &Reply{status: 301, redirect: true, location: location{scheme: "https"}},
		}
	}
	host.rules, host.tree = c.rules(ctx, cfg.GetRoutes(), in), c.ruleTree(ctx, cfg, in)
	return host
}

func (c *compiler) rules(ctx extension.Context, routes []*routev3.Route, in inherited) *ruleIndex {
	ctx = ctx.Field("routes")
	rules, found := make([]rule, len(routes)), make([]clues, len(routes))
	for i, route := range routes {
		rules[i] = c.rule(ctx.Index(i), route, in)
		found[i] = findClues(route.GetMatch(), rules[i].match)
	}
	return newRuleIndex(rules, found)
}

func (c *compiler) rule(ctx extension.Context, cfg *routev3.Route, in inherited) rule {
	in = c.descend(ctx, cfg, in)
	in.bufferLimit = bufferLimit(cfg, in.bufferLimit)
	entry := &Entry{
		name:          cfg.GetName(),
		host:          in.facts,
		metadata:      cfg.GetMetadata().GetFilterMetadata(),
		tracing:       tracing.CompileRoute(ctx.Scope, cfg.GetTracing(), cfg.GetDecorator()),
		filters:       in.filters,
		responseEdits: in.responseEdits,
	}
	r := rule{match: compileMatch(ctx.Scope.Field("match"), cfg.GetMatch(), c.matchOptions), entry: entry}
	switch action := cfg.GetAction().(type) {
	case *routev3.Route_Redirect:
		entry.reply = compileRedirect(ctx.Scope.Field("redirect"), action.Redirect, cfg.GetMatch())
	case *routev3.Route_DirectResponse:
		entry.reply = compileDirectResponse(ctx.Scope.Field("direct_response"), action.DirectResponse, c.maxBody)
	case *routev3.Route_Route:
		at := ctx.Field("route")
		if prefix := cfg.GetStatPrefix(); prefix != "" {
			entry.meter = newMeter(ctx, in.facts.name, "route", "envoy_route", prefix)
		}
		in.mirrors = c.mirrors(at, action.Route.GetRequestMirrorPolicies(), in.mirrors)
		entry.forwarding = compileForwarding(at.Scope, cfg, r.match, in)
		switch specifier := action.Route.GetClusterSpecifier().(type) {
		case *routev3.RouteAction_WeightedClusters:
			r.entry, r.choose = nil, c.weighted(at.Field("weighted_clusters"), specifier.WeightedClusters, entry).pick
		case *routev3.RouteAction_ClusterSpecifierPlugin, *routev3.RouteAction_InlineClusterSpecifierPlugin:
			r.entry, r.choose = nil, c.specifiedEntries(at, action.Route, entry)
		default:
			c.setCluster(at.Field("cluster"), entry.forwarding, action.Route.GetCluster(), action.Route.GetClusterHeader())
		}
	}
	return r
}

// setCluster is given the position of the cluster's name.
func (c *compiler) setCluster(ctx extension.Context, f *Forwarding, name, header string) {
	f.cluster, f.clusterHeader = name, matcher.LowerASCII(header)
	if name != "" && c.validateClusters {
		ctx.Clusters.Require(ctx.Scope, name)
	}
}

// compileCORS compiles the older cors field of the level at s, over the policy of the level above.
func compileCORS(s compile.Scope, cfg *routev3.CorsPolicy, outer *cors.Policy) *cors.Policy {
	if cfg == nil {
		return outer
	}
	policy := cors.Compile(s.Field("cors"), cfg)
	if outer != nil {
		policy.Inherit(outer)
	}
	return policy
}

// bufferLimiter is a virtual host or a route.
type bufferLimiter interface {
	GetRequestBodyBufferLimit() *wrapperspb.UInt64Value
	GetPerRequestBufferLimitBytes() *wrapperspb.UInt32Value
}

func bufferLimit(cfg bufferLimiter, outer optional[uint64]) optional[uint64] {
	if limit := cfg.GetRequestBodyBufferLimit(); limit != nil {
		return optional[uint64]{limit.GetValue(), true}
	}
	if limit := cfg.GetPerRequestBufferLimitBytes(); limit != nil {
		return optional[uint64]{uint64(limit.GetValue()), true}
	}
	return outer
}
