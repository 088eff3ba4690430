package http3

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
)

const defaultMaxResponseHeaderBytes = 60 << 10

// call is one request and its response. It is the response's Body too.
type call struct {
	client *client
	stream *quic.Stream
	// out passes to the goroutine that sends the request's body.
	out sender

	// These belong to the caller.
	req *message.Request
	in  receiver
	// err is how the response's body ended.
	err error
	// sent is set once any of the request may have left, and bodyTouched once its body may have been read.
	sent, bodyTouched bool
	// reusedConn is set if the connection had answered another request before this one.
	reusedConn, heard bool

	// aborted is the first reason for which we gave the stream up.
	aborted atomic.Pointer[error]

	mu sync.Mutex
	// The call's room is free once neither direction is in use.
	sending, receiving, freed bool
	opensTunnel               bool
	// uploaded is set once all of the request is with quic-go.
	uploaded bool
}

// RoundTrip implements codec.ClientConn.
func (c *client) RoundTrip(req *message.Request) (*message.Response, error) {
	k := &call{client: c, req: req, receiving: true, reusedConn: c.proven.Load()}
	if !c.begin(k) {
		k.Abort(errGoingAway)
	}
	k.out.stream = k.stream
	k.in.init(k.stream, section.Rules{
		MaxCount: c.opts.MaxHeaderCount, MaxBytes: cmp.Or(c.opts.MaxResponseHeaderBytes, defaultMaxResponseHeaderBytes),
		TrimValues: true, ASCIIValues: c.opts.HTTP3.ASCIIValues,
	})
	if cause := req.Watch(k); cause != nil {
		k.Abort(cause)
	}
	resp, err := k.roundTrip()
	if err != nil {
		k.err = k.explain(err)
		k.Close()
		return nil, k.err
	}
	if resp.Body == nil {
		k.Close()
	}
	return resp, nil
}

func (k *call) roundTrip() (*message.Response, error) {
	req := k.req
	if req.Body == nil && req.ContentLength > 0 && !req.IsTunnel() {
		k.Abort(&message.UpstreamError{Reason: message.LocalStreamReset, Err: section.ErrBodyLength})
	}
	if req.Upgrade != "" {
		k.awaitExtendedConnect()
	}
	if cause := k.aborted.Load(); cause != nil {
		return nil, *cause
	}
	if err := context.Cause(k.client.quic.Context()); err != nil {
		return nil, err
	}
	k.out.queueFields(encodeRequest(req))
	k.sent = true
	// A failed write is left for the read to explain: the upstream may have answered first.
	switch {
	case req.Body == nil:
		k.uploaded = k.out.end() == nil
	case req.IsTunnel():
		_ = k.out.flush()
	default:
		k.startBody(req.ContentLength)
	}
	return k.readResponse()
}

func (k *call) awaitExtendedConnect() {
	select {
	case <-k.client.settled:
		if !k.client.extendedConnect {
			k.Abort(&message.UpstreamError{Reason: message.LocalStreamReset, Err: errNoUpgrades})
		}
	case <-k.stream.Context().Done():
	}
}

func encodeRequest(req *message.Request) *fieldEncoder {
	fields, tunnel := newFieldEncoder(), req.IsTunnel()
	if tunnel {
		fields.plain(":method", "CONNECT")
	} else {
		fields.plain(":method", req.Method)
	}
	if req.Authority != "" {
		fields.plain(":authority", req.Authority)
	}
	if req.Upgrade != "" {
		fields.plain(":protocol", req.Upgrade)
	}
	if !tunnel || req.Upgrade != "" {
		fields.plain(":scheme", cmp.Or(req.Scheme, "https"))
		fields.field(":path", cmp.Or(req.SentPath(), "/"), req.AddSecrets != nil)
	}
	fields.header(&req.Header)
	if !tunnel {
		fields.contentLength(req.ContentLength)
	}
	return fields
}

// startBody leaves the request's body to a goroutine. That ends with the body, which the
// request's own codec ends with the exchange.
func (k *call) startBody(length int64) {
	body := k.req.Body
	k.bodyTouched = true
	k.update(func() { k.sending = true })
	go func() {
		// Closing tells a tunnel's server that this half is over.
		defer k.client.opts.CloseBody(body)
		err := k.client.opts.Panics.Do(func() error { return k.out.sendBody(body, length) })
		switch {
		case err == nil:
		case k.out.err != nil:
			// The upstream may want no more and still answer.
			k.stream.CancelWrite(quic.StreamErrorCode(codeRequestCancelled))
		case errors.Is(err, section.ErrBodyLength):
			k.Abort(&message.UpstreamError{Reason: message.LocalStreamReset, Sent: true, Err: err})
		default:
			k.Abort(err)
		}
		k.update(func() { k.sending, k.uploaded = false, err == nil })
	}()
}

// update frees the call's room if change leaves it with nothing under way.
func (k *call) update(change func()) {
	k.mu.Lock()
	change()
	ended, wasTunnel := !k.freed && !k.sending && !k.receiving, k.opensTunnel
	k.freed = k.freed || ended
	k.mu.Unlock()
	if ended {
		k.client.end(k, wasTunnel)
	}
}

// Abort implements message.Aborter.
func (k *call) Abort(cause error) {
	k.aborted.CompareAndSwap(nil, &cause)
	k.mu.Lock()
	code := codeRequestCancelled
	if k.opensTunnel {
		code = codeConnectError
	}
	k.mu.Unlock()
	reset(k.stream, code)
	// A filter that has panicked may have been the only one to hold the response.
	if panics.Is(cause) {
		go k.update(func() { k.sending, k.receiving = false, false })
	}
}

// Close implements message.Body.
func (k *call) Close() {
	_ = k.req.Unwatch(k)
	k.in.frames.release()
	complete := k.err == io.EOF //nolint:errorlint // An error that only wraps io.EOF is a body cut short.
	k.mu.Lock()
	uploaded, halfOpen := k.uploaded, complete && k.opensTunnel && k.sending
	k.mu.Unlock()
	switch {
	case halfOpen:
		// The request's end may be on its way, and a reset could make the upstream drop what came before it.
		_ = k.stream.SetWriteDeadline(time.Now().Add(codec.FinalReplyGrace))
	case complete && uploaded:
		k.stream.CancelRead(quic.StreamErrorCode(codeNoError))
	default:
		k.Abort(message.ErrExchangeOver)
	}
	k.update(func() { k.sending, k.receiving = k.sending && halfOpen, false })
}
