// Package http3 is the proxy's HTTP/3 codec, both server and client, on the streams of quic-go.
//
// It leaves out quic-go's own HTTP layer, which is built on net/http and rewrites what it
// forwards. Messages are held to the same rules as in HTTP/2. Neither side has a QPACK dynamic
// table, and there is no server push and no early data.
package http3

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"syscall"
	"time"

	"github.com/quic-go/quic-go"
	"golang.org/x/net/ipv4"

	"github.com/sendling/sendling/internal/codec"
)

// Conn is a QUIC connection in the form that listeners and pools hold. It carries no bytes of its own.
type Conn struct {
	quic *quic.Conn
	// The addresses stay those of the handshake, even if the peer moves.
	local, remote net.Addr
	// own is nil if the socket is a listener's.
	own *quic.Transport
}

// Wrap takes a connection whose handshake is complete.
func Wrap(conn *quic.Conn) *Conn {
	return &Conn{quic: conn, local: Addr(conn.LocalAddr()), remote: Addr(conn.RemoteAddr())}
}

// Addr returns a UDP address as the type by which the rest of the proxy knows an IP address and port.
func Addr(addr net.Addr) net.Addr {
	if udp, ok := addr.(*net.UDPAddr); ok {
		return &net.TCPAddr{IP: udp.IP, Port: udp.Port, Zone: udp.Zone}
	}
	return addr
}

// Of returns the QUIC connection that conn is or wraps, or nil.
func Of(conn net.Conn) *Conn {
	for {
		switch layer := conn.(type) {
		case *Conn:
			return layer
		case interface{ NetConn() net.Conn }:
			conn = layer.NetConn()
		default:
			return nil
		}
	}
}

// Dial makes a connection that has socket to itself, and closes it even on failure.
func Dial(ctx context.Context, socket net.PacketConn, to net.Addr, secure *tls.Config, opts *codec.QUICOptions) (*Conn, error) {
	config := Config(opts)
	config.MaxIncomingStreams = -1
	if deadline, ok := ctx.Deadline(); ok {
		config.HandshakeIdleTimeout = time.Until(deadline)
	}
	if udp, ok := socket.(*net.UDPConn); ok && udp.RemoteAddr() != nil {
		socket = connectedSocket{udp, ipv4.NewPacketConn(udp)}
	}
	transport := &quic.Transport{Conn: socket}
	dialled, err := transport.Dial(ctx, to, secure, config)
	if err != nil {
		_ = transport.Close()
		_ = socket.Close()
		return nil, err
	}
	conn := Wrap(dialled)
	conn.own = transport
	return conn, nil
}

// connectedSocket learns at once that nothing listens, where another would wait for a timeout.
// It must not be told where to send.
type connectedSocket struct {
	*net.UDPConn
	// batches serves IPv6 too.
	batches *ipv4.PacketConn
}

// ReadBatch passes over a router's report that a packet was too big. Probes of the path's MTU
// draw those, and quic-go would take one for the end of the socket.
func (s connectedSocket) ReadBatch(messages []ipv4.Message, flags int) (int, error) {
	for {
		if n, err := s.batches.ReadBatch(messages, flags); !errors.Is(err, syscall.EMSGSIZE) {
			return n, err
		}
	}
}

func (s connectedSocket) WriteTo(packet []byte, _ net.Addr) (int, error) { return s.Write(packet) }

func (s connectedSocket) WriteMsgUDP(packet, oob []byte, _ *net.UDPAddr) (n, oobn int, err error) {
	return s.UDPConn.WriteMsgUDP(packet, oob, nil)
}

// Config returns the settings of quic-go for opts.
func Config(opts *codec.QUICOptions) *quic.Config {
	// Unread data counts against the connection too, so a stream's window starts small,
	// and grows only while it is read fast.
	const firstStreamWindow = 128 << 10
	// The control stream, the two of QPACK, and room for those of extensions.
	const maxUniStreams = 16
	return &quic.Config{
		Versions:                       []quic.Version{quic.Version1},
		HandshakeIdleTimeout:           opts.HandshakeTimeout / 2, // The whole handshake gets twice this.
		MaxIdleTimeout:                 opts.IdleTimeout,
		KeepAlivePeriod:                opts.Keepalive,
		InitialStreamReceiveWindow:     min(opts.StreamWindow, firstStreamWindow),
		MaxStreamReceiveWindow:         opts.StreamWindow,
		InitialConnectionReceiveWindow: opts.ConnectionWindow,
		MaxConnectionReceiveWindow:     opts.ConnectionWindow,
		MaxIncomingStreams:             int64(opts.MaxStreams),
		MaxIncomingUniStreams:          maxUniStreams,
		// A stream counts until its work has ended, so resetting one buys no room for another.
		RequireStreamCreditRelease: true,
	}
}

// ConnectionState describes the handshake.
func (c *Conn) ConnectionState() tls.ConnectionState { return c.quic.ConnectionState().TLS }

// Close tells the peer that the connection is over.
func (c *Conn) Close() error {
	c.closeWith(codeNoError, "")
	if c.own == nil {
		return nil
	}
	return errors.Join(c.own.Close(), c.own.Conn.Close())
}

// Reset ends the connection so that the peer cannot take it for an orderly end.
func (c *Conn) Reset() { c.closeWith(codeInternalError, "") }

func (c *Conn) closeWith(code errorCode, reason string) {
	_ = c.quic.CloseWithError(quic.ApplicationErrorCode(code), reason)
}

// LocalAddr implements net.Conn.
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr implements net.Conn.
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

// Read always fails.
func (*Conn) Read([]byte) (int, error) { return 0, errors.ErrUnsupported }

// Write always fails.
func (*Conn) Write([]byte) (int, error) { return 0, errors.ErrUnsupported }

// SetDeadline always fails.
func (*Conn) SetDeadline(time.Time) error { return errors.ErrUnsupported }

// SetReadDeadline always fails.
func (*Conn) SetReadDeadline(time.Time) error { return errors.ErrUnsupported }

// SetWriteDeadline always fails.
func (*Conn) SetWriteDeadline(time.Time) error { return errors.ErrUnsupported }
