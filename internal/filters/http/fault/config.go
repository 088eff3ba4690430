// Package fault is the filter that delays, refuses or slows requests on purpose.
package fault

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/common/fault/v3"
	faultv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/fault/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
)

// Extension registers the filter.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&faultv3.HTTPFault{},
				"delay", "abort", "upstream_cluster", "headers", "downstream_nodes", "max_active_faults", "response_rate_limit",
				"delay_percent_runtime", "abort_percent_runtime", "delay_duration_runtime", "abort_http_status_runtime",
				"max_active_faults_runtime", "response_rate_limit_percent_runtime", "abort_grpc_status_runtime", "filter_metadata").
				Harmless("faults are never counted by the client's cluster", "disable_downstream_cluster_stats"),
			support.Honour(&faultv3.FaultAbort{}, "http_status", "grpc_status", "header_abort", "percentage", "response_body"),
			support.Honour(&faultv3.FaultAbort_HeaderAbort{}),
			support.Honour(&commonv3.FaultDelay{}, "fixed_delay", "header_delay", "percentage"),
			support.Honour(&commonv3.FaultDelay_HeaderDelay{}),
			support.Honour(&commonv3.FaultRateLimit{}, "fixed_limit", "header_limit", "percentage"),
			support.Honour(&commonv3.FaultRateLimit_FixedLimit{}, "limit_kbps"),
			support.Honour(&commonv3.FaultRateLimit_HeaderLimit{}),
		},
		HTTPFilter: extension.NewFactory(func(ctx extension.Context, cfg *faultv3.HTTPFault) message.Filter {
			scope := ctx.Stats.Sub("fault")
			return &filter{
				name: ctx.FilterName, own: compileFaults(ctx.Scope, cfg),
				delays: scope.Counter("delays_injected"), aborts: scope.Counter("aborts_injected"), slowed: scope.Counter("response_rl_injected"),
				overflows: scope.Counter("faults_overflow"), active: scope.Gauge("active_faults"),
			}
		}),
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *faultv3.HTTPFault) message.FilterConfig {
			return compileFaults(ctx.Scope, cfg)
		}),
	}
}

// unset is a number that neither the configuration nor the runtime gives.
const unset = math.MaxUint64

type faults struct {
	cfg       *faultv3.HTTPFault
	headers   matcher.Headers
	maxActive runtimekeys.UintValue

	delayChance, abortChance, slowChance           chance
	delayMillis, httpStatus, grpcStatus, kibibytes amount
}

func (*faults) IsFilterConfig() {}

func compileFaults(s compile.Scope, cfg *faultv3.HTTPFault) *faults {
	delay, abort, slow := cfg.GetDelay(), cfg.GetAbort(), cfg.GetResponseRateLimit()
	key := func(stated, standard string) string { return cmp.Or(stated, "fault.http."+standard) }
	maxActive := uint64(unset)
	if cfg.GetMaxActiveFaults() != nil {
		maxActive = uint64(cfg.GetMaxActiveFaults().GetValue())
	}
	f := &faults{
		cfg:       cfg,
		headers:   matcher.CompileHeaders(s.Field("headers"), cfg.GetHeaders()),
		maxActive: runtimekeys.Uint(s, key(cfg.GetMaxActiveFaultsRuntime(), "max_active_faults"), maxActive),

		delayChance: newChance(s, delay.GetPercentage(), key(cfg.GetDelayPercentRuntime(), "delay.fixed_delay_percent")),
		abortChance: newChance(s, abort.GetPercentage(), key(cfg.GetAbortPercentRuntime(), "abort.abort_percent")),
		slowChance:  newChance(s, slow.GetPercentage(), key(cfg.GetResponseRateLimitPercentRuntime(), "rate_limit.response_percent")),
		delayMillis: newAmount(s, key(cfg.GetDelayDurationRuntime(), "delay.fixed_duration_ms")),
		httpStatus:  newAmount(s, key(cfg.GetAbortHttpStatusRuntime(), "abort.http_status")),
		grpcStatus:  newAmount(s, key(cfg.GetAbortGrpcStatusRuntime(), "abort.grpc_status")),
		kibibytes:   newAmount(s, ""),
	}
	switch {
	case delay.GetHeaderDelay() != nil:
		f.delayMillis.header, f.delayChance.header = "x-envoy-fault-delay-request", "x-envoy-fault-delay-request-percentage"
	case delay != nil:
		f.delayMillis.fixed = uint64(delay.GetFixedDelay().AsDuration().Milliseconds())
	}
	switch kind := abort.GetErrorType().(type) {
	case *faultv3.FaultAbort_HttpStatus:
		f.httpStatus.fixed = uint64(kind.HttpStatus)
	case *faultv3.FaultAbort_GrpcStatus:
		f.grpcStatus.fixed = uint64(kind.GrpcStatus)
	case *faultv3.FaultAbort_HeaderAbort_:
		f.httpStatus.header, f.grpcStatus.header = "x-envoy-fault-abort-request", "x-envoy-fault-abort-grpc-request"
		f.abortChance.header = "x-envoy-fault-abort-request-percentage"
	}
	switch {
	case slow.GetHeaderLimit() != nil:
		f.kibibytes.header, f.slowChance.header = "x-envoy-fault-throughput-response", "x-envoy-fault-throughput-response-percentage"
	case slow != nil:
		f.kibibytes.fixed = slow.GetFixedLimit().GetLimitKbps()
	}
	return f
}

func (f *faults) covers(req *message.Request) bool {
	if cluster := f.cfg.GetUpstreamCluster(); cluster != "" {
		if entry, routed := req.Info.Route.(*route.Entry); !routed || entry.ClusterName(req) != cluster {
			return false
		}
	}
	nodes := f.cfg.GetDownstreamNodes()
	return (len(nodes) == 0 || slices.Contains(nodes, req.Header.Get("x-envoy-downstream-service-node"))) && f.headers.MatchAll(req)
}

// chance is the share of requests that get a fault. A header, if one is named, can only lower it.
type chance struct {
	share       runtimekeys.FractionValue
	denominator uint64
	header      string
}

func newChance(s compile.Scope, percentage *typev3.FractionalPercent, key string) chance {
	return chance{
		share:       runtimekeys.Fraction(s, &corev3.RuntimeFractionalPercent{DefaultValue: percentage, RuntimeKey: key}),
		denominator: runtimekeys.Denominator(percentage),
	}
}

func (c chance) draw(req *message.Request) bool {
	const millionths = 1_000_000
	share := c.share.Load()
	if numerator, err := strconv.ParseUint(req.Header.Get(c.header), 10, 32); err == nil {
		share = min(share, runtimekeys.Share(numerator*(millionths/c.denominator)))
	}
	return share.Includes(rand.Uint64())
}

// amount is a fault's size. The runtime can change one that is given, and not give one.
type amount struct {
	fixed    uint64
	header   string
	override runtimekeys.UintValue
}

func newAmount(s compile.Scope, key string) amount {
	return amount{fixed: unset, override: runtimekeys.Uint(s, key, unset)}
}

func (a amount) of(req *message.Request) (n uint64, given bool) {
	n = a.fixed
	if asked, err := strconv.ParseUint(req.Header.Get(a.header), 10, 32); err == nil {
		n = asked
	}
	if override := a.override.Load(); n != unset && override != unset {
		n = override
	}
	return n, n != unset
}
