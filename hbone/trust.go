package hbone

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/certpool"
)

// Trust says who we are and whom we accept. Its functions are called concurrently, as often
// as for each tunnel. They should return what they have at hand, and not change it afterwards.
type Trust struct {
	// Certificate returns our chain and key.
	Certificate func(context.Context) (*tls.Certificate, error)
	// Roots returns the authorities that a peer's certificate must chain to.
	Roots func(context.Context) (*x509.CertPool, error)
	// Peers are the URIs of which a peer's certificate must have one. An entry that ends in
	// "/*", such as spiffe://cluster.local/ns/shop/*, stands for all that are below it.
	Peers []string
	// AnyPeer, in place of Peers, accepts every certificate that chains to the roots.
	AnyPeer bool
}

func (t *Trust) check() error {
	switch {
	case t.Certificate == nil || t.Roots == nil:
		return errors.New("hbone: Trust needs both Certificate and Roots")
	case len(t.Peers) == 0 && !t.AnyPeer:
		return errors.New("hbone: list the identities to accept in Trust.Peers, or set Trust.AnyPeer")
	case len(t.Peers) > 0 && t.AnyPeer:
		return errors.New("hbone: Trust.AnyPeer would void Trust.Peers; set only one")
	}
	for _, peer := range t.Peers {
		if uri, err := url.Parse(peer); err != nil || uri.Scheme == "" || strings.Contains(strings.TrimSuffix(peer, "/*"), "*") {
			return fmt.Errorf("hbone: %q in Trust.Peers must be a URI such as spiffe://cluster.local/ns/shop/sa/cart, which may end in /*", peer)
		}
	}
	return nil
}

// credentials are what Trust's functions returned at one moment.
type credentials struct {
	certificate *tls.Certificate
	roots       *x509.CertPool
}

func (t *Trust) load(ctx context.Context) (credentials, error) {
	certificate, err := t.Certificate(ctx)
	if err != nil {
		return credentials{}, fmt.Errorf("getting our certificate: %w", err)
	}
	roots, err := t.Roots(ctx)
	switch {
	case err != nil:
		return credentials{}, fmt.Errorf("getting the roots: %w", err)
	case certificate == nil || len(certificate.Certificate) == 0:
		return credentials{}, errors.New("no certificate came from Trust.Certificate")
	case roots == nil: // crypto/x509 would trust the system's.
		return credentials{}, errors.New("no pool came from Trust.Roots")
	}
	return credentials{certificate, roots}, nil
}

func (c credentials) equal(other credentials) bool {
	return other.certificate != nil && (c.roots == other.roots || c.roots.Equal(other.roots)) &&
		slices.EqualFunc(c.certificate.Certificate, other.certificate.Certificate, slices.Equal)
}

// tlsConfig serves either end. peerUsage is the part that the other end plays.
func (t *Trust) tlsConfig(own credentials, peerUsage x509.ExtKeyUsage) *tls.Config {
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		NextProtos:             []string{"h2"},
		SessionTicketsDisabled: true,
		Certificates:           []tls.Certificate{*own.certificate},
		GetClientCertificate:   func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return own.certificate, nil },
		// Peers have URIs rather than host names, so VerifyConnection does all the checking.
		InsecureSkipVerify: true,
		ClientAuth:         tls.RequireAnyClientCert,
		VerifyConnection:   func(state tls.ConnectionState) error { return t.verify(&state, own.roots, peerUsage) },
	}
}

func (t *Trust) verify(state *tls.ConnectionState, roots *x509.CertPool, usage x509.ExtKeyUsage) error {
	if len(state.PeerCertificates) == 0 {
		return errors.New("the peer sent no certificate")
	}
	leaf, intermediates := state.PeerCertificates[0], certpool.Of(state.PeerCertificates[1:])
	if _, err := leaf.Verify(x509.VerifyOptions{Roots: roots, Intermediates: intermediates, KeyUsages: []x509.ExtKeyUsage{usage}}); err != nil {
		return fmt.Errorf("verifying the peer's certificate: %w", err)
	}
	if t.identify(state) == "" && !t.AnyPeer {
		return fmt.Errorf("the peer's identity %q is not among those accepted, %q", leaf.URIs, t.Peers)
	}
	if state.NegotiatedProtocol != "h2" {
		return errors.New("the peer did not agree to HTTP/2 by ALPN")
	}
	return nil
}

// recheck verifies a client again if the roots are no longer those of its handshake. While
// there are none to be had, the handshake's verdict stands.
func (t *Trust) recheck(ctx context.Context, state *tls.ConnectionState, verifiedBy *x509.CertPool) error {
	if roots, err := t.Roots(ctx); err == nil && roots != nil && roots != verifiedBy && !roots.Equal(verifiedBy) {
		return t.verify(state, roots, x509.ExtKeyUsageClientAuth)
	}
	return nil
}

// identify returns the first of the peer's URIs that we accept, or "".
func (t *Trust) identify(state *tls.ConnectionState) string {
	for _, uri := range state.PeerCertificates[0].URIs {
		identity := uri.String()
		if t.AnyPeer || slices.ContainsFunc(t.Peers, func(pattern string) bool { return matches(pattern, identity) }) {
			return identity
		}
	}
	return ""
}

func matches(pattern, identity string) bool {
	if prefix, wild := strings.CutSuffix(pattern, "*"); wild {
		return strings.HasPrefix(identity, prefix)
	}
	return identity == pattern
}
