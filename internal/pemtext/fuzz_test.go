package pemtext_test

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"math/big"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/sendling/sendling/internal/pemtext"
)

func addKeysAndCertificates(f *testing.F) {
	der := func(data []byte, err error) []byte {
		if err != nil {
			f.Fatal(err)
		}
		return data
	}
	text := func(label string, data []byte) string {
		return string(pem.EncodeToMemory(&pem.Block{Type: label, Bytes: data}))
	}
	rsaKey, _ := rsa.GenerateKey(rand.Reader, 1024)
	ecKey, _ := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	_, edKey, _ := ed25519.GenerateKey(rand.Reader)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), DNSNames: []string{"a.test"}, KeyUsage: x509.KeyUsageCRLSign, SubjectKeyId: []byte{1}}
	for _, k := range []struct {
		label  string
		signer crypto.Signer
		der    []byte
	}{
		{"RSA PRIVATE KEY", rsaKey, x509.MarshalPKCS1PrivateKey(rsaKey)},
		{"EC PRIVATE KEY", ecKey, der(x509.MarshalECPrivateKey(ecKey))},
		{"PRIVATE KEY", edKey, der(x509.MarshalPKCS8PrivateKey(edKey))},
	} {
		cert := der(x509.CreateCertificate(rand.Reader, template, template, k.signer.Public(), k.signer))
		crl := der(x509.CreateRevocationList(rand.Reader, &x509.RevocationList{Number: big.NewInt(1)}, template, k.signer))
		f.Add(text("CERTIFICATE", cert), k.label, k.der)
		f.Add("Bag Attributes\n"+strings.TrimSpace(text(k.label, k.der)), "CERTIFICATE", cert)
		f.Add("\ufeff"+strings.ReplaceAll(text("CERTIFICATE", cert), "\n", " \r\n"), "X509 CRL", crl)
		f.Add(string(cert), "", []byte{})
	}
}

// FuzzRead follows the text with a block of its own making, since a change to base64 seldom leaves any DER.
func FuzzRead(f *testing.F) {
	addKeysAndCertificates(f)
	f.Fuzz(func(t *testing.T, text, label string, der []byte) {
		data := []byte(text)
		if label != "" {
			data = append(data, pem.EncodeToMemory(&pem.Block{Type: label, Bytes: der})...)
		}
		// UTF-16 is read as such here, and as noise by the standard library.
		if bytes.HasPrefix(data, []byte("\xff\xfe")) || bytes.HasPrefix(data, []byte("\xfe\xff")) || bytes.Contains(data[:min(len(data), 4)], []byte{0}) {
			_, _ = pemtext.Decode(data)
			return
		}
		fuzzBundle(t, data)
		fuzzKey(t, data)
		fuzzPair(t, data)
	})
}

func fuzzBundle(t *testing.T, data []byte) {
	bundle, err := pemtext.ParseBundle(data)
	if utf8.Valid(data) && !bytes.Contains(data, []byte("\r")) {
		onWindows, windowsErr := pemtext.ParseBundle([]byte("\ufeff" + strings.ReplaceAll(string(data), "\n", "\r\n")))
		if (err == nil) != (windowsErr == nil) || !slices.EqualFunc(bundle.Certificates, onWindows.Certificates, (*x509.Certificate).Equal) {
			t.Errorf("%d certificates, %v; but as saved on Windows %d, %v", len(bundle.Certificates), err, len(onWindows.Certificates), windowsErr)
		}
	}
	if err != nil {
		if _, ok := errors.AsType[*pemtext.Fault](err); !ok {
			t.Errorf("%v is no Fault", err)
		}
		return
	}
	if begun := bytes.Count(data, []byte("-----BEGIN CERTIFICATE-----\n")); len(bundle.Certificates)+bundle.LeftOut < begun {
		t.Errorf("of %d certificates, %d were read without a word", begun, len(bundle.Certificates))
	}
	ours, both := x509.NewCertPool(), x509.NewCertPool()
	for _, cert := range bundle.Certificates {
		ours.AddCert(cert)
		both.AddCert(cert)
	}
	if both.AppendCertsFromPEM(data); !ours.Equal(both) {
		t.Error("crypto/x509 finds a certificate that we do not")
	}
}

var base64Run = regexp.MustCompile(`[A-Za-z0-9+/]{16}`)

func fuzzKey(t *testing.T, data []byte) {
	key, err := pemtext.PrivateKey(data)
	if err != nil {
		if quoted := base64Run.FindString(err.Error()); quoted != "" {
			t.Errorf("%q quotes %q", err, quoted)
		}
		return
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		t.Fatalf("accepted a key that cannot be written: %v", err)
	}
	again, err := pemtext.PrivateKey(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
	if err != nil || !pemtext.Matches(again, &x509.Certificate{PublicKey: key.Public()}) {
		t.Errorf("as PKCS#8 it is another key, or %v", err)
	}
}

func fuzzPair(t *testing.T, data []byte) {
	ours, faults := pemtext.KeyPair(data, data)
	if (ours == nil) == (faults == nil) {
		t.Fatalf("pair = %v, with the faults %v", ours, faults)
	}
	if ours == nil {
		return
	}
	theirs, err := tls.X509KeyPair(pemtext.Tidy(data), pemtext.Tidy(data))
	// crypto/tls takes only some labels for a key's.
	if err != nil && !strings.Contains(err.Error(), "PRIVATE KEY") || err == nil && !slices.EqualFunc(ours.Certificate, theirs.Certificate, bytes.Equal) {
		t.Errorf("accepted a chain of %d, where crypto/tls reads %d, %v", len(ours.Certificate), len(theirs.Certificate), err)
	}
}
