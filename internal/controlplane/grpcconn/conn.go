// Package grpcconn makes gRPC calls through a [message.Handler], so that they get a
// cluster's TLS, upstream filters and statistics.
package grpcconn

import (
	"cmp"
	"context"
	"encoding/base64"
	"io"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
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

// Conn is a [grpc.ClientConnInterface] for protobuf messages. It takes no call options.
// A call's context may hold metadata and a deadline, which the server is told.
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
	if err := checkOptions(opts); err != nil {
		return nil, err
	}
	s := newStream(ctx, c)
	go s.run(c.newRequest(s.ctx, method, s.outbox))
	return s, nil
}

// Invoke makes a unary call, on the caller's goroutine.
func (c *Conn) Invoke(ctx context.Context, method string, args, reply any, opts ...grpc.CallOption) error {
	if err := checkOptions(opts); err != nil {
		return err
	}
	frame, err := encode(args)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	body, replies := message.BytesBody(frame), 0
	if c.opts.OnSent != nil {
		body = message.OnEnd(body, c.opts.OnSent)
	}
	unary := call{conn: c, ctx: ctx, deliver: func(payload []byte) error {
		if replies++; replies > 1 {
			return status.Error(codes.Internal, "the server sent more than one reply")
		}
		return decode(payload, reply)
	}}
	switch err := unary.make(c.newRequest(ctx, method, body)); {
	case err != io.EOF: //nolint:errorlint // a lost connection's error may wrap io.EOF
		return err
	case replies == 0:
		return status.Error(codes.Internal, "the server sent no reply")
	}
	return nil
}

func checkOptions(opts []grpc.CallOption) error {
	// Generated clients always pass StaticMethod, which only labels grpc-go's own statistics.
	for _, opt := range opts {
		if _, ok := opt.(grpc.StaticMethodCallOption); !ok {
			return status.Errorf(codes.Internal, "call option %T is not supported", opt)
		}
	}
	return nil
}

func (c *Conn) newRequest(ctx context.Context, method string, body message.Body) *message.Request {
	req := message.NewRequest(ctx, "POST", c.opts.Authority, method)
	req.Header, req.Body = c.opts.Header.Clone(), body
	ofCall, _ := metadata.FromOutgoingContext(ctx)
	for key, values := range ofCall {
		req.Header.Del(key)
		for _, value := range values {
			req.Header.AddField(MetadataField(key, value))
		}
	}
	req.Header.Set("content-type", "application/grpc")
	req.Header.Set("te", "trailers")
	if deadline, ok := ctx.Deadline(); ok {
		const mostDigits = 99_999_999
		// Rounded up, so that the server does not give up first.
		left := (time.Until(deadline) + time.Millisecond).Milliseconds()
		req.Header.Set("grpc-timeout", strconv.FormatInt(min(max(left, 1), mostDigits), 10)+"m")
	}
	return req
}

// MetadataField returns one entry of metadata as a header.
func MetadataField(key, value string) message.Field {
	if strings.HasSuffix(key, "-bin") {
		value = base64.RawStdEncoding.EncodeToString([]byte(value))
	}
	// Metadata is often a bearer token.
	return message.Field{Name: key, Value: value, Secrecy: message.NeverIndexed}
}
