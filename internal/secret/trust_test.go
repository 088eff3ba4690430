package secret_test

import (
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"net"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

func san(kind, matcher string) string {
	return fmt.Sprintf("match_typed_subject_alt_names {san_type: %s matcher {%s}} ", kind, matcher)
}

func spiffeValidator(body string) string {
	return `custom_validator_config {name: "spiffe" typed_config {
		[type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.SPIFFECertValidatorConfig] {` + body + `}}} `
}

func domain(name string, bundle []byte) string {
	return fmt.Sprintf("trust_domains {name: %q trust_bundle {inline_string: %q}} ", name, bundle)
}

func trustedCA(bundle ...[]byte) string {
	return fmt.Sprintf("trusted_ca {inline_string: %q} ", slices.Concat(bundle...))
}

func compileTrust(t *testing.T, text string) *secret.Trust {
	t.Helper()
	f := newFixture(t, nil)
	h := f.inlineTrust("%s", text)
	f.start()
	return load(t, h)
}

func TestSANMatchers(t *testing.T) {
	cert := &x509.Certificate{
		DNSNames:       []string{"API.example.com", "*.wild.test", "db*.part.test", "a.*.mid.test", "xn--*.idn.test"},
		URIs:           []*url.URL{{Scheme: "spiffe", Host: "prod", Path: "/pay"}},
		EmailAddresses: []string{"ops@example.com"},
		IPAddresses:    []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback},
	}
	spiffe := spiffeValidator(domain("prod", newCA(t).PEM()))
	const untyped = `match_subject_alt_names {exact: "spiffe://prod/pay"} `
	tests := []struct {
		base, over string
		want       bool
	}{
		{base: san("DNS", `exact: "api.EXAMPLE.com"`), want: true},
		{base: san("DNS", `exact: "a.wild.test"`), want: true},
		{base: san("DNS", `exact: "a.b.wild.test"`)},
		{base: san("DNS", `exact: "wild.test"`)},
		{base: san("DNS", `exact: ".wild.test"`)},
		{base: san("DNS", `exact: "db1.part.test"`), want: true},
		{base: san("DNS", `exact: "web.part.test"`)},
		{base: san("DNS", `exact: "a.b.mid.test"`)},
		{base: san("DNS", `exact: "xn--a.idn.test"`)},
		{base: san("DNS", `exact: "*.example.com"`)},
		{base: san("DNS", `prefix: "a.wild"`)},
		{base: san("DNS", `suffix: ".wild.test"`), want: true},
		{base: san("DNS", `exact: "spiffe://prod/pay"`)},
		{base: san("URI", `prefix: "spiffe://prod/"`), want: true},
		{base: san("EMAIL", `safe_regex {regex: "ops@.*"}`), want: true},
		{base: san("IP_ADDRESS", `exact: "127.0.0.1"`), want: true},
		{base: san("IP_ADDRESS", `exact: "::1"`), want: true},
		{base: untyped, want: true},
		{base: untyped + san("DNS", `exact: "other"`)},
		{base: untyped, over: san("DNS", `exact: "other"`)},
		{base: san("URI", `prefix: "spiffe:"`), over: san("DNS", `exact: "other"`), want: true},
		{base: san("URI", `exact: "other"`) + san("DNS", `exact: "a.wild.test"`), over: spiffe},
		{base: san("DNS", `exact: "other"`), over: spiffe},
	}
	for _, tt := range tests {
		sans := compileTrust(t, tt.base).Merge(compileTrust(t, tt.over)).SANs
		if got := slices.ContainsFunc(sans, func(m secret.SANMatcher) bool { return m.Match(cert) }); got != tt.want || len(sans) == 0 {
			t.Errorf("%s under %.60s: %d matchers gave %t, want %t", tt.base, tt.over, len(sans), got, tt.want)
		}
	}
}

