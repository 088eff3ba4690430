// Package credentialinjector is Envoy's credential_injector filter: it adds a secret that
// the client never holds to each request.
package credentialinjector

import (
	"cmp"
	"strings"

	injectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/credential_injector/v3"
	genericv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/injected_credentials/generic/v3"
	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/injected_credentials/oauth2/v3"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/types/known/anypb"

	credentialv1 "github.com/sendling/sendling/api/injector/v1"
	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret/oauth2"
	"github.com/sendling/sendling/internal/support"
)

const defaultHeader = "authorization"

// Extension registers the filter for both downstream and upstream chains.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: append(oauth2.Tables(),
			support.Honour(&injectorv3.CredentialInjector{}, "overwrite", "allow_request_without_credential", "credential"),
			support.Honour(&genericv3.Generic{}, "credential", "header", "header_value_prefix"),
			support.Honour(&credentialv1.Credential{}, "secret", "header", "basic", "query", "placeholder", "aws", "allow_echo", "replay_on_401"),
			support.Honour(&credentialv1.Header{}, "name", "prefix"),
			support.Honour(&credentialv1.Basic{}, "user", "user_secret"),
			support.Honour(&credentialv1.Query{}, "name"),
			support.Honour(&credentialv1.Placeholder{}, "text", "header", "query"),
			support.Honour(&credentialv1.AwsSignature{}, "access_key_id", "session_token", "region", "service"),
		),
		HTTPFilter:         extension.NewFactory(compileDownstream),
		UpstreamHTTPFilter: extension.NewFactory(compileUpstream),
	}
}

func compileDownstream(ctx extension.Context, cfg *injectorv3.CredentialInjector) message.Filter {
	f := compileFilter(ctx, cfg)
	if f.credential != nil {
		if _, signs := f.credential.form.(*awsForm); signs {
			ctx.Scope.Field("credential").Field("typed_config").Field("aws").Fail(
				"a listener's filter runs before the route's rewrites, which would break the signature",
				"move the filter to the cluster's http_filters, or to the router's upstream_http_filters")
		}
	}
	return f
}

func compileUpstream(ctx extension.Context, cfg *injectorv3.CredentialInjector) message.Filter {
	return compileFilter(ctx, cfg)
}

func compileFilter(ctx extension.Context, cfg *injectorv3.CredentialInjector) *injector {
	ctx.MarkCredential()
	ctx.Stats = ctx.Stats.Sub("credential_injector")
	f := &injector{
		credential:    compileCredential(ctx.Field("credential").Field("typed_config"), cfg.GetCredential().GetTypedConfig()),
		overwrite:     cfg.GetOverwrite(),
		allowMissing:  cfg.GetAllowRequestWithoutCredential(),
		log:           ctx.Log().With("component", "secret", "filter", ctx.FilterName),
		injected:      ctx.Stats.Counter("injected"),
		failed:        ctx.Stats.Counter("failed"),
		alreadyExists: ctx.Stats.Counter("already_exists"),
	}
	if f.credential != nil && f.credential.replay {
		f.replayed = ctx.Stats.Counter("replayed")
	}
	if f.credential != nil && f.credential.scrubs {
		f.scrubbed, f.unreadable = ctx.Stats.Counter("scrubbed"), ctx.Stats.Counter("unreadable")
	}
	return f
}

func compileCredential(ctx extension.Context, packed *anypb.Any) *credential {
	generic, client, own := new(genericv3.Generic), new(oauth2v3.OAuth2), new(credentialv1.Credential)
	switch {
	case packed.MessageIs(own):
		if compile.Unpack(ctx.Scope, packed, own) {
			return compileOwn(ctx, own)
		}
	case packed.MessageIs(generic):
		if compile.Unpack(ctx.Scope, packed, generic) {
			return compileGeneric(ctx, generic)
		}
	case packed.MessageIs(client):
		if compile.Unpack(ctx.Scope, packed, client) {
			deps := oauth2.Deps{Secrets: ctx.Secrets, Clusters: ctx.Clusters, Stats: ctx.Stats}
			return &credential{form: bearer(), secrets: handles{mainPart: oauth2.Compile(ctx.Scope, deps, client)}}
		}
	default:
		ctx.Failf(`set "@type" to generic.v3.Generic or oauth2.v3.OAuth2, of envoy.extensions.http.injected_credentials, or to sendling.injector.v1.Credential`,
			"type %q is not a source of credentials", compile.TypeName(packed))
	}
	return nil
}

func compileGeneric(ctx extension.Context, cfg *genericv3.Generic) *credential {
	return &credential{
		form: headerForm{
			header: header(compileHeader(ctx.Scope.Field("header"), cfg.GetHeader())),
			prefix: compilePrefix(ctx.Scope.Field("header_value_prefix"), cfg.GetHeaderValuePrefix()),
		},
		secrets: handles{mainPart: ctx.Secrets.Token(ctx.Scope.Field("credential"), cfg.GetCredential())},
	}
}

func compileHeader(s compile.Scope, name string) string {
	name = compile.HeaderName(s, cmp.Or(name, defaultHeader))
	if codec.IsFramingField(name) {
		s.Failf("choose another header", "header %q frames or addresses the request, so it cannot carry a credential", name)
	}
	return name
}

func compilePrefix(s compile.Scope, prefix string) string {
	if !httpguts.ValidHeaderFieldValue(prefix) || prefix != strings.TrimLeft(prefix, " \t") {
		s.Fail("it cannot start a header's value", "remove control characters and leading white space")
	}
	return prefix
}
