// Package grpcconn makes gRPC calls through a [message.Handler], so that they get a
// cluster's TLS, upstream filters and statistics.
package grpcconn

import (
	"cmp"
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/message"
)

// DefaultMaxMessageSize bounds a received message unless configuration says otherwise.
const DefaultMaxMessageSize = 100 << 20

// Options describe the calls of a [Conn].
type Options struct {
	// Cluster names the handler in errors.
	Cluster   string
	Authority string
	// Header is the metadata of every call.
	Header message.Header
	// MaxMessageSize bounds a received message. Zero is 100 MiB.
	MaxMessageSize int64
	// OnSent, unless nil, is called when a call has got a connection and its headers are sent.
	OnSent func()
}

// Conn is a [grpc.ClientConnInterface] for protobuf messages. It takes no call options,
// and no metadata from a context.
type Conn struct {
	handler message.Handler
	opts    Options
}

// New returns a Conn that sends its calls to handler.
func New(handler message.Handler, opts Options) *Conn {
	opts.MaxMessageSize = cmp.Or(opts.MaxMessageSize, DefaultMaxMessageSize)
	return &Conn{handler: handler, opts: opts}
}

// NewStream starts a call and does not wait for the server, which may send no headers
// before it has a message. The call's goroutine has ended once RecvMsg returns an error.
func (c *Conn) NewStream(ctx context.Context, _ *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	// Generated clients always pass StaticMethod, which only labels grpc-go's own statistics.
	for _, opt := range opts {
		if _, ok := opt.(grpc.StaticMethodCallOption); !ok {
			return nil, status.Errorf(codes.Internal, "call option %T is not supported", opt)
		}
	}
	s := newStream(ctx, c)
	req := message.NewRequest(s.ctx, "POST", c.opts.Authority, method)
	req.Header = c.opts.Header.Clone()
	req.Header.Add("content-type", "application/grpc")
	req.Header.Add("te", "trailers")
	req.Body = s.outbox
	go s.run(req)
	return s, nil
}

// Invoke makes a unary call.
func (c *Conn) Invoke(ctx context.Context, method string, args, reply any, opts ...grpc.CallOption) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	s, err := c.NewStream(ctx, nil, method, opts...)
	if err != nil {
		return err
	}
	// Whatever stops a message from being sent ends the stream, and RecvMsg says what.
	_ = s.SendMsg(args)
	_ = s.CloseSend()
	if err := s.RecvMsg(reply); errors.Is(err, io.EOF) {
		return status.Error(codes.Internal, "the server sent no reply")
	} else if err != nil {
		return err
	}
	switch err := s.RecvMsg(reply); {
	case errors.Is(err, io.EOF):
		return nil
	case err == nil:
		return s.(*stream).abort(status.Error(codes.Internal, "the server sent more than one reply"))
	default:
		return err
	}
}
