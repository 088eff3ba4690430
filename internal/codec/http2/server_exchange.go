package http2

import (
	"context"
	"errors"
	"time"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

// A client that is answered before its request ends is told to stop sending, but only
// once it has taken this long or sent this much that we did not read. Most requests end
// by themselves sooner, and some clients mistake the reset for a failure.
const (
	earlyReplyWait  = 500 * time.Millisecond
	earlyReplyBytes = 32 << 10
)

// serverExchange is one request and its response. It is the request's Body too.
type serverExchange struct {
	stream
	server *server
	req    message.Request
	// interim is sendInterim, bound once.
	interim func(int, *message.Header)
	exchangeState
}

// exchangeState is what starts afresh with each request.
type exchangeState struct {
	started time.Time
	// rejection is set if the request must not be forwarded, and malformed if it gets
	// a reset rather than a reply.
	rejection *codec.BadRequest
	malformed violation
	// bodyClosed is the consumer's word that it has let go of the body.
	hasBody, bodyClosed bool
	// addedKey is set if the WebSocket key is ours.
	addedKey bool
	// replied is set once the response's headers are queued, and over once nothing is
	// left but for the client to end its request.
	replied, over bool
	// takenOver is set once the stream belongs to a Tunnel.
	takenOver  bool
	graceTimer *time.Timer
	// carriesTCP is set for a plain CONNECT, and lingering once its client has let go of it.
	carriesTCP bool
	lingering  *time.Timer
}

func newServerExchange(s *server) *serverExchange {
	e := &serverExchange{server: s}
	e.interim = e.sendInterim
	e.renew()
	return e
}

func (e *serverExchange) renew() {
	e.req.Reset()
	e.init(&e.server.conn, e)
	e.exchangeState = exchangeState{}
}

// drop ends the request for good, which stops its timer. e may be nil.
func (e *serverExchange) drop() {
	if e != nil {
		e.req.Cancel(message.ErrExchangeOver)
	}
}

// serve runs the exchange. It is reusable if no other goroutine can still refer to it,
// as a body's consumer or a cancellation might.
func (e *serverExchange) serve() (answered, reusable bool) {
	defer e.conn.opts.Panics.Recover(e.crash)
	req, service := &e.req, e.server.service
	if cause := req.Watch(e); cause != nil {
		e.Abort(cause)
	}
	// Filters may rewrite the request, but the reply must suit what the client asked.
	asked := section.Question{Method: req.Method, Upgrade: req.Upgrade != ""}
	var (
		resp *message.Response
		err  error
	)
	if e.rejection != nil {
		resp = service.Reject(req, e.rejection)
	} else {
		resp, err = service.RoundTrip(req)
	}
	if e.takenOver {
		service.Finish(req, nil, nil)
		return true, false
	}
	if err == nil {
		err = e.respond(asked, resp)
	}
	clean := err == nil && !e.hasBody && e.rejection == nil
	if !clean {
		clean = e.endStream(err)
	}
	if e.graceTimer != nil {
		e.graceTimer.Stop()
	}
	service.Finish(req, resp, err)
	if resp != nil {
		e.conn.opts.CloseResponse(req, resp)
	}
	return err == nil, clean && (!e.hasBody || e.isBodyClosed()) && req.Unwatch(e) == nil
}

// crash ends the connection after a panic outside any body, since a header block may be half encoded.
func (e *serverExchange) crash(fault error) {
	e.req.Cancel(fault)
	e.conn.mu.Lock()
	defer e.conn.mu.Unlock()
	e.conn.abort(fault)
}

// endStream closes the stream, or arranges for that, after a response that ended with err.
// It reports whether the stream had closed already, and in good order.
func (e *serverExchange) endStream(err error) (clean bool) {
	e.conn.mu.Lock()
	failure := e.err
	clean = e.closed && failure == nil
	e.over = true
	if e.lingering != nil {
		if e.lingering.Stop(); err == nil {
			failure = nil
		}
	}
	switch {
	case e.closed:
	case err != nil && e.tunnel && e.replied:
		e.reset(http2.ErrCodeConnect, err)
	case err != nil:
		e.reset(http2.ErrCodeInternal, err)
	case e.unread > earlyReplyBytes:
		e.stopRequest()
	default:
		e.conn.setAlarm(&e.deadline, earlyReplyWait, e.stopRequest)
	}
	e.conn.mu.Unlock()
	if failure != nil {
		// The reader is about to do this too, but Finish may come first.
		e.req.Cancel(failure)
	}
	return clean
}

func (e *serverExchange) isBodyClosed() bool {
	e.conn.mu.Lock()
	defer e.conn.mu.Unlock()
	return e.bodyClosed
}

func (e *serverExchange) stopRequest() { e.reset(http2.ErrCodeNo, message.ErrExchangeOver) }

// awaitTunnelEnd waits until what the client sends has ended and been passed on.
func (e *serverExchange) awaitTunnelEnd() error {
	defer context.AfterFunc(e.server.abandoned, func() { e.req.Cancel(message.ErrClientClosed) })()
	e.conn.mu.Lock()
	defer e.conn.mu.Unlock()
	for {
		switch {
		case e.readErr == nil && e.recvEnded && len(e.chunks) == 0 && e.lent == nil:
			e.awaitConsumer()
			return nil
		case e.cancelled != nil:
			return e.cancelled
		case e.discarding:
			return nil
		}
		e.readable.Wait()
	}
}

// awaitConsumer lets the consumer pass the end on too, which its Close says. If the response were
// closed first, its codec would reset an upstream that has yet to read the last bytes.
func (e *serverExchange) awaitConsumer() {
	late := false
	// A consumer need not call Close.
	defer time.AfterFunc(codec.FinalReplyGrace, func() {
		e.conn.mu.Lock()
		defer e.conn.mu.Unlock()
		late = true
		e.readable.Broadcast()
	}).Stop()
	for !e.discarding && !late {
		e.readable.Wait()
	}
}

// Abort implements message.Aborter. It leaves the stream open for a last reply.
func (e *serverExchange) Abort(cause error) {
	e.conn.mu.Lock()
	defer e.conn.mu.Unlock()
	e.cancel(cause)
}

// Next implements message.Body.
func (e *serverExchange) Next() ([]byte, error) {
	chunk, err := e.stream.Next()
	if len(chunk) > 0 {
		e.req.Touch()
	}
	return chunk, err
}

// Close implements message.Body.
func (e *serverExchange) Close() {
	e.conn.mu.Lock()
	defer e.conn.mu.Unlock()
	e.closeBody()
	e.bodyClosed = true
}

func (e *serverExchange) received(n int) {
	e.req.Info.BytesReceived.Add(int64(n))
	if e.recvEnded {
		e.req.Info.RequestEnded.Store(true)
	}
	if e.over && e.unread > earlyReplyBytes {
		e.stopRequest()
	}
}

func (e *serverExchange) sent(n int) { e.req.Info.BytesSent.Add(int64(n)) }

func (e *serverExchange) progressed() { e.req.Touch() }

func (e *serverExchange) streamClosed() {}

func (e *serverExchange) failed(cause error) error {
	if e.isLetGo(cause) {
		e.linger()
		return message.ErrClientReset
	}
	s := e.server
	s.toCancel, s.unsettled = append(s.toCancel, e), true
	if _, lost := errors.AsType[*connLost](cause); lost {
		return message.ErrClientClosed
	}
	// A reset that the client provokes from us costs as much as one that it sends.
	if now := time.Now(); !e.replied && now.Sub(e.started) < codec.PrematureAge && !s.resets.Spend(now) {
		s.guard.tripped = floodError("premature resets")
	}
	v, violated := errors.AsType[violation](cause)
	switch {
	case !violated:
		return message.ErrClientReset
	case v == e.malformed:
		return e.rejection
	}
	return v.badRequest()
}
