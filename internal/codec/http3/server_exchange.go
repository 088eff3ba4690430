package http3

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

// exchange is one request and its response.
type exchange struct {
	server *server
	stream *quic.Stream
	req    message.Request
	body   requestBody
	out    sender

	// rejection is set if the request must not be forwarded, and wasReset if that gets no reply.
	rejection *codec.BadRequest
	wasReset  bool
	// addedKey is set if the WebSocket key is ours.
	addedKey bool
}

func newExchange(s *server, stream *quic.Stream) *exchange {
	e := &exchange{server: s, stream: stream}
	e.req.Reset()
	e.req.Info.Start, e.req.Info.Protocol = time.Now(), message.HTTP3
	e.out.stream, e.out.served, e.body.exchange = stream, &e.req, e
	e.body.init(stream, section.Rules{MaxCount: s.opts.MaxHeaderCount, MaxBytes: s.opts.MaxRequestHeaderBytes, ASCIIValues: s.opts.HTTP3.ASCIIValues})
	return e
}

func (e *exchange) serve() {
	defer e.server.opts.Panics.Recover(e.crash)
	req, service := &e.req, e.server.service
	if err := e.readRequest(); err != nil {
		e.server.punish(err)
		reset(e.stream, codeRequestIncomplete)
		e.server.countReset(req.Info.Start)
		return
	}
	_ = req.Watch(e) // Nothing can have cancelled it yet.
	// It ends when the client asks us to stop sending, or the connection is lost.
	defer context.AfterFunc(e.stream.Context(), func() {
		if cause := context.Cause(e.stream.Context()); !errors.Is(cause, quic.ErrStreamClosed) {
			_ = e.fail(cause)
		}
	})()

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
	if e.wasReset || e.isCutShortByClient() {
		e.server.countReset(req.Info.Start)
	}
	if e.wasReset {
		err = e.rejection
	} else if err == nil {
		err = e.respond(asked, resp)
	}
	service.Finish(req, resp, err)
	if resp != nil {
		e.server.opts.CloseResponse(req, resp)
	}
	req.Cancel(message.ErrExchangeOver)
	if err != nil {
		reset(e.stream, codeInternalError)
	} else {
		e.stream.CancelRead(quic.StreamErrorCode(codeNoError))
		e.server.countAnswer()
	}
}

func (e *exchange) isCutShortByClient() bool {
	cause := e.req.Err()
	_, breached := errors.AsType[*codec.BadRequest](cause)
	return breached || errors.Is(cause, message.ErrClientReset)
}

// crash follows a panic outside any body. Streams share no state, so the connection goes on.
func (e *exchange) crash(fault error) {
	e.req.Cancel(fault)
	reset(e.stream, codeInternalError)
}

// Abort implements message.Aborter. It leaves the stream open for a last reply.
func (e *exchange) Abort(cause error) {
	e.body.cancelled.Store(&cause)
	_ = e.stream.SetDeadline(socket.LongAgo())
}

// fail cancels the request for what went wrong with its stream, and returns the cause that stands.
func (e *exchange) fail(err error) error {
	_, wasReset := peerReset(err)
	breach, isMalformed := errors.AsType[malformed](err)
	switch {
	case isMalformed:
		e.req.Cancel(breach.badRequest())
		reset(e.stream, breach.code())
	case wasReset:
		e.req.Cancel(message.ErrClientReset)
		reset(e.stream, codeRequestCancelled)
	default:
		// Unless the request was cancelled first, the connection is lost.
		e.req.Cancel(message.ErrClientClosed)
		e.server.punish(err)
	}
	return e.req.Err()
}

func (e *exchange) respond(asked section.Question, resp *message.Response) error {
	a, err := section.AnswerFor(asked, resp)
	if err != nil {
		return err
	}
	if e.addedKey {
		resp.Header.Del(section.WebSocketAccept)
	}
	if e.req.Err() != nil {
		// The reply to a cancelled request, such as a 504, is sent all the same.
		_ = e.stream.SetWriteDeadline(time.Now().Add(codec.FinalReplyGrace))
	}
	e.queueHead(a.Status, &resp.Header, a.ContentLength)
	if a.Body == nil {
		err = e.out.end()
	} else {
		err = e.server.opts.Panics.Do(func() error { return e.out.sendBody(a.Body, a.ContentLength) })
	}
	if e.out.err != nil {
		err = e.fail(e.out.err)
	}
	if err == nil && a.OpensTunnel && e.body.tunnel {
		err = e.body.awaitConsumer()
	}
	if err != nil && a.OpensTunnel {
		reset(e.stream, codeConnectError)
	}
	return err
}

func (e *exchange) queueHead(status int, header *message.Header, contentLength int64) {
	fields := newFieldEncoder()
	fields.plain(":status", strconv.Itoa(status))
	fields.header(header)
	fields.contentLength(contentLength)
	e.out.queueFields(fields)
}

func (e *exchange) sendInterim(status int, header *message.Header) {
	if status/100 == 1 && status != 101 && e.req.Err() == nil {
		e.queueHead(status, header, message.UnknownLength)
		_ = e.out.flush() // The final reply repeats its error.
	}
}
