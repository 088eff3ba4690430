package transport

import (
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/support"
)

func TestTablesNameRealFields(t *testing.T) {
	if _, err := support.NewChecker(Tables()); err != nil {
		t.Error(err)
	}
}

func TestPlaintext(t *testing.T) {
	const typed = "typed_config {[type.googleapis.com/envoy.extensions.transport_sockets.raw_buffer.v3.RawBuffer] {}}"
	for _, cfg := range []*corev3.TransportSocket{
		nil, {Name: "envoy.transport_sockets.raw_buffer"}, compiletest.Parse(t, new(corev3.TransportSocket), typed),
	} {
		f := newFixture(t)
		if CompileClient(f.resource.Scope(), f.deps, cfg) != nil || CompileServer(f.resource.Scope(), f.deps, cfg) != nil {
			t.Errorf("%v is not plaintext", cfg)
		}
		compiletest.Start(t, f.resource)
	}
}

func TestOtherSocketsAreNotTakenForPlaintext(t *testing.T) {
	for text, want := range map[string]string{
		`name: "envoy.transport_sockets.tls"`: "typed_config: no type is given",
		socket("DownstreamTlsContext", ""):    "DownstreamTlsContext is not supported here",
	} {
		f := newFixture(t)
		CompileClient(f.resource.Scope(), f.deps, compiletest.Parse(t, new(corev3.TransportSocket), text))
		compiletest.WantProblem(t, f.resource, want)
	}
}

func TestProblems(t *testing.T) {
	ca := must(devca.New("root"))
	ours := presenting(issue(ca, "a.test"))
	pinned := validation(`verify_certificate_spki: "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA="`)
	for _, tt := range []struct{ context, want string }{
		{common(ours, ours), "only one certificate"},
		{common(validation(san("DNS", "a.test"))), "validation_context: the validation context has SAN matchers but no CA"},
		{common(validation(inline("crl", must(ca.Revoke())))), "has a revocation list but no CA"},
		{common(validation("allow_expired_certificate: true")), "nothing to verify a certificate with"},
		{"auto_sni_san_validation: true", "auto_sni_san_validation: there is no CA"},
		{"auto_sni_san_validation: true " + common(pinned), "which auto_sni_san_validation needs"},
		{`sni: "a\000b"`, "NUL"},
		{common("tls_params {tls_maximum_protocol_version: TLSv1_1}"), "the minimum version, TLS 1.2, is above"},
		{common(`tls_params {cipher_suites: "PSK-AES128-CBC-SHA:ECDHE-RSA-RC4-SHA"}`), "cipher_suites: none of these names"},
		{common(`tls_params {cipher_suites: "AES128-SHA:!SHA1"}`), `the rule "!SHA1"`},
		{common(`tls_params {ecdh_curves: "X448"}`), "ecdh_curves: none of these names"},
	} {
		f := newFixture(t)
		f.compileClient(tt.context)
		compiletest.WantProblem(t, f.resource, tt.want)
	}
	for _, tt := range []struct{ context, want string }{
		{"", "a server needs a certificate"},
		{common(ours, namedCertificate), "are both set"},
		{"require_client_certificate {value: true}" + common(ours), "require_client_certificate: there is no CA"},
		{"require_client_certificate {value: true}" + common(ours, validation()), "require_client_certificate: there is no CA"},
	} {
		f := newFixture(t)
		f.compileServer(tt.context)
		compiletest.WantProblem(t, f.resource, tt.want)
	}
}
