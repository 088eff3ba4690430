package message

import (
	"context"
	"crypto/tls"
	"net"

	"google.golang.org/protobuf/types/known/structpb"
)

// Conn is a client's connection, after any TLS handshake. The listener closes it when
// its filters return.
type Conn struct {
	// Conn is a *tls.Conn or a socket. Both have CloseWrite.
	net.Conn
	ID uint64
	// TLS is nil for plaintext.
	TLS *tls.ConnectionState
	// PeerVerified is true if the client presented a certificate, and it was not taken on trust.
	PeerVerified bool
	// ServerName is the name that the client asked for by SNI, whether TLS ends here or was
	// only inspected. It is the client's own text.
	ServerName string
	// LocalCertificate is what we presented in the handshake.
	LocalCertificate *tls.Certificate
	// BufferLimit is the listener's per_connection_buffer_limit_bytes.
	BufferLimit int
	// ShouldDrain reports, without blocking, whether the connection should be closed after
	// the response at hand. Unlike Draining it closes no idle connection, which could
	// cross with a request.
	ShouldDrain func() bool
	// Draining ends when the connection should finish what is under way and close.
	Draining context.Context
	// Closing ends when it must stop at once. The listener then closes the socket too.
	Closing context.Context

	// Local and Remote, where set, take the place of the socket's addresses. Local is then
	// the destination that the client asked for before it was redirected. It is nil for
	// a connection that was not.
	Local, Remote net.Addr
	// Metadata and State are set before the terminal network filter runs, and then only read.
	Metadata map[string]*structpb.Struct
	State    State
	// Hops counts the internal listeners on the way here, this connection's own included.
	Hops int
	// ChainName is the name of the connection's filter chain.
	ChainName string
	// BypassesOverload is the listener's bypass_overload_manager.
	BypassesOverload bool
	// JA3 and JA4 are the fingerprints of the ClientHello, if the TLS inspector was asked for them.
	JA3, JA4 string
	// ProxyTLVs are those of the client's PROXY header that may be passed upstream.
	ProxyTLVs []ProxyTLV
	// Outcome is what the last network filter to run leaves for the listener's access log. It may be nil.
	Outcome *Info
	// Caller is the state of the cluster's connection that an internal listener is serving. It may be nil.
	Caller *LateState
	// OnUpstream is nil unless a filter has called [Conn.WatchUpstream].
	OnUpstream UpstreamWatcher
}

// UpstreamWatcher is called by a TCP proxy once it has its upstream, before any byte is relayed. It may change
// info. After the last watcher, only info's byte counts change until the relay ends. answer is empty unless it
// is a tunnel's, and the proxy is to propagate its response headers.
type UpstreamWatcher func(info *Info, answer Header)

// WatchUpstream adds a watcher, which runs before those of earlier filters, as a response would reach them.
func (c *Conn) WatchUpstream(watch UpstreamWatcher) {
	earlier := c.OnUpstream
	if c.OnUpstream = watch; earlier != nil {
		c.OnUpstream = func(info *Info, answer Header) {
			watch(info, answer)
			earlier(info, answer)
		}
	}
}

// ProxyTLV is one extension of a PROXY protocol header.
type ProxyTLV struct {
	Type  byte
	Value string
}

// LocalAddr returns the address that the client connected to.
func (c *Conn) LocalAddr() net.Addr {
	if c.Local != nil {
		return c.Local
	}
	return c.Conn.LocalAddr()
}

// RemoteAddr returns the client's address.
func (c *Conn) RemoteAddr() net.Addr {
	if c.Remote != nil {
		return c.Remote
	}
	return c.Conn.RemoteAddr()
}

// ConnHandler serves a connection until it ends.
type ConnHandler interface {
	Serve(conn *Conn)
}

// NetworkFilter is one step of a listener's filter chain. The terminal one is given no next.
type NetworkFilter interface {
	Serve(conn *Conn, next ConnHandler)
}
