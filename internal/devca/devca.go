// Package devca makes throwaway certificate authorities, for tests and the demo.
// Their keys live in memory only.
package devca

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"net/url"
	"slices"
	"time"
)

// lifetime outlasts any demo that is left running.
const lifetime = 365 * 24 * time.Hour

// validFrom precedes the fake clock of testing/synctest, which starts in 2000.
func validFrom() time.Time { return time.Date(1999, time.January, 1, 0, 0, 0, 0, time.UTC) }

// CA signs certificates.
type CA struct {
	cert *x509.Certificate
	key  crypto.Signer
	// chainPEM holds the intermediates from this CA up to, but without, the root.
	chainPEM []byte
}

// Subject is what a leaf certificate says of its holder.
type Subject struct {
	CommonName             string
	DNSNames, URIs, Emails []string
	IPs                    []net.IP
	// NotAfter is a year from now unless it is set. It may be in the past.
	NotAfter time.Time
	// RSA asks for a 2048-bit RSA key in place of a P-256 one.
	RSA bool
}

// Leaf is a certificate for servers and clients alike, with its key.
type Leaf struct {
	// CertPEM holds the leaf and then any intermediates.
	CertPEM, KeyPEM []byte
	TLS             tls.Certificate
}

// New returns a self-signed root.
func New(name string) (*CA, error) { return newCA(name, nil) }

// Intermediate returns a CA that ca has signed.
func (ca *CA) Intermediate(name string) (*CA, error) { return newCA(name, ca) }

func newCA(name string, parent *CA) (*CA, error) {
	key, err := newKey(false)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: name},
		NotBefore:             validFrom(),
		NotAfter:              time.Now().Add(lifetime),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		BasicConstraintsValid: true,
		IsCA:                  true,
	}
	signer := parent
	if signer == nil {
		signer = &CA{cert: template, key: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, signer.cert, key.Public(), signer.key)
	if err != nil {
		return nil, fmt.Errorf("sign CA %q: %w", name, err)
	}
	ca := &CA{key: key}
	if ca.cert, err = x509.ParseCertificate(der); err != nil {
		return nil, err
	}
	if parent != nil {
		ca.chainPEM = slices.Concat(ca.PEM(), parent.chainPEM)
	}
	return ca, nil
}

// PEM returns the CA's own certificate.
func (ca *CA) PEM() []byte { return encode("CERTIFICATE", ca.cert.Raw) }

// KeyPEM returns the CA's key.
func (ca *CA) KeyPEM() ([]byte, error) {
	der, err := x509.MarshalPKCS8PrivateKey(ca.key)
	return encode("PRIVATE KEY", der), err
}

// Pool returns a new pool that holds the CA's own certificate.
func (ca *CA) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(ca.cert)
	return pool
}

// Issue returns a certificate for subject, with a new key.
func (ca *CA) Issue(subject Subject) (*Leaf, error) {
	key, err := newKey(subject.RSA)
	if err != nil {
		return nil, err
	}
	chain, err := ca.Sign(subject, key.Public())
	if err != nil {
		return nil, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	leaf := &Leaf{CertPEM: chain, KeyPEM: encode("PRIVATE KEY", keyDER)}
	if leaf.TLS, err = tls.X509KeyPair(leaf.CertPEM, leaf.KeyPEM); err != nil {
		return nil, err
	}
	return leaf, nil
}

// Sign returns, as PEM, a certificate for subject's own key, and then any intermediates.
func (ca *CA) Sign(subject Subject, key crypto.PublicKey) ([]byte, error) {
	template, err := subject.template()
	if err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, template, ca.cert, key, ca.key)
	if err != nil {
		return nil, fmt.Errorf("sign certificate %q: %w", subject.CommonName, err)
	}
	return slices.Concat(encode("CERTIFICATE", der), ca.chainPEM), nil
}

func (s Subject) template() (*x509.Certificate, error) {
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: s.CommonName},
		DNSNames:              s.DNSNames,
		EmailAddresses:        s.Emails,
		IPAddresses:           s.IPs,
		NotBefore:             validFrom(),
		NotAfter:              s.NotAfter,
		KeyUsage:              x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		BasicConstraintsValid: true,
	}
	if s.NotAfter.IsZero() {
		template.NotAfter = time.Now().Add(lifetime)
	}
	for _, text := range s.URIs {
		uri, err := url.Parse(text)
		if err != nil {
			return nil, err
		}
		template.URIs = append(template.URIs, uri)
	}
	return template, nil
}

// Revoke returns, as PEM, a revocation list that names certs, of which there may be none.
func (ca *CA) Revoke(certs ...*x509.Certificate) ([]byte, error) {
	now := time.Now()
	list := &x509.RevocationList{Number: ca.cert.SerialNumber, ThisUpdate: validFrom(), NextUpdate: now.Add(lifetime)}
	for _, cert := range certs {
		list.RevokedCertificateEntries = append(list.RevokedCertificateEntries,
			x509.RevocationListEntry{SerialNumber: cert.SerialNumber, RevocationTime: now})
	}
	der, err := x509.CreateRevocationList(rand.Reader, list, ca.cert, ca.key)
	if err != nil {
		return nil, fmt.Errorf("sign revocation list: %w", err)
	}
	return encode("X509 CRL", der), nil
}

func newKey(useRSA bool) (crypto.Signer, error) {
	if useRSA {
		return rsa.GenerateKey(rand.Reader, 2048)
	}
	return ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
}

func encode(kind string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})
}
