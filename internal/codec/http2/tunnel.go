package http2

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/buffer"
	"github.com/sendling/sendling/internal/codec"
)

// Tunnel is an accepted CONNECT stream as a net.Conn, which behaves as TCP does. It has no
// goroutine, and no buffer while nothing waits to be read: Read takes from the stream's
// queue, and Write frames straight into the connection's next write.
type Tunnel struct {
	stream *stream
	// ended is called, with the connection locked, when the stream closes.
	ended func()
	// stopCode asks the peer to stop sending to a tunnel that was closed in good order.
	stopCode http2.ErrCode
	// writing keeps a Write that waits for room from being mixed with another.
	writing sync.Mutex

	// The connection's lock guards the rest.
	// offset is how much of the stream's first chunk has been read.
	offset          int
	closed, probing bool
	readBy, writeBy ioDeadline
}

type ioDeadline struct {
	alarm  alarm
	passed bool
}

// newTunnel takes s over from its exchange.
func newTunnel(s *stream, stopCode http2.ErrCode, ended func()) *Tunnel {
	t := &Tunnel{stream: s, stopCode: stopCode, ended: ended}
	s.exchange = t
	return t
}

// Read returns io.EOF after END_STREAM, and after a reset with NO_ERROR or CANCEL, which is
// how ztunnel closes. Any other end is ECONNRESET. Either comes after all that had arrived.
func (t *Tunnel) Read(p []byte) (int, error) {
	t.stream.conn.mu.Lock()
	defer t.stream.conn.mu.Unlock()
	if err := t.awaitInput(len(p) > 0); err != nil {
		return 0, err
	}
	return t.take(p), nil
}

// Lend implements socket.Lender, without a copy.
func (t *Tunnel) Lend(int) (*buffer.Buffer, error) {
	s := t.stream
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	if err := t.awaitInput(true); err != nil {
		return nil, err
	}
	first := s.chunks[0]
	first.B = slices.Delete(first.B, 0, t.offset)
	s.chunks, t.offset = slices.Delete(s.chunks, 0, 1), 0
	s.unread -= int64(len(first.B))
	s.returnCredit(len(first.B))
	return first, nil
}

func (t *Tunnel) awaitInput(wanted bool) error {
	for s := t.stream; ; s.readable.Wait() {
		switch {
		case t.closed:
			return t.opError("read", net.ErrClosed)
		case t.readBy.passed:
			return t.opError("read", os.ErrDeadlineExceeded)
		case len(s.chunks) > 0 || !wanted:
			return nil
		case s.recvEnded || isOrderlyReset(s.err):
			s.returnGrowth()
			return io.EOF
		case s.err != nil:
			return t.opError("read", brokenBy(s.err))
		case t.probing:
			return t.opError("read", os.ErrDeadlineExceeded)
		}
		s.window.starved = true
	}
}

func (t *Tunnel) take(p []byte) (n int) {
	s, emptied := t.stream, 0
	for n < len(p) && emptied < len(s.chunks) {
		chunk := s.chunks[emptied]
		copied := copy(p[n:], chunk.B[t.offset:])
		n += copied
		if t.offset += copied; t.offset == len(chunk.B) {
			chunk.Release()
			emptied, t.offset = emptied+1, 0
		}
	}
	s.chunks = slices.Delete(s.chunks, 0, emptied)
	s.unread -= int64(n)
	s.returnCredit(n)
	return n
}

// Write returns once the peer has granted room for p and the connection has taken it.
func (t *Tunnel) Write(p []byte) (int, error) {
	t.writing.Lock()
	defer t.writing.Unlock()
	rest := part{data: p}
	for {
		if err := t.writeFrame(&rest); err != nil {
			return len(p) - len(rest.data), t.opError("write", err)
		}
		if len(rest.data) == 0 {
			return len(p), nil
		}
	}
}

func (t *Tunnel) writeFrame(p *part) error {
	s := t.stream
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	if len(p.data) > 0 && s.awaitTurn() == nil {
		s.put(p)
		return nil
	}
	return t.writeError()
}

func (t *Tunnel) writeError() error {
	switch s := t.stream; {
	case s.cancelled != nil:
		return s.cancelled
	case isOrderlyReset(s.err):
		return syscall.EPIPE
	case s.err != nil:
		return brokenBy(s.err)
	}
	return nil
}

// wake has waiting calls look at the tunnel's state again.
func (t *Tunnel) wake() {
	s := t.stream
	switch {
	case t.closed:
		s.cancelled = net.ErrClosed
	case t.writeBy.passed:
		s.cancelled = os.ErrDeadlineExceeded
	case s.sentEnd:
		s.cancelled = syscall.EPIPE
	default:
		s.cancelled = nil
	}
	s.readable.Broadcast()
	s.writable.Broadcast()
}

