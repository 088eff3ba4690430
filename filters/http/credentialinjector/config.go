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
		),
		HTTPFilter:         factory,
		UpstreamHTTPFilter: factory,
	}
}

func compileFilter(ctx extension.Context, cfg *injectorv3.CredentialInjector) message.Filter {
	ctx.MarkCredential()
	ctx.Stats = ctx.Stats.Sub("credential_injector")
	return &injector{
		credential:    compileCredential(ctx.Field("credential").Field("typed_config"), cfg.GetCredential().GetTypedConfig()),
		overwrite:     cfg.GetOverwrite(),
		allowMissing:  cfg.GetAllowRequestWithoutCredential(),
		log:           ctx.Log().With("component", "secret", "filter", ctx.FilterName),
		injected:      ctx.Stats.Counter("injected"),
		failed:        ctx.Stats.Counter("failed"),
		alreadyExists: ctx.Stats.Counter("already_exists"),
	}
}

func compileCredential(ctx extension.Context, packed *anypb.Any) *credential {
	generic, client := new(genericv3.Generic), new(oauth2v3.OAuth2)
	switch {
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
		ctx.Failf(`set "@type" to generic.v3.Generic or oauth2.v3.OAuth2, of envoy.extensions.http.injected_credentials`,
			"type %q is not a source of credentials", compile.TypeName(packed))
	}
	return nil
}

func compileGeneric(ctx extension.Context, cfg *genericv3.Generic) *credential {
	c := &credential{
		header: compile.HeaderName(ctx.Scope.Field("header"), cmp.Or(cfg.GetHeader(), defaultHeader)),
		prefix: cfg.GetHeaderValuePrefix(),
		token:  ctx.Secrets.Token(ctx.Scope.Field("credential"), cfg.GetCredential()),
	}
	if codec.IsFramingField(c.header) {
		ctx.Field("header").Failf("choose another header", "header %q frames or addresses the request, so it cannot carry a credential", c.header)
	}
	if !httpguts.ValidHeaderFieldValue(c.prefix) || c.prefix != strings.TrimLeft(c.prefix, " \t") {
		ctx.Field("header_value_prefix").Fail("it cannot start a header's value", "remove control characters and leading white space")
	}
	return c
}
