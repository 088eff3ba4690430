// Package manager is the HTTP connection manager: it picks a codec for each connection,
// and takes each request through header clean-up, route matching and the filter chain.
package manager

import (
	"log/slog"
	"strings"
	"time"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/protocol"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/activity"
	"github.com/sendling/sendling/internal/telemetry/tracing"
)

// Manager is a compiled HttpConnectionManager, and a terminal network filter.
type Manager struct {
	codecType hcmv3.HttpConnectionManager_CodecType
	options   codec.Options

	requestTimeout    time.Duration
	maxStreamDuration time.Duration
	proxyContinue     bool
	// timesRequests is true if a log shows %REQUEST_DURATION%.
	timesRequests bool

	target   targetRules
	inbound  requestRules
	outbound responseRules

	// Each of these is nil unless it is configured.
	localReplies *localReplyRules
	proxyStatus  *proxyStatus
	progress     *progressLog
	tracing      *tracing.Config

	routes   extension.RouteSource
	chain    message.Handler
	upgrades map[string]upgrade
	witness  extension.Witness
	shedding *shedding

	accessLogs accesslog.Loggers
	activity   *activity.Log
	stats      managerStats
	log        *slog.Logger
}

// upgrade is the configuration for one upgrade type.
type upgrade struct {
	enabled bool
	chain   message.Handler
}

// Compile builds a Manager. ctx.Stats is the listener's scope.
func Compile(ctx extension.Context, cfg *hcmv3.HttpConnectionManager) *Manager {
	common, logsRequestDuration := cfg.GetCommonHttpProtocolOptions(), ctx.LogSinks.WatchRequestDuration()
	m := &Manager{
		codecType:         cfg.GetCodecType(),
		options:           compileOptions(ctx.Scope, cfg),
		requestTimeout:    compile.Duration(cfg.GetRequestTimeout(), 0),
		maxStreamDuration: compile.Duration(common.GetMaxStreamDuration(), 0),
		proxyContinue:     cfg.GetProxy_100Continue(),
		target:            compileTargetRules(ctx.Scope, cfg),
		localReplies:      compileLocalReplyRules(ctx.Field("local_reply_config"), cfg.GetLocalReplyConfig()),
		proxyStatus:       compileProxyStatus(ctx.Scope, cfg, ctx.Node),
		outbound:          compileResponseRules(cfg),
		accessLogs:        ctx.LogSinks.Compile(ctx.Scope.Field("access_log"), cfg.GetAccessLog()),
		log:               ctx.Log().With("component", "http"),
	}
	listenerStats := ctx.HoldStats(statsScope(ctx.Stats, cfg.GetStatPrefix()))
	ctx.Stats = ctx.HoldStats(statsScope(ctx.RootStats, cfg.GetStatPrefix()))
	m.options.Panics = ctx.Panics
	m.stats = newManagerStats(ctx.Stats, listenerStats)
	m.shedding = compileShedding(ctx, cfg)
	m.inbound = compileRequestRules(ctx, cfg)
	m.progress = compileProgressLog(ctx.Scope, cfg, m.accessLogs)
	m.tracing = ctx.Tracers.Compile(ctx.Scope.Field("tracing"), cfg.GetTracing(), tracing.Site{Stats: ctx.Stats, Outbound: ctx.Outbound, ID: m.inbound.id.use})
	m.compileHTTP3(ctx, cfg)
	m.activity = ctx.Activity
	ctx.OnRelease(m.activity.Follow(m.stats.requests.total, m.stats.statuses))

	filters := ctx.Field("http_filters")
	filters.Witness = &m.witness
	m.chain = ctx.Registry.CompileHTTPChain(filters, cfg.GetHttpFilters())
	m.upgrades = compileUpgrades(ctx.Field("upgrade_configs"), cfg.GetUpgradeConfigs(), m.chain)
	m.routes = compileRoutes(ctx, cfg)
	m.timesRequests = logsRequestDuration()
	return m
}

func compileRoutes(ctx extension.Context, cfg *hcmv3.HttpConnectionManager) extension.RouteSource {
	switch {
	case cfg.GetRds() != nil:
		return ctx.Discovered.Routes(ctx.Field("rds"), cfg.GetRds())
	case cfg.GetScopedRoutes() != nil:
		return ctx.Discovered.ScopedRoutes(ctx.Field("scoped_routes"), cfg.GetScopedRoutes())
	}
	table := route.Compile(ctx.Field("route_config"), cfg.GetRouteConfig(), route.Options{ValidateClusters: true})
	return ctx.LiveRoutes.Share(ctx.Scope, cfg.GetRouteConfig().GetName(), table, new(route.Table))
}

func compileOptions(s compile.Scope, cfg *hcmv3.HttpConnectionManager) codec.Options {
	common := cfg.GetCommonHttpProtocolOptions()
	if common.GetMaxResponseHeadersKb() != nil {
		s.Field("common_http_protocol_options").Field("max_response_headers_kb").Fail(
			"it applies only to upstreams' responses", "move it to the cluster's common_http_protocol_options")
	}
	opts := protocol.Compile(s, common, cfg.GetHttpProtocolOptions(), cfg.GetHttp2ProtocolOptions())
	if kb := cfg.GetMaxRequestHeadersKb(); kb != nil {
		opts.MaxRequestHeaderBytes = int(kb.GetValue()) << 10
	}
	opts.RequestHeadersTimeout = compile.Duration(cfg.GetRequestHeadersTimeout(), 0)
	// request_timeout covers the headers too, and only the codec sees them arrive.
	if whole := compile.Duration(cfg.GetRequestTimeout(), 0); whole > 0 && (opts.RequestHeadersTimeout == 0 || whole < opts.RequestHeadersTimeout) {
		opts.RequestHeadersTimeout = whole
	}
	opts.StreamIdleTimeout = compile.Duration(cfg.GetStreamIdleTimeout(), opts.StreamIdleTimeout)
	opts.DrainTimeout = compile.Duration(cfg.GetDrainTimeout(), opts.DrainTimeout)
	opts.DelayedClose = compile.Duration(cfg.GetDelayedCloseTimeout(), opts.DelayedClose)
	return opts
}

func compileUpgrades(ctx extension.Context, list []*hcmv3.HttpConnectionManager_UpgradeConfig, defaultChain message.Handler) map[string]upgrade {
	upgrades := make(map[string]upgrade, len(list))
	for i, cfg := range list {
		kind := strings.ToLower(cfg.GetUpgradeType())
		if _, repeated := upgrades[kind]; repeated {
			ctx.Index(i).Failf("keep one of them", "upgrade type %q is configured twice", cfg.GetUpgradeType())
		}
		chain := defaultChain
		if len(cfg.GetFilters()) > 0 {
			chain = ctx.Registry.CompileHTTPChain(ctx.Index(i).Field("filters"), cfg.GetFilters())
		}
		upgrades[kind] = upgrade{enabled: compile.Bool(cfg.GetEnabled(), true), chain: chain}
	}
	return upgrades
}
