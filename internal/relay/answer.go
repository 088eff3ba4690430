package relay

import (
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/socket"
)

// Answer accepts a CONNECT with a connection to its destination. It returns the 200
// whose body is what upstream sends, and passes req's body on to upstream. No header
// of req goes anywhere.
//
// It takes over upstream, and req's body. Cancelling req, or closing the response before
// its end, resets upstream. A failure of upstream is a [message.UpstreamError].
//
// Done, which may be nil, is called once, when both directions have ended and upstream
// is closed. It is given nil after an orderly end. It may come after the exchange is
// over, so neither it nor the meters may use req. The server codec counts req.Info's bytes.
func Answer(req *message.Request, upstream net.Conn, meters Meters, done func(error)) *message.Response {
	t := &answer{req: req, upstream: upstream, done: done}
	t.Body = newBody(&t.life, upstream, meters.Sent)
	t.open.Store(2)
	if cause := req.Watch(t); cause != nil {
		t.Abort(cause)
	}
	// The goroutine ends with the body, which the request's codec ends with the exchange.
	go t.upload(req.Body, meters.Received)
	resp := message.NewResponse(200)
	resp.Body = t
	return resp
}

// answer is a terminated tunnel, and its response's body.
type answer struct {
	message.Body
	upstream net.Conn
	done     func(error)
	// life is the tunnel's own, since the request's may pass to another request.
	life message.Lifetime
	// open counts the directions that have yet to end.
	open      atomic.Int32
	responded sync.Once
	// drained is set once all that upstream sent has been passed on.
	drained atomic.Bool

	mu sync.Mutex
	// req is nil once the response is closed.
	req *message.Request
}

// Abort implements [message.Aborter].
func (t *answer) Abort(cause error) {
	t.life.Cancel(cause)
	socket.Reset(t.upstream)
	// A filter that has panicked may have been the only one to hold the response.
	if panics.Is(cause) {
		go t.responded.Do(t.endDirection)
	}
}

func (t *answer) Next() ([]byte, error) {
	chunk, err := t.Body.Next()
	switch {
	case bodyedit.IsEnd(err):
		t.drained.Store(true)
	case err != nil:
		t.Abort(upstreamFailure(err))
		return nil, t.life.Err()
	}
	return chunk, err
}

func (t *answer) Close() {
	t.mu.Lock()
	_ = t.req.Unwatch(t)
	t.req = nil
	t.mu.Unlock()
	t.Body.Close()
	if t.drained.Load() {
		// The end of the client's input may be on its way, and a reset could lose what came before.
		_ = t.upstream.SetWriteDeadline(time.Now().Add(lingerTime))
	} else {
		t.Abort(message.ErrExchangeOver)
	}
	t.responded.Do(t.endDirection)
}

func (t *answer) upload(body message.Body, meter Meter) {
	defer t.endDirection()
	if fault := panics.Catch(func() { t.passOn(body, meter) }); fault != nil {
		t.Abort(fault)
		t.cancelRequest()
	}
}

func (t *answer) passOn(body message.Body, meter Meter) {
	if body != nil {
		defer body.Close()
	}
	switch bodyErr, writeErr := copyBody(&t.life, t.upstream, body, meter); {
	case bodyErr != nil:
		t.Abort(bodyErr)
	case peerLeft(writeErr):
		// A client that is kept from sending might never read what is left for it.
		for err := error(nil); err == nil && !t.drained.Load(); {
			_, err = body.Next()
		}
	case writeErr != nil:
		t.Abort(upstreamFailure(writeErr))
		t.cancelRequest()
	}
}

// cancelRequest tells the client of a failure, even if the response's body has ended.
func (t *answer) cancelRequest() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.req != nil {
		t.req.Cancel(t.life.Err())
	}
}

func (t *answer) endDirection() {
	if t.open.Add(-1) > 0 {
		return
	}
	_ = t.upstream.Close()
	if t.done != nil {
		t.done(t.life.Err())
	}
}

func upstreamFailure(err error) error {
	if failure, ok := errors.AsType[*message.UpstreamError](err); ok {
		return failure
	}
	return &message.UpstreamError{Reason: message.ConnectionTerminated, Sent: true, Err: err}
}
