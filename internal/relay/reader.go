package relay

import (
	"errors"
	"io"
	"net"
	"os"
	"time"

	"github.com/sendling/sendling/internal/buffer"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

const (
	// A reader's buffer is small while its input trickles, and grows while reads fill it.
	minBuffer = 2 << 10
	maxBuffer = 128 << 10
	// growthLease is how long a grown buffer is kept for a connection that needs one to wait.
	// Input that is still flowing wins it back in three reads, which costs less than a deadline for each.
	growthLease = time.Second
)

// reader lends what it reads from a connection, whose read deadline it owns. Its user
// must see that cancelling life interrupts a read.
type reader struct {
	conn net.Conn
	// input stands in for a lender, which may be nil.
	lender socket.Lender
	input  io.Reader
	life   *message.Lifetime
	buf    *buffer.Buffer
	// size is that of the next read, and leased is true while the deadline is set.
	size   int
	leased bool
}

func newReader(life *message.Lifetime, conn net.Conn) reader {
	return reader{conn: conn, lender: socket.LenderOf(conn), input: socket.Batched(conn), life: life, size: minBuffer}
}

// next returns a chunk that is valid until the next call, or until release.
func (r *reader) next() ([]byte, error) {
	if r.lender == nil {
		return r.read()
	}
	r.release()
	var err error
	if r.buf, err = r.lender.Lend(r.size); err != nil {
		return nil, err
	}
	r.size = nextSize(r.size, len(r.buf.B))
	return r.buf.B, nil
}

func (r *reader) read() ([]byte, error) {
	for {
		if err := r.prepare(); err != nil {
			return nil, err
		}
		room := r.buf.B[:cap(r.buf.B)]
		n, err := r.input.Read(room)
		r.size = nextSize(len(room), n)
		if r.leased && errors.Is(err, os.ErrDeadlineExceeded) {
			r.size, err = minBuffer, nil
		}
		if n > 0 || err != nil {
			return room[:n], err
		}
	}
}

func (r *reader) prepare() error {
	if r.buf == nil || cap(r.buf.B) != r.size {
		r.release()
		r.buf = buffer.Get(r.size)
	}
	return r.setLease(r.size > minBuffer)
}

func (r *reader) setLease(leased bool) error {
	if leased == r.leased {
		return nil
	}
	var until time.Time
	if r.leased = leased; leased {
		until = time.Now().Add(growthLease)
	}
	_ = r.conn.SetReadDeadline(until) // A closed connection fails the read too.
	return r.life.Err()               // The deadline may have replaced one that was to interrupt.
}

func (r *reader) release() {
	if r.buf != nil {
		r.buf.Release()
		r.buf = nil
	}
}

func nextSize(size, filled int) int {
	switch {
	case filled >= size:
		return min(size*4, maxBuffer)
	case filled < size/16:
		return max(size/16, minBuffer)
	}
	return size
}
