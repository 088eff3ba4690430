package http2

import (
	"io"

	"github.com/sendling/sendling/internal/buffer"
	"github.com/sendling/sendling/internal/socket"
)

// A connection waits with the smallest buffer that its last read would not have filled,
// so an idle one seldom holds the large.
const (
	smallInput  = 4 << 10
	mediumInput = maxFrameSize
	largeInput  = 64 << 10
)

// input buffers what the peer sends. It belongs to the reader.
type input struct {
	source io.Reader
	// lender is nil unless source can be waited for without a buffer.
	lender socket.Lender
	// buf is nil until the first read.
	buf *buffer.Buffer
	// unread is the end of buf, or what was read before the connection came to us.
	unread []byte
	err    error
}

// take returns the next n bytes, or fewer with an error. They are valid until the next
// call. n is at most a frame's size.
func (in *input) take(n int) ([]byte, error) {
	for len(in.unread) < n {
		if in.err != nil {
			return in.unread, in.err
		}
		in.fill(n)
	}
	taken := in.unread[:n]
	in.unread = in.unread[n:]
	return taken, nil
}

// Read serves the Framer, which always wants all that it asks for.
func (in *input) Read(p []byte) (int, error) {
	taken, err := in.take(len(p))
	return copy(p, taken), err
}

// await waits for input without a buffer, if nothing is unread and the connection allows.
func (in *input) await() {
	if in.lender == nil || len(in.unread) > 0 || in.err != nil {
		return
	}
	size := in.nextSize(0)
	if in.buf != nil {
		in.buf.Release()
	}
	in.buf, in.unread = nil, nil // The collector could not free it while the wait lasts.
	if in.buf, in.err = in.lender.Lend(size); in.buf != nil {
		in.unread = in.buf.B
	}
}

func (in *input) nextSize(needed int) int {
	if in.buf != nil {
		needed = max(needed, len(in.buf.B)+1)
	}
	switch {
	case needed <= smallInput:
		return smallInput
	case needed <= mediumInput:
		return mediumInput
	}
	return largeInput
}

func (in *input) fill(needed int) {
	size, last := in.nextSize(needed), in.buf
	if last == nil || cap(last.B) != size {
		in.buf = buffer.Get(size)
	}
	room := in.buf.B[:size]
	held := copy(room, in.unread)
	if last != nil && last != in.buf {
		last.Release()
	}
	var n int
	n, in.err = in.source.Read(room[held:])
	in.buf.B = room[:held+n]
	in.unread = in.buf.B
}
