package http3

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

// readRequest fills in as much of the request as is valid, and decides whether it is rejected.
// It fails if there is nothing to answer.
func (e *exchange) readRequest() error {
	req, in := &e.req, &e.body.receiver
	if err := e.readHeadInTime(); err != nil || e.rejection != nil {
		return err
	}
	fault := in.section.FillRequest(req, false, e.server.opts.HTTP3.AllowConnect)
	declared := in.section.ContentLength()
	if fault == section.NoFault && expectsNoBody(req.Method, declared) {
		in.awaitEnd(e.stream)
	}
	ended := in.frames.ended()
	if req.Info.RequestEnded.Store(ended); fault == section.NoFault && ended && declared > 0 {
		fault = section.BadContentLength
	}
	switch breach := malformed(fault); {
	case fault != section.NoFault:
		if e.rejection, e.wasReset = breach.badRequest(), !breach.isOverLimit(); e.wasReset {
			reset(e.stream, breach.code())
		}
	case req.Authority == "":
		e.rejection = &codec.BadRequest{Status: 400, Details: "missing_host_header"}
	default:
		e.accept(declared, ended)
	}
	if len(in.frames.data) == 0 {
		in.frames.release()
	}
	return nil
}

func expectsNoBody(method string, declared int64) bool {
	switch method {
	case "CONNECT":
		return false
	case "GET", "HEAD", "DELETE", "OPTIONS", "TRACE":
		return declared <= 0
	}
	return declared == 0
}

func (e *exchange) readHeadInTime() error {
	opts := e.server.opts
	limit, why := opts.StreamIdleTimeout, codec.BadRequest{Status: 408, Body: "stream timeout", Details: "stream_idle_timeout"}
	if whole := opts.RequestHeadersTimeout; whole > 0 && (limit == 0 || whole <= limit) {
		limit, why.Body, why.Details = whole, "request header timeout", "request_header_timeout"
	}
	if limit > 0 {
		_ = e.stream.SetReadDeadline(e.req.Info.Start.Add(limit))
		defer func() { _ = e.stream.SetReadDeadline(time.Time{}) }()
	}
	err := e.body.readHead()
	if errors.Is(err, os.ErrDeadlineExceeded) {
		e.rejection, err = new(why), nil
	}
	return err
}

func (e *exchange) accept(declared int64, ended bool) {
	req, body := &e.req, &e.body
	req.Interim = e.sendInterim
	if req.Method != "CONNECT" {
		req.ContentLength, body.toReceive = declared, declared
	} else if !ended {
		body.tunnel, body.over, body.closed = true, make(chan struct{}), make(chan struct{})
	}
	if !ended {
		req.Body = body
	}
	e.addedKey = body.section.AdoptUpgrade(req)
}

// requestBody belongs to its consumer, which may outlast the exchange.
type requestBody struct {
	receiver
	exchange  *exchange
	cancelled atomic.Pointer[error]
	err       error
	// In a tunnel, over is closed once Next has returned an error, and closed by Close.
	over, closed chan struct{}
	closing      sync.Once
}

// Next implements message.Body.
func (b *requestBody) Next() ([]byte, error) {
	if b.err != nil {
		return nil, b.err
	}
	req := &b.exchange.req
	chunk, err := b.nextUnlessCancelled()
	if len(chunk) > 0 {
		req.Info.BytesReceived.Add(int64(len(chunk)))
		req.Touch()
	}
	if err == nil {
		return chunk, nil
	}
	if b.err = err; errors.Is(err, io.EOF) {
		req.Info.RequestEnded.Store(true)
	} else {
		chunk, b.err = nil, b.exchange.fail(err)
	}
	if b.tunnel {
		close(b.over)
	}
	return chunk, b.err
}

func (b *requestBody) nextUnlessCancelled() ([]byte, error) {
	if b.cancelled.Load() != nil {
		return nil, os.ErrDeadlineExceeded
	}
	return b.next()
}

// Ready implements message.Body.
func (b *requestBody) Ready() bool { return b.err != nil || b.ready() }

// Trailer implements message.Body.
func (b *requestBody) Trailer() *message.Header { return b.trailer }

// Close implements message.Body.
func (b *requestBody) Close() {
	if b.frames.release(); b.err == nil {
		b.err = message.ErrExchangeOver
	}
	if b.tunnel {
		b.closing.Do(func() { close(b.closed) })
	}
}

// awaitConsumer waits until what the client sends through a tunnel has ended and been passed on.
func (b *requestBody) awaitConsumer() error {
	ctx := b.exchange.req.Context()
	// A consumer that is held up elsewhere would not notice that the client has gone.
	defer context.AfterFunc(b.exchange.server.quic.Context(), func() { b.exchange.req.Cancel(message.ErrClientClosed) })()
	select {
	case <-b.over:
	case <-b.closed:
	case <-ctx.Done():
	}
	if !b.exchange.req.Info.RequestEnded.Load() {
		return b.exchange.req.Err()
	}
	// A consumer need not call Close.
	late := time.NewTimer(codec.FinalReplyGrace)
	defer late.Stop()
	select {
	case <-b.closed:
	case <-late.C:
	}
	return nil
}
