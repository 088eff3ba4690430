package ratelimit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	configv3 "github.com/envoyproxy/go-control-plane/envoy/config/ratelimit/v3"
	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/callout"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/ratelimit"
)

const defaultTimeout = 20 * time.Millisecond

// service is a client of a rate limit service.
type service struct {
	server *callout.GRPC
	// timeout is zero if there is none.
	timeout time.Duration
}

type serviceConfig interface {
	GetRateLimitService() *configv3.RateLimitServiceConfig
	GetTimeout() *durationpb.Duration
}

func compileService(ctx extension.Context, cfg serviceConfig) service {
	return service{
		server:  callout.CompileGRPC(ctx.Field("rate_limit_service").Field("grpc_service"), cfg.GetRateLimitService().GetGrpcService()),
		timeout: compile.Duration(cfg.GetTimeout(), defaultTimeout),
	}
}

var errNoVerdict = errors.New("the rate limit service gave no overall_code")

func (s service) ask(ctx context.Context, question *rlsv3.RateLimitRequest) (*rlsv3.RateLimitResponse, error) {
	ctx, cancel := callout.Within(ctx, s.timeout)
	defer cancel()
	answer, err := rlsv3.NewRateLimitServiceClient(s.server).ShouldRateLimit(ctx, question)
	if err == nil && answer.GetOverallCode() == rlsv3.RateLimitResponse_UNKNOWN {
		return nil, errNoVerdict
	}
	return answer, err
}

func isOver(answer *rlsv3.RateLimitResponse) bool {
	return answer.GetOverallCode() == rlsv3.RateLimitResponse_OVER_LIMIT
}

// addHeaders leaves out what could not be sent as a header.
func addHeaders(header *message.Header, fields []*corev3.HeaderValue) {
	for _, field := range fields {
		name, value := strings.ToLower(field.GetKey()), headeredit.TrimSpace(cmp.Or(field.GetValue(), string(field.GetRawValue())))
		if httpguts.ValidHeaderFieldName(name) && httpguts.ValidHeaderFieldValue(value) && !header.IsCredential(name) {
			header.Add(name, value)
		}
	}
}

var unitSeconds = map[rlsv3.RateLimitResponse_RateLimit_Unit]uint64{
	rlsv3.RateLimitResponse_RateLimit_SECOND: 1,
	rlsv3.RateLimitResponse_RateLimit_MINUTE: 60,
	rlsv3.RateLimitResponse_RateLimit_HOUR:   60 * 60,
	rlsv3.RateLimitResponse_RateLimit_DAY:    24 * 60 * 60,
	rlsv3.RateLimitResponse_RateLimit_WEEK:   7 * 24 * 60 * 60,
	rlsv3.RateLimitResponse_RateLimit_MONTH:  30 * 24 * 60 * 60,
	rlsv3.RateLimitResponse_RateLimit_YEAR:   365 * 24 * 60 * 60,
}

// showQuotas lists every window, after the one that is nearest to its limit.
func showQuotas(header *message.Header, statuses []*rlsv3.RateLimitResponse_DescriptorStatus, asked []ratelimit.Descriptor, byDefault bool) {
	var nearest *rlsv3.RateLimitResponse_DescriptorStatus
	var policy strings.Builder
	for i, status := range statuses[:min(len(statuses), len(asked))] {
		limit := status.GetCurrentLimit()
		if limit == nil || !asked[i].ShowsQuota(byDefault) {
			continue
		}
		if nearest == nil || status.GetLimitRemaining() < nearest.GetLimitRemaining() {
			nearest = status
		}
		if window := unitSeconds[limit.GetUnit()] * uint64(compile.Uint32(limit.GetUnitMultiplier(), 1)); window > 0 {
			fmt.Fprintf(&policy, ", %d;w=%d", limit.GetRequestsPerUnit(), window)
			if limit.GetName() != "" {
				fmt.Fprintf(&policy, ";name=%+q", limit.GetName())
			}
		}
	}
	if nearest != nil {
		limit := fmt.Sprint(nearest.GetCurrentLimit().GetRequestsPerUnit()) + policy.String()
		showQuota(header, limit, uint64(nearest.GetLimitRemaining()), nearest.GetDurationUntilReset().AsDuration())
	}
}

// longestWait is negative if no descriptor is over its limit.
func longestWait(answer *rlsv3.RateLimitResponse) time.Duration {
	wait := time.Duration(-1)
	for _, status := range answer.GetStatuses() {
		if status.GetCode() == rlsv3.RateLimitResponse_OVER_LIMIT {
			wait = max(wait, status.GetDurationUntilReset().AsDuration())
		}
	}
	return wait
}
