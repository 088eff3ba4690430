package http2

import (
	"errors"
	"time"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

// ErrTakenOver is what a Service's RoundTrip returns after [AcceptTunnel] has succeeded.
var ErrTakenOver = errors.New("http2: the stream has become a tunnel")

var errNoTunnel = errors.New("http2: the request is not an unanswered CONNECT with its stream open")

// AcceptTunnel answers a CONNECT with 200, from within a Service's RoundTrip, and returns
// its stream. The tunnel outlives the exchange, and keeps a draining connection open.
func AcceptTunnel(req *message.Request, header *message.Header) (*Tunnel, error) {
	e, ok := req.Body.(*serverExchange)
	if !ok || req.Method != "CONNECT" {
		return nil, errNoTunnel
	}
	if cause := req.Unwatch(e); cause != nil {
		return nil, cause
	}
	c := e.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.replied {
		return nil, errNoTunnel
	}
	if err := e.awaitHeaderRoom(); err != nil {
		return nil, err
	}
	c.encoder.status(200)
	if header != nil {
		c.encoder.header(header)
	}
	c.queueHeaders(e.id, false)
	e.replied, e.takenOver = true, true
	c.active++
	return newTunnel(&e.stream, http2.ErrCodeNo, c.exchangeEnded), nil
}

// isLetGo reports whether cause is a reset by which the client merely closes an open tunnel.
// CANCEL before the end of its input is also how most clients abort, and counts as that.
func (e *serverExchange) isLetGo(cause error) bool {
	return e.carriesTCP && e.replied && !e.over && isOrderlyReset(cause) &&
		(e.recvEnded || errors.Is(cause, peerReset(http2.ErrCodeNo)))
}

// linger ends the request's body in good order, and cancels the request only once the
// consumer has had time to pass that on, or has stopped taking it.
func (e *serverExchange) linger() {
	e.recvEnded = true
	e.received(0)
	left, wait := e.unread, earlyReplyWait
	if left > 0 || e.lent != nil {
		wait = codec.FinalReplyGrace
	}
	e.lingering = time.AfterFunc(wait, func() {
		e.conn.mu.Lock()
		progressed := e.unread < left && !e.over
		if progressed {
			e.linger()
		}
		e.conn.mu.Unlock()
		if !progressed {
			e.req.Cancel(message.ErrClientReset)
		}
	})
}
