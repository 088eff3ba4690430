package http3

import (
	"context"
	"io"
	"slices"

	"github.com/quic-go/quic-go"

	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

// sender writes the message that goes on a request stream. It belongs to one goroutine at a time.
type sender struct {
	stream *quic.Stream
	// pending collects small frames, so that they share a packet.
	pending []byte
	// err is the stream's first failure, after which a frame may be left half written.
	err error
	// served is the request whose response this is. It is nil for a request's body.
	served *message.Request
}

func (s *sender) queueFields(fields *fieldEncoder) {
	s.pending = appendFrame(s.pending, frameHeaders, fields.block)
}

func (s *sender) write(data []byte) error {
	if s.err == nil && len(data) > 0 {
		if _, s.err = s.stream.Write(data); s.served != nil && s.err == nil {
			s.served.Touch()
		}
	}
	return s.err
}

func (s *sender) flush() error {
	err := s.write(s.pending)
	s.pending = s.pending[:0]
	return err
}

// end sends what is pending, and the end of the stream.
func (s *sender) end() error {
	if s.flush() == nil {
		if err := s.stream.Close(); err != nil {
			s.err = context.Cause(s.stream.Context())
		}
	}
	return s.err
}

// sendBody sends all of body, which is held to its declared length, and ends the stream.
func (s *sender) sendBody(body message.Body, length int64) error {
	for {
		if !body.Ready() && s.flush() != nil {
			return s.err
		}
		chunk, err := body.Next()
		last := err == io.EOF //nolint:errorlint // An error that only wraps io.EOF is a body cut short.
		if length != message.UnknownLength {
			if length -= int64(len(chunk)); length < 0 || last && length > 0 {
				return section.ErrBodyLength
			}
		}
		switch {
		case s.sendData(chunk) != nil:
			return s.err
		case last:
			s.queueTrailer(body.Trailer())
			return s.end()
		case err != nil:
			return err
		}
	}
}

func (s *sender) sendData(chunk []byte) error {
	if len(chunk) == 0 {
		return s.err
	}
	s.pending = appendFrameHead(s.pending, frameData, len(chunk))
	if len(s.pending)+len(chunk) <= smallBuffer {
		s.pending = append(s.pending, chunk...)
	} else {
		_ = s.flush() // The writes repeat its error.
		// In pieces, so that a slow reader of a huge chunk is seen to make progress.
		for piece := range slices.Chunk(chunk, 2*bulkBuffer) {
			_ = s.write(piece)
		}
	}
	if s.served != nil && s.err == nil {
		s.served.Info.BytesSent.Add(int64(len(chunk)))
	}
	return s.err
}

func (s *sender) queueTrailer(trailer *message.Header) {
	if trailer != nil && slices.ContainsFunc(trailer.Fields(), section.IsWritten) {
		fields := newFieldEncoder()
		fields.header(trailer)
		s.queueFields(fields)
	}
}
