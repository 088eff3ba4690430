// Package socket lets the codecs do what a net.Conn cannot: look at a connection without
// waiting, wait without a buffer, move bytes in fewer system calls, and reset a peer.
//
// Its functions take any net.Conn, and find the socket beneath TLS by themselves.
package socket

import (
	"errors"
	"net"
	"os"
	"time"

	"github.com/sendling/sendling/internal/buffer"
)

// ErrUnexpectedData means that the peer sent something when it was not its turn.
var ErrUnexpectedData = errors.New("the peer sent data on an idle connection")

// Exchanger is a plaintext connection from [Wrap].
type Exchanger interface {
	// Exchange is [CheckIdle], a Write of request and a [Lender]'s Lend, in which the
	// check stands in for the read that would have found nothing yet. If the socket
	// has no room for all of request, Exchange returns without an error or a reply.
	Exchange(request []byte, replySize int) (written int, reply *buffer.Buffer, err error)
}

// prober is a socket that can be examined without waiting.
type prober interface {
	checkIdle(top net.Conn) error
	pendingError() error
}

// Stream is a connection within another, such as a tunnel, that knows what has reached it.
type Stream interface {
	// SetProbing says whether a Read that would wait is to time out instead.
	SetProbing(probing bool)
	// PendingError is what the function of that name returns.
	PendingError() error
}

type streamProber struct{ Stream }

func (s streamProber) checkIdle(top net.Conn) error {
	s.SetProbing(true)
	defer s.SetProbing(false)
	return AwaitActivity(top, make([]byte, 1))
}

func (s streamProber) pendingError() error { return s.PendingError() }

func proberOf(conn net.Conn) (prober, bool) {
	switch socket := bottom(conn).(type) {
	case prober:
		return socket, true
	case Stream:
		return streamProber{socket}, true
	}
	return nil, false
}

// LongAgo is a deadline that interrupts at once.
func LongAgo() time.Time { return time.Unix(1, 0) }

// CanProbe reports whether [CheckIdle] and [PendingError] see all that has reached conn.
// If not, only a blocked Read notices what the peer does.
func CanProbe(conn net.Conn) bool {
	_, ok := proberOf(conn)
	return ok
}

// CheckIdle returns nil, without waiting, if conn is open and has nothing to be read.
// After an error conn is of no more use. Nothing else may be reading it, and any TLS
// handshake must be over.
//
// It reads through TLS rather than peeking beneath it, so that a session ticket is not
// taken for data, and an alert or a record that TLS had buffered is not missed.
func CheckIdle(conn net.Conn) error {
	if socket, ok := proberOf(conn); ok {
		return socket.checkIdle(conn)
	}
	// Whatever makes a deadline fail makes the read fail too, with a better error.
	_ = conn.SetReadDeadline(LongAgo())
	err := AwaitActivity(conn, make([]byte, 1))
	_ = conn.SetReadDeadline(time.Time{})
	return err
}

// AwaitActivity reads a connection that should be silent. It returns nil if the read
// deadline passes first.
func AwaitActivity(conn net.Conn, scratch []byte) error {
	n, err := conn.Read(scratch)
	switch {
	case n > 0:
		return ErrUnexpectedData
	case errors.Is(err, os.ErrDeadlineExceeded):
		return nil
	}
	return err
}

// PendingError reports, without reading, that conn was closed here or reset by the peer.
func PendingError(conn net.Conn) error {
	if socket, ok := proberOf(conn); ok {
		return socket.pendingError()
	}
	return nil
}

// CloseWrite ends conn's output and leaves its input open.
func CloseWrite(conn net.Conn) error {
	half, ok := conn.(interface{ CloseWrite() error })
	if !ok {
		return errors.ErrUnsupported
	}
	err := half.CloseWrite()
	// TLS soon gives up on telling a peer that is slow to read, but a FIN can wait its turn.
	if layer, ok := conn.(layered); ok && errors.Is(err, os.ErrDeadlineExceeded) {
		return CloseWrite(layer.NetConn())
	}
	return err
}

// Reset closes conn without waiting, and so that the peer cannot take it for an orderly
// end: TCP sends a reset, and TLS no close_notify. A Unix socket has no such signal.
// The outermost layer that has a Reset method is left to do it.
func Reset(conn net.Conn) {
	switch conn := conn.(type) {
	case resetter:
		conn.Reset()
	case layered:
		Reset(conn.NetConn())
	default:
		if tcp, ok := conn.(lingerer); ok {
			_ = tcp.SetLinger(0) // fails only if it is closed already
		}
		_ = conn.Close()
	}
}

type resetter interface{ Reset() }

type layered interface{ NetConn() net.Conn }

type lingerer interface{ SetLinger(seconds int) error }

func bottom(conn net.Conn) net.Conn {
	for {
		layer, ok := conn.(layered)
		if !ok {
			return conn
		}
		conn = layer.NetConn()
	}
}
