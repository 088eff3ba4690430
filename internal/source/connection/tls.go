package connection

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"

	"github.com/sendling/sendling/internal/certpool"
	"github.com/sendling/sendling/internal/source"
)

// material is what TLS is set up with at one time. Either member may be nil.
type material struct{ ca, certificate *source.Value }

func (c *Connection) latestMaterial() (m material, err error) {
	if c.settings.CA != nil {
		if m.ca, err = c.settings.CA.Need(); err != nil {
			return m, err
		}
	}
	if c.settings.ClientCertificate != nil {
		m.certificate, err = c.settings.ClientCertificate.Need()
	}
	return m, err
}

// TLS returns a new configuration for calling host, which has no port. It holds the CA and the
// certificate of this moment, and so is for one handshake.
func (c *Connection) TLS(host string) (*tls.Config, error) {
	m, err := c.latestMaterial()
	if err != nil {
		return nil, err
	}
	return m.config(c.settings.ServerName, host)
}

func (m material) config(serverName, host string) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: cmp.Or(serverName, host)}
	if m.certificate != nil {
		// Unlike Certificates, this is presented whichever issuers the server says that it knows.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return m.certificate.Certificate(), nil }
	}
	if m.ca == nil {
		return config, nil
	}
	revoked := revocations(m.ca.Revocations())
	roots, domains := m.ca.Roots(), m.ca.TrustDomains()
	id, err := spiffeid.FromString(serverName)
	if err != nil {
		if domains != nil {
			return nil, errors.New("the CA is a set of trust domains, which vouch only for SPIFFE IDs; give the server's as server_name")
		}
		config.RootCAs = certpool.Of(roots)
		config.VerifyConnection = func(state tls.ConnectionState) error { return revoked.check(state.VerifiedChains) }
		return config, nil
	}
	if domains != nil {
		if roots = domains[id.TrustDomain().Name()]; len(roots) == 0 {
			return nil, fmt.Errorf("the CA has no roots for trust domain %q", id.TrustDomain())
		}
	}
	// The standard check wants a host name, so this one takes its place.
	config.ServerName, config.InsecureSkipVerify = host, true
	config.VerifyConnection = func(state tls.ConnectionState) error {
		chains, err := verifyIdentity(state.PeerCertificates, roots, id)
		if err != nil {
			return &tls.CertificateVerificationError{UnverifiedCertificates: state.PeerCertificates, Err: err}
		}
		return revoked.check(chains)
	}
	return config, nil
}

func verifyIdentity(presented, roots []*x509.Certificate, want spiffeid.ID) ([][]*x509.Certificate, error) {
	chains, err := presented[0].Verify(x509.VerifyOptions{Roots: certpool.Of(roots), Intermediates: certpool.Of(presented[1:])})
	if err != nil {
		return nil, err
	}
	id, err := x509svid.IDFromCert(presented[0])
	if err != nil {
		return nil, err
	}
	if id != want {
		return nil, fmt.Errorf("the server is %s, not %s", id, want)
	}
	return chains, nil
}

// revocations are the lists that came in a CA bundle.
type revocations []*x509.RevocationList

func (r revocations) check(chains [][]*x509.Certificate) error {
	for _, chain := range chains {
		if slices.ContainsFunc(chain, r.names) {
			return &tls.CertificateVerificationError{UnverifiedCertificates: chain, Err: errors.New("it has been revoked")}
		}
	}
	return nil
}

func (r revocations) names(cert *x509.Certificate) bool {
	isCert := func(entry x509.RevocationListEntry) bool { return entry.SerialNumber.Cmp(cert.SerialNumber) == 0 }
	return slices.ContainsFunc(r, func(list *x509.RevocationList) bool {
		return bytes.Equal(list.RawIssuer, cert.RawIssuer) && slices.ContainsFunc(list.RevokedCertificateEntries, isCert)
	})
}
