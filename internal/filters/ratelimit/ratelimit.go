// Package ratelimit is the HTTP filters that limit requests, with buckets of their own or by
// asking a rate limit service, and the network filter that asks one about connections.
package ratelimit

import (
	"math"
	"strconv"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/grpc/codes"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

const limitedStatus = 429

var headerAdvice = headeredit.Advice{Reserved: "remove it", Framing: "remove it"}

// refusal is how a filter answers a request that is over its limit.
type refusal struct {
	status, grpcStatus int
	headers            headeredit.Edits
	tellsWhenToRetry   bool
}

type refusalConfig interface {
	GetRateLimitedAsResourceExhausted() bool
	GetResponseHeadersToAdd() []*corev3.HeaderValueOption
	GetEnableRetryAfterHeader() bool
}

func compileRefusal(s compile.Scope, status *typev3.HttpStatus, cfg refusalConfig) *refusal {
	r := &refusal{status: int(status.GetCode())}
	if r.status < 400 {
		r.status = limitedStatus
	}
	if r.grpcStatus = message.GRPCStatusFor(r.status); cfg.GetRateLimitedAsResourceExhausted() {
		r.grpcStatus = int(codes.ResourceExhausted)
	}
	r.headers.Add(s.Field("response_headers_to_add"), cfg.GetResponseHeadersToAdd(), headerAdvice)
	r.tellsWhenToRetry = cfg.GetEnableRetryAfterHeader() && r.status == limitedStatus
	return r
}

func (r *refusal) reply(req *message.Request, body, details string) *message.Response {
	req.Info.Flags |= message.RateLimited
	return message.LocalReplyWithGRPCStatus(req, r.status, r.grpcStatus, body, details)
}

// finish adds the configured headers. wait is negative if nothing is known of it.
func (r *refusal) finish(req *message.Request, resp *message.Response, wait time.Duration) {
	r.headers.Apply(&resp.Header, format.Input{Request: req, Response: resp, Info: req.Info})
	if r.tellsWhenToRetry && wait >= 0 && !resp.Header.Has("retry-after") {
		resp.Header.Add("retry-after", strconv.FormatUint(max(1, wholeSeconds(wait)), 10))
	}
}

func wholeSeconds(d time.Duration) uint64 { return uint64(max(0, math.Ceil(d.Seconds()))) }

func showQuota(header *message.Header, limit string, remaining uint64, reset time.Duration) {
	header.Add("x-ratelimit-limit", limit)
	header.Add("x-ratelimit-remaining", strconv.FormatUint(remaining, 10))
	header.Add("x-ratelimit-reset", strconv.FormatUint(wholeSeconds(reset), 10))
}
