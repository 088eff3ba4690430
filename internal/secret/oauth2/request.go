package oauth2

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
	xoauth2 "golang.org/x/oauth2"

	"github.com/sendling/sendling/internal/fetch"
	"github.com/sendling/sendling/internal/message"
)

// issued is a token whose life is counted from the request, since the reply may have been slow.
type issued struct {
	value              string
	requested, expires time.Time
}

// request asks for one token. Its errors are our own, because the library's quote the reply.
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
	call, requested := &call{source: s}, time.Now()
	token, err := grant.Token(context.WithValue(ctx, xoauth2.HTTPClient, &http.Client{Transport: call}))
	switch {
	case call.err != nil:
		s.counters.noReply.Inc()
		return issued{}, call.err
	case call.reply.Status != http.StatusOK:
		s.counters.badStatus.Inc()
		return issued{}, fmt.Errorf("the token endpoint answered with status %d%s", call.reply.Status, errorCode(err, grant.ClientSecret))
	case err != nil:
		s.counters.badToken.Inc()
		return issued{}, fmt.Errorf("the token endpoint answered with status 200%s, but not with JSON that holds an access_token",
			errorCode(err, grant.ClientSecret))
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

// errorCode gives the reply's OAuth error if it looks like one, and not like an echo of a secret.
func errorCode(err error, clientSecret string) string {
	const longestCode = 40
	refusal, ok := errors.AsType[*xoauth2.RetrieveError](err)
	if !ok {
		return ""
	}
	code := refusal.ErrorCode
	if code == "" || len(code) > longestCode || strings.Trim(code, "abcdefghijklmnopqrstuvwxyz_") != "" ||
		clientSecret != "" && strings.Contains(code, clientSecret) {
		return ""
	}
	return " and error " + code
}

// call carries one of the library's requests through the cluster, and keeps the outcome.
type call struct {
	source *source
	reply  fetch.Reply
	err    error
}

// RoundTrip hands the library no headers: without Location it follows no redirect, and
// without Content-Type it reads JSON, however the endpoint labelled that.
func (c *call) RoundTrip(req *http.Request) (*http.Response, error) {
	defer req.Body.Close()
	header := []message.Field{
		{Name: "content-type", Value: req.Header.Get("Content-Type")},
		{Name: "accept", Value: "application/json"},
	}
	if basic := req.Header.Get("Authorization"); basic != "" {
		header = append(header, message.Field{Name: "authorization", Value: basic, Secrecy: message.Credential})
	}
	var form []byte
	if form, c.err = io.ReadAll(req.Body); c.err == nil {
		c.reply, c.err = c.source.endpoint.Call(req.Context(), c.source.clusters, req.Method, header, form)
	}
	if c.err != nil {
		return nil, c.err
	}
	return &http.Response{StatusCode: c.reply.Status, Body: io.NopCloser(bytes.NewReader(c.reply.Body))}, nil
}
