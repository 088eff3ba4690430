package oauth2

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/oauth2/v3"
	xoauth2 "golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane/retry"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/fetch"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
	grants "github.com/sendling/sendling/internal/secret/oauth2"
)

const defaultRetryOn = "5xx,gateway-error,connect-failure,reset"

// client calls the token endpoint.
type client struct {
	id       string
	endpoint fetch.Endpoint
	clusters fetch.Clusters
	// With neither a secret nor an assertion, the cluster's certificate does the authenticating.
	secret      *secret.Handle[secret.Token]
	assertion   *assertion
	basic       bool
	defaultLife time.Duration
}

// retrying leads to the token endpoint's cluster under retry_policy.
type retrying struct {
	fetch.Clusters
	handler message.Handler
}

func (r retrying) Handler(string) message.Handler { return r.handler }

func compileClient(ctx extension.Context, cfg *oauth2v3.OAuth2Config) *client {
	s, clusters, cluster := ctx.Scope, ctx.Clusters, cfg.GetTokenEndpoint().GetCluster()
	if cfg.GetTokenEndpoint() == nil {
		s.Field("token_endpoint").Fail("it is not set", "give its cluster, uri and timeout")
		return nil
	}
	once := message.HandlerFunc(func(req *message.Request) (*message.Response, error) { return clusters.Handler(cluster).RoundTrip(req) })
	c := &client{
		id:          cfg.GetCredentials().GetClientId(),
		endpoint:    fetch.Compile(s.Field("token_endpoint"), clusters, cfg.GetTokenEndpoint()),
		clusters:    retrying{clusters, retry.Around(s.Field("retry_policy"), cfg.GetRetryPolicy(), defaultRetryOn, once)},
		basic:       cfg.GetAuthType() == oauth2v3.OAuth2Config_BASIC_AUTH,
		defaultLife: compile.Duration(cfg.GetDefaultExpiresIn(), 0),
	}
	at, named := s.Field("credentials").Field("token_secret"), cfg.GetCredentials().GetTokenSecret()
	switch {
	case cfg.GetAuthType() == oauth2v3.OAuth2Config_TLS_CLIENT_AUTH:
		if named != nil {
			at.Warn("TLS_CLIENT_AUTH sends no client secret")
		}
	case named == nil:
		at.Fail("no secret is given", "name one, or set auth_type to TLS_CLIENT_AUTH")
	case cfg.GetAuthType() == oauth2v3.OAuth2Config_PRIVATE_KEY_JWT:
		c.assertion = compileAssertion(ctx, at, cfg)
	default:
		c.secret = ctx.Secrets.Token(at, named)
	}
	if cfg.GetPrivateKeyJwtConfig() != nil && cfg.GetAuthType() != oauth2v3.OAuth2Config_PRIVATE_KEY_JWT {
		s.Field("private_key_jwt_config").Warn("it applies only when auth_type is PRIVATE_KEY_JWT")
	}
	return c
}

// ready fails while token_secret has no value.
func (c *client) ready() (err error) {
	switch {
	case c.secret != nil:
		_, err = loadTokenSecret(c.secret)
	case c.assertion != nil:
		_, err = loadTokenSecret(c.assertion.key)
	}
	return err
}

func loadTokenSecret[T secret.Value](handle *secret.Handle[T]) (*T, error) {
	value, ok := handle.Load()
	if !ok {
		return nil, fmt.Errorf("token_secret %q has no value", handle.Name())
	}
	return value, nil
}

// issued is the token endpoint's answer. life is the access token's.
type issued struct {
	tokens
	life time.Duration
}

func (c *client) redeem(ctx context.Context, code, redirectURI, verifier string) (issued, error) {
	return c.ask(ctx, url.Values{"grant_type": {"authorization_code"}, "code": {code}, "redirect_uri": {redirectURI}, "code_verifier": {verifier}})
}

// refresh returns the same refresh token, unless the provider sends another.
func (c *client) refresh(ctx context.Context, refreshToken string) (issued, error) {
	return c.ask(ctx, url.Values{"grant_type": {"refresh_token"}, "refresh_token": {refreshToken}})
}

// ask returns errors that quote neither the request nor the reply.
func (c *client) ask(ctx context.Context, params url.Values) (issued, error) {
	grant := grants.Grant{Config: clientcredentials.Config{ClientID: c.id, EndpointParams: params, AuthStyle: xoauth2.AuthStyleInParams}}
	if c.basic {
		grant.AuthStyle, grant.RawBasic = xoauth2.AuthStyleInHeader, true
	}
	switch {
	case c.secret != nil:
		clientSecret, err := loadTokenSecret(c.secret)
		if err != nil {
			return issued{}, err
		}
		grant.ClientSecret = clientSecret.Value()
	case c.assertion != nil:
		if err := c.assertion.addTo(params); err != nil {
			return issued{}, err
		}
	}
	token, failure := grants.Exchange(ctx, c.endpoint, c.clusters, grant)
	if failure != nil {
		return issued{}, failure.Err
	}
	got := issued{tokens{access: token.AccessToken, refresh: token.RefreshToken}, c.defaultLife}
	got.id, _ = token.Extra("id_token").(string)
	if !token.Expiry.IsZero() {
		got.life = time.Until(token.Expiry).Round(time.Second)
	}
	switch {
	case got.life < time.Second:
		return issued{}, errors.New("the token endpoint's reply has no expires_in above zero; if it never sends one, set default_expires_in")
	case !fitsCookie(got.access) || !fitsCookie(got.id):
		return issued{}, errors.New("the access_token or id_token has a character that a cookie cannot hold")
	}
	return got, nil
}

// fitsCookie reports whether a token stays one value in a cookie and in a header.
func fitsCookie(token string) bool {
	return !strings.ContainsFunc(token, func(c rune) bool { return c <= ' ' || c > '~' || c == ';' || c == '"' })
}
