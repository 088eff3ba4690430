// Package hbone carries TCP connections through HBONE tunnels: HTTP/2 CONNECT over mutual
// TLS 1.3, as Istio's ambient mesh uses. A [Dialer] opens tunnels and [Listen] accepts them.
//
// Tunnels to one peer share connections. Each has deadlines and half-close, and one whose
// reader pauses holds back only its own sender.
package hbone

import (
	"fmt"
	"net"
	"time"

	"github.com/sendling/sendling/internal/tunnel"
)

// Conn is a tunnel. It is what [Dialer.DialContext] and [Listener.Accept] return.
type Conn struct {
	stream       *tunnel.Conn
	peer, target string
}

// PeerIdentity returns the URI in the other end's verified certificate, such as
// spiffe://cluster.local/ns/shop/sa/cart. It is empty only if [Trust.AnyPeer] let in a
// certificate without one.
func (c *Conn) PeerIdentity() string { return c.peer }

// Target returns the host:port that the dialling end asked for.
func (c *Conn) Target() string { return c.target }

// Read returns io.EOF if the other end closed in good order, and otherwise an error that
// wraps syscall.ECONNRESET.
func (c *Conn) Read(p []byte) (int, error) { return c.stream.Read(p) }

// Write waits while the other end has no room.
func (c *Conn) Write(p []byte) (int, error) { return c.stream.Write(p) }

// CloseWrite has the other end read io.EOF, and leaves this end able to read.
func (c *Conn) CloseWrite() error { return c.stream.CloseWrite() }

// Close ends the tunnel in good order. It does not block.
func (c *Conn) Close() error { return c.stream.Close() }

// Reset aborts the tunnel, so that the other end cannot take what it has for all there was.
func (c *Conn) Reset() { c.stream.Reset() }

// LocalAddr returns that of the TCP connection that carries the tunnel.
func (c *Conn) LocalAddr() net.Addr { return c.stream.LocalAddr() }

// RemoteAddr returns that of the TCP connection that carries the tunnel.
func (c *Conn) RemoteAddr() net.Addr { return c.stream.RemoteAddr() }

// SetDeadline implements net.Conn.
func (c *Conn) SetDeadline(t time.Time) error { return c.stream.SetDeadline(t) }

// SetReadDeadline implements net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.stream.SetReadDeadline(t) }

// SetWriteDeadline implements net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.stream.SetWriteDeadline(t) }

// RefusedError is the refusal of a tunnel. A [Dialer] reports one, and
// [ListenConfig.Authorize] may return one to choose the status.
type RefusedError struct {
	// Status is HTTP's. ztunnel sends 401 if policy denies, and 503 if it cannot reach the target.
	Status int
}

func (e *RefusedError) Error() string {
	return fmt.Sprintf("the tunnel was refused with status %d", e.Status)
}
