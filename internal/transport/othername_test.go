package transport

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"fmt"
	"testing"

	"github.com/sendling/sendling/internal/devca"
)

// withOtherName returns a certificate whose only name is a UTF-8 otherName.
func withOtherName(ca *devca.CA, oid asn1.ObjectIdentifier, name string) *devca.Leaf {
	entry := must(asn1.MarshalWithParams(struct {
		Type  asn1.ObjectIdentifier
		Value string `asn1:"explicit,tag:0,utf8"`
	}{oid, name}, "tag:0"))
	return extended(ca, pkix.Extension{Id: asn1.ObjectIdentifier{2, 5, 29, 17}, Value: must(asn1.Marshal([]asn1.RawValue{{FullBytes: entry}}))})
}

// extended returns a certificate for alice that has an extension of the caller's.
func extended(ca *devca.CA, extension pkix.Extension) *devca.Leaf {
	leaf, signer := issue(ca, "alice"), must(tls.X509KeyPair(ca.PEM(), must(ca.KeyPEM())))
	template := leaf.TLS.Leaf
	template.ExtraExtensions = []pkix.Extension{extension}
	der := must(x509.CreateCertificate(rand.Reader, template, signer.Leaf, template.PublicKey, signer.PrivateKey))
	leaf.TLS.Certificate, leaf.CertPEM = [][]byte{der}, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	return leaf
}

func TestOtherNameMatcher(t *testing.T) {
	ca, principal := must(devca.New("root")), asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 311, 20, 2, 3}
	matcher := fmt.Sprintf(`match_typed_subject_alt_names {san_type: OTHER_NAME oid: %q matcher {prefix: "alice"}}`, principal)
	srv := newFixture(t).server(common(presenting(issue(ca, "gateway.test")), validation(trusting(ca), matcher)))
	for name, tt := range map[string]struct {
		leaf *devca.Leaf
		want bool
	}{
		"the name":     {withOtherName(ca, principal, "alice@corp"), true},
		"another name": {withOtherName(ca, principal, "bob@corp"), false},
		"another type": {withOtherName(ca, asn1.ObjectIdentifier{1, 2, 3}, "alice@corp"), false},
		"a DNS name":   {issue(ca, "alice"), false},
	} {
		if o := accept(t, srv, clientWith(tt.leaf, 0)); (o.err == nil) != tt.want {
			t.Errorf("%s: error = %v", name, o.err)
		}
	}
}

func TestTheListOfCAsCanBeSuppressed(t *testing.T) {
	ca := must(devca.New("root"))
	for suppressed, want := range map[bool]int{false: 1, true: 0} {
		srv := newFixture(t).server(common(presenting(issue(ca, "gateway.test")), validation(trusting(ca), fmt.Sprint("suppress_client_ca_list: ", suppressed))))
		client, listed := clientWith(nil, 0), -1
		client.GetClientCertificate = func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
			listed = len(request.AcceptableCAs)
			return &issue(ca, "alice").TLS, nil
		}
		if accept(t, srv, client).mustSucceed(t); listed != want {
			t.Errorf("suppressed = %v: %d CAs were listed", suppressed, listed)
		}
	}
}
