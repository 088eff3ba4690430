package format_test

import (
	"crypto/sha1"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"net"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/tlstext"
)

func TestCertificateCommands(t *testing.T) {
	ca, err := devca.New("Test CA")
	if err != nil {
		t.Fatal(err)
	}
	peer, err := ca.Issue(devca.Subject{
		CommonName: "peer", DNSNames: []string{"a.test", "b.test"}, URIs: []string{"spiffe://t/peer"}, Emails: []string{"p@a.test"},
		IPs: []net.IP{net.IPv6loopback}, NotAfter: time.Date(9999, time.December, 31, 23, 59, 59, 0, time.UTC),
	})
	if err != nil {
		t.Fatal(err)
	}
	local, err := ca.Issue(devca.Subject{CommonName: "local", URIs: []string{"spiffe://t/local"}})
	if err != nil {
		t.Fatal(err)
	}
	cert, in := peer.TLS.Leaf, exchange()
	in.Info.Conn.TLS.PeerCertificates = []*x509.Certificate{cert, local.TLS.Leaf}
	in.Info.Conn.LocalCertificate = &local.TLS

	for command, want := range map[string]string{
		"PEER_SUBJECT": "CN=peer", "PEER_ISSUER": "CN=Test CA", "PEER_DNS_SAN": "a.test,b.test", "PEER_IP_SAN": "::1",
		"PEER_URI_SAN": "spiffe://t/peer", "PEER_EMAIL_SAN": "p@a.test", "PEER_CERT_V_START(%Y)": "1999",
		"LOCAL_SUBJECT": "CN=local", "LOCAL_URI_SAN": "spiffe://t/local", "LOCAL_DNS_SAN": "-",
		"PEER_CERT_V_END":             "9999-12-31T23:59:59.000Z",
		"PEER_SERIAL":                 fmt.Sprintf("%x", cert.SerialNumber.Bytes()),
		"PEER_FINGERPRINT_1":          fmt.Sprintf("%x", sha1.Sum(cert.Raw)),
		"PEER_FINGERPRINT_256":        fmt.Sprintf("%x", sha256.Sum256(cert.Raw)),
		"PEER_CHAIN_FINGERPRINTS_256": fmt.Sprintf("%x,%x", sha256.Sum256(cert.Raw), sha256.Sum256(local.TLS.Leaf.Raw)),
	} {
		wantLog(t, "%DOWNSTREAM_"+command+"%", in, want)
	}

	encoded, _ := mustCompile(t, "%DOWNSTREAM_PEER_CERT%").Header(in)
	if decoded, _ := url.PathUnescape(encoded); decoded != string(peer.CertPEM) || strings.ContainsAny(encoded, " +/=\n") {
		t.Errorf("encoded certificate = %q", encoded)
	}
}

func TestSubject(t *testing.T) {
	der, err := asn1.Marshal(pkix.RDNSequence{
		{{Type: asn1.ObjectIdentifier{0, 9, 2342, 19200300, 100, 1, 25}, Value: "test"}},
		{{Type: asn1.ObjectIdentifier{2, 5, 4, 3}, Value: "#a\";URI=x\né "}},
		{{Type: asn1.ObjectIdentifier{2, 5, 4, 10}, Value: "Shop, Inc."}},
		{{Type: asn1.ObjectIdentifier{1, 2, 3}, Value: "x"}},
	})
	if err != nil {
		t.Fatal(err)
	}
	const want = `1.2.3=x,O=Shop\, Inc.,CN=\#a\"\;URI=x\0A\C3\A9\ ,DC=test`
	if got := tlstext.Subject(&x509.Certificate{RawSubject: der}); got != want {
		t.Errorf("subject = %s, want %s", got, want)
	}
}

func TestCipherName(t *testing.T) {
	for suite, want := range map[uint16]string{
		tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256:         "ECDHE-RSA-AES128-GCM-SHA256",
		tls.TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256: "ECDHE-ECDSA-CHACHA20-POLY1305",
		tls.TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA:          "ECDHE-ECDSA-AES256-SHA",
		tls.TLS_RSA_WITH_AES_256_GCM_SHA384:               "AES256-GCM-SHA384",
		tls.TLS_RSA_WITH_3DES_EDE_CBC_SHA:                 "DES-CBC3-SHA",
		tls.TLS_CHACHA20_POLY1305_SHA256:                  "TLS_CHACHA20_POLY1305_SHA256",
	} {
		if got := tlstext.CipherName(suite); got != want {
			t.Errorf("name = %s, want %s", got, want)
		}
	}
}
