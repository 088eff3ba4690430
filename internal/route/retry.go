package route

import (
	"fmt"
	"math"
	"strings"
	"time"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
)

// RetryPolicy is a compiled retry_policy. Routes share it, so it must not be changed.
type RetryPolicy struct {
	On      RetryOn
	Retries int
	// Zero turns either timeout off.
	PerTryTimeout, PerTryIdleTimeout time.Duration
	StatusCodes                      []uint32
	ResponseHeaders                  matcher.Headers
	// RequestHeaders, if there are any, limit retries to requests that match one of them.
	RequestHeaders matcher.Headers
	BackOff        backoff.Policy
	// ResetHeaders say when a rate-limited request may be sent again, up to MaxResetWait from now.
	ResetHeaders []ResetHeader
	MaxResetWait time.Duration

	// avoidance is nil if a retry may go to any endpoint.
	avoidance *extension.Avoidance
}

// ResetHeader is a response header such as retry-after.
type ResetHeader struct {
	Name string
	// UnixTime is true if the value is a time, and false if it is a number of seconds to wait.
	UnixTime bool
}

// RetryOn is a set of the conditions under which a request is sent again.
type RetryOn uint16

// The conditions of retry_on.
const (
	On5xx RetryOn = 1 << iota
	OnGatewayError
	OnReset
	OnResetBeforeRequest
	OnConnectFailure
	OnRateLimited
	OnRetriable4xx
	OnRefusedStream
	OnStatusCodes
	OnHeaders
	OnGRPCCancelled
	OnGRPCDeadlineExceeded
	OnGRPCInternal
	OnGRPCResourceExhausted
	OnGRPCUnavailable

	// GRPCConditions are those that x-envoy-retry-grpc-on can name, and x-envoy-retry-on cannot.
	GRPCConditions = OnGRPCCancelled | OnGRPCDeadlineExceeded | OnGRPCInternal | OnGRPCResourceExhausted | OnGRPCUnavailable
)

// retryOnNames is in the order of the constants.
var retryOnNames = [...]string{
	"5xx", "gateway-error", "reset", "reset-before-request", "connect-failure", "envoy-ratelimited",
	"retriable-4xx", "refused-stream", "retriable-status-codes", "retriable-headers",
	"cancelled", "deadline-exceeded", "internal", "resource-exhausted", "unavailable",
	"http3-post-connect-failure", // Has no constant: it is met only by a cluster that falls back from HTTP/3 to TCP, and none does.
}

// Has reports whether the set holds any of the conditions.
func (on RetryOn) Has(conditions RetryOn) bool { return on&conditions != 0 }

// ParseRetryOn reads a comma-separated list. Names that are not among the allowed conditions come back as unknown.
func ParseRetryOn(list string, allowed RetryOn) (on RetryOn, unknown []string) {
	for name := range strings.SplitSeq(list, ",") {
		name = strings.TrimSpace(name)
		if condition := retryCondition(name); allowed.Has(condition) {
			on |= condition
		} else if name != "" {
			unknown = append(unknown, name)
		}
	}
	return on, unknown
}

func retryCondition(name string) RetryOn {
	for bit, known := range retryOnNames {
		if name == known {
			return 1 << bit
		}
	}
	return 0
}

// compileRetryPolicy returns the defaults for a nil cfg.
func compileRetryPolicy(s compile.Scope, cfg *routev3.RetryPolicy) *RetryPolicy {
	on, unknown := ParseRetryOn(cfg.GetRetryOn(), ^RetryOn(0))
	for _, name := range unknown {
		s.Field("retry_on").Warn(fmt.Sprintf("%q is not a retry condition, here or in Envoy, and retries nothing; the conditions are %s",
			name, strings.Join(retryOnNames[:], ", ")))
	}
	rateLimited := cfg.GetRateLimitedRetryBackOff()
	policy := &RetryPolicy{
		On:                on,
		Retries:           int(min(compile.Uint32(cfg.GetNumRetries(), 1), math.MaxInt32)),
		PerTryTimeout:     cfg.GetPerTryTimeout().AsDuration(),
		PerTryIdleTimeout: cfg.GetPerTryIdleTimeout().AsDuration(),
		StatusCodes:       cfg.GetRetriableStatusCodes(),
		ResponseHeaders:   matcher.CompileHeaders(s.Field("retriable_headers"), cfg.GetRetriableHeaders()),
		RequestHeaders:    matcher.CompileHeaders(s.Field("retriable_request_headers"), cfg.GetRetriableRequestHeaders()),
		BackOff:           compileBackOff(s.Field("retry_back_off"), cfg.GetRetryBackOff()),
		MaxResetWait:      compile.Duration(rateLimited.GetMaxInterval(), 5*time.Minute),
		avoidance:         compileAvoidance(s, cfg),
	}
	for _, header := range rateLimited.GetResetHeaders() {
		policy.ResetHeaders = append(policy.ResetHeaders, ResetHeader{
			Name:     matcher.LowerASCII(header.GetName()),
			UnixTime: header.GetFormat() == routev3.RetryPolicy_UNIX_TIMESTAMP,
		})
	}
	return policy
}

func compileBackOff(s compile.Scope, cfg *routev3.RetryPolicy_RetryBackOff) backoff.Policy {
	base := max(compile.Duration(cfg.GetBaseInterval(), 25*time.Millisecond), time.Millisecond)
	limit := max(compile.Duration(cfg.GetMaxInterval(), 10*base), time.Millisecond)
	if limit < base {
		s.Field("max_interval").Fail("it is shorter than base_interval", "raise it, or remove it to get ten times base_interval")
	}
	return backoff.Policy{Base: base, Max: limit}
}
