package grpcconn

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/message"
)

// prefixSize covers a message's compression flag and its length.
const prefixSize = 5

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
	resp, err := s.conn.handler.RoundTrip(req)
	if err == nil {
		defer resp.Close()
	}
	switch protocol := req.Info.Upstream.Protocol; {
	case protocol == message.HTTP10 || protocol == message.HTTP11:
		s.err = notHTTP2(s.conn.opts.Cluster)
	case err != nil:
		s.err = s.broken(err)
	default:
		s.err = Redact(s.receive(resp), secretsIn(&req.Header))
	}
}

// receive passes on the response's messages, and returns the call's status: io.EOF for OK.
func (s *stream) receive(resp *message.Response) error {
	s.header = toMetadata(&resp.Header)
	close(s.answered)
	if resp.Header.Has("grpc-status") {
		s.trailer = s.header
		return statusIn(&resp.Header)
	}
	if err := checkIsGRPC(resp); err != nil {
		return err
	}
	body := message.BodyReader(resp.Body)
	for {
		payload, err := s.readMessage(body)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		select {
		case s.inbox <- payload:
		case <-s.ctx.Done():
			return s.broken(s.ctx.Err())
		}
	}
	if resp.Body == nil || resp.Body.Trailer() == nil {
		return status.Error(codes.Internal, "the response ended without trailers")
	}
	s.trailer = toMetadata(resp.Body.Trailer())
	return statusIn(resp.Body.Trailer())
}

// readMessage returns io.EOF if the body ends between two messages, and otherwise fails with a status.
func (s *stream) readMessage(body io.Reader) ([]byte, error) {
	var prefix [prefixSize]byte
	// Compared directly: a lost connection's error may wrap io.EOF.
	if _, err := io.ReadFull(body, prefix[:]); err == io.EOF {
		return nil, err
	} else if err != nil {
		return nil, s.broken(err)
	}
	size := int64(binary.BigEndian.Uint32(prefix[1:]))
	switch limit := s.conn.opts.MaxMessageSize; {
	case prefix[0] != 0:
		return nil, status.Error(codes.Internal, "a message is compressed, which was not offered")
	case size > limit:
		return nil, status.Errorf(codes.ResourceExhausted,
			"a message of %d bytes is over the limit of %d; raise envoy_grpc.max_receive_message_length", size, limit)
	}
	// Memory is taken as bytes arrive, not on the prefix's word.
	payload, err := io.ReadAll(io.LimitReader(body, size))
	if err == nil && int64(len(payload)) < size {
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		return nil, s.broken(err)
	}
	return payload, nil
}

// broken returns the status of a call that ended without one from the server.
func (s *stream) broken(err error) error {
	if s.ctx.Err() == nil {
		return unavailable{err}
	}
	if cause, ok := errors.AsType[abortion](context.Cause(s.ctx)); ok {
		return cause.error
	}
	return status.FromContextError(s.ctx.Err()).Err()
}

// unavailable is the status of a call that the handler failed, and keeps the cause for [errors.As].
type unavailable struct{ cause error }

func (u unavailable) GRPCStatus() *status.Status {
	return status.New(codes.Unavailable, u.cause.Error())
}
func (u unavailable) Error() string      { return u.GRPCStatus().String() }
func (u unavailable) As(target any) bool { return errors.As(u.cause, target) }

// abortion is the status of a call that this side could not go on with.
type abortion struct{ error }

func (s *stream) abort(err error) error {
	s.cancel(abortion{err})
	<-s.done
	return err
}

func (s *stream) SendMsg(m any) error {
	msg, ok := m.(proto.Message)
	if !ok {
		return s.abort(status.Errorf(codes.Internal, "%T is not a protobuf message", m))
	}
	frame, err := proto.MarshalOptions{}.MarshalAppend(make([]byte, prefixSize), msg)
	if err != nil {
		return s.abort(status.Errorf(codes.Internal, "cannot encode the request: %v", err))
	}
	binary.BigEndian.PutUint32(frame[1:], uint32(len(frame)-prefixSize))
	select {
	case s.outbox.frames <- frame:
		return nil
	case <-s.done:
		return io.EOF
	}
}

func (s *stream) RecvMsg(m any) error {
	msg, ok := m.(proto.Message)
	if !ok {
		return s.abort(status.Errorf(codes.Internal, "%T is not a protobuf message", m))
	}
	select {
	case payload := <-s.inbox:
		if err := proto.Unmarshal(payload, msg); err != nil {
			return s.abort(status.Errorf(codes.Internal, "cannot decode the response: %v", err))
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
