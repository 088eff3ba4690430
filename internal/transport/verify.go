package transport

import (
	"crypto/sha256"
	"crypto/x509"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/certpool"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/tlstext"
)

// verifier checks peers against one value of a validation context.
type verifier struct {
	// trust is empty, and so accepts anything, if no validation context is configured.
	trust *secret.Trust
	peer  role
	// roots are the trust's, made timeless if it allows expired certificates.
	roots *x509.CertPool
	// defect, if not empty, is why no peer can be accepted.
	defect string
}

// expectedName is what the peer's certificate must cover. The zero value asks nothing.
type expectedName struct {
	host string
	// replacesMatchers is true if the SAN matchers then do not apply.
	replacesMatchers bool
	// sni is set over QUIC, where Envoy checks it unasked, and so configurations rely on that.
	sni string
	// identities are URI names, of which the certificate must have one.
	identities []string
}

// newVerifier takes a nil trust for a context with no validation context.
func newVerifier(trust *secret.Trust, peer role, needsCA bool) *verifier {
	if trust == nil {
		return &verifier{trust: new(secret.Trust), peer: peer}
	}
	v := &verifier{trust: trust, peer: peer, roots: trust.Roots, defect: trustDefect(trust, needsCA)}
	if trust.AllowExpired && len(trust.RootCerts) > 0 {
		v.roots = certpool.Of(timeless(trust.RootCerts))
	}
	return v
}

// trustDefect says why a validation context cannot do what it was configured for, or is empty.
func trustDefect(trust *secret.Trust, needsCA bool) string {
	switch {
	case trust.Roots != nil || trust.TrustDomains != nil:
		return ""
	case len(trust.SANs) > 0:
		return "has SAN matchers but no CA, and anyone can put any name in a certificate"
	case needsCA:
		return "has no CA, which auto_sni_san_validation needs"
	case len(trust.CRLs) > 0:
		return "has a revocation list but no CA"
	case !hasPins(trust) && !trust.AcceptUntrusted:
		return "has no CA and no pins, and so nothing to verify a certificate with"
	}
	return ""
}

func hasPins(trust *secret.Trust) bool { return len(trust.CertHashes)+len(trust.SPKIHashes) > 0 }

// acceptsUntrusted is never true with the SPIFFE validator, as in Envoy.
func acceptsUntrusted(trust *secret.Trust) bool {
	return trust.AcceptUntrusted && trust.TrustDomains == nil
}

// demandsCertificate reports whether a client without a certificate cannot meet the context.
func (v *verifier) demandsCertificate() bool {
	t := v.trust
	return !acceptsUntrusted(t) && (t.TrustDomains != nil || len(t.SANs) > 0 || hasPins(t))
}

// verify returns a *failure if it refuses the chain, which starts with the peer's own certificate.
func (v *verifier) verify(chain []*x509.Certificate, name expectedName) error {
	if acceptsUntrusted(v.trust) {
		return nil
	}
	leaf := chain[0]
	if fault := v.chainFault(chain); fault != "" {
		return v.refuse(untrusted, leaf, fault)
	}
	for _, host := range [...]string{name.host, name.sni} {
		if host != "" && leaf.VerifyHostname(host) != nil {
			return v.refuse(wrongName, leaf, fmt.Sprintf("is not for %q: %s", host, describeNames(leaf)))
		}
	}
	if name.identities != nil && !slices.ContainsFunc(leaf.URIs, func(uri *url.URL) bool { return slices.Contains(name.identities, uri.String()) }) {
		return v.refuse(wrongName, leaf, fmt.Sprintf("is not for %s: %s", clip(strings.Join(name.identities, " or ")), describeNames(leaf)))
	}
	if !name.replacesMatchers && !v.matchesSANs(leaf) {
		return v.refuse(wrongName, leaf, "matches none of the SAN matchers: "+describeNames(leaf))
	}
	if !v.matchesPins(leaf) {
		return v.refuse(wrongHash, leaf, "matches none of the pins: its SHA-256 hash is "+tlstext.Fingerprint(leaf))
	}
	return nil
}

func (v *verifier) refuse(kind failureKind, leaf *x509.Certificate, fault string) *failure {
	return &failure{kind: kind, refusedBy: us, reason: fmt.Sprintf("the %s's certificate (subject %s, issuer %s) %s",
		v.peer, describeName(tlstext.Subject(leaf)), describeName(tlstext.Issuer(leaf)), fault)}
}

func (v *verifier) matchesSANs(leaf *x509.Certificate) bool {
	if v.trust.TrustDomains != nil {
		// A trust domain vouches for SPIFFE IDs alone.
		leaf = &x509.Certificate{URIs: leaf.URIs}
	}
	return len(v.trust.SANs) == 0 || slices.ContainsFunc(v.trust.SANs, func(m secret.SANMatcher) bool { return m.Match(leaf) })
}

func (v *verifier) matchesPins(leaf *x509.Certificate) bool {
	return !hasPins(v.trust) ||
		slices.Contains(v.trust.CertHashes, sha256.Sum256(leaf.Raw)) ||
		slices.Contains(v.trust.SPKIHashes, sha256.Sum256(leaf.RawSubjectPublicKeyInfo))
}

func describeName(name string) string {
	if name == "" {
		return "empty"
	}
	return clip(name)
}

func describeNames(leaf *x509.Certificate) string {
	names := slices.Concat(leaf.DNSNames, leaf.EmailAddresses)
	for _, uri := range leaf.URIs {
		names = append(names, uri.String())
	}
	for _, ip := range leaf.IPAddresses {
		names = append(names, ip.String())
	}
	if len(names) == 0 {
		return "it has no subject alternative names"
	}
	return "its names are " + clip(strings.Join(names, ", "))
}

// clip bounds text that a peer chose.
func clip(text string) string {
	const limit = 300
	if len(text) > limit {
		return text[:limit] + "..."
	}
	return text
}
