package http2

import (
	"sync"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/buffer"
	"github.com/sendling/sendling/internal/message"
)

// exchange is a server's or a client's use of a stream. The stream calls it with the
// connection locked, except for progressed.
type exchange interface {
	// received and sent report body bytes. The stream's state is already up to date.
	received(n int)
	sent(n int)
	// progressed is called after each step of a body that was not sent all at once.
	progressed()
	// failed reports a violation, a peerReset, errGoingAway or a *connLost. It returns
	// the error that senders are to see.
	failed(cause error) error
	streamClosed()
}

// stream is the state of one stream. The connection's lock guards it.
type stream struct {
	conn     *conn
	exchange exchange
	id       uint32
	// readable wakes the consumer of what we receive, and writable the one sender.
	readable, writable sync.Cond

	sentEnd, recvEnded, closed bool
	// tunnel is set if the request asks for one.
	tunnel bool
	// err is why the stream closed early.
	err error
	// cancelled is the cause of the request's cancellation. It stops the sender, unless
	// inGrace says that this is the reply to it.
	cancelled error
	inGrace   bool
	// deadline is the end of a grace that the exchange has granted.
	deadline alarm

	// awaitingHeaders is set until a client's stream has its final response.
	awaitingHeaders bool
	// toReceive and toSend are what content-length still promises, or UnknownLength.
	toReceive, toSend int64

	window recvWindow
	chunks []*buffer.Buffer
	// firstChunk spares most streams an allocation for chunks.
	firstChunk [1]*buffer.Buffer
	// lent is the chunk that the consumer holds.
	lent    *buffer.Buffer
	trailer *message.Header
	// readErr follows the chunks, in place of the body's end.
	readErr error
	// discarding is set once nobody will read what arrives.
	discarding bool
	// unread counts the bytes that arrived and were never handed to the consumer.
	unread int64

	sendWindow int64
	inLine     bool
}

func (s *stream) init(c *conn, e exchange) {
	*s = stream{conn: c, exchange: e, toReceive: message.UnknownLength, toSend: message.UnknownLength}
	s.readable.L, s.writable.L, s.chunks = &c.mu, &c.mu, s.firstChunk[:0]
}

func (s *stream) open(id uint32) {
	c := s.conn
	s.id, s.sendWindow = id, c.peer.streamWindow
	c.streams[id] = s
	c.guard.streamsOpened++
}

func (s *stream) endSending() {
	if s.sentEnd = true; s.recvEnded {
		s.close()
	}
}

func (s *stream) endReceiving() {
	s.recvEnded = true
	s.readable.Broadcast()
	if s.sentEnd {
		s.close()
	}
}

func (s *stream) close() {
	s.closed = true
	s.deadline.stop()
	delete(s.conn.streams, s.id)
	s.exchange.streamClosed()
	s.conn.stopIfDrained()
}

// fail closes the stream because of something that the peer or the connection did.
func (s *stream) fail(cause error) {
	s.err = s.exchange.failed(cause)
	s.wake()
	s.close()
}

func (s *stream) punish(v violation) {
	s.conn.refuse(s.id, violations[v].code)
	s.fail(v)
}

// reset closes the stream for a reason of our own, if it is still open.
func (s *stream) reset(code http2.ErrCode, cause error) {
	if s.closed {
		return
	}
	if s.id != 0 {
		s.conn.queueReset(s.id, code)
	}
	s.err = cause
	s.wake()
	s.close()
}

// cancel interrupts the consumer and the sender.
func (s *stream) cancel(cause error) {
	s.cancelled = cause
	s.discard(cause)
	s.wake()
}

func (s *stream) wake() {
	s.readable.Broadcast()
	s.writable.Broadcast()
	s.conn.changed.Broadcast()
}
