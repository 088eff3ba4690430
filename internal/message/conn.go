package message

import (
	"context"
	"crypto/tls"
	"net"
)

// Conn is a client's connection, after any TLS handshake. The listener closes it when
// its filters return.
type Conn struct {
	// Conn is a *tls.Conn or a socket. Both have CloseWrite.
	net.Conn
	ID uint64
	// TLS is nil for plaintext.
	TLS *tls.ConnectionState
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
}

// ConnHandler serves a connection until it ends.
type ConnHandler interface {
	Serve(conn *Conn)
}

// NetworkFilter is one step of a listener's filter chain. The terminal one is given no next.
type NetworkFilter interface {
	Serve(conn *Conn, next ConnHandler)
}
