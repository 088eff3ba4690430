package grant

import (
	"maps"
	"slices"
	"strings"

	sdsv1 "github.com/sendling/sendling/api/sds/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/oidc"
	"github.com/sendling/sendling/internal/tokenserver/identity"
)

// condition is one thing that must hold of a caller.
type condition func(*identity.Identity) bool

func compileCallers(s compile.Scope, cfg *sdsv1.Callers, known Known) (all []condition) {
	if cfg == nil {
		cfg = new(sdsv1.Callers)
	}
	if cfg.Uid != nil {
		all = append(all, func(id *identity.Identity) bool { return id.Process != nil && id.Process.UID == cfg.GetUid() })
	}
	if cfg.Gid != nil {
		all = append(all, func(id *identity.Identity) bool { return id.Process != nil && id.Process.GID == cfg.GetGid() })
	}
	if all != nil && !known.UnixSocket {
		s.Warn("it matches nobody, since no listener is a Unix socket")
	}
	if cfg.Spiffe != nil {
		all = append(all, compileSPIFFE(s.Field("spiffe"), cfg.GetSpiffe(), known))
	}
	if cfg.GetJwt() != nil {
		all = append(all, compileJWT(s.Field("jwt"), cfg.GetJwt(), known)...)
	}
	if cfg.ServiceAccount != nil {
		all = append(all, compileServiceAccount(s.Field("service_account"), cfg.GetServiceAccount(), known))
		if cfg.GetJwt() != nil {
			s.Fail("a bearer token is judged by a JWT provider or by Kubernetes, never by both", "keep one of jwt and service_account")
		}
	}
	if all == nil {
		s.Fail("it names no callers", "give uid, gid, spiffe, jwt or service_account")
	}
	return all
}

func compileSPIFFE(s compile.Scope, text string, known Known) condition {
	if !strings.HasPrefix(text, "spiffe://") || strings.HasSuffix(text, "/") {
		s.Fail("this is not a SPIFFE ID", "write it as in spiffe://prod/ns/pay/sa/*")
	} else if len(known.Verifier.ClientCAs) == 0 {
		s.Warn("it matches nobody, since no listener has tls.client_ca")
	}
	wanted := compilePattern(s, text)
	return func(id *identity.Identity) bool { return id.SPIFFE != "" && wanted.MatchString(id.SPIFFE) }
}

func compileServiceAccount(s compile.Scope, text string, known Known) condition {
	if parts := strings.Split(text, "/"); len(parts) != 2 || slices.Contains(parts, "") {
		s.Fail("this is not NAMESPACE/NAME", "write it as in pay/api or pay/*")
	}
	if known.Verifier.Review == nil {
		s.Fail("tokens are reviewed only for an audience", "add a section such as kubernetes: {audiences: [sendling-sds]}")
	}
	wanted := compilePattern(s, text)
	return func(id *identity.Identity) bool {
		return id.ServiceAccount != "" && wanted.MatchString(id.ServiceAccount)
	}
}

func compileJWT(s compile.Scope, cfg *sdsv1.JwtCallers, known Known) (all []condition) {
	if providers := known.Verifier.Providers; providers[cfg.GetProvider()] == nil {
		s.Field("provider").Failf(suggest(cfg.GetProvider(), slices.Sorted(maps.Keys(providers)), "name one of jwt_providers"),
			"no provider is named %q", cfg.GetProvider())
	}
	require := func(s compile.Scope, claim, text string) {
		wanted := compilePattern(s, text)
		all = append(all, func(id *identity.Identity) bool {
			return oidc.ClaimMatches(id.Claims[cfg.GetProvider()][claim], wanted)
		})
	}
	if cfg.Subject != nil {
		require(s.Field("subject"), "sub", cfg.GetSubject())
	}
	for _, claim := range slices.Sorted(maps.Keys(cfg.GetClaims())) {
		require(s.Field("claims").Key(claim), claim, cfg.GetClaims()[claim])
	}
	if all == nil {
		s.Fail("it would match everyone who can get a token from this issuer", `give subject or claims; subject: "**" does mean everyone`)
		return []condition{func(*identity.Identity) bool { return false }}
	}
	return all
}
