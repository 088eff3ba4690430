package web

import (
	"cmp"
	"slices"
	"strings"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/source"
)

const jwtBearerGrant = "urn:ietf:params:oauth:grant-type:jwt-bearer"

func planClientCredentials(c source.Context, cfg *secretsv1.ClientCredentials) source.Plan {
	switch client, conn := cfg.GetClient(), cfg.GetConnection(); {
	case client == nil:
		c.Field("client").Fail("it is required", "write it like {id: gateway, secret: {file: client-secret}}")
	case client.GetAuthentication() == nil && conn.GetClientCertificate() == nil && conn.GetCluster() == "":
		c.Field("client").Fail("nothing proves who the client is", "give secret, private_key_jwt, assertion or connection.client_certificate")
	}
	return compileGrant(c, cfg, "client_credentials").plan(c, cfg.GetParams())
}

func planJWTBearer(c source.Context, cfg *secretsv1.JwtBearer) source.Plan {
	g := compileGrant(c, cfg, jwtBearerGrant)
	switch {
	case cfg.GetSign() != nil:
		if cfg.GetClient() == nil {
			require(c.Field("sign"), "issuer", cfg.GetSign().GetIssuer(), "give it, or client.id")
		}
		g.secret["assertion"] = compileAssertion(c.Field("sign"), cfg.GetSign(), g.clientID, cfg.GetUrl()).sign
	case cfg.GetAssertion() != nil:
		g.secret["assertion"] = c.Field("assertion").Text(cfg.GetAssertion()).NeedText
	default:
		c.Fail("there is no JWT to present", "give either sign or assertion")
	}
	return g.plan(c, cfg.GetParams())
}

func planTokenExchange(c source.Context, cfg *secretsv1.TokenExchange) source.Plan {
	g := compileGrant(c, cfg, "urn:ietf:params:oauth:grant-type:token-exchange")
	setType := func(field, name string) { setIfAny(g.fixed, field, tokenType(c.Field(field), name)) }
	g.secret["subject_token"] = c.Field("subject_token").Text(cfg.GetSubjectToken()).NeedText
	setType("subject_token_type", cmp.Or(cfg.GetSubjectTokenType(), "jwt"))
	if cfg.GetActorToken() != nil {
		g.secret["actor_token"] = c.Field("actor_token").Text(cfg.GetActorToken()).NeedText
		setType("actor_token_type", cmp.Or(cfg.GetActorTokenType(), "jwt"))
	} else if cfg.GetActorTokenType() != "" {
		c.Field("actor_token_type").Fail("there is no actor token", "remove it, or give the token")
	}
	setType("requested_token_type", cfg.GetRequestedTokenType())
	setIfAny(g.fixed, "audience", cfg.GetAudience())
	setIfAny(g.fixed, "resource", cfg.GetResource())
	return g.plan(c, cfg.GetParams())
}

func tokenType(c source.Context, name string) string {
	registered := []string{"jwt", "access_token", "id_token", "refresh_token", "saml1", "saml2"}
	if slices.Contains(registered, name) {
		return "urn:ietf:params:oauth:token-type:" + name
	}
	if name != "" && !strings.Contains(name, ":") {
		c.Fail("this is not a token type", "give a URI, or one of "+strings.Join(registered, ", "))
	}
	return name
}
