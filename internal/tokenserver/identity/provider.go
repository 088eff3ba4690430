package identity

import (
	"context"
	"crypto/x509"

	sdsv1 "github.com/sendling/sendling/api/sds/v1"
	"github.com/sendling/sendling/internal/certpool"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/oidc"
	"github.com/sendling/sendling/internal/source"
)

// Provider verifies the JWTs of one issuer.
type Provider struct {
	// Input is the source of its keys, or of the CA with which it fetches them. It may be nil.
	Input *source.Feed

	verifier *oidc.Verifier
	// remote is nil if Input gives the keys.
	remote *oidc.RemoteKeys
}

// CompileProvider takes over the keys that previous, which may be nil, has fetched from the same place.
func CompileProvider(s compile.Scope, set *source.Set, name string, cfg *sdsv1.JwtProvider, previous *Provider) *Provider {
	oidc.CheckAudiences(s.Field("audiences"), cfg.GetAudiences(), "sendling-sds")
	p, issuer := new(Provider), cfg.GetIssuer()
	label := "jwt_providers." + name
	if cfg.GetKeys() != nil {
		if cfg.GetCa() != nil {
			s.Field("ca").Fail("with keys, nothing is fetched", "remove it")
		}
		p.Input = source.Expect(s.Field("keys"), set.Inline(s.Field("keys"), label+".keys", cfg.GetKeys()), source.Text)
		p.verifier = oidc.NewVerifier(issuer, cfg.GetAudiences(), oidc.LocalKeys(p.Input.NeedText))
		return p
	}
	if cfg.GetCa() != nil {
		p.Input = set.InlineBundle(s.Field("ca"), label+".ca", cfg.GetCa())
	}
	origin := oidc.Origin{Issuer: issuer, URL: cfg.GetJwksUrl()}
	origin.Check(s, "keys")
	if previous != nil && previous.remote != nil && previous.remote.Origin() == origin {
		p.remote = previous.remote
	} else {
		p.remote = oidc.NewRemoteKeys(origin, s.Log().With("jwt_provider", name))
	}
	var roots oidc.Roots
	if p.Input != nil {
		roots = p.roots
	}
	p.remote.Keep(s, roots)
	p.verifier = oidc.NewVerifier(issuer, cfg.GetAudiences(), func(ctx context.Context, kid string) (*jwks.Set, error) {
		return p.remote.Get(ctx, kid, roots)
	})
	return p
}

// KeysAreStale reports whether the last fetch of its keys failed.
func (p *Provider) KeysAreStale() bool { return p.remote != nil && p.remote.Overview().Err != nil }

func (p *Provider) roots() (*x509.CertPool, error) {
	bundle, err := p.Input.Need()
	if err != nil {
		return nil, err
	}
	return certpool.Of(bundle.Roots()), nil
}
