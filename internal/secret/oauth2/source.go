package oauth2

import (
	"context"
	"time"

	"golang.org/x/oauth2/clientcredentials"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/fetch"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/secret/renewal"
)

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
func (s *source) Run(ctx context.Context, sink secret.TokenSink) {
	var expires time.Time
	for failures := 0; ; {
		var secretChanged <-chan struct{}
		if s.clientSecret != nil {
			secretChanged = s.clientSecret.Changed()
		}
		var due time.Time
		sink.Demand().Serve(func() (notBefore time.Time) {
			switch token, err := s.request(ctx); {
			case ctx.Err() != nil:
			case err == nil:
				failures, expires, due = 0, token.expires, renewal.Due(token.requested, token.expires)
				sink.Set(secret.NewToken(token.value, token.expires))
			default:
				failures++
				due = time.Now().Add(s.retryDelay(failures, expires))
				sink.Fail(err)
			}
			return notBefore
		})
		if backoff.Sleep(ctx, renewal.ShortestInterval) != nil {
			return
		}
		if sink.Demand().Rest(ctx, due, secretChanged); ctx.Err() != nil {
			return
		}
	}
}

// retryDelay is shorter than the configured interval while readiness waits for the first
// token, and while the last one is about to expire.
func (s *source) retryDelay(failures int, expires time.Time) time.Duration {
	if expires.IsZero() {
		const mostDoublings = 16
		return min(s.retryInterval, renewal.ShortestInterval<<min(failures-1, mostDoublings))
	}
	if left := renewal.Left(expires); left > 0 {
		return min(s.retryInterval, left/2)
	}
	return s.retryInterval
}
