package transport

import (
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/devca"
)

func spiffeValidator(domains map[string]*devca.CA) string {
	var list string
	for name, ca := range domains {
		list += fmt.Sprintf("trust_domains {name: %q %s}", name, inline("trust_bundle", ca.PEM()))
	}
	return `custom_validator_config {name: "envoy.tls.cert_validator.spiffe" typed_config {` +
		`[type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.SPIFFECertValidatorConfig] {` + list + `}}}`
}

// TestValidationContext holds upstreams and clients to the same rules.
func TestValidationContext(t *testing.T) {
	root, other := must(devca.New("root")), must(devca.New("other"))
	middle := must(root.Intermediate("middle"))
	svid := func(ca *devca.CA, uris ...string) *devca.Leaf {
		return must(ca.Issue(devca.Subject{URIs: uris, DNSNames: []string{"a.test"}}))
	}
	good, deep, stranger := issue(root, "a.test"), issue(middle, "a.test"), issue(other, "a.test")
	yesterday := devca.Subject{CommonName: "old", NotAfter: time.Now().Add(-24 * time.Hour)}
	expired, expiredStranger := must(root.Issue(yesterday)), must(other.Issue(yesterday))
	middleCert := must(x509.ParseCertificate(deep.TLS.Certificate[1]))
	spki := sha256.Sum256(stranger.TLS.Leaf.RawSubjectPublicKeyInfo)
	keyPin := fmt.Sprintf("verify_certificate_spki: %q ", base64.StdEncoding.EncodeToString(spki[:]))
	hashPin := fmt.Sprintf(`verify_certificate_hash: "%x" `, sha256.Sum256(good.TLS.Leaf.Raw))
	ca, spiffe := trusting(root), spiffeValidator(map[string]*devca.CA{"a.test": root, "b.test": other})
	const allowExpired, leafOnly = "allow_expired_certificate: true", "only_verify_leaf_cert_crl: true"

	tests := []struct {
		name, context string
		peer          *devca.Leaf
		// stat and reason are empty if the peer is accepted.
		stat, reason string
	}{
		{"signed", ca, good, "", ""},
		{"signed through an intermediate", ca, deep, "", ""},
		{"intermediate as the anchor", trusting(middle), deep, "", ""},
		{"another CA", ca, stranger, "error", "certificate (subject CN=a.test, issuer CN=other) is not signed by this bundle"},
		{"untrusted accepted", ca + "trust_chain_verification: ACCEPT_UNTRUSTED", stranger, "", ""},
		{"expired", ca, expired, "error", "has expired"},
		{"expired allowed", ca + allowExpired, expired, "", ""},
		{"expired allowed, another CA", ca + allowExpired, expiredStranger, "error", "not signed"},
		{"within depth", ca + "max_verify_depth {value: 2}", deep, "", ""},
		{"too deep", ca + "max_verify_depth {value: 1}", deep, "error", "has 2 CAs above it"},
		{"one SAN matches", ca + san("DNS", "b.test") + san("DNS", "A.test"), good, "", ""},
		{"no SAN matches", ca + san("DNS", "b.test") + san("URI", "a.test"), good, "san", "its names are a.test"},
		{"SAN matches, another CA", ca + san("DNS", "a.test"), stranger, "error", "not signed"},
		{"hash pin", keyPin + hashPin, good, "", ""},
		{"key pin", keyPin + hashPin, stranger, "", ""},
		{"no pin matches", ca + keyPin + hashPin, deep, "cert_hash", "matches none of the pins"},
		{"pin matches, another CA", ca + keyPin, stranger, "error", "not signed"},
		{"not revoked", ca + inline("crl", must(root.Revoke(expired.TLS.Leaf))), good, "", ""},
		{"revoked", ca + inline("crl", must(root.Revoke(good.TLS.Leaf))), good, "error", "is revoked"},
		{"intermediate revoked", ca + inline("crl", must(root.Revoke(middleCert)), must(middle.Revoke())), deep, "error", "is revoked"},
		{"a list is missing", ca + inline("crl", must(middle.Revoke())), deep, "error", "no current revocation list from CN=root"},
		{"leaf's list only", ca + inline("crl", must(middle.Revoke())) + leafOnly, deep, "", ""},
		{"list under another key", ca + inline("crl", must(must(devca.New("root")).Revoke())), good, "error", "no current revocation list"},
		{"SPIFFE", spiffe + san("URI", "spiffe://b.test/web"), svid(other, "spiffe://b.test/web"), "", ""},
		{"SPIFFE, another domain's CA", spiffe, svid(other, "spiffe://a.test/web"), "error", "not signed"},
		{"SPIFFE, unknown domain", spiffe + ca, svid(root, "spiffe://c.test/web"), "error", "trust domain c.test"},
		{"SPIFFE, no ID", spiffe, good, "error", "has 0 URI names"},
		{"SPIFFE, two IDs", spiffe, svid(root, "spiffe://a.test/web", "spiffe://b.test/db"), "error", "has 2 URI names"},
		{"SPIFFE, another scheme", spiffe, svid(root, "https://a.test/web"), "error", "not a SPIFFE ID"},
		{"SPIFFE, another ID", spiffe + san("URI", "spiffe://a.test/db"), svid(root, "spiffe://a.test/web"), "san", "SAN matchers"},
		{"SPIFFE, DNS name", spiffe + san("DNS", "a.test"), svid(root, "spiffe://a.test/web"), "san", "SAN matchers"},
	}
	for _, tt := range tests {
		check := func(t *testing.T, f *fixture, o outcome) {
			t.Helper()
			if tt.stat == "" {
				o.mustSucceed(t)
				f.wantCount("ssl.handshake", 1)
				return
			}
			if o.err == nil || o.peerErr == nil {
				t.Errorf("errors = %v and %v, want a refusal on both sides", o.err, o.peerErr)
			}
			f.wantCount("ssl.handshake", 0)
			f.wantCount("ssl.fail_verify_"+tt.stat, 1)
			f.wantWarning("refused_by=sendling", tt.reason)
		}
		t.Run(tt.name, func(t *testing.T) {
			eachVersion(t, func(t *testing.T, version uint16) {
				f := newFixture(t)
				check(t, f, dial(t, f.client(common(validation(tt.context))), Target{}, upstreamWith(tt.peer, version)))
				f = newFixture(t)
				check(t, f, accept(t, f.server(common(presenting(good), validation(tt.context))), clientWith(tt.peer, version)))
			})
		})
	}
}

