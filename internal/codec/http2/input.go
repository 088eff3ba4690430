package http2

import (
	"io"

	"github.com/sendling/sendling/internal/buffer"
)

// A connection waits with the small buffer unless its last read would have filled that,
// so an idle one seldom holds the large.
const (
	smallInput = 4 << 10
	largeInput = 64 << 10
)

// input buffers what the peer sends. It belongs to the reader.
type input struct {
	source io.Reader
	buf    *buffer.Buffer
	// unread is the end of buf.
	unread []byte
	err    error
}

func newInput(source io.Reader) *input {
	return &input{source: source, buf: buffer.Get(smallInput)}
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

func (in *input) fill(needed int) {
	size := smallInput
	if needed > smallInput || len(in.buf.B) >= smallInput {
		size = largeInput
	}
	last := in.buf
	if (cap(last.B) >= largeInput) != (size == largeInput) {
		in.buf = buffer.Get(size)
	}
	room := in.buf.B[:size]
	held := copy(room, in.unread)
	if last != in.buf {
		last.Release()
	}
	var n int
	n, in.err = in.source.Read(room[held:])
	in.buf.B = room[:held+n]
	in.unread = in.buf.B
}
