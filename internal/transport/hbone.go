package transport

import (
	"crypto/tls"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret"
)

// NewHBONEClient returns the client side of HBONE's TLS: version 1.3, ALPN h2, no resumption,
// and no SNI unless a [Target] has a ServerName. A peer must chain to trust and have one of the
// Target's Identities; with none listed, no peer is accepted. deps needs no Secrets.
func NewHBONEClient(deps Deps, certificate *secret.Handle[secret.Certificate], trust *secret.Handle[secret.Trust]) *Client {
	return &Client{
		params:       params{minVersion: tls.VersionTLS13, maxVersion: tls.VersionTLS13, alpn: []string{"h2"}},
		certificates: certificates{certificate},
		bundle:       bundle{named: trust},
		pinned:       true,
		reporter:     newClientReporter(deps),
	}
}

// VetHBONETrust refuses, at s, a bundle that cannot vouch for a peer's identity, and any update
// that would make it so.
func VetHBONETrust(s compile.Scope, trust *secret.Handle[secret.Trust]) {
	judge := func(s compile.Scope, value *secret.Trust) {
		if defect := hboneDefect(value); defect != "" {
			s.Fail("the CA bundle "+defect, "give it a trusted_ca, and leave trust_chain_verification at its default")
		}
	}
	if value, ok := trust.Load(); ok {
		judge(s, value)
	}
	trust.Vet(s, judge)
}

func hboneDefect(trust *secret.Trust) string {
	switch {
	case acceptsUntrusted(trust):
		return "accepts untrusted certificates, so anyone could claim an HBONE peer's identity"
	case trust.Roots == nil && trust.TrustDomains == nil:
		return "has no CA, so anyone could claim an HBONE peer's identity"
	}
	return ""
}
