package shortfile

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	injectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/credential_injector/v3"
	codecv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/upstream_codec/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	injectorv1 "github.com/sendling/sendling/api/injector/v1"
	"github.com/sendling/sendling/internal/compile"
)

// Placeholder returns the text that stands for a secret, unless the file gives another.
func Placeholder(secret string) string { return "sendling-placeholder-" + secret }

// credential is one thing that an entry adds to its requests.
type credential struct {
	*injectorv1.Credential
	at compile.Scope
	// secrets are the names that it uses, and place is the header or parameter that it sets.
	secrets []string
	place   string
}

const authorization = "the header authorization"

func headerPlace(name string) string { return "the header " + strings.ToLower(name) }

func queryPlace(name string) string { return "the parameter " + name }

// compileCredentials returns them in the order of their filters. A signature covers all the rest.
func (c *compiler) compileCredentials(s compile.Scope, cfg *egressv1.Upstream) (list []credential) {
	if name := cfg.GetBearer(); name != "" {
		list = append(list, c.credentialOf(s.Field("bearer"), s.Field("bearer"), name, authorization))
	}
	if basic := cfg.GetBasic(); basic != nil {
		list = append(list, c.compileBasic(s.Field("basic"), basic))
	}
	for i, header := range cfg.GetHeader() {
		at := s.Field("header").Index(i)
		next := c.credentialOf(at, at.Field("secret"), header.GetSecret(), headerPlace(header.GetName()))
		next.Form = &injectorv1.Credential_Header{Header: &injectorv1.Header{Name: header.GetName(), Prefix: header.GetPrefix()}}
		if header.GetName() == "" {
			at.Fail("the header has no name", "write it like {name: x-api-key, secret: NAME}")
		}
		list = append(list, next)
	}
	for i, query := range cfg.GetQuery() {
		at := s.Field("query").Index(i)
		next := c.credentialOf(at, at.Field("secret"), query.GetSecret(), queryPlace(query.GetName()))
		next.Form = &injectorv1.Credential_Query{Query: &injectorv1.Query{Name: query.GetName()}}
		list = append(list, next)
	}
	others := len(list)
	for i, placeholder := range cfg.GetPlaceholder() {
		list = append(list, c.compilePlaceholder(s.Field("placeholder").Index(i), placeholder))
	}
	// The longest go first, since one text may be part of another.
	slices.SortStableFunc(list[others:], func(a, b credential) int {
		return len(b.GetPlaceholder().GetText()) - len(a.GetPlaceholder().GetText())
	})
	if aws := cfg.GetAws(); aws != nil {
		list = append(list, c.compileAWS(s.Field("aws"), aws))
	}
	if len(list) == 0 && (cfg.GetReplayOn_401() || cfg.GetAllowEcho()) {
		s.Fail("replay_on_401 and allow_echo are about a credential, and there is none", "remove them")
	}
	for i, next := range list {
		next.ReplayOn_401, next.AllowEcho = cfg.GetReplayOn_401(), cfg.GetAllowEcho()
		for _, earlier := range list[:i] {
			// Several placeholders can share a place, since each takes only its own text.
			if next.place == earlier.place && (next.GetPlaceholder() == nil || earlier.GetPlaceholder() == nil) {
				next.at.Failf("keep one of them", "%s also sets %s", earlier.at.Path(), next.place)
			}
		}
	}
	return list
}

func (c *compiler) credentialOf(s, secretAt compile.Scope, name, place string) credential {
	return credential{Credential: &injectorv1.Credential{Secret: c.secret(secretAt, name)}, at: s, secrets: []string{name}, place: place}
}

func (c *compiler) compileBasic(s compile.Scope, cfg *egressv1.BasicCredential) credential {
	basic := credential{Credential: new(injectorv1.Credential), at: s, place: authorization}
	if cfg.GetPassword() != "" || cfg.GetUserSecret() == "" {
		basic = c.credentialOf(s, s.Field("password"), cfg.GetPassword(), authorization)
	}
	basic.secrets = append(basic.secrets, cfg.GetUserSecret())
	basic.Form = &injectorv1.Credential_Basic{Basic: &injectorv1.Basic{
		User: cfg.GetUser(), UserSecret: c.optionalSecret(s.Field("user_secret"), cfg.GetUserSecret()),
	}}
	return basic
}

func (c *compiler) compilePlaceholder(s compile.Scope, cfg *egressv1.PlaceholderCredential) credential {
	form := &injectorv1.Placeholder{Text: cmp.Or(cfg.GetText(), Placeholder(cfg.GetSecret()))}
	place := queryPlace(cfg.GetQuery())
	form.Place = &injectorv1.Placeholder_Query{Query: cfg.GetQuery()}
	if cfg.GetHeader() != "" {
		place, form.Place = headerPlace(cfg.GetHeader()), &injectorv1.Placeholder_Header{Header: cfg.GetHeader()}
	}
	if (cfg.GetHeader() == "") == (cfg.GetQuery() == "") {
		s.Fail("a placeholder is looked for in one place", "set either header or query")
	}
	placeholder := c.credentialOf(s, s.Field("secret"), cfg.GetSecret(), place)
	placeholder.Form = &injectorv1.Credential_Placeholder{Placeholder: form}
	return placeholder
}

func (c *compiler) compileAWS(s compile.Scope, cfg *egressv1.AwsCredential) credential {
	aws := c.credentialOf(s, s.Field("secret_access_key"), cfg.GetSecretAccessKey(), authorization)
	aws.secrets = append(aws.secrets, cfg.GetAccessKeyId(), cfg.GetSessionToken())
	aws.Form = &injectorv1.Credential_Aws{Aws: &injectorv1.AwsSignature{
		AccessKeyId:  c.secret(s.Field("access_key_id"), cfg.GetAccessKeyId()),
		SessionToken: c.optionalSecret(s.Field("session_token"), cfg.GetSessionToken()),
		Region:       cfg.GetRegion(), Service: cfg.GetService(),
	}}
	return aws
}

// injectors returns a cluster's upstream filters, which are none without a credential.
func injectors(credentials []credential) (filters []*hcmv3.HttpFilter) {
	for i, credential := range credentials {
		filters = append(filters, httpFilter(fmt.Sprint("credential_", i), &injectorv3.CredentialInjector{
			Overwrite: true, Credential: extension("sendling.credential", credential.Credential),
		}))
	}
	if filters == nil {
		return nil
	}
	return append(filters, httpFilter("envoy.filters.http.upstream_codec", &codecv3.UpstreamCodec{}))
}