func TestSPIFFELeafMayNotSign(t *testing.T) {
	v := newVerifier(nil, client, false)
	for _, leaf := range []*x509.Certificate{{IsCA: true}, {KeyUsage: x509.KeyUsageCertSign}, {KeyUsage: x509.KeyUsageCRLSign}} {
		if _, fault := v.trustDomainRoots(leaf); !strings.Contains(fault, "signing certificate") {
			t.Errorf("fault = %q", fault)
		}
	}
}

func TestCombinedValidationContext(t *testing.T) {
	ca := must(devca.New("root"))
	f := newFixture(t)
	f.defineSecrets(issue(ca, "unused"), ca)
	c := f.client(common("combined_validation_context {default_" + validation(san("DNS", "a.test")) + namedBundle + "}"))

	dial(t, c, Target{}, upstreamWith(issue(ca, "a.test"), 0)).mustSucceed(t)
	dial(t, c, Target{}, upstreamWith(issue(ca, "b.test"), 0))
	dial(t, c, Target{}, upstreamWith(issue(must(devca.New("other")), "a.test"), 0))
	f.wantCount("ssl.fail_verify_san", 1)
	f.wantCount("ssl.fail_verify_error", 1)
	f.wantWarning("ca_bundle=billing-ca")
}

// A bundle that comes while its user compiles may escape both the Problem and the vetting
// of updates, so the handshake must refuse it. Here the Problems are ignored, to stand for that.
func TestLateBundleWithoutCARefusesEveryone(t *testing.T) {
	leaf := issue(must(devca.New("root")), "a.test")
	for context, want := range map[string]string{
		"allow_expired_certificate: true": "nothing to verify a certificate with",
		san("DNS", "a.test"):              "has SAN matchers but no CA",
	} {
		f := newFixture(t)
		c, srv := f.compileClient(common(validation(context))), f.compileServer(common(presenting(leaf), validation(context)))
		if dial(t, c, Target{}, upstreamWith(leaf, 0)).err == nil || accept(t, srv, clientWith(nil, tls.VersionTLS13)).err == nil {
			t.Errorf("a peer was accepted with only %s", context)
		}
		f.wantWarning(want)
	}
}
