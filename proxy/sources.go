package proxy

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
)

// defineSources offers the bootstrap's named sources to all that takes a secret. Only the
// bootstrap can define one, since some run commands.
func (p *Proxy) defineSources(s compile.Scope, extensions []*corev3.TypedExtensionConfig) {
	defined := false
	for i, extension := range extensions {
		at, cfg := s.Index(i).Field("typed_config"), new(secretsv1.Sources)
		if !extension.GetTypedConfig().MessageIs(cfg) || !compile.Unpack(at, extension.GetTypedConfig(), cfg) {
			continue
		}
		if defined {
			at.Fail("this extension is configured twice", "merge the two")
			continue
		}
		defined = true
		p.sources.Compile(at.Field("secrets"), cfg.GetSecrets(), cfg.GetDirectory()).Offer(p.services.Secrets)
	}
}
