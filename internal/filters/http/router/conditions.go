package router

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

// retriesResponse reports whether an upstream's response meets a retry condition.
func (p *plan) retriesResponse(resp *message.Response) bool {
	if resp.Header.Has("x-envoy-ratelimited") {
		return p.retryOn.Has(route.OnRateLimited)
	}
	if p.retryOn.Has(statusConditions(resp.Status) | grpcCondition(resp.Header.Get("grpc-status"))) {
		return true
	}
	if p.retryOn.Has(route.OnStatusCodes) && slices.Contains(p.policy.StatusCodes, uint32(resp.Status)) {
		return true
	}
	return p.retryOn.Has(route.OnHeaders) &&
		(p.policy.ResponseHeaders.MatchAny(resp) || slices.ContainsFunc(p.retryHeaders, resp.Header.Has))
}

func statusConditions(status int) route.RetryOn {
	switch {
	case status == 409:
		return route.OnRetriable4xx
	case status == 502, status == 503, status == 504:
		return route.On5xx | route.OnGatewayError
	case status/100 == 5:
		return route.On5xx
	}
	return 0
}

func grpcCondition(status string) route.RetryOn {
	switch status {
	case "1":
		return route.OnGRPCCancelled
	case "4":
		return route.OnGRPCDeadlineExceeded
	case "8":
		return route.OnGRPCResourceExhausted
	case "13":
		return route.OnGRPCInternal
	case "14":
		return route.OnGRPCUnavailable
	}
	return 0
}

// retriesFailure reports whether an attempt that got no response meets a retry condition.
func (p *plan) retriesFailure(err error, reachedUpstream bool) bool {
	met := route.On5xx | route.OnGatewayError | route.OnReset
	reset, ok := errors.AsType[*message.UpstreamError](err)
	if !ok {
		return errors.Is(err, message.PerTryTimeout) && p.retryOn.Has(met)
	}
	switch reset.Reason {
	case message.Overflow:
		return false
	case message.ConnectFailure, message.ConnectTimeout, message.LocalConnectFailure:
		met |= route.OnConnectFailure
	case message.RefusedStream:
		met |= route.OnRefusedStream
	}
	if !reachedUpstream {
		met |= route.OnResetBeforeRequest
	}
	return p.retryOn.Has(met)
}

// delay returns the wait before retry n. resp is what is being retried, or nil after a failure.
func (p *plan) delay(n int, resp *message.Response) time.Duration {
	if resp != nil {
		for _, header := range p.policy.ResetHeaders {
			if wait, ok := resetWait(header, resp, p.policy.MaxResetWait); ok && wait > 0 {
				// Up to half as long again, so that the clients of one limit do not all return at once.
				return wait + rand.N(wait/2)
			}
		}
	}
	return p.policy.BackOff.Delay(n)
}

func resetWait(header route.ResetHeader, resp *message.Response, limit time.Duration) (time.Duration, bool) {
	seconds, err := strconv.ParseInt(resp.Header.Get(header.Name), 10, 64)
	if err != nil || seconds < 0 {
		return 0, false
	}
	if header.UnixTime {
		seconds -= time.Now().Unix()
	}
	return time.Duration(seconds) * time.Second, seconds >= 0 && seconds <= int64(limit/time.Second)
}
