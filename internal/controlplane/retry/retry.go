// Package retry repeats the proxy's own requests, as a core RetryPolicy says.
package retry

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/replay"
)

// maxKept is how much of a body is kept for another attempt, unless its length is known.
const maxKept = 1 << 20

// condition is one word of retry_on. Either function may be nil.
type condition struct {
	response func(*message.Response) bool
	failure  func(*message.UpstreamError) bool
}

func parseCondition(word string) (c condition, known bool) {
	switch word {
	case "5xx":
		return condition{func(r *message.Response) bool { return r.Status/100 == 5 }, anyReset}, true
	case "gateway-error":
		return condition{statusIn(502, 503, 504), anyReset}, true
	case "retriable-4xx":
		return condition{response: statusIn(409)}, true
	case "envoy-ratelimited":
		return condition{response: func(r *message.Response) bool { return r.Header.Has("x-envoy-ratelimited") }}, true
	case "reset":
		return condition{failure: anyReset}, true
	case "reset-before-request":
		return condition{failure: func(e *message.UpstreamError) bool { return !e.Sent }}, true
	case "connect-failure":
		return condition{failure: reasonIn(message.ConnectFailure, message.ConnectTimeout, message.LocalConnectFailure)}, true
	case "refused-stream":
		return condition{failure: reasonIn(message.RefusedStream)}, true
	case "retriable-status-codes", "retriable-headers", "http3-post-connect-failure":
		// This kind of policy has no lists for them to go by.
		return condition{}, true
	}
	code, known := map[string]string{"cancelled": "1", "deadline-exceeded": "4", "resource-exhausted": "8", "internal": "13", "unavailable": "14"}[word]
	return condition{response: func(r *message.Response) bool { return r.Header.Get("grpc-status") == code }}, known
}

func anyReset(*message.UpstreamError) bool { return true }

func statusIn(statuses ...int) func(*message.Response) bool {
	return func(r *message.Response) bool { return slices.Contains(statuses, r.Status) }
}

func reasonIn(reasons ...message.ResetReason) func(*message.UpstreamError) bool {
	return func(e *message.UpstreamError) bool { return slices.Contains(reasons, e.Reason) }
}

// BackOff compiles the retry_back_off of cfg, which stands at s.
func BackOff(s compile.Scope, cfg *corev3.RetryPolicy, fallback backoff.Policy) backoff.Policy {
	strategy := cfg.GetRetryBackOff()
	if strategy == nil {
		return fallback
	}
	base := strategy.GetBaseInterval().AsDuration()
	policy := backoff.Policy{Base: base, Max: compile.Duration(strategy.GetMaxInterval(), 10*base)}
	if policy.Max < policy.Base {
		s.Field("retry_back_off").Field("max_interval").Fail("it is shorter than base_interval", "make it at least as long")
	}
	return policy
}

type retrier struct {
	next       message.Handler
	retries    int
	backOff    backoff.Policy
	conditions []condition
}

// Around returns next under the policy at s, which may be nil. defaultOn stands in for an empty retry_on.
func Around(s compile.Scope, cfg *corev3.RetryPolicy, defaultOn string, next message.Handler) message.Handler {
	if cfg == nil {
		return next
	}
	r := &retrier{
		next:    next,
		retries: int(compile.Uint32(cfg.GetNumRetries(), 1)),
		backOff: BackOff(s, cfg, backoff.Policy{Base: time.Second, Max: 10 * time.Second}),
	}
	on := cfg.GetRetryOn()
	if on == "" {
		on = defaultOn
	}
	for word := range strings.FieldsFuncSeq(on, func(r rune) bool { return r == ',' || r == ' ' }) {
		if c, known := parseCondition(word); known {
			r.conditions = append(r.conditions, c)
		} else {
			s.Field("retry_on").Warn(fmt.Sprintf("%q is not a retry condition, and is never met", word))
		}
	}
	if len(r.conditions) == 0 {
		s.Warn("retry_on names no condition, so nothing is retried")
		return next
	}
	return r
}

// RoundTrip retries until a response's headers meet no condition. A stream is therefore
// never repeated once its server has answered.
func (r *retrier) RoundTrip(req *message.Request) (*message.Response, error) {
	var recording *replay.Recording
	if req.Body != nil {
		recording = replay.Record(req.Body, max(maxKept, int(req.ContentLength)), func() {})
		defer recording.Stop()
	}
	for made := 1; ; made++ {
		attempt := req.Fork()
		if recording != nil {
			attempt.Body = recording.Replay()
		}
		resp, err := r.next.RoundTrip(attempt)
		if made > r.retries || !r.meets(resp, err) || (recording != nil && !recording.Rewind()) {
			// The caller has to know what was injected, to keep it out of a server's error text.
			req.Header = attempt.Header
			return resp, err
		}
		if resp != nil {
			resp.Close()
		}
		attempt.Cancel(message.ErrExchangeOver)
		_ = req.Unwatch(&attempt.Lifetime) // The wait reports a cancelled request.
		if err := backoff.Sleep(req.Context(), r.backOff.Delay(made)); err != nil {
			return nil, err
		}
	}
}

func (r *retrier) meets(resp *message.Response, err error) bool {
	if err == nil {
		return !resp.Local && slices.ContainsFunc(r.conditions, func(c condition) bool { return c.response != nil && c.response(resp) })
	}
	reset, ok := errors.AsType[*message.UpstreamError](err)
	return ok && reset.Reason != message.Overflow &&
		slices.ContainsFunc(r.conditions, func(c condition) bool { return c.failure != nil && c.failure(reset) })
}
