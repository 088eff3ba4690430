// Package mint makes the certificates that stand for intercepted hosts, and a CA for them.
package mint

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"
)

const (
	caName = "Sendling interception CA "
	// caLife outlasts any process, since clients cannot be handed another CA while they run.
	caLife   = 10 * 365 * 24 * time.Hour
	leafLife = 7 * 24 * time.Hour
	// backdating allows for clients whose clocks are behind.
	backdating = time.Hour
)

// NewCA returns a CA that can vouch for the given addresses, and for the given names and those
// below them. The name "*" lifts every limit.
func NewCA(names []string, addresses []netip.Addr) (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		// Clients look a CA up by its subject, and may trust several of ours.
		Subject:   pkix.Name{Organization: []string{"Sendling"}, CommonName: caName + rand.Text()[:8]},
		NotBefore: time.Now().Add(-backdating), NotAfter: time.Now().Add(caLife),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
		KeyUsage: x509.KeyUsageCertSign, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	if !slices.Contains(names, "*") {
		constrain(template, names, addresses)
	}
	return sign(template, key, &tls.Certificate{Leaf: template, PrivateKey: key})
}

// Made reports whether ca says that it is from [NewCA].
func Made(ca *x509.Certificate) bool { return strings.HasPrefix(ca.Subject.CommonName, caName) }

// constrain covers both types of name, since a type that is not mentioned is not limited.
func constrain(ca *x509.Certificate, names []string, addresses []netip.Addr) {
	ca.PermittedDNSDomainsCritical, ca.PermittedDNSDomains = true, names
	if len(names) == 0 {
		ca.PermittedDNSDomains = []string{"invalid"}
	}
	for _, address := range addresses {
		ca.PermittedIPRanges = append(ca.PermittedIPRanges, &net.IPNet{IP: address.AsSlice(), Mask: net.CIDRMask(address.BitLen(), address.BitLen())})
	}
	if len(addresses) == 0 {
		ca.ExcludedIPRanges = []*net.IPNet{
			{IP: net.IPv4zero.To4(), Mask: net.CIDRMask(0, 32)}, {IP: net.IPv6zero, Mask: net.CIDRMask(0, 128)},
		}
	}
}

func sign(template *x509.Certificate, key *ecdsa.PrivateKey, ca *tls.Certificate) (*tls.Certificate, error) {
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Leaf, key.Public(), ca.PrivateKey)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	return &tls.Certificate{Certificate: append([][]byte{der}, ca.Certificate...), PrivateKey: key, Leaf: leaf}, err
}

// CheckCA says why a certificate cannot sign others, if so.
func CheckCA(ca *x509.Certificate) error {
	if !ca.IsCA || ca.KeyUsage != 0 && ca.KeyUsage&x509.KeyUsageCertSign == 0 {
		return errors.New("the certificate is not a CA's")
	}
	return nil
}

func newLeaf(ca *tls.Certificate, host string) (*tls.Certificate, error) {
	if err := CheckCA(ca.Leaf); err != nil {
		return nil, err
	}
	if time.Now().After(ca.Leaf.NotAfter) {
		return nil, fmt.Errorf("the CA expired at %s", ca.Leaf.NotAfter.UTC().Format(time.RFC3339))
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		// No common name: OpenSSL would hold an address in it against the CA's permitted DNS names.
		Subject:   pkix.Name{Organization: []string{"Sendling"}},
		NotBefore: time.Now().Add(-backdating), NotAfter: time.Now().Add(min(leafLife, time.Until(ca.Leaf.NotAfter))),
		BasicConstraintsValid: true,
		KeyUsage:              x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	if address := net.ParseIP(host); address != nil {
		template.IPAddresses = []net.IP{address}
	} else {
		template.DNSNames = []string{host}
	}
	return sign(template, key, ca)
}
