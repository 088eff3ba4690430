package credentialinjector

import (
	"strings"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"golang.org/x/net/http/httpguts"

	credentialv1 "github.com/sendling/sendling/api/injector/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/secret"
)

// compileOwn compiles sendling.injector.v1.Credential.
func compileOwn(ctx extension.Context, cfg *credentialv1.Credential) *credential {
	s := ctx.Scope
	c := &credential{form: bearer(), own: true, scrubs: !cfg.GetAllowEcho(), replay: cfg.GetReplayOn_401()}
	optional := func(s compile.Scope, named *tlsv3.SdsSecretConfig) *secret.Handle[secret.Token] {
		if named == nil {
			return nil
		}
		return ctx.Secrets.Token(s, named)
	}
	c.secrets[mainPart] = optional(s.Field("secret"), cfg.GetSecret())
	if cfg.GetSecret() == nil && cfg.GetBasic().GetUserSecret() == nil {
		s.Field("secret").Fail("the credential names no secret", "name one, as in secret: {name: api-token}")
	}
	switch form := cfg.GetForm().(type) {
	case *credentialv1.Credential_Header:
		c.form = headerForm{
			header: header(compileHeader(s.Field("header").Field("name"), form.Header.GetName())),
			prefix: compilePrefix(s.Field("header").Field("prefix"), form.Header.GetPrefix()),
		}
	case *credentialv1.Credential_Basic:
		c.form = compileBasic(s.Field("basic"), form.Basic)
		c.secrets[userPart] = optional(s.Field("basic").Field("user_secret"), form.Basic.GetUserSecret())
	case *credentialv1.Credential_Query:
		c.form = queryForm{compileParameter(s.Field("query").Field("name"), form.Query.GetName())}
	case *credentialv1.Credential_Placeholder:
		c.form = compilePlaceholder(s.Field("placeholder"), form.Placeholder)
	case *credentialv1.Credential_Aws:
		c.form = compileAWS(s.Field("aws"), form.Aws)
		c.secrets[userPart] = optional(s.Field("aws").Field("access_key_id"), form.Aws.GetAccessKeyId())
		c.secrets[sessionPart] = optional(s.Field("aws").Field("session_token"), form.Aws.GetSessionToken())
	}
	return c
}

func compileBasic(s compile.Scope, cfg *credentialv1.Basic) form {
	switch user := cfg.GetUser(); {
	case user != "" && cfg.GetUserSecret() != nil:
		s.Field("user").Fail("user and user_secret are both set", "keep one of them")
	case strings.Contains(user, ":"), !httpguts.ValidHeaderFieldValue(user):
		s.Field("user").Fail("a Basic user cannot hold a colon or a control character", "give the user alone; the secret is the password")
	}
	return basicForm{header: defaultHeader, user: cfg.GetUser()}
}

func compileParameter(s compile.Scope, name string) parameter {
	if name == "" {
		s.Fail("the query parameter has no name", "name it, as in api_key")
	}
	return parameter(name)
}

func compilePlaceholder(s compile.Scope, cfg *credentialv1.Placeholder) form {
	text := cfg.GetText()
	if text == "" {
		s.Field("text").Fail("the placeholder has no text", "give the text that clients send in place of the secret")
	}
	switch place := cfg.GetPlace().(type) {
	case *credentialv1.Placeholder_Header:
		return headerPlaceholder{name: compileHeader(s.Field("header"), place.Header), text: text}
	case *credentialv1.Placeholder_Query:
		return queryPlaceholder{name: compileParameter(s.Field("query"), place.Query), text: text}
	}
	s.Fail("the placeholder has no place", "set header or query to the one that holds it, as in header: authorization")
	return nil
}

func compileAWS(s compile.Scope, cfg *credentialv1.AwsSignature) form {
	if cfg.GetAccessKeyId() == nil {
		s.Field("access_key_id").Fail("a signature needs an access key ID", "name the secret that holds it")
	}
	checkScopePart(s.Field("region"), "region", cfg.GetRegion(), "us-east-1")
	checkScopePart(s.Field("service"), "service", cfg.GetService(), "s3")
	return &awsForm{region: cfg.GetRegion(), service: cfg.GetService()}
}

func checkScopePart(s compile.Scope, noun, value, example string) {
	switch fix := "give the " + noun + "'s code, as in " + example; {
	case value == "":
		s.Failf(fix, "a signature needs a %s", noun)
	case !httpguts.ValidHeaderFieldName(value):
		s.Failf(fix, "%q cannot be a signature's %s", value, noun)
	}
}
