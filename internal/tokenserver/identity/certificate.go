package identity

import (
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/spiffe/go-spiffe/v2/svid/x509svid"

	"github.com/sendling/sendling/internal/certpool"
	"github.com/sendling/sendling/internal/source"
)

// CertificateError is a fault of the client certificate, which only a new connection can mend.
type CertificateError struct{ cause error }

func (e *CertificateError) Error() string { return "client certificate: " + e.cause.Error() }

func (e *CertificateError) Unwrap() error { return e.cause }

// ClientCA verifies client certificates against a bundle that rotates.
type ClientCA struct {
	Bundle *source.Feed

	mu     sync.Mutex
	latest *anchors
}

// anchors is one value of a bundle, ready for use.
type anchors struct {
	of *source.Value
	// plain is nil if each trust domain has roots of its own.
	plain   *x509.CertPool
	domains map[string]*x509.CertPool
	lists   []*x509.RevocationList
}

func (ca *ClientCA) anchors() (*anchors, error) {
	value, err := ca.Bundle.Need()
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	ca.mu.Lock()
	defer ca.mu.Unlock()
	if ca.latest != nil && ca.latest.of == value {
		return ca.latest, nil
	}
	a := &anchors{of: value, domains: make(map[string]*x509.CertPool), lists: value.Revocations()}
	if value.TrustDomains() == nil {
		a.plain = certpool.Of(value.Roots())
	}
	for domain, roots := range value.TrustDomains() {
		a.domains[domain] = certpool.Of(roots)
	}
	ca.latest = a
	return a, nil
}

func (ca *ClientCA) verify(chain []*x509.Certificate, id *Identity) error {
	a, err := ca.anchors()
	if err != nil {
		return err
	}
	leaf := chain[0]
	// A certificate without exactly one SPIFFE ID may be sound, but names nobody.
	spiffeID, _ := x509svid.IDFromCert(leaf)
	roots := a.plain
	if roots == nil {
		if roots = a.domains[spiffeID.TrustDomain().Name()]; roots == nil {
			return errors.New("it belongs to none of the trust domains of client_ca")
		}
	}
	paths, err := leaf.Verify(x509.VerifyOptions{
		Roots: roots, Intermediates: certpool.Of(chain[1:]), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	})
	if err != nil {
		return err
	}
	if paths = slices.DeleteFunc(paths, a.revoked); len(paths) == 0 {
		return errors.New("it has been revoked")
	}
	for _, cert := range paths[0] {
		id.endBy(cert.NotAfter)
	}
	if !leaf.IsCA {
		id.SPIFFE = spiffeID.String()
	}
	return nil
}

func (a *anchors) revoked(path []*x509.Certificate) bool {
	for i, cert := range path[:len(path)-1] {
		names := func(entry x509.RevocationListEntry) bool { return entry.SerialNumber.Cmp(cert.SerialNumber) == 0 }
		for _, list := range a.lists {
			if slices.ContainsFunc(list.RevokedCertificateEntries, names) && list.CheckSignatureFrom(path[i+1]) == nil {
				return true
			}
		}
	}
	return false
}
