package oauth2

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
	xoauth2 "golang.org/x/oauth2"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

// issued is a token whose life is counted from the request, since the reply may have been slow.
type issued struct {
	value              string
	requested, expires time.Time
}

// request asks for one token.
func (s *source) request(ctx context.Context) (issued, error) {
	grant := s.grant
	if s.clientSecret != nil {
		clientSecret, ok := s.clientSecret.Load()
		if !ok {
			s.counters.noSecret.Inc()
			return issued{}, fmt.Errorf("client secret %q has no value", s.clientSecret.Name())
		}
		grant.ClientSecret = clientSecret.Value()
	}
	s.counters.requested.Inc()
	requested := time.Now()
	token, failure := Exchange(ctx, s.endpoint, s.clusters, Grant{Config: grant})
	if failure != nil {
		[...]*stats.Counter{noReply: s.counters.noReply, badStatus: s.counters.badStatus, badToken: s.counters.badToken}[failure.stage].Inc()
		return issued{}, failure.Err
	}
	good, err := accept(token, requested)
	if err != nil {
		s.counters.badToken.Inc()
		return issued{}, err
	}
	s.counters.fetched.Inc()
	return good, nil
}

func accept(token *xoauth2.Token, requested time.Time) (issued, error) {
	// The library counted Expiry from the reply, which has only just come.
	good := issued{value: token.AccessToken, requested: requested, expires: requested.Add(time.Until(token.Expiry))}
	switch {
	case token.Expiry.IsZero():
		return issued{}, errors.New("the token endpoint's reply has no expires_in")
	case time.Until(good.expires) <= 0:
		return issued{}, errors.New("the token had expired when it arrived")
	case !httpguts.ValidHeaderFieldValue(good.value) || good.value != strings.Trim(good.value, " \t"):
		return issued{}, errors.New("the access_token cannot be a header's value")
	}
	return good, nil
}