func TestMerge(t *testing.T) {
	a, b := newCA(t), newCA(t)
	crlA, err := a.Revoke()
	check(t, err)
	crlB, err := b.Revoke()
	check(t, err)
	base := compileTrust(t, trustedCA(a.PEM(), crlA)+fmt.Sprintf(`crl {inline_string: %q} verify_certificate_hash: %q
		allow_expired_certificate: true max_verify_depth {value: 3}`, crlB, strings.Repeat("AB:", 31)+"AB"))
	over := compileTrust(t, trustedCA(b.PEM())+fmt.Sprintf(`verify_certificate_hash: %q verify_certificate_spki: %q
		trust_chain_verification: ACCEPT_UNTRUSTED only_verify_leaf_cert_crl: true max_verify_depth {}`,
		strings.Repeat("cd", 32), base64.StdEncoding.EncodeToString(slices.Repeat([]byte{7}, 32))))

	got := base.Merge(over)
	if !got.Roots.Equal(b.Pool()) || len(got.CRLs) != 1 || got.CRLs[0].CheckSignatureFrom(got.RootCerts[0]) != nil {
		t.Error("trusted_ca must be replaced with the list inside it, and crl kept")
	}
	if len(got.CertHashes) != 2 || got.CertHashes[0][31] != 0xab || got.CertHashes[1][0] != 0xcd || got.SPKIHashes[0][0] != 7 {
		t.Errorf("pins = %x and %x", got.CertHashes, got.SPKIHashes)
	}
	if !got.AllowExpired || !got.AcceptUntrusted || !got.OnlyLeafCRL || *got.MaxDepth != 0 || got.TrustDomains != nil {
		t.Errorf("settings = %+v", got)
	}
	if got := base.Merge(compileTrust(t, "system_root_certs {}")); !got.Roots.Equal(a.Pool()) || len(got.CRLs) != 2 || *got.MaxDepth != 3 {
		t.Error("the system's roots displaced trusted_ca, or settings were lost")
	}
	if compileTrust(t, "").Roots != nil || compileTrust(t, "").Merge(compileTrust(t, "system_root_certs {}")).Roots == nil {
		t.Error("roots must be nil exactly when none are given")
	}
}

func TestTrustProblems(t *testing.T) {
	ca := newCA(t)
	crl, err := ca.Revoke()
	check(t, err)
	tests := []struct{ config, want string }{
		{trustedCA(), "trusted_ca: it is empty"},
		{trustedCA(crl), "trusted_ca: it holds no certificate"},
		{trustedCA(ca.PEM(), ca.PEM()[:100]), "cut short"},
		{fmt.Sprintf("crl {inline_string: %q}", ca.PEM()), "crl: it holds no revocation list"},
		{`verify_certificate_hash: "abcd"`, "verify_certificate_hash[0]: it is not a SHA-256 hash"},
		{`verify_certificate_spki: "!"`, "in base64"},
		{san("URI", `safe_regex {regex: "("}`), "match_typed_subject_alt_names[0].matcher.safe_regex.regex"},
		{`custom_validator_config {name: "other"}`, "custom_validator_config.typed_config: no type is given"},
		{spiffeValidator(domain("Not A Domain", ca.PEM())), "trust_domains[0].name"},
		{spiffeValidator(domain("a", ca.PEM()) + domain("spiffe://a", ca.PEM())), "listed twice"},
		{spiffeValidator(domain("a", append(ca.PEM(), crl...))), "revocation list in a trust bundle"},
		{spiffeValidator(`trust_bundles {inline_string: "{}"}`), "not JSON that lists trust domains"},
	}
	for _, tt := range tests {
		f := newFixture(t, nil)
		f.inlineTrust("%s", tt.config)
		compiletest.WantProblem(t, f.resource, tt.want)
	}
}

func TestSPIFFEBundleMapFile(t *testing.T) {
	name := filepath.Join(t.TempDir(), "bundles.json")
	publish := func(ca *devca.CA) {
		roots := compileTrust(t, trustedCA(ca.PEM())).RootCerts
		bundle, err := spiffebundle.FromX509Authorities(spiffeid.RequireTrustDomainFromString("prod"), roots).Marshal()
		check(t, err)
		replace(t, name, fmt.Sprintf(`{"trust_domains": {"prod": %s}}`, bundle))
	}
	first, second := newCA(t), newCA(t)
	publish(first)
	f := newFixture(t, nil)
	h := f.inlineTrust(spiffeValidator(`trust_bundles {filename: %q}`), name)
	f.start()
	if !first.Pool().Equal(load(t, h).TrustDomains["prod"]) {
		t.Error("the domain lacks its root")
	}
	publish(second)
	xdstest.Eventually(t, "the new root", func() bool { return second.Pool().Equal(load(t, h).TrustDomains["prod"]) })
}
