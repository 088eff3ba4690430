package http1

import (
	"cmp"
	"errors"
	"io"
	"net"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

func (x *exchange) maxHeadBytes() int {
	return cmp.Or(x.client.opts.MaxResponseHeaderBytes, defaultMaxResponseHeaderBytes)
}

func (x *exchange) readResponse() (*message.Response, error) {
	for range codec.MaxInterimReplies + 1 {
		block, err := x.readHead()
		if err != nil {
			return nil, err
		}
		var h head
		resp := message.NewResponse(0)
		if x.in.keepsCase {
			block, resp.Header.Spelling = respellResponse(block, x.req, x.client.opts)
		}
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
	return nil, errInterimFlood
}

func (x *exchange) readHead() (string, error) {
	for {
		x.answered = x.answered || len(x.in.data) > 0
		if block, err := x.in.takeBlock(headBlock, x.maxHeadBytes()); block != "" || err != nil {
			return block, err
		}
		if err := x.in.fill(responseBuffer); err != nil {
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
		x.startUpload(encoder{body: cmp.Or(x.req.Body, message.BytesBody(nil)), framing: byClose})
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
	if !x.orphaned {
		x.client.abandon(cause)
	}
	x.client = nil
}

// ownFailure passes on a body's own error, and dresses up a message that we would not send.
func (x *exchange) ownFailure(err error) error {
	if errors.Is(err, errBodyLength) || errors.Is(err, errUnsafeField) || errors.Is(err, errUnsafeStart) {
		return &message.UpstreamError{Reason: message.LocalStreamReset, Sent: x.sent, Err: err}
	}
	return err
}

// fail gives up the connection, and returns what the caller is to be told of err.
func (x *exchange) fail(err error) error {
	cause := x.req.Unwatch(x)
	if cause == nil && x.upload != nil {
		cause = x.ownFailure(x.upload.bodyError())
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
		failure.Replayable = !x.sent || (closedByPeer && x.reused && codec.IsIdempotent(x.req.Method))
	}
	x.abandon(failure.Err)
	return failure
}
