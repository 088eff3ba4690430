package grpcconn

import (
	"context"
	"io"
	"sync"

	"google.golang.org/grpc/metadata"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
)

// stream is one call. Its goroutine owns the request and the response.
type stream struct {
	conn      *Conn
	ctx       context.Context
	cancel    context.CancelCauseFunc
	outbox    *outbox
	closeSend func()
	inbox     chan []byte

	// header may be read once answered is closed, and trailer and err once done is.
	answered, done  chan struct{}
	header, trailer metadata.MD
	err             error
}

func newStream(ctx context.Context, conn *Conn) *stream {
	s := &stream{conn: conn, inbox: make(chan []byte), answered: make(chan struct{}), done: make(chan struct{})}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	s.outbox = &outbox{ctx: s.ctx, frames: make(chan []byte, 1), onFirstRead: conn.opts.OnSent}
	s.closeSend = sync.OnceFunc(func() { close(s.outbox.frames) })
	return s
}

func (s *stream) run(req *message.Request) {
	defer close(s.done)
	defer s.cancel(message.ErrExchangeOver)
	c := &call{conn: s.conn, ctx: s.ctx}
	c.onHeader = func(header *message.Header) {
		s.header = toMetadata(header)
		close(s.answered)
	}
	c.onTrailer = func(trailer *message.Header) { s.trailer = toMetadata(trailer) }
	c.deliver = func(payload []byte) error {
		select {
		case s.inbox <- payload:
			return nil
		case <-s.ctx.Done():
			return c.broken(s.ctx.Err())
		}
	}
	// The call runs its cluster's filters. The cancellation frees a response that one was holding.
	if fault := panics.Catch(func() { s.err = c.make(req) }); fault != nil {
		s.err = fault
		req.Cancel(fault)
	}
}

func (s *stream) abort(err error) error {
	s.cancel(abortion{err})
	<-s.done
	return err
}

func (s *stream) SendMsg(m any) error {
	frame, err := encode(m)
	if err != nil {
		return s.abort(err)
	}
	select {
	case s.outbox.frames <- frame:
		return nil
	case <-s.done:
		return io.EOF
	}
}

func (s *stream) RecvMsg(m any) error {
	select {
	case payload := <-s.inbox:
		if err := decode(payload, m); err != nil {
			return s.abort(err)
		}
		return nil
	case <-s.done:
		return s.err
	}
}

func (s *stream) CloseSend() error {
	s.closeSend()
	return nil
}

func (s *stream) Context() context.Context { return s.ctx }

func (s *stream) Header() (metadata.MD, error) {
	select {
	case <-s.answered:
	case <-s.done:
	}
	return s.header, nil
}

func (s *stream) Trailer() metadata.MD { return s.trailer }

// outbox is the request's body: the messages sent so far, each with its prefix.
type outbox struct {
	ctx    context.Context
	frames chan []byte
	err    error
	// onFirstRead may be nil.
	onFirstRead func()
}

func (o *outbox) Next() ([]byte, error) {
	if o.onFirstRead != nil {
		o.onFirstRead()
		o.onFirstRead = nil
	}
	if o.err == nil {
		select {
		case frame, open := <-o.frames:
			if open {
				return frame, nil
			}
			o.err = io.EOF
		case <-o.ctx.Done():
			o.err = context.Cause(o.ctx)
		}
	}
	return nil, o.err
}

func (o *outbox) Ready() bool            { return o.err != nil || len(o.frames) > 0 }
func (*outbox) Trailer() *message.Header { return nil }
func (*outbox) Close()                   {}
