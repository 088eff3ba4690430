package transport

import (
	"log/slog"
	"strings"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret"
)

// certificates are the ones that a context may present.
type certificates []*secret.Handle[secret.Certificate]

func compileCertificates(s compile.Scope, store *secret.Store, cfg *tlsv3.CommonTlsContext) certificates {
	var handles certificates
	for i, inline := range cfg.GetTlsCertificates() {
		handles = append(handles, store.InlineCertificate(s.Field("tls_certificates").Index(i), inline))
	}
	if len(handles) > 0 && len(cfg.GetTlsCertificateSdsSecretConfigs()) > 0 {
		s.Fail("tls_certificates and tls_certificate_sds_secret_configs are both set", "keep one of them")
	}
	for i, named := range cfg.GetTlsCertificateSdsSecretConfigs() {
		handles = append(handles, store.Certificate(s.Field("tls_certificate_sds_secret_configs").Index(i), named))
	}
	return handles
}

// attr names the certificates in a log.
func (c certificates) attr(key string) slog.Attr {
	names := make([]string, len(c))
	for i, handle := range c {
		names[i] = handle.Name()
	}
	return nameAttr(key, strings.Join(names, ","))
}

func nameAttr(key, name string) slog.Attr {
	if name == "" {
		name = "none"
	}
	return slog.String(key, name)
}

// bundle is a context's validation context. Either half may be nil, and named overlays inline.
type bundle struct {
	inline, named *secret.Handle[secret.Trust]
	// scope is where it is configured.
	scope compile.Scope
}

// trustPair is the value of a bundle's halves at one moment.
type trustPair struct{ inline, named *secret.Trust }

// merged is nil if no validation context is configured.
func (p trustPair) merged() *secret.Trust { return p.inline.Merge(p.named) }

func compileBundle(s compile.Scope, store *secret.Store, cfg *tlsv3.CommonTlsContext) bundle {
	var b bundle
	switch chosen := cfg.GetValidationContextType().(type) {
	case *tlsv3.CommonTlsContext_ValidationContext:
		b.scope = s.Field("validation_context")
		if proto.Size(chosen.ValidationContext) == 0 {
			// Control planes write an empty one to mean that there is none.
			b.scope.Warn("it is empty, so the peer's certificate is not verified")
		} else {
			b.inline = store.InlineTrust(b.scope, chosen.ValidationContext)
		}
	case *tlsv3.CommonTlsContext_ValidationContextSdsSecretConfig:
		b.scope = s.Field("validation_context_sds_secret_config")
		b.named = store.Trust(b.scope, chosen.ValidationContextSdsSecretConfig)
	case *tlsv3.CommonTlsContext_CombinedValidationContext:
		b.scope = s.Field("combined_validation_context")
		combined := chosen.CombinedValidationContext
		b.inline = store.InlineTrust(b.scope.Field("default_validation_context"), combined.GetDefaultValidationContext())
		if named := combined.GetValidationContextSdsSecretConfig(); named != nil {
			b.named = store.Trust(b.scope.Field("validation_context_sds_secret_config"), named)
		}
	}
	return b
}

func (b *bundle) configured() bool { return b.inline != nil || b.named != nil }

// load returns the name of a half that has no value, if there is one.
func (b *bundle) load() (pair trustPair, missing string, ok bool) {
	if b.inline != nil {
		if pair.inline, ok = b.inline.Load(); !ok {
			return pair, b.inline.Name(), false
		}
	}
	if b.named != nil {
		if pair.named, ok = b.named.Load(); !ok {
			return pair, b.named.Name(), false
		}
	}
	return pair, "", true
}

// check refuses a bundle that is of no use, and any update that would make it so.
func (b *bundle) check(needsCA bool) {
	judge := func(s compile.Scope, pair trustPair) {
		if defect := trustDefect(pair.merged(), needsCA); defect != "" {
			s.Fail("the validation context "+defect, "add trusted_ca")
		}
	}
	if pair, _, ok := b.load(); ok && b.configured() {
		judge(b.scope, pair)
	}
	if b.named != nil {
		b.named.Vet(b.scope, func(s compile.Scope, update *secret.Trust) {
			pair, _, _ := b.load()
			judge(s, trustPair{inline: pair.inline, named: update})
		})
	}
}

// attr names the bundle in a log.
func (b *bundle) attr() slog.Attr {
	var name string
	if b.named != nil {
		name = b.named.Name()
	} else if b.inline != nil {
		name = b.inline.Name()
	}
	return nameAttr("ca_bundle", name)
}
