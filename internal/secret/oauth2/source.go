package oauth2

import (
	"context"
	"math/rand/v2"
	"time"

	"golang.org/x/oauth2/clientcredentials"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/fetch"
	"github.com/sendling/sendling/internal/secret"
)

// shortestInterval is the least time between two requests, whatever prompts them.
const shortestInterval = 100 * time.Millisecond

type source struct {
	endpoint fetch.Endpoint
	clusters fetch.Clusters
	// grant lacks the client secret, which is read for each request.
	grant clientcredentials.Config
	// clientSecret is nil if none is sent.
	clientSecret  *secret.Handle[secret.Token]
	retryInterval time.Duration
	counters      counters
}

// Run keeps the sink filled until ctx ends.
func (s *source) Run(ctx context.Context, sink *secret.TokenSink) {
	var expires time.Time
	for failures := 0; ; {
		var secretChanged <-chan struct{}
		if s.clientSecret != nil {
			secretChanged = s.clientSecret.Changed()
		}
		token, err := s.request(ctx)
		if ctx.Err() != nil {
			return
		}
		var delay time.Duration
		if err == nil {
			failures, expires, delay = 0, token.expires, token.refreshDelay()
			sink.Set(secret.NewToken(token.value, token.expires))
		} else {
			failures++
			delay = s.retryDelay(failures, expires)
			sink.Fail(err)
		}
		if backoff.Sleep(ctx, shortestInterval) != nil {
			return
		}
		select {
		case <-time.After(delay - shortestInterval):
		case <-secretChanged:
		case <-ctx.Done():
			return
		}
	}
}

// refreshDelay ends at 45% to 55% of the token's life, so that replicas do not ask in step.
func (t issued) refreshDelay() time.Duration {
	twentieth := t.expires.Sub(t.requested) / 20
	return time.Until(t.requested.Add(9*twentieth + rand.N(2*twentieth+1)))
}

// retryDelay is shorter than the configured interval while readiness waits for the first
// token, and while the last one is about to expire.
func (s *source) retryDelay(failures int, expires time.Time) time.Duration {
	if expires.IsZero() {
		const mostDoublings = 16
		return min(s.retryInterval, shortestInterval<<min(failures-1, mostDoublings))
	}
	if left := time.Until(expires); left > 0 {
		return min(s.retryInterval, left/2)
	}
	return s.retryInterval
}
