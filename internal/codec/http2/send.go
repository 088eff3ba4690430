package http2

import (
	"io"
	"slices"

	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

// part is what remains to be sent of one call to a body's Next. A stream queues nothing
// of its own: its sender waits with the borrowed chunk until the connection takes it.
type part struct {
	data []byte
	// last says that the body ends after data, with trailer if that is not nil.
	last    bool
	trailer *message.Header
	// err says that it fails after data.
	err error
}

func (p *part) isEmpty() bool { return len(p.data) == 0 && !p.last }

// pull reads from body, without the lock, and holds it to its declared length. It returns an
// empty part if it may not wait and would have to.
func (s *stream) pull(body message.Body, wait bool) (p part) {
	defer s.conn.opts.Panics.Recover(func(fault error) { p = part{err: fault} })
	if !wait && !body.Ready() {
		return part{}
	}
	data, err := body.Next()
	last := err == io.EOF //nolint:errorlint // An error that only wraps io.EOF is a body cut short.
	if s.toSend != message.UnknownLength {
		if s.toSend -= int64(len(data)); s.toSend < 0 || last && s.toSend > 0 {
			return part{err: section.ErrBodyLength}
		}
	}
	if !last {
		return part{data: data, err: err}
	}
	trailer := body.Trailer()
	if trailer != nil && !slices.ContainsFunc(trailer.Fields(), section.IsWritten) {
		trailer = nil
	}
	return part{data: data, last: true, trailer: trailer}
}

// sendBody sends p and then the rest of body. It is called without the lock.
func (s *stream) sendBody(body message.Body, p part) error {
	// Only the sender sets sentEnd, so it may look without the lock.
	for !s.sentEnd {
		switch {
		case !p.isEmpty():
			if err := s.sendFrame(&p); err != nil {
				return err
			}
			s.exchange.progressed()
		case p.err != nil:
			return p.err
		default:
			p = s.pull(body, true)
		}
	}
	return nil
}

func (s *stream) sendFrame(p *part) error {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	err := s.sendError()
	if len(p.data) > 0 {
		err = s.awaitTurn()
	}
	if err == nil {
		s.put(p)
	}
	return err
}

// offer queues the start of p, if that takes no waiting.
func (s *stream) offer(p *part) {
	if !p.isEmpty() && s.sendError() == nil && (len(p.data) == 0 || s.hasTurn()) {
		s.put(p)
	}
}

// put queues one DATA frame of p, and the end of the stream if that is all.
func (s *stream) put(p *part) {
	c := s.conn
	n := max(min(len(p.data), maxFrameSize, int(s.sendWindow), c.dataRoom()), 0)
	end := p.last && n == len(p.data)
	if n > 0 || p.trailer == nil {
		if s.tunnel && !end {
			c.out.addTunnelData(s.id, p.data[:n])
		} else {
			c.out.addData(s.id, p.data[:n], end && p.trailer == nil)
		}
		c.guard.dataFramesSent++
		c.flow.sendWindow -= int64(n)
		s.sendWindow -= int64(n)
		p.data = p.data[n:]
		s.exchange.sent(n)
	}
	if !end {
		return
	}
	if p.trailer != nil {
		c.encoder.header(p.trailer)
		c.queueHeaders(s.id, true)
	}
	s.endSending()
}

// awaitHeaderRoom gives up the lock until the stream may queue HEADERS.
func (s *stream) awaitHeaderRoom() error {
	for {
		if err := s.sendError(); err != nil || s.conn.out.size() < headerBacklog {
			return err
		}
		s.conn.changed.Wait()
	}
}

func (s *stream) sendError() error {
	if s.err != nil || s.inGrace {
		return s.err
	}
	return s.cancelled
}
