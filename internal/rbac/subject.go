package rbac

import (
	"net/netip"
	"net/url"
	"slices"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/tlstext"
)

// subject is what is judged. A connection has no req, and a dry run may have no conn.
type subject struct {
	conn *message.Conn
	req  *message.Request
}

func (s subject) local() netip.AddrPort {
	if s.conn == nil {
		return netip.AddrPort{}
	}
	return socket.AddrPort(s.conn.LocalAddr())
}

func (s subject) localIP() netip.Addr { return s.local().Addr() }

// peerIP is the connection's client, whom a listener filter may have named.
func (s subject) peerIP() netip.Addr {
	if s.conn == nil {
		return netip.Addr{}
	}
	return socket.AddrPort(s.conn.RemoteAddr()).Addr()
}

// socketIP is the other end of the socket itself.
func (s subject) socketIP() netip.Addr {
	if s.conn == nil || s.conn.Conn == nil {
		return s.peerIP()
	}
	return socket.AddrPort(s.conn.Conn.RemoteAddr()).Addr()
}

// clientIP follows x-forwarded-for as far as the connection manager trusts it.
func (s subject) clientIP() netip.Addr {
	if s.req == nil {
		return s.peerIP()
	}
	return s.req.Info.ClientIP
}

func (s subject) serverName() string {
	if s.conn == nil {
		return ""
	}
	return matcher.LowerASCII(s.conn.ServerName)
}

func (s subject) metadata() map[string]*structpb.Struct {
	if s.req == nil {
		return s.conn.Metadata
	}
	return s.req.Info.Metadata
}

func (s subject) state() message.State {
	if s.req == nil {
		return s.conn.State
	}
	return s.req.Info.State
}

func (s subject) usesTLS() bool { return s.conn != nil && s.conn.TLS != nil }

func (s subject) isVerified() bool {
	return s.usesTLS() && s.conn.PeerVerified && len(s.conn.TLS.PeerCertificates) > 0
}

// isNamed tries the URI names of the client's certificate, its DNS names and its subject.
func (s subject) isNamed(matches matcher.String) bool {
	if !s.usesTLS() {
		return false
	}
	if len(s.conn.TLS.PeerCertificates) == 0 {
		return matches("")
	}
	leaf := s.conn.TLS.PeerCertificates[0]
	return slices.ContainsFunc(leaf.URIs, func(uri *url.URL) bool { return matches(uri.String()) }) ||
		slices.ContainsFunc(leaf.DNSNames, matches) || matches(tlstext.Subject(leaf))
}
