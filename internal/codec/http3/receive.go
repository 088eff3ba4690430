package http3

import (
	"errors"
	"io"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

// endWait is how long a message that should have no body is given to show that. A stream's end
// is no part of a frame, and can come in a later packet than the headers.
const endWait = 250 * time.Millisecond

// receiver reads the message that comes on a request stream. It belongs to one goroutine at a time.
type receiver struct {
	frames  frameReader
	section section.Section
	// inData is what is left of the DATA frame at hand, and toReceive of the declared length after that.
	inData    uint64
	toReceive int64
	tunnel    bool
	trailed   bool
	trailer   *message.Header
}

func (r *receiver) init(stream *quic.Stream, rules section.Rules) {
	r.frames.src, r.section.Rules, r.toReceive = stream, rules, message.UnknownLength
}

// readHead fills r.section. It returns io.EOF if the stream ends first.
func (r *receiver) readHead() error {
	kind, length, err := r.frames.next()
	if err != nil {
		return err
	}
	if kind != frameHeaders {
		return errUnexpected
	}
	return r.readSection(length)
}

func (r *receiver) readSection(length uint64) error {
	// Framing and a poor choice of Huffman coding can make a section longer than its fields.
	const slack = 4 << 10
	r.section.Begin()
	if length > 2*uint64(r.section.MaxBytes)+slack {
		r.section.Refuse(section.TooLarge)
		return nil
	}
	block, err := r.frames.payload(length)
	if err != nil {
		return err
	}
	return decodeFields(block, &r.section)
}

// awaitEnd lets [frameReader.ended] see an end that is close behind the headers.
func (r *receiver) awaitEnd(stream *quic.Stream) {
	if len(r.frames.data) == 0 && r.frames.err == nil {
		_ = stream.SetReadDeadline(time.Now().Add(endWait))
		_ = r.frames.fill() // The body repeats any error but the timeout.
		_ = stream.SetReadDeadline(time.Time{})
	}
}

// next returns a chunk of the body as [message.Body] does, but with the stream's own errors.
func (r *receiver) next() ([]byte, error) {
	for r.inData == 0 {
		if err := r.startFrame(); errors.Is(err, io.EOF) {
			return nil, r.end()
		} else if err != nil {
			return nil, err
		}
	}
	chunk, err := r.frames.take(r.inData)
	r.inData -= uint64(len(chunk))
	// A tunnel's end comes by itself, to tell us that its last bytes were passed on.
	if err == nil && r.inData == 0 && r.frames.ended() && !r.tunnel {
		err = r.end()
	}
	return chunk, err
}

func (r *receiver) end() error {
	if r.toReceive > 0 {
		return malformed(section.BadContentLength)
	}
	return io.EOF
}

func (r *receiver) startFrame() error {
	kind, length, err := r.frames.next()
	switch {
	case err != nil:
		return err
	case r.trailed:
		return errUnexpected
	case kind == frameHeaders && !r.tunnel:
		return r.readTrailer(length)
	case kind != frameData:
		return errUnexpected
	case r.toReceive == message.UnknownLength:
	case length > uint64(r.toReceive):
		return malformed(section.BadContentLength)
	default:
		r.toReceive -= int64(length)
	}
	r.inData = length
	return nil
}

func (r *receiver) readTrailer(length uint64) error {
	if err := r.readSection(length); err != nil {
		return err
	}
	trailer, fault := r.section.Trailer()
	if fault != section.NoFault {
		return malformed(fault)
	}
	r.trailer, r.trailed = trailer, true
	return nil
}

// ready reports whether next is sure not to wait. A tunnel's consumer is made to flush before it learns of the end.
func (r *receiver) ready() bool {
	switch {
	case r.frames.err != nil && !r.tunnel:
		return true
	case r.inData > 0:
		return len(r.frames.data) > 0
	}
	return r.frames.startsWithData()
}
