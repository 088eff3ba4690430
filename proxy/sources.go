package proxy

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/source"
)

// defineSources offers the bootstrap's named sources to all that takes a secret. Only the
// bootstrap can define one, since some run commands.
func (p *Proxy) defineSources(s compile.Scope, extensions []*corev3.TypedExtensionConfig) {
	p.namedResource = s.NewPart()
	p.resources = append(p.resources, p.namedResource)
	p.named = p.compileSources(p.namedResource.Scope(), extensions)
	p.named.Offer(p.services.Secrets)
}

func (p *Proxy) compileSources(s compile.Scope, extensions []*corev3.TypedExtensionConfig) *source.Set {
	var set *source.Set
	for i, extension := range extensions {
		at, cfg := s.Index(i).Field("typed_config"), new(secretsv1.Sources)
		switch {
		case !extension.GetTypedConfig().MessageIs(cfg) || !compile.Unpack(at, extension.GetTypedConfig(), cfg):
		case set != nil:
			at.Fail("this extension is configured twice", "merge the two")
		default:
			set = p.sources.Compile(at.Field("secrets"), cfg.GetSecrets(), cfg.GetDirectory())
		}
	}
	if set == nil {
		return p.sources.Compile(s, nil, "")
	}
	return set
}
