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
	factory := extension.NewFactory(compileFilter)
	return extension.Extension{
		Tables: append(oauth2.Tables(),
			support.Honour(&injectorv3.CredentialInjector{}, "overwrite", "allow_request_without_credential", "credential"),
			support.Honour(&genericv3.Generic{}, "credential", "header", "header_value_prefix"),
			support.Honour(&credentialv1.Credential{}, "secret", "header", "replay_on_401"),
			support.Honour(&credentialv1.Header{}, "name", "prefix"),
		),
		HTTPFilter:         factory,
		UpstreamHTTPFilter: factory,
	}
}

func compileFilter(ctx extension.Context, cfg *injectorv3.CredentialInjector) message.Filter {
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
			return &credential{header: defaultHeader, prefix: "Bearer ", token: oauth2.Compile(ctx.Scope, deps, client)}
		}
	default:
		ctx.Failf(`set "@type" to generic.v3.Generic or oauth2.v3.OAuth2, of envoy.extensions.http.injected_credentials, or to sendling.injector.v1.Credential`,
			"type %q is not a source of credentials", compile.TypeName(packed))
	}
	return nil
}

func compileGeneric(ctx extension.Context, cfg *genericv3.Generic) *credential {
	return &credential{
		header: compileHeader(ctx.Scope.Field("header"), cfg.GetHeader()),
		prefix: compilePrefix(ctx.Scope.Field("header_value_prefix"), cfg.GetHeaderValuePrefix()),
		token:  ctx.Secrets.Token(ctx.Scope.Field("credential"), cfg.GetCredential()),
	}
}

func compileOwn(ctx extension.Context, cfg *credentialv1.Credential) *credential {
	c := &credential{
		header: defaultHeader, prefix: "Bearer ", replay: cfg.GetReplayOn_401(),
		token: ctx.Secrets.Token(ctx.Scope.Field("secret"), cfg.GetSecret()),
	}
	if header := cfg.GetHeader(); header != nil {
		c.header = compileHeader(ctx.Scope.Field("header").Field("name"), header.GetName())
		c.prefix = compilePrefix(ctx.Scope.Field("header").Field("prefix"), header.GetPrefix())
	}
	return c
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