// CloseWrite has the peer read an end of file after what was written. It does not block.
func (t *Tunnel) CloseWrite() error {
	t.stream.conn.mu.Lock()
	defer t.stream.conn.mu.Unlock()
	if t.closed {
		return t.opError("close", net.ErrClosed)
	}
	t.endOutput()
	t.wake()
	return nil
}

func (t *Tunnel) endOutput() {
	if s := t.stream; !s.sentEnd && !s.closed {
		s.put(&part{last: true})
	}
}

// Close ends the tunnel in good order, and does not block. A reset could make the peer drop
// our last bytes, so it gets one only if it goes on sending, or is slow to close too.
func (t *Tunnel) Close() error {
	s := t.stream
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	if t.closed {
		return t.opError("close", net.ErrClosed)
	}
	t.endOutput()
	if s.unread > earlyReplyBytes {
		t.stopPeer()
	} else if !s.closed {
		s.conn.setAlarm(&s.deadline, codec.FinalReplyGrace, t.stopPeer)
	}
	t.release()
	return nil
}

// Reset closes the tunnel so that the peer cannot take it for an orderly end.
func (t *Tunnel) Reset() {
	t.stream.conn.mu.Lock()
	defer t.stream.conn.mu.Unlock()
	if !t.closed {
		t.stream.reset(http2.ErrCodeConnect, net.ErrClosed)
		t.release()
	}
}

func (t *Tunnel) stopPeer() { t.stream.reset(t.stopCode, net.ErrClosed) }

func (t *Tunnel) release() {
	t.closed = true
	t.readBy.alarm.stop()
	t.writeBy.alarm.stop()
	t.stream.discard(net.ErrClosed)
	t.wake()
}

// LocalAddr returns that of the connection that carries the tunnel.
func (t *Tunnel) LocalAddr() net.Addr { return t.stream.conn.sock.LocalAddr() }

// RemoteAddr returns that of the connection that carries the tunnel.
func (t *Tunnel) RemoteAddr() net.Addr { return t.stream.conn.sock.RemoteAddr() }

// SetDeadline implements net.Conn.
func (t *Tunnel) SetDeadline(at time.Time) error {
	if err := t.SetReadDeadline(at); err != nil {
		return err
	}
	return t.SetWriteDeadline(at)
}

// SetReadDeadline implements net.Conn.
func (t *Tunnel) SetReadDeadline(at time.Time) error { return t.setDeadline(&t.readBy, at) }

// SetWriteDeadline implements net.Conn.
func (t *Tunnel) SetWriteDeadline(at time.Time) error { return t.setDeadline(&t.writeBy, at) }

func (t *Tunnel) setDeadline(d *ioDeadline, at time.Time) error {
	c := t.stream.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if t.closed {
		return t.opError("set", net.ErrClosed)
	}
	d.alarm.stop()
	left := time.Until(at)
	if d.passed = !at.IsZero() && left <= 0; left > 0 {
		c.setAlarm(&d.alarm, left, func() {
			d.passed = true
			t.wake()
		})
	}
	t.wake()
	return nil
}

// SetProbing implements socket.Stream.
func (t *Tunnel) SetProbing(probing bool) {
	t.stream.conn.mu.Lock()
	defer t.stream.conn.mu.Unlock()
	t.probing = probing
}

// PendingError implements socket.Stream.
func (t *Tunnel) PendingError() error {
	s := t.stream
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	switch {
	case t.closed:
		return t.opError("read", net.ErrClosed)
	case s.err != nil && !isOrderlyReset(s.err):
		return t.opError("read", brokenBy(s.err))
	}
	return nil
}

func (t *Tunnel) received(int) {
	if t.closed && t.stream.unread > earlyReplyBytes {
		t.stopPeer()
	}
}

func (*Tunnel) sent(int)                 {}
func (*Tunnel) progressed()              {}
func (*Tunnel) failed(cause error) error { return cause }
func (t *Tunnel) streamClosed()          { t.ended() }

func (t *Tunnel) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: "tunnel", Source: t.LocalAddr(), Addr: t.RemoteAddr(), Err: err}
}

// brokenBy does not wrap cause, whose io.EOF or timeout would pass for the tunnel's own.
func brokenBy(cause error) error { return fmt.Errorf("%w: %s", syscall.ECONNRESET, cause.Error()) }

// isOrderlyReset reports whether err is a reset by which a peer merely lets go of a tunnel.
func isOrderlyReset(err error) bool {
	return errors.Is(err, peerReset(http2.ErrCodeNo)) || errors.Is(err, peerReset(http2.ErrCodeCancel))
}
