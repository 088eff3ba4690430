package http1

import (
	"cmp"
	"sync"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/socket"
)

const (
	defaultMaxResponseHeaderBytes = 80 << 10
	// responseBuffer takes most responses in one read.
	responseBuffer = 16 << 10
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
	// orphaned is true once Abort has released the connection. It is read only after Unwatch.
	orphaned bool
}

var exchanges = sync.Pool{New: func() any { return new(exchange) }}

func (c *client) RoundTrip(req *message.Request) (*message.Response, error) {
	x := exchanges.Get().(*exchange)
	x.client, x.req, x.in.src = c, req, c.stream
	x.in.keepsCase = c.opts.HTTP1.PreserveCase != nil
	x.out = writer{dst: c.stream, properCase: c.opts.HTTP1.ProperCase}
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
func (x *exchange) Abort(cause error) {
	c := x.client
	_ = c.conn.SetDeadline(socket.LongAgo())
	// A filter that has panicked may have been the only one to hold the response.
	if x.orphaned = panics.Is(cause); x.orphaned {
		go c.abandon(nil)
	}
}

func (x *exchange) roundTrip() (*message.Response, error) {
	c, req := x.client, x.req
	var err error
	if x.reused, err = c.acquire(); err != nil {
		return nil, x.fail(err)
	}
	framing, err := x.out.requestHead(req, c.opts.HTTP1.SendAbsoluteURL)
	if err != nil {
		err = x.ownFailure(err)
	} else {
		err = req.Watch(x)
	}
	if err != nil {
		c.release(true, nil)
		return nil, err
	}

	c.turn.await() // It comes before the idle check, which must be fresh.
	if framing == noBody && c.exchanger != nil {
		if err := x.sendAndRead(); err != nil {
			return nil, x.fail(err)
		}
	} else if err := socket.CheckIdle(c.conn); err != nil {
		return nil, x.fail(err)
	} else if err := x.send(framing); err != nil {
		err = cmp.Or(req.Unwatch(x), err)
		x.abandon(nil)
		return nil, err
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
	written, reply, err := x.client.exchanger.Exchange(request, responseBuffer)
	x.in.adopt(reply)
	x.sent = written > 0
	if err == nil {
		x.cutShort = x.out.write(request[written:]) != nil
	}
	x.out.discard()
	return err
}

// send writes the head, and the body too if it is small and at hand. It fails only if the
// body does. A failed write is left for the read to explain: the peer may have sent a
// response or a TLS alert first.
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
			x.startUpload(body)
			return nil
		}
	}
	if x.bodyTouched = body.touched; x.bodyTouched {
		x.req.Body.Close()
	}
	return x.ownFailure(err)
}

func (x *exchange) flush() {
	x.cutShort = x.out.flush() != nil
	x.sent = x.out.wrote
}
