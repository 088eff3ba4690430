package web

import (
	"context"
	"encoding/base64"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/connection"
)

// grantConfig is what the configurations of all grants have in common.
type grantConfig interface {
	GetUrl() string
	GetClient() *secretsv1.OAuthClient
	GetScopes() []string
	GetConnection() *secretsv1.Connection
}

// secretText makes a secret for one request.
type secretText func() (string, error)

// grant is a request to an OAuth2 token endpoint.
type grant struct {
	conn *connection.Connection
	url  *url.URL
	// The form is made of fixed and secret.
	fixed  url.Values
	secret map[string]secretText
	// basicSecret is nil unless the client uses Basic authentication.
	basicSecret *source.Feed
	clientID    string
}

func compileGrant(c source.Context, cfg grantConfig, grantType string) *grant {
	g := &grant{
		conn:  connection.Compile(c.Field("connection"), cfg.GetConnection()),
		fixed: url.Values{"grant_type": {grantType}}, secret: make(map[string]secretText),
	}
	g.url = g.conn.URL(c.Scope.Field("url"), cfg.GetUrl(), connection.SendsSecret)
	setIfAny(g.fixed, "scope", strings.Join(cfg.GetScopes(), " "))
	if cfg.GetClient() != nil {
		g.compileClient(c.Field("client"), cfg.GetClient(), cfg.GetUrl())
	}
	return g
}

func (g *grant) compileClient(c source.Context, cfg *secretsv1.OAuthClient, tokenURL string) {
	g.clientID = cfg.GetId()
	if cfg.GetAssertion() == nil {
		// An assertion may name the client by itself.
		require(c, "id", g.clientID, "give the client's id")
	}
	if cfg.GetSecretInBody() && cfg.GetSecret() == nil {
		c.Field("secret_in_body").Fail("there is no secret to send", "remove it, or give secret")
	}
	switch {
	case cfg.GetSecret() != nil && !cfg.GetSecretInBody():
		g.basicSecret = c.Field("secret").Text(cfg.GetSecret())
		return
	case cfg.GetSecret() != nil:
		g.secret["client_secret"] = c.Field("secret").Text(cfg.GetSecret()).NeedText
	case cfg.GetPrivateKeyJwt() != nil:
		g.secret["client_assertion"] = compileAssertion(c.Field("private_key_jwt"), cfg.GetPrivateKeyJwt(), g.clientID, tokenURL).sign
	case cfg.GetAssertion() != nil:
		g.secret["client_assertion"] = c.Field("assertion").Text(cfg.GetAssertion()).NeedText
	}
	if g.secret["client_assertion"] != nil {
		g.fixed.Set("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer")
	}
	setIfAny(g.fixed, "client_id", g.clientID)
}

// plan adds the user's own parameters, which come last since they may replace no other.
func (g *grant) plan(c source.Context, params map[string]string) source.Plan {
	for _, name := range slices.Sorted(maps.Keys(params)) {
		switch at := c.Field("params").Key(name); {
		case name == "":
			at.Fail("the parameter has no name", "give it one")
		case slices.Contains([]string{"client_id", "client_secret", "client_assertion", "client_assertion_type"}, name):
			at.Fail("this parameter is part of the client's authentication", "remove it here, and use client")
		case slices.Contains([]string{"actor_token", "actor_token_type"}, name):
			at.Fail("this parameter is part of a token exchange", "remove it here, and use token_exchange's field of that name")
		case g.fixed.Has(name) || g.secret[name] != nil:
			at.Fail("the grant, or another of its fields, sets this parameter already", "remove it here")
		}
		g.fixed.Set(name, params[name])
	}
	return fetched(g.conn, g.fetch)
}

func (g *grant) fetch(ctx context.Context) (*source.Value, error) {
	call, form := newCall(g.conn, http.MethodPost, g.url), maps.Clone(g.fixed)
	for _, name := range slices.Sorted(maps.Keys(g.secret)) {
		form.Set(name, call.secret(g.secret[name]()))
	}
	if g.basicSecret != nil {
		// RFC 6749, section 2.3.1, has both parts form-encoded first.
		pair := url.QueryEscape(g.clientID) + ":" + url.QueryEscape(call.input(g.basicSecret))
		call.Header.Set("Authorization", "Basic "+call.secret(base64.StdEncoding.EncodeToString([]byte(pair)), nil))
	}
	call.setForm(form)
	return call.token(ctx, "access_token")
}

func (c *call) setForm(form url.Values) {
	c.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	c.Header.Set("Accept", "application/json")
	c.Body = []byte(form.Encode())
}
