package http2

import (
	"io"
	"slices"

	"github.com/sendling/sendling/internal/buffer"
	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

// backlogChunk is the size of the chunks that collect DATA behind a slow consumer.
const backlogChunk = 64 << 10

// receiveData takes a DATA frame, which was size bytes long with its padding.
func (s *stream) receiveData(data []byte, size int, end bool) {
	n := int64(len(data))
	switch {
	case s.recvEnded:
		s.punish(afterEnd)
	case s.awaitingHeaders:
		s.punish(badSequence)
	case size > 0 && s.window.used+size > s.windowSize():
		s.punish(flowViolation)
	case s.toReceive != message.UnknownLength && (n > s.toReceive || end && n < s.toReceive):
		s.punish(badContentLength)
	default:
		if s.toReceive != message.UnknownLength {
			s.toReceive -= n
		}
		s.window.used += size
		s.unread += n
		kept := s.keep(data)
		if end {
			s.endReceiving()
		}
		s.returnCredit(size - kept)
		s.exchange.received(len(data))
	}
}

// keep queues data for the consumer, if there is one, and returns how much it kept.
// Chunks are filled to the brim, so small frames take no more memory than large ones.
func (s *stream) keep(data []byte) int {
	if s.discarding || len(data) == 0 {
		return 0
	}
	if len(s.chunks) == 0 {
		size := len(data)
		if size > maxFrameSize*3/4 { // More is likely to come before the consumer does.
			size = backlogChunk
			if s.toReceive != message.UnknownLength {
				size = int(min(backlogChunk-int64(len(data)), s.toReceive)) + len(data)
			}
		}
		s.chunks = append(s.chunks, buffer.Get(size))
	}
	last := s.chunks[len(s.chunks)-1]
	n := min(len(data), cap(last.B)-len(last.B))
	last.B = append(last.B, data[:n]...)
	if n < len(data) {
		next := buffer.Get(backlogChunk)
		next.B = append(next.B, data[n:]...)
		s.chunks = append(s.chunks, next)
		clear(s.firstChunk[:]) // chunks has outgrown it, and it would keep a released buffer alive.
	}
	s.readable.Broadcast()
	return len(data)
}

func (s *stream) receiveTrailers(b *headerBlock) {
	switch trailer, fault := b.Trailer(); {
	case s.recvEnded:
		s.punish(afterEnd)
	case !b.endStream:
		s.punish(badSequence)
	case fault != section.NoFault:
		s.punish(violation(fault))
	case s.toReceive > 0:
		s.punish(badContentLength)
	default:
		s.trailer = trailer
		s.endReceiving()
		s.exchange.received(0)
	}
}

// discard drops what is queued and whatever follows. If anything is lost by that, the
// body ends with cause.
func (s *stream) discard(cause error) {
	if s.readErr == nil && (!s.recvEnded || len(s.chunks) > 0) {
		s.readErr = cause
	}
	dropped := 0
	for _, chunk := range s.chunks {
		dropped += len(chunk.B)
		chunk.Release()
	}
	clear(s.firstChunk[:])
	s.chunks, s.discarding, s.window.starved = nil, true, false
	s.returnGrowth()
	s.returnCredit(dropped)
	s.readable.Broadcast()
}

// closeBody is the consumer's Close.
func (s *stream) closeBody() {
	s.takeBack()
	s.discard(errBodyClosed)
}

func (s *stream) takeBack() {
	if s.lent != nil {
		s.lent.Release()
		s.lent = nil
	}
}

func (s *stream) isReady() bool { return len(s.chunks) > 0 || s.readErr != nil || s.recvEnded }

// Next implements message.Body.
func (s *stream) Next() ([]byte, error) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	s.takeBack()
	for !s.isReady() {
		s.window.starved = true
		s.readable.Wait()
	}
	if len(s.chunks) == 0 {
		return nil, s.bodyEnd()
	}
	s.lent = s.chunks[0]
	s.chunks = slices.Delete(s.chunks, 0, 1)
	s.unread -= int64(len(s.lent.B))
	s.returnCredit(len(s.lent.B))
	// A tunnel's end comes by itself, to tell us that its last bytes were passed on.
	if s.recvEnded && len(s.chunks) == 0 && !s.tunnel {
		return s.lent.B, s.bodyEnd()
	}
	return s.lent.B, nil
}

func (s *stream) bodyEnd() error {
	s.returnGrowth()
	s.readable.Broadcast()
	if s.readErr != nil {
		return s.readErr
	}
	return io.EOF
}

// Ready implements message.Body.
func (s *stream) Ready() bool {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	if s.tunnel && s.lent != nil {
		// Have the consumer flush before it asks for the end, which finishes the exchange.
		return len(s.chunks) > 0
	}
	return s.isReady()
}

// Trailer implements message.Body.
func (s *stream) Trailer() *message.Header {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	return s.trailer
}
