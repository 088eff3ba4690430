package secret_test

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"slices"
	"testing"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

func TestCertificateFormats(t *testing.T) {
	ca, err := newCA(t).Intermediate("issuing")
	check(t, err)
	ec, other, rsaLeaf := issue(t, ca, devca.Subject{}), issue(t, ca, devca.Subject{}), issue(t, ca, devca.Subject{RSA: true})
	block := func(kind string, der []byte) []byte { return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}) }
	windows := func(text []byte) []byte {
		return append([]byte("\ufeff"), bytes.ReplaceAll(text, []byte("\n"), []byte("\r\n"))...)
	}
	sec1, err := x509.MarshalECPrivateKey(ec.TLS.PrivateKey.(*ecdsa.PrivateKey))
	check(t, err)
	pkcs1 := x509.MarshalPKCS1PrivateKey(rsaLeaf.TLS.PrivateKey.(*rsa.PrivateKey))
	oldEncrypted := pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Headers: map[string]string{"Proc-Type": "4,ENCRYPTED"}, Bytes: sec1})
	both := slices.Concat(ec.KeyPEM, ec.CertPEM)

	tests := []struct {
		name        string
		chain, key  []byte
		wantProblem string
	}{
		{"PKCS#8", ec.CertPEM, ec.KeyPEM, ""},
		{"SEC 1 after parameters", ec.CertPEM, append(block("EC PARAMETERS", []byte{6}), block("EC PRIVATE KEY", sec1)...), ""},
		{"PKCS#1", rsaLeaf.CertPEM, block("RSA PRIVATE KEY", pkcs1), ""},
		{"CRLF and a mark", windows(ec.CertPEM), windows(ec.KeyPEM), ""},
		{"one file for both", both, both, ""},
		{"encrypted", ec.CertPEM, block("ENCRYPTED PRIVATE KEY", sec1), "private_key: the key is encrypted"},
		{"encrypted the old way", ec.CertPEM, oldEncrypted, "private_key: the key is encrypted"},
		{"DER", ec.TLS.Certificate[0], ec.KeyPEM, "certificate_chain: it looks like DER"},
		{"another's key", ec.CertPEM, other.KeyPEM, "private_key: private key does not match"},
		{"swapped", ec.KeyPEM, ec.CertPEM, "swap the two"},
		{"intermediate cut short", ec.CertPEM[:len(ec.CertPEM)-40], ec.KeyPEM, "cut short"},
		{"CR alone", bytes.ReplaceAll(ec.CertPEM, []byte("\n"), []byte("\r")), bytes.ReplaceAll(ec.KeyPEM, []byte("\n"), []byte("\r")), ""},
		{"a BEGIN line lost", slices.Concat(ec.CertPEM, ca.PEM()[5:]), ec.KeyPEM, "cut short"},
		{"with trust settings", slices.Concat(ec.CertPEM, block("TRUSTED CERTIFICATE", sec1)), ec.KeyPEM, "convert that to CERTIFICATE"},
		{"PKCS#7", slices.Concat(ec.CertPEM, block("PKCS7", sec1)), ec.KeyPEM, "openssl pkcs7"},
		{"with its request", slices.Concat(block("CERTIFICATE REQUEST", sec1), ec.CertPEM), ec.KeyPEM, ""},
		{"not a certificate", block("CERTIFICATE", sec1), ec.KeyPEM, "PEM block 1 is not a valid certificate"},
		{"no key", ec.CertPEM, ec.CertPEM, "holds no private key"},
		{"no certificate", ec.KeyPEM, ec.KeyPEM, "holds no certificate"},
		{"empty", ec.CertPEM, nil, "private_key: it is empty"},
		{"text", []byte("LS0tLS1CRUdJTg=="), ec.KeyPEM, "if it is base64"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			f := newFixture(t, nil)
			cfg := &tlsv3.TlsCertificate{CertificateChain: inline(tt.chain), PrivateKey: inline(tt.key)}
			h := f.InlineCertificate(f.s, cfg)
			if tt.wantProblem != "" {
				second := compiletest.NewResource(t)
				f.InlineCertificate(second.Scope(), cfg)
				compiletest.WantProblem(t, f.resource, tt.wantProblem)
				compiletest.WantProblem(t, second, tt.wantProblem)
				return
			}
			f.start()
			if pair := load(t, h).TLS(); len(pair.Certificate) != 2 || pair.Leaf == nil || h.Name() != "inline" {
				t.Errorf("%q has %d certificates, and leaf %v", h.Name(), len(pair.Certificate), pair.Leaf)
			}
		})
	}
}

func TestCertificateFiles(t *testing.T) {
	ca, dir := newCA(t), t.TempDir()
	leaves := []*devca.Leaf{issue(t, ca, devca.Subject{}), issue(t, ca, devca.Subject{}), issue(t, ca, devca.Subject{})}
	// As the kubelet does it.
	mount := func(version string, leaf *devca.Leaf) {
		replace(t, filepath.Join(dir, version, "crt"), leaf.CertPEM)
		replace(t, filepath.Join(dir, version, "key"), leaf.KeyPEM)
		check(t, os.Symlink(version, dir+"/..tmp"))
		check(t, os.Rename(dir+"/..tmp", dir+"/..data"))
	}
	mount("..1", leaves[0])
	check(t, os.Symlink("..data/crt", dir+"/crt"))
	check(t, os.Symlink("..data/key", dir+"/key"))
	f := newFixture(t, nil)
	cfg := &tlsv3.TlsCertificate{CertificateChain: file(dir + "/crt"), PrivateKey: file(dir + "/key")}
	h := f.InlineCertificate(f.s, cfg)
	if f.InlineCertificate(f.s, cfg) != h || h.Name() != dir+"/crt" {
		t.Errorf("%q is not shared, or not named after its file", h.Name())
	}
	f.start()
	serves := func(i int) bool { return load(t, h).TLS().Leaf.Equal(leaves[i].TLS.Leaf) }

	replace(t, dir+"/..1/crt", leaves[1].CertPEM)
	f.awaitCount("sds." + h.Name() + ".key_rotation_failed")
	if !serves(0) {
		t.Error("half a rotation replaced the certificate")
	}
	replace(t, dir+"/..1/key", leaves[1].KeyPEM)
	xdstest.Eventually(t, "the other half", func() bool { return serves(1) })

	mount("..2", leaves[2])
	check(t, os.RemoveAll(dir+"/..1"))
	xdstest.Eventually(t, "the swapped volume", func() bool { return serves(2) })
}
