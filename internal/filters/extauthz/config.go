package extauthz

import (
	"log/slog"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_authz/v3"

	"github.com/sendling/sendling/internal/callout"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/mutation"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

type httpFilter struct {
	name string
	log  *slog.Logger
	settings
	disclosure

	// enabled, enabledBy and deniesIfDisabled are nil unless they are configured.
	enabled          *runtimekeys.FractionValue
	enabledBy        matcher.Metadata
	deniesIfDisabled func() bool

	failOpen, marksFailure, shadow bool
	statusOnError                  int
	maxDeniedBody                  int

	rules                                         mutation.Rules
	validatesQuery, limitsResponse, takesMetadata bool
	reroutes                                      bool
	// rerouteHeaders is nil if a change to any header has the request routed again.
	rerouteHeaders []string

	clusters       extension.Clusters
	chargesCluster bool

	ok, denied, failed, invalid, failedOpen event
	disabled, ignoredMetadata               *stats.Counter
}

// disclosure says what a server is told of a request.
type disclosure struct {
	peers                       peers
	forwarding                  callout.Forwarding
	rawHeaders                  bool
	namespaces, routeNamespaces []string
}

// event is counted for the filter, and for the cluster that the request was routed to.
type event struct {
	counter   *stats.Counter
	inCluster extension.RouterEvent
}

func compileHTTPFilter(ctx extension.Context, cfg *httpv3.ExtAuthz) message.Filter {
	s := ctx.Scope
	f := &httpFilter{
		name:     ctx.FilterName,
		log:      ctx.Log().With("component", "ext_authz"),
		settings: settings{server: compileServer(ctx, cfg), buffer: cfg.GetWithRequestBody()},
		disclosure: disclosure{
			peers: compilePeers(ctx.Node, cfg),
			forwarding: callout.Forwarding{
				Allowed:    matcher.CompileStrings(s.Field("allowed_headers"), cfg.GetAllowedHeaders()),
				Disallowed: matcher.CompileStrings(s.Field("disallowed_headers"), cfg.GetDisallowedHeaders()),
			},
			rawHeaders:      cfg.GetEncodeRawHeaders(),
			namespaces:      cfg.GetMetadataContextNamespaces(),
			routeNamespaces: cfg.GetRouteMetadataContextNamespaces(),
		},
		failOpen:       cfg.GetFailureModeAllow(),
		marksFailure:   cfg.GetFailureModeAllowHeaderAdd(),
		shadow:         cfg.GetShadowMode(),
		statusOnError:  callout.StatusOnError(s, cfg.GetStatusOnError(), 403),
		maxDeniedBody:  int(cfg.GetMaxDeniedResponseBodyBytes()),
		rules:          mutation.Unrestricted(),
		validatesQuery: cfg.GetValidateMutations(),
		limitsResponse: cfg.GetEnforceResponseHeaderLimits(),
		takesMetadata:  compile.Bool(cfg.GetEnableDynamicMetadataIngestion(), true),
		reroutes:       cfg.GetClearRouteCache(),
		clusters:       ctx.Clusters,
		chargesCluster: compile.Bool(cfg.GetChargeClusterResponseStats(), true),
	}
	if f.server == nil {
		ctx.Fail("no server is given", "set grpc_service or http_service")
	}
	if cfg.GetAllowedHeaders() != nil && cfg.GetHttpService().GetAuthorizationRequest().GetAllowedHeaders() != nil {
		s.Field("allowed_headers").Fail("http_service.authorization_request has allowed_headers too", "keep this one alone")
	}
	if rules := cfg.GetDecoderHeaderMutationRules(); rules != nil {
		f.rules = mutation.CompileRules(s.Field("decoder_header_mutation_rules"), rules)
	}
	for _, name := range cfg.GetClearRouteCacheHeaders() {
		f.rerouteHeaders = append(f.rerouteHeaders, routingName(name))
	}
	f.compileSwitches(s, cfg)
	f.compileStats(ctx.Stats, cfg.GetStatPrefix())
	return f
}

func (f *httpFilter) compileSwitches(s compile.Scope, cfg *httpv3.ExtAuthz) {
	if share := cfg.GetFilterEnabled(); share != nil {
		f.enabled = new(runtimekeys.Fraction(s, share))
	}
	if by := cfg.GetFilterEnabledMetadata(); by != nil {
		f.enabledBy = matcher.CompileMetadata(s.Field("filter_enabled_metadata"), by)
	}
	if flag := cfg.GetDenyAtDisable(); flag != nil {
		f.deniesIfDisabled = runtimekeys.Flag(s, flag).Load
	}
}

func (f *httpFilter) compileStats(scope stats.Scope, prefix string) {
	scope, inCluster := scope.Sub("ext_authz"), "ext_authz."
	if prefix = strings.TrimSuffix(prefix, "."); prefix != "" {
		scope, inCluster = scope.Labelled("envoy_ext_authz_prefix", prefix), inCluster+prefix+"."
	}
	named := func(name string) event { return event{scope.Counter(name), extension.RouterEvent(inCluster + name)} }
	f.ok, f.denied, f.failed = named("ok"), named("denied"), named("error")
	f.invalid, f.failedOpen = named("invalid"), named("failure_mode_allowed")
	f.disabled, f.ignoredMetadata = scope.Counter("disabled"), scope.Counter("ignored_dynamic_metadata")
}

type serverConfig interface {
	GetGrpcService() *corev3.GrpcService
	GetHttpService() *httpv3.HttpService
}

// compileServer returns nil if cfg names none.
func compileServer(ctx extension.Context, cfg serverConfig) server {
	switch {
	case cfg.GetGrpcService() != nil:
		return compileGRPCServer(ctx.Field("grpc_service"), cfg.GetGrpcService())
	case cfg.GetHttpService() != nil:
		return compileHTTPServer(ctx.Field("http_service"), cfg.GetHttpService())
	}
	return nil
}
