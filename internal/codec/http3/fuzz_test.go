package http3

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/quic-go/qpack"

	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

// The walk that finds the never-indexed bits must stay in step with the decoder.
func FuzzFieldLines(f *testing.F) {
	f.Add(request("GET", "x", "y", "cookie", "a")[4:])
	f.Fuzz(func(t *testing.T, lines []byte) {
		next := qpack.NewDecoder().Decode(append([]byte{0, 0}, lines...))
		for ; len(lines) > 0; lines = skipLine(lines) {
			if _, err := next(); err != nil {
				return
			}
		}
		if _, err := next(); !errors.Is(err, io.EOF) {
			t.Errorf("the walk ended before the decoder: %v", err)
		}
	})
}

type recordedStream struct{ *bytes.Reader }

func (recordedStream) Peek([]byte) (int, error) { return 0, nil }

// A body that ends in good order has the length that it declared.
func FuzzRequestStream(f *testing.F) {
	f.Add(slices.Concat(request("POST", "content-length", "2"), data("ab"), headers("x", "y")))
	f.Fuzz(func(t *testing.T, stream []byte) {
		var in receiver
		in.frames.src, in.section.Rules = recordedStream{bytes.NewReader(stream)}, section.Rules{MaxCount: 10, MaxBytes: 1 << 10}
		if in.readHead() != nil || in.section.FillRequest(new(message.Request), false, true) != section.NoFault {
			return
		}
		declared, received := in.section.ContentLength(), int64(0)
		in.toReceive = declared
		var err error
		for err == nil {
			var chunk []byte
			chunk, err = in.next()
			received += int64(len(chunk))
		}
		if declared >= 0 && (received > declared || received < declared && errors.Is(err, io.EOF)) {
			t.Errorf("%d bytes were declared, and %d came before %v", declared, received, err)
		}
	})
}
