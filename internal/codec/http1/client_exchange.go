package http1

import (
	"cmp"
	"errors"
	"io"
	"net"
	"sync"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

const (
	defaultMaxResponseHeaderBytes = 80 << 10
	// maxInlineRequest is the most that is sent before listening for an early response.
	// A socket's buffers take that much even if the peer reads none of it.
	maxInlineRequest = 32 << 10
)

// exchange is one request on a client. It is also the response's body, and keeps its own
// buffer, so the connection can move on while that is being consumed.
type exchange struct {
	// client is nil once the connection has been released.
	client  *client
	req     *message.Request
	in      reader
	out     writer
	decoder decoder
	// upload is nil unless a goroutine sends the request's body.
	upload *upload

	reused, sent, bodyTouched, answered bool
	// cutShort is true if the request could not be written in full.
	cutShort           bool
	persistent, tunnel bool
}

var exchanges = sync.Pool{New: func() any { return new(exchange) }}

func (c *client) RoundTrip(req *message.Request) (*message.Response, error) {
	x := exchanges.Get().(*exchange)
	x.client, x.req, x.in.src = c, req, c.conn
	x.out = writer{dst: c.conn, properCase: c.opts.HTTP1.ProperCase}
	resp, err := x.roundTrip()
	if err != nil || resp.Body == nil {
		x.recycle()
	}
	return resp, err
}

func (x *exchange) recycle() {
	x.in.release()
	x.out.discard()
	*x = exchange{}
	exchanges.Put(x)
}

// Abort interrupts whatever is using the connection, which is then not used again.
func (x *exchange) Abort(error) { _ = x.client.conn.SetDeadline(socket.LongAgo()) }

func (x *exchange) roundTrip() (*message.Response, error) {
	c, req := x.client, x.req
	var err error
	if x.reused, err = c.acquire(); err != nil {
		return nil, x.fail(err)
	}
	framing, err := x.out.requestHead(req, c.opts.HTTP1.SendAbsoluteURL)
	if err != nil {
		err = x.bodyFailure(err)
	} else {
		err = req.Watch(x)
	}
	if err != nil {
		c.release(true, nil)
		return nil, err
	}

	if framing == noBody && c.exchanger != nil {
		err = x.sendAndRead()
	} else if err = socket.CheckIdle(c.conn); err == nil {
		err = x.send(framing)
	}
	if err != nil {
		return nil, x.fail(err)
	}
	resp, err := x.readResponse()
	if err != nil {
		return nil, x.fail(err)
	}
	return resp, nil
}

// sendAndRead is the idle check, send and the first read in as few system calls as can be.
func (x *exchange) sendAndRead() error {
	request := x.out.buffered()
	written, read, err := x.client.exchanger.Exchange(request, x.in.room(smallBuffer))
	x.in.filled(read)
	x.sent = written > 0
	if err == nil {
		x.cutShort = x.out.write(request[written:]) != nil
	}
	x.out.discard()
	return err
}

// send writes the head, and the body too if it is small and at hand. A failed write is
// left for the read to explain: the peer may have sent a response or a TLS alert first.
func (x *exchange) send(framing framing) error {
	if framing == noBody {
		x.flush()
		return nil
	}
	body := encoder{
		out: &x.out, body: x.req.Body, framing: framing, length: x.req.ContentLength,
		trailers: x.client.opts.HTTP1.EnableTrailers,
	}
	whole, err := body.gather(maxInlineRequest)
	switch {
	case err != nil:
	case whole:
		x.flush()
	default:
		x.cutShort = body.flushPart() != nil
		x.sent = x.out.wrote
		if !x.cutShort {
			x.startUpload(&body)
			return nil
		}
	}
	if x.bodyTouched = body.touched; x.bodyTouched {
		x.req.Body.Close()
	}
	if err != nil {
		return &localError{x.bodyFailure(err)}
	}
	return nil
}

func (x *exchange) flush() {
	x.cutShort = x.out.flush() != nil
	x.sent = x.out.wrote
}

func (x *exchange) maxHeadBytes() int {
	return cmp.Or(x.client.opts.MaxResponseHeaderBytes, defaultMaxResponseHeaderBytes)
}

func (x *exchange) readResponse() (*message.Response, error) {
	for {
		block, err := x.readHead()
		if err != nil {
			return nil, err
		}
		var h head
		resp := message.NewResponse(0)
		err = h.parseResponse(block, x.req, resp, x.client.opts.MaxHeaderCount)
		if err == nil && resp.Status < 200 && resp.Status != 101 {
			if x.req.Interim != nil {
				x.req.Interim(resp.Status, &resp.Header)
			}
			resp.Close()
			continue
		}
		if err == nil {
			err = x.startBody(&h, resp)
		}
		if err != nil {
			resp.Close()
			return nil, err
		}
		return resp, nil
	}
}

func (x *exchange) readHead() (string, error) {
	for {
		x.answered = x.answered || len(x.in.data) > 0
		if block, err := x.in.takeBlock(headBlock, x.maxHeadBytes()); block != "" || err != nil {
			return block, err
		}
		if err := x.in.fill(smallBuffer); err != nil {
			return "", err
		}
	}
}

func (x *exchange) startBody(h *head, resp *message.Response) error {
	x.tunnel = x.req.AcceptsTunnel(resp.Status)
	// After a refused tunnel, the peer may not be reading HTTP any more.
	x.persistent = h.persistent && h.framing != byClose && !x.req.IsTunnel()
	x.decoder.start(&x.in, h, x.client.opts, x.maxHeadBytes())
	if x.decoder.failed() {
		return x.decoder.err
	}
	if h.framing != noBody {
		resp.Body = x
	}
	if x.tunnel {
		x.startUpload(&encoder{body: cmp.Or(x.req.Body, message.BytesBody(nil)), framing: byClose})
	}
	if x.decoder.complete() {
		x.finish()
	}
	return nil
}

func (x *exchange) Next() ([]byte, error) {
	if !x.decoder.ready() {
		x.decoder.await()
		switch {
		case x.decoder.failed():
			x.decoder.fail(x.fail(x.decoder.err))
		// The other half of a tunnel stays open until Close.
		case x.decoder.complete() && (!x.tunnel || x.upload.finished()):
			x.finish()
		}
	}
	return x.decoder.next()
}

func (x *exchange) Ready() bool { return x.decoder.ready() }

func (x *exchange) Trailer() *message.Header { return x.decoder.trailer }

func (x *exchange) Close() {
	switch {
	case x.client == nil:
	case x.decoder.complete():
		x.finish()
	default:
		_ = x.req.Unwatch(x) // the connection is lost either way
		x.abandon(nil)
	}
	x.recycle()
}

// finish releases the connection after a whole response.
func (x *exchange) finish() {
	sentAll := !x.cutShort && (x.upload == nil || x.upload.settle(x.tunnel))
	if x.req.Unwatch(x) != nil || !sentAll {
		x.abandon(nil)
		return
	}
	var cause error
	switch {
	case len(x.in.data) > 0:
		cause = socket.ErrUnexpectedData
	case !x.persistent:
		cause = io.EOF
	}
	x.client.release(cause == nil, cause)
	x.client = nil
}

// abandon gives up a connection that is in the middle of a message.
func (x *exchange) abandon(cause error) {
	socket.Reset(x.client.conn)
	x.client.release(false, cause)
	x.client = nil
}

// localError marks a failure that is no fault of the connection.
type localError struct{ error }

// bodyFailure passes on a body's own error, and dresses up a message that we would not send.
func (x *exchange) bodyFailure(err error) error {
	if errors.Is(err, errBodyLength) || errors.Is(err, errUnsafeField) || errors.Is(err, errUnsafeStart) {
		return &message.UpstreamError{Reason: message.LocalStreamReset, Sent: x.sent, Err: err}
	}
	return err
}

// fail gives up the connection, and returns what the caller is to be told of err.
func (x *exchange) fail(err error) error {
	cause := x.req.Unwatch(x)
	if local, ok := errors.AsType[*localError](err); ok && cause == nil {
		cause = local.error
	}
	if cause == nil && x.upload != nil {
		cause = x.bodyFailure(x.upload.bodyError())
	}
	if cause != nil {
		x.abandon(nil)
		return cause
	}

	failure := &message.UpstreamError{Reason: message.ConnectionTerminated, Sent: x.sent, Err: err}
	if breach, ok := errors.AsType[*codec.BadRequest](err); ok {
		// Not the breach itself, which would pass for one by our own client.
		failure.Reason, failure.Err = message.ProtocolError, errors.New(breach.Details)
	} else if !x.bodyTouched && !x.answered {
		closedByPeer := !errors.Is(err, net.ErrClosed) && !errors.Is(err, io.ErrClosedPipe)
		failure.Replayable = !x.sent || (closedByPeer && x.reused && isIdempotent(x.req.Method))
	}
	x.abandon(failure.Err)
	return failure
}
