package extproc

import (
	"log/slog"
	"strings"
	"time"

	filterv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_proc/v3"

	"github.com/sendling/sendling/internal/callout"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/mutation"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	defaultMessageTimeout = 200 * time.Millisecond
	// A stream that we have closed is reset if the server has not ended it after this long.
	defaultCloseTimeout, defaultDeferredCloseTimeout = time.Second, 5 * time.Second
)

type filter struct {
	name     string
	upstream bool
	log      *slog.Logger
	panics   *panics.Reporter
	clusters extension.Clusters
	readers  *readers
	own      settings

	forwarding callout.Forwarding
	attributes [2][]attribute
	rules      mutation.Rules
	reroute    filterv3.ExternalProcessor_RouteCacheAction

	messageTimeout, maxMessageTimeout, closeTimeout time.Duration
	statusOnError                                   int

	allowsOverride bool
	// overrideModes is empty if any mode may be asked for.
	overrideModes []*filterv3.ProcessingMode

	observes, streamsEarly, ignoresReplies, keepsLength bool

	counters
}

type counters struct {
	started, closed, failed, failedOpen, httpFailed  *stats.Counter
	sent, received, spurious, timedOut, rejected     *stats.Counter
	extended, notExtended                            *stats.Counter
	rerouteIgnored, rerouteDisabled, rerouteUpstream *stats.Counter
}

func newCounters(scope stats.Scope, prefix string) counters {
	scope = scope.Sub("ext_proc")
	if prefix = strings.TrimSuffix(prefix, "."); prefix != "" {
		scope = scope.Sub(prefix)
	}
	return counters{
		started:         scope.Counter("streams_started"),
		closed:          scope.Counter("streams_closed"),
		failed:          scope.Counter("streams_failed"),
		failedOpen:      scope.Counter("failure_mode_allowed"),
		httpFailed:      scope.Counter("http_not_ok_resp_received"),
		sent:            scope.Counter("stream_msgs_sent"),
		received:        scope.Counter("stream_msgs_received"),
		spurious:        scope.Counter("spurious_msgs_received"),
		timedOut:        scope.Counter("message_timeouts"),
		rejected:        scope.Counter("rejected_header_mutations"),
		extended:        scope.Counter("override_message_timeout_received"),
		notExtended:     scope.Counter("override_message_timeout_ignored"),
		rerouteIgnored:  scope.Counter("clear_route_cache_ignored"),
		rerouteDisabled: scope.Counter("clear_route_cache_disabled"),
		rerouteUpstream: scope.Counter("clear_route_cache_upstream_ignored"),
	}
}

func compileFilter(ctx extension.Context, cfg *filterv3.ExternalProcessor, upstream bool, readers *readers) *filter {
	s, rules := ctx.Scope, cfg.GetForwardRules()
	f := &filter{
		name:     ctx.FilterName,
		upstream: upstream,
		log:      ctx.Log().With("component", "ext_proc"),
		panics:   ctx.Panics,
		clusters: ctx.Clusters,
		readers:  readers,
		own:      settings{mode: compileMode(s.Field("processing_mode"), cfg.GetProcessingMode()), failOpen: cfg.GetFailureModeAllow()},
		forwarding: callout.Forwarding{
			Allowed:    matcher.CompileStrings(s.Field("forward_rules").Field("allowed_headers"), rules.GetAllowedHeaders()),
			Disallowed: matcher.CompileStrings(s.Field("forward_rules").Field("disallowed_headers"), rules.GetDisallowedHeaders()),
		},
		attributes: [2][]attribute{
			ofRequest:  compileAttributes(ctx.Field("request_attributes"), cfg.GetRequestAttributes()),
			ofResponse: compileAttributes(ctx.Field("response_attributes"), cfg.GetResponseAttributes()),
		},
		rules:             mutation.CompileRules(s.Field("mutation_rules"), cfg.GetMutationRules()),
		reroute:           cfg.GetRouteCacheAction(),
		messageTimeout:    compile.Duration(cfg.GetMessageTimeout(), defaultMessageTimeout),
		maxMessageTimeout: cfg.GetMaxMessageTimeout().AsDuration(),
		closeTimeout:      defaultCloseTimeout,
		statusOnError:     callout.StatusOnError(s, cfg.GetStatusOnError(), 500),
		allowsOverride:    cfg.GetAllowModeOverride() && !cfg.GetSendBodyWithoutWaitingForHeaderResponse(),
		overrideModes:     cfg.GetAllowedOverrideModes(),
		observes:          cfg.GetObservabilityMode(),
		streamsEarly:      cfg.GetSendBodyWithoutWaitingForHeaderResponse(),
		ignoresReplies:    cfg.GetDisableImmediateResponse(),
		keepsLength:       cfg.GetAllowContentLengthHeader(),
		counters:          newCounters(ctx.Stats, cfg.GetStatPrefix()),
	}
	f.own.takeNamespaces(cfg.GetMetadataOptions())
	f.compileServer(ctx, cfg)
	if cfg.GetDisableClearRouteCache() {
		if f.reroute != filterv3.ExternalProcessor_DEFAULT {
			s.Field("disable_clear_route_cache").Fail("route_cache_action is set too", "keep route_cache_action alone")
		}
		f.reroute = filterv3.ExternalProcessor_RETAIN
	}
	if f.observes {
		f.closeTimeout = compile.Duration(cfg.GetDeferredCloseTimeout(), defaultDeferredCloseTimeout)
		if max(f.own.mode[ofRequest].body, f.own.mode[ofResponse].body) > streamed {
			s.Field("processing_mode").Warn("in observability_mode a body is sent only if its mode is STREAMED")
		}
	}
	return f
}

func (f *filter) compileServer(ctx extension.Context, cfg *filterv3.ExternalProcessor) {
	switch overGRPC, overHTTP := cfg.GetGrpcService(), cfg.GetHttpService(); {
	case (overGRPC == nil) == (overHTTP == nil):
		ctx.Fail("there must be exactly one server", "set either grpc_service or http_service")
	case overGRPC != nil:
		f.own.server = compileGRPCServer(ctx.Field("grpc_service"), overGRPC)
	default:
		f.own.server = compileHTTPServer(ctx.Field("http_service").Field("http_service"), overHTTP.GetHttpService())
		for _, s := range f.own.mode {
			if s.body != unsent || s.trailers {
				ctx.Field("processing_mode").Fail("an http_service is sent only headers", "send no body and no trailers, or use grpc_service")
				return
			}
		}
	}
}
