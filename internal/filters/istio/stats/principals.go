package stats

import (
	"crypto/tls"
	"crypto/x509"
	"sync/atomic"

	"github.com/sendling/sendling/internal/message"
)

// principalCache spares each request the printing of its certificates' URIs. A certificate
// has one place, which the last byte of its signature picks.
type principalCache [256]atomic.Pointer[printedURI]

type printedURI struct {
	of   *x509.Certificate
	text string
}

// downstream prefers the identities of the tunnel that the client came through.
func (c *principalCache) downstream(info *message.Info) (theirs, ours string) {
	theirs, _ = info.State.Lookup(peerPrincipalKey)
	ours, _ = info.State.Lookup(localPrincipalKey)
	if conn := info.Conn; theirs == "" && ours == "" && conn != nil && conn.TLS != nil {
		return c.ofPeer(conn.TLS.PeerCertificates), c.ofOurs(conn.LocalCertificate)
	}
	return theirs, ours
}

func (c *principalCache) upstream(upstream *message.UpstreamInfo) (theirs, ours string) {
	if upstream.TLS == nil {
		return "", ""
	}
	if upstream.Presenter != nil {
		ours = c.ofOurs(upstream.Presenter.Certificate())
	}
	return c.ofPeer(upstream.TLS.ConnectionState().PeerCertificates), ours
}

func (c *principalCache) ofPeer(chain []*x509.Certificate) string {
	if len(chain) == 0 {
		return ""
	}
	return c.of(chain[0])
}

func (c *principalCache) ofOurs(pair *tls.Certificate) string {
	if pair == nil {
		return ""
	}
	return c.of(pair.Leaf)
}

func (c *principalCache) of(cert *x509.Certificate) string {
	if cert == nil || len(cert.URIs) == 0 {
		return ""
	}
	place := &c[0]
	if n := len(cert.Signature); n > 0 {
		place = &c[cert.Signature[n-1]]
	}
	printed := place.Load()
	if printed == nil || !printed.of.Equal(cert) {
		printed = &printedURI{cert, cert.URIs[0].String()}
		place.Store(printed)
	}
	return printed.text
}
