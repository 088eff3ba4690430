package router

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

// The headers with which an internal client steers the router.
const (
	timeoutHeader         = "x-envoy-upstream-rq-timeout-ms"
	perTryTimeoutHeader   = "x-envoy-upstream-rq-per-try-timeout-ms"
	altResponseHeader     = "x-envoy-upstream-rq-timeout-alt-response"
	expectedTimeoutHeader = "x-envoy-expected-rq-timeout-ms"
	retryOnHeader         = "x-envoy-retry-on"
	retryGRPCOnHeader     = "x-envoy-retry-grpc-on"
	maxRetriesHeader      = "x-envoy-max-retries"
	retryStatusesHeader   = "x-envoy-retriable-status-codes"
	hedgeHeader           = "x-envoy-hedge-on-per-try-timeout"
	retryHeadersHeader    = "x-envoy-retriable-header-names"
)

// isControl reports whether a header is addressed to the router, and so goes no further.
func isControl(f message.Field) bool {
	switch f.Name {
	case timeoutHeader, perTryTimeoutHeader, altResponseHeader,
		retryOnHeader, retryGRPCOnHeader, maxRetriesHeader, retryStatusesHeader, retryHeadersHeader,
		hedgeHeader, "x-envoy-upstream-alt-stat-name", "x-envoy-upstream-stream-duration-ms":
		return true
	}
	return false
}

// plan is the timeouts and retries of one request: its route's, as changed by its control headers.
type plan struct {
	timeouts
	// quietTimeout answers a timeout with 204.
	quietTimeout bool
	// retryOn takes the place of the policy's conditions.
	retryOn route.RetryOn
	policy  *route.RetryPolicy
	// retryHeaders are response headers whose presence adds to the policy's matchers.
	retryHeaders []string
	hedged       bool
	// redirects is nil if none is followed.
	redirects *route.RedirectPolicy
}

// timeouts are off when zero.
type timeouts struct{ route, perTry, perTryIdle time.Duration }

// makePlan removes the control headers from req.
func (r *router) makePlan(req *message.Request, forwarding *route.Forwarding) plan {
	policy := forwarding.Retry
	p := plan{
		timeouts:  timeouts{route: forwarding.Timeout(req), perTry: policy.PerTryTimeout, perTryIdle: policy.PerTryIdleTimeout},
		retryOn:   policy.On,
		policy:    policy,
		hedged:    forwarding.Hedged,
		redirects: forwarding.Redirects,
	}
	if slices.ContainsFunc(req.Header.Fields(), isControl) {
		p.obeyTimeoutHeaders(&req.Header)
		p.obeyRetryHeaders(&req.Header)
		req.Header.DelFunc(isControl)
	}
	if r.respectExpectedTimeout {
		p.route = milliseconds(&req.Header, expectedTimeoutHeader, p.route)
	}
	if p.route > 0 && p.perTry >= p.route {
		p.perTry = 0
	}
	if len(policy.RequestHeaders) > 0 && !policy.RequestHeaders.MatchAny(req) {
		p.retryOn = 0
	}
	if (p.hedged || p.redirects != nil) && (req.IsTunnel() || forwarding.Terminates(req)) {
		p.hedged, p.redirects = false, nil // A tunnel's contents cannot be sent twice.
	}
	if p.hedged && p.retryOn == 0 {
		p.perTry = 0 // It would only start a retry.
	}
	p.hedged = p.hedged && p.perTry > 0
	return p
}

// needsForks reports whether an attempt may end before the request does.
func (p *plan) needsForks() bool {
	return p.retryOn != 0 || p.perTry > 0 || p.perTryIdle > 0 || p.redirects != nil
}

func (p *plan) obeyTimeoutHeaders(header *message.Header) {
	p.route = milliseconds(header, timeoutHeader, p.route)
	p.perTry = milliseconds(header, perTryTimeoutHeader, p.perTry)
	p.quietTimeout = header.Has(altResponseHeader)
	if value := header.Get(hedgeHeader); value == "true" || value == "false" {
		p.hedged = value == "true"
	}
}

func (p *plan) obeyRetryHeaders(header *message.Header) {
	for _, name := range [...]string{retryOnHeader, retryGRPCOnHeader} {
		on, _ := retryConditions(header, name)
		p.retryOn |= on
	}
	policy := *p.policy
	if n, ok := number(header, maxRetriesHeader); ok {
		policy.Retries = int(min(n, math.MaxInt32))
	}
	policy.StatusCodes = slices.Clip(policy.StatusCodes) // Appending must not write to the route's list.
	for text := range header.Tokens(retryStatusesHeader) {
		if status, err := strconv.ParseUint(text, 10, 32); err == nil {
			policy.StatusCodes = append(policy.StatusCodes, uint32(status))
		}
	}
	for name := range header.Tokens(retryHeadersHeader) {
		p.retryHeaders = append(p.retryHeaders, matcher.LowerASCII(name))
	}
	p.policy = &policy
}

// expected returns how long an attempt has, or zero for no limit. Elapsed counts from the end of the request.
func (t *timeouts) expected(elapsed time.Duration) time.Duration {
	if t.route == 0 {
		return t.perTry
	}
	left := max(t.route-elapsed, time.Millisecond)
	if t.perTry > 0 {
		return min(t.perTry, left)
	}
	return left
}

func retryConditions(header *message.Header, name string) (on route.RetryOn, valid bool) {
	allowed := ^route.GRPCConditions
	if name == retryGRPCOnHeader {
		allowed = route.GRPCConditions
	}
	list, _ := header.Joined(name)
	on, unknown := route.ParseRetryOn(list, allowed)
	return on, len(unknown) == 0
}

func number(header *message.Header, name string) (uint64, bool) {
	text, found := header.Joined(name)
	if !found {
		return 0, false
	}
	n, err := strconv.ParseUint(strings.TrimSpace(text), 10, 64)
	return n, err == nil
}

func milliseconds(header *message.Header, name string, fallback time.Duration) time.Duration {
	n, ok := number(header, name)
	if !ok {
		return fallback
	}
	return time.Duration(min(n, uint64(math.MaxInt64/time.Millisecond))) * time.Millisecond
}

// checkStrictly refuses a request if one of the named control headers, which would
// otherwise be passed over, cannot be understood.
func checkStrictly(req *message.Request, names []string) *message.Response {
	for _, name := range names {
		value, found := req.Header.Joined(name)
		if !found || isUnderstood(&req.Header, name) {
			continue
		}
		if req.Header.IsCredential(name) {
			value = message.Redacted
		}
		req.Info.Flags |= message.InvalidEnvoyRequestHeaders
		return message.LocalReply(req, 400, "invalid header '"+name+"' with value '"+value+"'", "request_headers_failed_strict_check{"+name+"}")
	}
	return nil
}

func isUnderstood(header *message.Header, name string) (ok bool) {
	if name == retryOnHeader || name == retryGRPCOnHeader {
		_, ok = retryConditions(header, name)
	} else {
		_, ok = number(header, name)
	}
	return ok
}
