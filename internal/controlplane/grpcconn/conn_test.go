package grpcconn_test

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/controlplane/grpcconn"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const method = "/test.Service/Call"

// dial returns a Conn to a grpc-go server that answers every method with serve.
func dial(t *testing.T, opts grpcconn.Options, serve func(grpc.ServerStream) error) *grpcconn.Conn {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer(grpc.MaxRecvMsgSize(16<<20),
		grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error { return serve(stream) }))
	var running sync.WaitGroup
	running.Go(func() { _ = server.Serve(listener) })
	t.Cleanup(func() {
		server.Stop()
		running.Wait()
	})
	opts.Authority = "server.test"
	return grpcconn.New(message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
		return xdstest.RoundTrip(listener.Addr().String(), req, &running)
	}), opts)
}

func echo(stream grpc.ServerStream) error {
	for {
		msg := new(wrapperspb.StringValue)
		if err := stream.RecvMsg(msg); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := stream.SendMsg(msg); err != nil {
			return err
		}
	}
}

func TestStream(t *testing.T) {
	var opts grpcconn.Options
	opts.Header.Add("x-tenant", "blue")
	conn := dial(t, opts, func(stream grpc.ServerStream) error {
		md, _ := metadata.FromIncomingContext(stream.Context())
		stream.SetTrailer(metadata.MD{"seen": slices.Concat(md[":authority"], md["x-tenant"])})
		return errors.Join(stream.SetHeader(metadata.Pairs("greeting", "hello")), echo(stream))
	})
	stream, err := conn.NewStream(t.Context(), nil, method)
	if err != nil {
		t.Fatal(err)
	}
	got := new(wrapperspb.StringValue)
	// The last is above grpc-go's default limit.
	for _, text := range []string{"one", "", strings.Repeat("x", 5<<20)} {
		if err := errors.Join(stream.SendMsg(wrapperspb.String(text)), stream.RecvMsg(got)); err != nil || got.GetValue() != text {
			t.Fatalf("echo of %d bytes = %d bytes, %v", len(text), len(got.GetValue()), err)
		}
	}
	if err := errors.Join(stream.CloseSend(), stream.RecvMsg(got)); !errors.Is(err, io.EOF) {
		t.Errorf("end = %v, want io.EOF", err)
	}
	if header, _ := stream.Header(); !slices.Equal(header["greeting"], []string{"hello"}) {
		t.Errorf("header = %v", header)
	}
	if seen := stream.Trailer()["seen"]; !slices.Equal(seen, []string{"server.test", "blue"}) {
		t.Errorf("the server saw %q", seen)
	}
}

func TestInvoke(t *testing.T) {
	reply := func(n int, end error) func(grpc.ServerStream) error {
		return func(stream grpc.ServerStream) error {
			for range n {
				if err := stream.SendMsg(wrapperspb.String("reply")); err != nil {
					return err
				}
			}
			return end
		}
	}
	tests := []struct {
		name     string
		limit    int64
		serve    func(grpc.ServerStream) error
		wantCode codes.Code
		wantText string
	}{
		{"a reply", 0, echo, codes.OK, ""},
		{"status in the headers", 0, reply(0, status.Error(codes.NotFound, "100% gone\né")), codes.NotFound, "100% gone\né"},
		{"status in the trailers", 0, reply(1, status.Error(codes.Aborted, "late")), codes.Aborted, "late"},
		{"no reply", 0, reply(0, nil), codes.Internal, "no reply"},
		{"two replies", 0, reply(2, nil), codes.Internal, "more than one"},
		{"too large", 3, echo, codes.ResourceExhausted, "max_receive_message_length"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			got := new(wrapperspb.StringValue)
			err := dial(t, grpcconn.Options{MaxMessageSize: tt.limit}, tt.serve).Invoke(t.Context(), method, wrapperspb.String("ping"), got)
			if status.Code(err) != tt.wantCode || !strings.Contains(status.Convert(err).Message(), tt.wantText) {
				t.Errorf("error = %v, want %v with %q", err, tt.wantCode, tt.wantText)
			}
			if err == nil && got.GetValue() != "ping" {
				t.Errorf("reply = %v", got)
			}
		})
	}
}

func TestCancellingEndsBothSides(t *testing.T) {
	started, ended := make(chan struct{}), make(chan struct{})
	conn := dial(t, grpcconn.Options{}, func(stream grpc.ServerStream) error {
		close(started)
		<-stream.Context().Done()
		close(ended)
		return nil
	})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	stream, err := conn.NewStream(ctx, nil, method)
	if err != nil {
		t.Fatal(err)
	}
	<-started
	cancel()
	if err := stream.RecvMsg(new(wrapperspb.StringValue)); status.Code(err) != codes.Canceled {
		t.Errorf("error = %v, want Canceled", err)
	}
	<-ended
}

func TestAnswersThatAreNotGRPC(t *testing.T) {
	tests := []struct {
		name              string
		protocol          message.Protocol
		status            int // 0 for a failed attempt
		contentType, body string
		wantCode          codes.Code
		wantText          string
	}{
		{"HTTP/1.1 dropped", message.HTTP11, 0, "", "", codes.Unavailable, "http2_protocol_options"},
		{"HTTP/1.1 answered", message.HTTP11, 415, "", "", codes.Unavailable, "cluster 'sds' speaks HTTP/1.1"},
		{"connection lost", message.HTTP2, 0, "", "", codes.Unavailable, "connection termination"},
		{"error page", message.HTTP2, 403, "text/html", "no", codes.PermissionDenied, "HTTP status 403"},
		{"web page", message.HTTP2, 200, "text/html", "hi", codes.Unknown, "leads to a gRPC server"},
		{"no trailers", message.HTTP2, 200, "application/grpc", "", codes.Internal, "without trailers"},
		{"half a prefix", message.HTTP2, 200, "application/grpc", "\x00\x00", codes.Unavailable, "unexpected EOF"},
		{"half a message", message.HTTP2, 200, "application/grpc", "\x00\x00\x00\x00\x09ab", codes.Unavailable, "unexpected EOF"},
		{"compressed", message.HTTP2, 200, "application/grpc", "\x01\x00\x00\x00\x00", codes.Internal, "compressed"},
		{"over 100 MiB", message.HTTP2, 200, "application/grpc", "\x00\x06\x40\x00\x01", codes.ResourceExhausted, "limit of 104857600"},
		{"not protobuf", message.HTTP2, 200, "application/grpc", "\x00\x00\x00\x00\x01\xff", codes.Internal, "cannot decode"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			conn := grpcconn.New(message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
				if te := req.Header.Get("te"); te != "trailers" {
					t.Errorf("te = %q", te)
				}
				if req.Info.Upstream.Protocol = tt.protocol; tt.status == 0 {
					return nil, &message.UpstreamError{Reason: message.ConnectionTerminated}
				}
				resp := message.NewResponse(tt.status)
				resp.Header.Add("content-type", tt.contentType)
				resp.Body = message.BytesBody([]byte(tt.body))
				return resp, nil
			}), grpcconn.Options{Cluster: "sds"})
			err := conn.Invoke(t.Context(), method, wrapperspb.String("ping"), new(wrapperspb.StringValue))
			if status.Code(err) != tt.wantCode || !strings.Contains(err.Error(), tt.wantText) {
				t.Errorf("error = %v, want %v with %q", err, tt.wantCode, tt.wantText)
			}
		})
	}
}
