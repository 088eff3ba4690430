package load

import (
	"bytes"
	"context"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// grpcWindow is fixed, so that grpc-go sends no pings to size it.
const grpcWindow = 1 << 20

// NewEchoServer returns a gRPC server that sends a message back if its call has this authorization.
func NewEchoServer(authorization string) *grpc.Server {
	echo := func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		if !slices.Equal(metadata.ValueFromIncomingContext(ctx, "authorization"), []string{authorization}) {
			return nil, status.Error(codes.Unauthenticated, "the token did not arrive")
		}
		message := new(wrapperspb.BytesValue)
		return message, decode(message)
	}
	server := grpc.NewServer(grpc.StaticStreamWindowSize(grpcWindow), grpc.StaticConnWindowSize(grpcWindow), grpc.NumStreamWorkers(128))
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "bench.Echo", Methods: []grpc.MethodDesc{{MethodName: "Echo", Handler: echo}}}, nil)
	return server
}

type grpcConn struct {
	client  *grpc.ClientConn
	streams int
	message *wrapperspb.BytesValue
}

// GRPC opens TLS connections that have so many unary calls under way at a time.
// Each call sends the target's reply to an echo server.
func GRPC(streams int) Dial {
	return func(target Target) (Conn, error) {
		config := target.TLS.Clone()
		config.VerifyConnection = requireCipher
		client, err := grpc.NewClient("passthrough:///"+target.Address, grpc.WithTransportCredentials(credentials.NewTLS(config)),
			grpc.WithNoProxy(), grpc.WithDisableRetry(), grpc.WithStaticStreamWindowSize(grpcWindow), grpc.WithStaticConnWindowSize(grpcWindow))
		if err != nil {
			return nil, err
		}
		return &grpcConn{client: client, streams: streams, message: wrapperspb.Bytes(target.Reply)}, nil
	}
}

func (c *grpcConn) Close() { _ = c.client.Close() }

func (c *grpcConn) Saturate(deadline time.Time) (int, error) {
	ctx, cancel := context.WithDeadline(context.Background(), deadline.Add(patience))
	defer cancel()
	return together(c.streams, func(int) (replies int, err error) {
		for ; replies == 0 || time.Now().Before(deadline); replies++ {
			var reply wrapperspb.BytesValue
			if err := c.client.Invoke(ctx, "/bench.Echo/Echo", c.message, &reply); err != nil {
				return 0, err
			}
			if !bytes.Equal(reply.Value, c.message.Value) {
				return 0, ErrWrongBody
			}
		}
		return replies, nil
	})
}
