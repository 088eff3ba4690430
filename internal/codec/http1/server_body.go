package http1

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

// requestBody reads the client's connection on its consumer's goroutine.
type requestBody struct {
	server *server
	req    *message.Request
	// mu is held throughout Next, so whoever takes it has the server's reader to itself.
	mu      sync.Mutex
	decoder decoder

	// inProgress is true from the first Next until the one that reports the end.
	inProgress atomic.Bool
	closed     atomic.Bool
	// tunnelClosed is nil unless this is a tunnel.
	tunnelClosed chan struct{}
}

// start fails if the part of the body that came with the head is malformed.
func (b *requestBody) start(s *server, h *head) error {
	*b = requestBody{server: s, req: s.req}
	if h.framing == byClose {
		b.tunnelClosed = make(chan struct{})
	}
	b.decoder.start(&s.in, h, s.opts, s.opts.MaxRequestHeaderBytes)
	if b.decoder.failed() {
		return b.decoder.err
	}
	b.account()
	return nil
}

func (b *requestBody) account() {
	b.req.Info.BytesReceived.Add(int64(len(b.decoder.pending)))
	if b.decoder.complete() {
		b.req.Info.RequestEnded.Store(true)
	}
}

func (b *requestBody) Next() ([]byte, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.inProgress.Store(true)
	if !b.decoder.ready() {
		b.read()
	}
	chunk, err := b.decoder.next()
	b.inProgress.Store(err == nil)
	return chunk, err
}

func (b *requestBody) read() {
	cause := b.req.Watch(b)
	if cause == nil {
		b.decoder.await()
		cause = b.req.Unwatch(b)
	}
	if cause == nil && b.decoder.failed() {
		cause = message.ErrClientClosed
		if breach, ok := errors.AsType[*codec.BadRequest](b.decoder.err); ok {
			cause = breach
		}
		b.req.Cancel(cause)
	}
	if cause != nil {
		b.decoder.fail(cause)
		return
	}
	b.account()
	b.req.Touch()
	b.server.monitor.bodyRead()
}

// Abort interrupts a read. The request then never ends, so no other follows it.
func (b *requestBody) Abort(error) { setReadDeadline(b.server.conn, socket.LongAgo()) }

func (b *requestBody) Ready() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.decoder.ready()
}

func (b *requestBody) Trailer() *message.Header { return b.decoder.trailer }

func (b *requestBody) Close() {
	tunnelClosed := b.tunnelClosed
	// After this the server may reuse b.
	if !b.closed.Swap(true) && tunnelClosed != nil {
		close(tunnelClosed)
	}
}

// detach waits for a Next that cancellation has interrupted, and fails any later one.
func (b *requestBody) detach() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.decoder.pending) > 0 || b.decoder.err == nil {
		b.decoder.fail(message.ErrExchangeOver)
	}
}

// awaitConsumer holds a half-closed tunnel open for what the client has yet to send. Only
// Close says that the last of it was passed on, but a consumer need not call that.
func (b *requestBody) awaitConsumer() error {
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	cancelled := b.req.Context().Done()
	for wasInProgress := b.inProgress.Load(); ; {
		select {
		case <-b.tunnelClosed:
			return b.req.Err()
		case <-cancelled:
			return b.req.Err()
		case <-ticker.C:
			inProgress := b.inProgress.Load()
			if !inProgress && !wasInProgress {
				return nil
			}
			wasInProgress = inProgress
		}
	}
}
