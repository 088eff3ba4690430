package transport

import (
	"crypto/tls"
	"crypto/x509"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/secret"
)

// chooseCertificate follows Envoy: a certificate for the exact server name, else for its
// wildcard, else the first. Any will do if there is no name, or with fullScan. named is true
// if the choice is for the server name.
func chooseCertificate(certs []*secret.Certificate, hello *tls.ClientHelloInfo, fullScan bool, stapling staplePolicy) (index int, named bool) {
	sni := matcher.LowerASCII(hello.ServerName)
	if sni != "" {
		names := []string{sni}
		if label, domain, ok := strings.Cut(sni, "."); ok && label != "" {
			names = append(names, "*."+domain)
		}
		for _, name := range names {
			if index, ok := bestKey(certs, hello, stapling, func(leaf *x509.Certificate) bool { return hasName(leaf, name) }); ok {
				return index, true
			}
		}
	}
	if sni == "" || fullScan {
		index, _ = bestKey(certs, hello, stapling, func(*x509.Certificate) bool { return true })
	}
	return index, false
}

// bestKey picks among the eligible certificates that the client can use. RSA comes last,
// being the slowest to sign with.
func bestKey(certs []*secret.Certificate, hello *tls.ClientHelloInfo, stapling staplePolicy, eligible func(*x509.Certificate) bool) (index int, found bool) {
	// SupportsCertificate would judge the name too, by other rules.
	nameless := *hello
	nameless.ServerName = ""
	for i, candidate := range certs {
		cert := candidate.TLS()
		if !eligible(cert.Leaf) || !stapling.allows(candidate, hello) || nameless.SupportsCertificate(cert) != nil {
			continue
		}
		if cert.Leaf.PublicKeyAlgorithm != x509.RSA {
			return i, true
		}
		if !found {
			index, found = i, true
		}
	}
	return index, found
}

// hasName uses the common name only if there are no DNS names. name is in lower case.
func hasName(leaf *x509.Certificate, name string) bool {
	if len(leaf.DNSNames) == 0 {
		return matcher.LowerASCII(leaf.Subject.CommonName) == name
	}
	return slices.ContainsFunc(leaf.DNSNames, func(san string) bool { return matcher.LowerASCII(san) == name })
}
