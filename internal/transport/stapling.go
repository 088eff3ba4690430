package transport

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"slices"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret"
)

// staplePolicy says what becomes of a certificate that has no current OCSP response.
type staplePolicy tlsv3.DownstreamTlsContext_OcspStaplePolicy

const (
	strictStapling = staplePolicy(tlsv3.DownstreamTlsContext_STRICT_STAPLING)
	mustStaple     = staplePolicy(tlsv3.DownstreamTlsContext_MUST_STAPLE)
)

// check refuses a certificate, and any update of one, that the policy could never allow. s is the policy's position.
func (p staplePolicy) check(s compile.Scope, srv *Server) {
	if p != mustStaple {
		return
	}
	if srv.minter != nil {
		s.Fail("a certificate that is made on demand has no OCSP response", "remove it")
	}
	judge := func(s compile.Scope, cert *secret.Certificate) {
		if cert.Staple == nil {
			s.Fail("ocsp_staple_policy is MUST_STAPLE, and a certificate has no OCSP response", "set its ocsp_staple")
		}
	}
	for _, handle := range srv.certificates {
		if cert, ok := handle.Load(); ok {
			judge(s, cert)
		}
		handle.Vet(s, judge)
	}
}

// allows reports whether cert may be presented to the client that sent hello.
func (p staplePolicy) allows(cert *secret.Certificate, hello *tls.ClientHelloInfo) bool {
	needsCurrent := p == mustStaple || cert.Staple != nil && (p == strictStapling || promisesStaple(cert.TLS().Leaf))
	return !needsCurrent || !asksForStaple(hello) || cert.Staple.Current()
}

// promisesStaple reports whether leaf has the must-staple extension of RFC 7633.
func promisesStaple(leaf *x509.Certificate) bool {
	return slices.ContainsFunc(leaf.Extensions, func(e pkix.Extension) bool {
		if !e.Id.Equal(asn1.ObjectIdentifier{1, 3, 6, 1, 5, 5, 7, 1, 24}) {
			return false
		}
		var features []int
		_, err := asn1.Unmarshal(e.Value, &features)
		return err == nil && slices.Contains(features, statusRequest)
	})
}

// statusRequest is the TLS extension that asks for an OCSP response.
const statusRequest = 5

func asksForStaple(hello *tls.ClientHelloInfo) bool {
	return slices.Contains(hello.Extensions, statusRequest)
}

// staple returns cert as it is presented. Only a certificate or a policy that speaks of OCSP has it counted.
func (srv *Server) staple(cert *secret.Certificate, hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	if cert.Staple == nil && srv.stapling != mustStaple || !asksForStaple(hello) {
		return cert.TLS(), nil
	}
	ssl := srv.reporter.ssl
	ssl.Counter("ocsp_staple_requests").Inc()
	switch {
	case cert.Staple.Current():
		ssl.Counter("ocsp_staple_responses").Inc()
		stapled := *cert.TLS()
		stapled.OCSPStaple = cert.Staple.DER
		return &stapled, nil
	case srv.stapling.allows(cert, hello):
		ssl.Counter("ocsp_staple_omitted").Inc()
		return cert.TLS(), nil
	}
	ssl.Counter("ocsp_staple_failed").Inc()
	return nil, &failure{refusedBy: us, reason: "our certificate has no current OCSP response, and its must-staple extension or ocsp_staple_policy demands one; renew ocsp_staple"}
}
