// Package admissioncontrol is the filter that refuses more requests the more of them fail.
package admissioncontrol

import (
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	admissionv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/admission_control/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/grpc/codes"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// The statuses that say nothing against the upstream.
var defaultGRPCSuccesses = []uint32{
	uint32(codes.OK), uint32(codes.Canceled), uint32(codes.Unknown), uint32(codes.InvalidArgument), uint32(codes.NotFound),
	uint32(codes.AlreadyExists), uint32(codes.Unauthenticated), uint32(codes.FailedPrecondition), uint32(codes.OutOfRange),
	uint32(codes.PermissionDenied), uint32(codes.Unimplemented),
}

// Extension registers the filter, for downstream and upstream chains.
func Extension() extension.Extension {
	factory := extension.NewFactory(compileFilter)
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&admissionv3.AdmissionControl{},
				"enabled", "success_criteria", "sampling_window", "aggression", "sr_threshold", "rps_threshold", "max_rejection_probability"),
			support.Honour(&admissionv3.AdmissionControl_SuccessCriteria{}, "http_criteria", "grpc_criteria"),
			support.Honour(&admissionv3.AdmissionControl_SuccessCriteria_HttpCriteria{}, "http_success_status"),
			support.Honour(&admissionv3.AdmissionControl_SuccessCriteria_GrpcCriteria{}, "grpc_success_status"),
		},
		HTTPFilter:         factory,
		UpstreamHTTPFilter: factory,
	}
}

type filter struct {
	enabled                          runtimekeys.BoolValue
	aggression, threshold, maxRefuse runtimekeys.FloatValue
	minRate                          runtimekeys.UintValue
	httpSuccesses                    []*typev3.Int32Range
	grpcSuccesses                    []uint32
	window                           *window

	rejected, succeeded, failed *stats.Counter
}

func compileFilter(ctx extension.Context, cfg *admissionv3.AdmissionControl) message.Filter {
	s, scope := ctx.Scope, ctx.Stats.Sub("admission_control")
	f := &filter{
		enabled:       runtimekeys.Flag(s, cfg.GetEnabled()),
		aggression:    runtimekeys.Float(s, cfg.GetAggression().GetRuntimeKey(), cfg.GetAggression().GetDefaultValue()),
		threshold:     percent(s, cfg.GetSrThreshold(), 95),
		maxRefuse:     percent(s, cfg.GetMaxRejectionProbability(), 80),
		minRate:       runtimekeys.Uint(s, cfg.GetRpsThreshold().GetRuntimeKey(), uint64(cfg.GetRpsThreshold().GetDefaultValue())),
		httpSuccesses: []*typev3.Int32Range{{Start: 100, End: 500}},
		grpcSuccesses: defaultGRPCSuccesses,
		window:        newWindow(compile.Duration(cfg.GetSamplingWindow(), 30*time.Second)),
		rejected:      scope.Counter("rq_rejected"), succeeded: scope.Counter("rq_success"), failed: scope.Counter("rq_failure"),
	}
	if cfg.GetSrThreshold() != nil && cfg.GetSrThreshold().GetDefaultValue().GetValue() < 1 {
		s.Field("sr_threshold").Fail("it is below 1%", "raise it")
	}
	if criteria := cfg.GetSuccessCriteria().GetHttpCriteria(); criteria != nil {
		f.httpSuccesses = criteria.GetHttpSuccessStatus()
	}
	for i, r := range f.httpSuccesses {
		if r.GetStart() < 100 || r.GetStart() > r.GetEnd() || r.GetEnd() > 600 {
			s.Field("success_criteria").Field("http_criteria").Field("http_success_status").Index(i).
				Fail("it is not a range of statuses", "give a start and an end from 100 to 600; the end is not included")
		}
	}
	if criteria := cfg.GetSuccessCriteria().GetGrpcCriteria(); criteria != nil {
		f.grpcSuccesses = criteria.GetGrpcSuccessStatus()
	}
	return f
}

func percent(s compile.Scope, cfg *corev3.RuntimePercent, fallback float64) runtimekeys.FloatValue {
	if cfg != nil {
		fallback = cfg.GetDefaultValue().GetValue()
	}
	return runtimekeys.Float(s, cfg.GetRuntimeKey(), fallback)
}

// RoundTrip refuses a share of requests, and notes how the others end.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	if !f.enabled.Load() || req.Info.HealthCheck {
		return next.RoundTrip(req)
	}
	if rand.Float64() < f.refusedShare() {
		f.rejected.Inc()
		return message.LocalReply(req, 503, "", "denied_by_admission_control"), nil
	}
	resp, err := next.RoundTrip(req)
	switch _, upstreamFailed := errors.AsType[*message.UpstreamError](err); {
	case upstreamFailed:
		f.record(false)
	case err != nil:
	case resp.Header.Has("grpc-status"):
		f.record(f.isGRPCSuccess(&resp.Header))
	case resp.Status == 200 && strings.HasPrefix(resp.Header.Get("content-type"), "application/grpc"):
		bodyedit.AfterExchange(resp, func(trailer *message.Header, _ bool) {
			if trailer != nil {
				f.record(f.isGRPCSuccess(trailer))
			}
		})
	default:
		status := int32(resp.Status)
		f.record(slices.ContainsFunc(f.httpSuccesses, func(r *typev3.Int32Range) bool { return r.GetStart() <= status && status < r.GetEnd() }))
	}
	return resp, err
}

func (f *filter) isGRPCSuccess(header *message.Header) bool {
	status, err := strconv.ParseUint(header.Get("grpc-status"), 10, 32)
	return err == nil && slices.Contains(f.grpcSuccesses, uint32(status))
}

func (f *filter) record(succeeded bool) {
	f.window.add(succeeded)
	if succeeded {
		f.succeeded.Inc()
	} else {
		f.failed.Inc()
	}
}

func (f *filter) refusedShare() float64 {
	sum := f.window.sum()
	if sum.requests/f.window.length.Seconds() < float64(f.minRate.Load()) {
		return 0
	}
	threshold := min(max(f.threshold.Load(), 1), 100) / 100
	excess := max(0, (sum.requests-sum.successes/threshold)/(sum.requests+1))
	return min(math.Pow(excess, 1/max(1, f.aggression.Load())), f.maxRefuse.Load()/100)
}
