package devca_test

import (
	"crypto/x509"
	"net"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/devca"
)

func TestLeafChainsToItsRootAlone(t *testing.T) {
	root, err := devca.New("root")
	if err != nil {
		t.Fatal(err)
	}
	other, err := devca.New("root")
	if err != nil {
		t.Fatal(err)
	}
	issuer, err := root.Intermediate("issuer")
	if err != nil {
		t.Fatal(err)
	}
	end := time.Now().Add(time.Hour).Truncate(time.Second)
	leaf, err := issuer.Issue(devca.Subject{
		DNSNames: []string{"a.test"}, IPs: []net.IP{net.IPv6loopback}, URIs: []string{"spiffe://a.test/web"}, NotAfter: end, RSA: true,
	})
	if err != nil {
		t.Fatal(err)
	}

	cert := leaf.TLS.Leaf
	if !cert.NotAfter.Equal(end) || cert.PublicKeyAlgorithm != x509.RSA || cert.URIs[0].Host != "a.test" || cert.VerifyHostname("::1") != nil {
		t.Errorf("certificate does not match its subject: %v %v %v %v", cert.NotAfter, cert.PublicKeyAlgorithm, cert.URIs, cert.IPAddresses)
	}
	opts := x509.VerifyOptions{DNSName: "a.test", Roots: root.Pool(), Intermediates: x509.NewCertPool()}
	opts.Intermediates.AppendCertsFromPEM(leaf.CertPEM)
	if _, err := cert.Verify(opts); err != nil {
		t.Errorf("under its own root: %v", err)
	}
	opts.Roots = other.Pool()
	if _, err := cert.Verify(opts); err == nil {
		t.Error("verified under another root of the same name")
	}
}
