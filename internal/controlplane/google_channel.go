package controlplane

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/controlplane/grpcconn"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

var errStopping = status.Error(codes.Canceled, "the proxy is stopping")

// channel makes google_grpc calls on grpc-go's transport. Each call to a control plane has a
// connection of its own, so that it resolves the name and reads the files afresh, and so
// that grpc-go has no failure to remember and back off from.
type channel struct {
	service  *Service
	target   target
	args     channelArgs
	metadata metadata.MD
	tokens   []callToken
	// tls is nil for plaintext.
	tls       *channelTLS
	localOnly bool
	stats     stats.Scope
	// sharedAs is the key of the connection that calls share, or empty if they share none.
	sharedAs string
}

// call is the connection and the credentials of one call.
type call struct {
	conn *grpc.ClientConn
	// ctx carries the metadata.
	ctx     context.Context
	opts    []grpc.CallOption
	secrets []string
}

func (c *channel) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	call, err := c.prepare(ctx, opts)
	if err != nil {
		return nil, err
	}
	stream, err := call.conn.NewStream(call.ctx, desc, method, call.opts...)
	if err != nil {
		return nil, err
	}
	c.service.callSent()
	return redactingStream{stream, call.secrets}, nil
}

func (c *channel) Invoke(ctx context.Context, method string, args, reply any, opts ...grpc.CallOption) error {
	call, err := c.prepare(ctx, opts)
	if err != nil {
		return err
	}
	return grpcconn.Redact(call.conn.Invoke(call.ctx, method, args, reply, call.opts...), call.secrets)
}

// prepare returns a call, which must then be made: its end is what releases its connection.
func (c *channel) prepare(ctx context.Context, opts []grpc.CallOption) (_ *call, err error) {
	c.stats.Counter("streams_total").Inc()
	defer func() {
		if err != nil {
			c.countEnd(err)
		}
	}()
	conn, release, err := c.acquire()
	if errors.Is(err, errStopping) {
		return nil, err
	} else if err != nil {
		return nil, status.Error(codes.Unavailable, err.Error())
	}
	md, err := c.currentMetadata(ctx)
	if err != nil {
		release()
		if ctx.Err() != nil {
			return nil, status.FromContextError(ctx.Err()).Err()
		}
		return nil, status.Error(codes.Unauthenticated, "there is no token to send: "+err.Error())
	}
	onFinish := grpc.OnFinish(func(err error) {
		c.countEnd(err)
		if status.Code(err) == codes.Unauthenticated {
			for _, token := range c.tokens {
				token.refused(strings.TrimPrefix(md[token.key][0], token.prefix))
			}
		}
		release()
	})
	prepared := &call{conn: conn, ctx: metadata.NewOutgoingContext(ctx, md), opts: append(slices.Clip(opts), onFinish)}
	for _, values := range md {
		prepared.secrets = append(prepared.secrets, values...)
	}
	return prepared, nil
}

func (c *channel) countEnd(err error) {
	// A server may send any number, and each would be a statistic.
	code := status.Code(err)
	if code > codes.Unauthenticated {
		code = codes.Unknown
	}
	c.stats.Counter("streams_closed_" + strconv.Itoa(int(code))).Inc()
}

func (c *channel) currentMetadata(ctx context.Context) (metadata.MD, error) {
	md := c.metadata.Copy()
	ofCall, _ := metadata.FromOutgoingContext(ctx)
	maps.Copy(md, ofCall)
	for _, token := range c.tokens {
		value, err := token.read(ctx)
		if err != nil {
			return nil, err
		}
		md.Set(token.key, token.prefix+value)
	}
	return md, nil
}

// connect returns a client that dials when its first call is made.
func (c *channel) connect() (*grpc.ClientConn, error) {
	security := insecure.NewCredentials()
	authority := cmp.Or(c.args.authority, c.target.authority)
	if c.tls != nil {
		var err error
		if security, err = c.tls.load(cmp.Or(c.args.serverName, authority)); err != nil {
			return nil, err
		}
		if c.sharedAs != "" {
			security = reloading{security, c.tls, cmp.Or(c.args.serverName, authority)}
		}
		authority = cmp.Or(c.args.authority, c.args.serverName, authority)
	}
	opts := []grpc.DialOption{
		grpc.WithTransportCredentials(security),
		grpc.WithAuthority(authority),
		grpc.WithUserAgent(c.args.userAgent),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return c.target.dial(ctx, c.localOnly) }),
		grpc.WithNoProxy(),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(c.args.maxReceive), grpc.MaxCallSendMsgSize(c.args.maxSend)),
	}
	if c.args.keepalive.Time > 0 {
		opts = append(opts, grpc.WithKeepaliveParams(c.args.keepalive))
	}
	// The dialer knows the address, so none of grpc-go's resolvers has a say.
	return grpc.NewClient("passthrough:///server", opts...)
}

// redactingStream keeps what was sent out of the server's last words.
type redactingStream struct {
	grpc.ClientStream
	secrets []string
}

func (s redactingStream) RecvMsg(m any) error {
	return grpcconn.Redact(s.ClientStream.RecvMsg(m), s.secrets)
}
