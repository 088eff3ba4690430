// Package tunnel carries connections in HTTP/2 CONNECT streams, as HBONE does. A [Pool]
// opens them and [NewServer] accepts them. TLS is left to the caller.
package tunnel

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"math"
	"net"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/http2"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
)

// Options tune either end. A zero field takes ztunnel's value.
type Options struct {
	// MaxStreams is the most tunnels on one connection: 100 for a pool, 200 for a server.
	MaxStreams uint32
	// StreamWindow (4 MiB) is the most that a tunnel's receive window grows to, from 256 KiB.
	// ConnectionWindow (16 MiB) is the most that may be on its way to us over one connection.
	StreamWindow, ConnectionWindow uint32
	// IdleTimeout closes a connection that has no tunnel: after 5 min in a pool. A server
	// waits 1 h, so that it is the client that closes.
	IdleTimeout time.Duration
	// PingInterval (10 s) is the time between PINGs, and PingTimeout (20 s) the time to answer one.
	PingInterval, PingTimeout time.Duration
	// DialTimeout (10 s) bounds a pool's dial, with its handshakes.
	DialTimeout time.Duration
	// Panics is told of a panic in a connection, which ends it, or in a [Handler], which refuses its tunnel.
	Panics *panics.Reporter
}

func (o Options) forCodec(maxStreams uint32, idleTimeout time.Duration) *codec.Options {
	opts := codec.DefaultOptions()
	opts.Panics = o.Panics
	opts.IdleTimeout = cmp.Or(o.IdleTimeout, idleTimeout)
	opts.MaxRequestHeaderBytes, opts.MaxResponseHeaderBytes = 64<<10, 16<<10
	h2 := &opts.HTTP2
	h2.MaxConcurrentStreams = cmp.Or(o.MaxStreams, maxStreams)
	h2.StreamWindow, h2.ConnectionWindow = cmp.Or(o.StreamWindow, 4<<20), cmp.Or(o.ConnectionWindow, 16<<20)
	h2.Keepalive = codec.Keepalive{Interval: cmp.Or(o.PingInterval, 10*time.Second), Timeout: cmp.Or(o.PingTimeout, 20*time.Second)}
	// A peer may mirror its application: a frame for an empty write, and credit for each byte read.
	h2.MaxConsecutiveEmptyFrames, h2.MaxWindowUpdatesPerDataFrame = 100, 16<<10
	return &opts
}

// Conn is a tunnel. It is a net.Conn with CloseWrite and Reset, which package socket can
// probe. Its addresses are those of the connection that carries it.
type Conn struct {
	*http2.Tunnel
	// Header is what the other end sent: the response's at a client, the request's at a server.
	Header message.Header
	// TLS is that of the connection that carries the tunnel, or nil if that has none.
	TLS *tls.ConnectionState
}

// RefusedError is an answer to CONNECT other than 2xx.
type RefusedError struct {
	Status int
}

func (e *RefusedError) Error() string {
	return fmt.Sprintf("the peer refused the tunnel with status %d", e.Status)
}

func tlsState(sock net.Conn) *tls.ConnectionState {
	if secure, ok := sock.(interface{ ConnectionState() tls.ConnectionState }); ok {
		return new(secure.ConnectionState())
	}
	return nil
}

// drainAtExpiry has a connection take no more tunnels once the peer's chain has expired, since
// a busy one would never see another handshake. state may be nil. A certificate that has
// expired already did not count in the handshake, and does not here.
func drainAtExpiry(state *tls.ConnectionState, drain func()) (stop func() bool) {
	left := time.Duration(math.MaxInt64)
	if state != nil {
		for _, certificate := range state.PeerCertificates {
			if own := time.Until(certificate.NotAfter); own > 0 {
				left = min(left, own)
			}
		}
	}
	return time.AfterFunc(left, drain).Stop
}
