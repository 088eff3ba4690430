package relay

import (
	"net"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

// newBody returns the input of conn as a body, which takes over the read deadline. It
// fails with the cause once life is cancelled. Closing it leaves conn open.
func newBody(life *message.Lifetime, conn net.Conn, meter Meter) message.Body {
	return &connBody{in: newReader(life, conn), meter: meter}
}

type connBody struct {
	in    reader
	meter Meter
	err   error
}

func (b *connBody) Next() ([]byte, error) {
	life := b.in.life
	if b.err == nil {
		b.err = life.Watch(b)
	}
	if b.err != nil {
		b.in.release()
		return nil, b.err
	}
	chunk, err := b.in.next()
	if cause := life.Unwatch(b); cause != nil {
		chunk, err = nil, cause
	}
	if len(chunk) == 0 {
		b.in.release()
		b.err = err
		return nil, err
	}
	life.Touch()
	b.meter.count(len(chunk))
	// The end comes by itself, so that it shows that the last bytes were passed on.
	b.err = err
	return chunk, nil
}

// Abort interrupts a read.
func (b *connBody) Abort(error) { _ = b.in.conn.SetReadDeadline(socket.LongAgo()) }

// Ready is false even if the connection has input, which it would take a system call to tell.
func (b *connBody) Ready() bool { return b.err != nil }

func (*connBody) Trailer() *message.Header { return nil }

func (b *connBody) Close() {
	b.in.release()
	_ = b.in.setLease(false)
}
