package jwks

import (
	"math/rand/v2"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	jwtv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/compile"
)

const (
	defaultCacheDuration = 10 * time.Minute
	defaultFailedRefetch = time.Second
	defaultRetryBase     = time.Second
	// shortestInterval keeps a tiny duration from becoming a busy loop against the provider.
	shortestInterval = 100 * time.Millisecond
	// longestFirstRetry bounds the wait between attempts while there have never been keys.
	longestFirstRetry = 2 * time.Second
)

// schedule says when a remote key set is next fetched.
type schedule struct {
	lifetime      time.Duration
	failedRefetch time.Duration
	retries       int
	retryBackOff  backoff.Policy
}

func compileSchedule(s compile.Scope, cfg *jwtv3.RemoteJwks, stalenessLimit time.Duration) schedule {
	plan := schedule{
		lifetime:      min(compile.Duration(cfg.GetCacheDuration(), defaultCacheDuration), stalenessLimit),
		failedRefetch: compile.Duration(cfg.GetAsyncFetch().GetFailedRefetchDuration(), defaultFailedRefetch),
	}
	if policy := cfg.GetRetryPolicy(); policy != nil {
		if policy.GetRetryOn() != "" {
			s.Field("retry_policy").Field("retry_on").Harmless("every failed fetch is retried")
		}
		plan.retries = int(compile.Uint32(policy.GetNumRetries(), 1))
		plan.retryBackOff = compileBackOff(s.Field("retry_policy").Field("retry_back_off"), policy.GetRetryBackOff())
	}
	return plan
}

func compileBackOff(s compile.Scope, cfg *corev3.BackoffStrategy) backoff.Policy {
	base := compile.Duration(cfg.GetBaseInterval(), defaultRetryBase)
	policy := backoff.Policy{Base: base, Max: compile.Duration(cfg.GetMaxInterval(), max(base, 10*base))}
	if policy.Max < policy.Base {
		s.Field("max_interval").Fail("it is less than base_interval", "raise it, or remove it for ten times base_interval")
	}
	return policy
}

// afterSuccess is 80% to 90% of the lifetime, so that replicas do not fetch in step.
func (p schedule) afterSuccess() time.Duration {
	tenth := p.lifetime / 10
	return max(8*tenth+rand.N(tenth+1), shortestInterval)
}

// afterFailure takes the number of failures in a row. They come in rounds: an attempt,
// its retries, then the pause that follows a failed fetch.
func (p schedule) afterFailure(failures int, everFetched bool) time.Duration {
	delay := max(p.failedRefetch, shortestInterval)
	if retry := failures % (p.retries + 1); retry > 0 {
		delay = p.retryBackOff.Delay(retry)
	}
	if everFetched {
		return delay
	}
	quick := backoff.Policy{Base: shortestInterval, Max: longestFirstRetry - shortestInterval}
	return min(delay, shortestInterval+quick.Delay(failures))
}
