package http3

import (
	"errors"
	"io"
	"os"

	"github.com/quic-go/quic-go/quicvarint"

	"github.com/sendling/sendling/internal/buffer"
)

// The frame types of RFC 9114, section 7.2.
const (
	frameData        = 0x0
	frameHeaders     = 0x1
	frameCancelPush  = 0x3
	frameSettings    = 0x4
	framePushPromise = 0x5
	frameGoAway      = 0x7
	frameMaxPushID   = 0xd
)

const (
	smallBuffer = 4 << 10
	bulkBuffer  = 32 << 10
)

// isDefined reports whether a frame type must not be skipped. Those up to 9 include HTTP/2's, which are forbidden.
func isDefined(kind uint64) bool { return kind <= 0x9 || kind == frameMaxPushID }

func appendFrameHead(out []byte, kind uint64, length int) []byte {
	return quicvarint.Append(quicvarint.Append(out, kind), uint64(length))
}

func appendFrame(out []byte, kind uint64, payload []byte) []byte {
	return append(appendFrameHead(out, kind, len(payload)), payload...)
}

// receiveStream is the incoming direction of a QUIC stream.
type receiveStream interface {
	io.Reader
	Peek([]byte) (int, error)
}

// frameReader reads one stream. It holds no buffer while it waits.
type frameReader struct {
	src receiveStream
	buf *buffer.Buffer
	// data is the unparsed end of buf, and err what follows it, if that is known.
	data []byte
	err  error
	// busy is true if the last read nearly filled a small buffer.
	busy  bool
	probe [1]byte
}

// fill waits until there is data. It invalidates the slices taken before.
func (r *frameReader) fill() error {
	for len(r.data) == 0 {
		if r.release(); r.err != nil {
			return r.err
		}
		_, _ = r.src.Peek(r.probe[:]) // The read repeats any error.
		size := smallBuffer
		if r.busy {
			size = bulkBuffer
		}
		r.buf = buffer.Get(size)
		n, err := r.src.Read(r.buf.B[:size])
		r.data, r.busy = r.buf.B[:n], n >= smallBuffer*3/4
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			r.err = err
		} else if n == 0 {
			return err
		}
	}
	return nil
}

func (r *frameReader) release() {
	if r.buf != nil {
		r.buf.Release()
	}
	r.buf, r.data = nil, nil
}

// ended reports whether all of the stream is known to have been parsed.
func (r *frameReader) ended() bool { return len(r.data) == 0 && errors.Is(r.err, io.EOF) }

// take returns the next bytes of a frame: at least one, and at most limit.
func (r *frameReader) take(limit uint64) ([]byte, error) {
	if err := r.fill(); errors.Is(err, io.EOF) {
		return nil, errTruncated
	} else if err != nil {
		return nil, err
	}
	taken := r.data[:min(uint64(len(r.data)), limit)]
	r.data = r.data[len(taken):]
	return taken, nil
}

// ReadByte is for [quicvarint.Read], within a frame.
func (r *frameReader) ReadByte() (byte, error) {
	taken, err := r.take(1)
	if err != nil {
		return 0, err
	}
	return taken[0], nil
}

// head starts the next frame. It returns io.EOF if the stream ends before one.
func (r *frameReader) head() (kind, length uint64, err error) {
	if err = r.fill(); err != nil {
		return 0, 0, err
	}
	if kind, err = quicvarint.Read(r); err != nil {
		return 0, 0, err
	}
	length, err = quicvarint.Read(r)
	return kind, length, err
}

// next is head, but passes over the frames of extensions.
func (r *frameReader) next() (kind, length uint64, err error) {
	for {
		if kind, length, err = r.head(); err != nil || isDefined(kind) {
			return kind, length, err
		}
		if err = r.skip(length); err != nil {
			return 0, 0, err
		}
	}
}

func (r *frameReader) skip(length uint64) error {
	for length > 0 {
		taken, err := r.take(length)
		if err != nil {
			return err
		}
		length -= uint64(len(taken))
	}
	return nil
}

// payload returns a whole frame, whose length the caller has bounded. It is valid until the next read.
func (r *frameReader) payload(length uint64) (whole []byte, err error) {
	if length > 0 && uint64(len(r.data)) >= length {
		return r.take(length)
	}
	for uint64(len(whole)) < length {
		taken, err := r.take(length - uint64(len(whole)))
		if err != nil {
			return nil, err
		}
		whole = append(whole, taken...)
	}
	return whole, nil
}

// startsWithData reports whether the next frame is DATA, and some of its payload is at hand.
func (r *frameReader) startsWithData() bool {
	if len(r.data) == 0 || r.data[0] != frameData {
		return false
	}
	length, size, err := quicvarint.Parse(r.data[1:])
	return err == nil && length > 0 && len(r.data) > 1+size
}
