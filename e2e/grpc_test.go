package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// echoService echoes payloads to callers that have its token.
type echoService struct {
	testpb.UnimplementedTestServiceServer
	token string
}

func (s echoService) authorise(ctx context.Context) error {
	if fmt.Sprint(metadata.ValueFromIncomingContext(ctx, "authorization")) != "["+s.token+"]" {
		return status.Error(codes.PermissionDenied, "wrong token")
	}
	return grpc.SetTrailer(ctx, metadata.Pairs("x-served", "yes"))
}

func (s echoService) UnaryCall(ctx context.Context, req *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	if want := req.GetResponseStatus(); want != nil {
		return nil, status.Error(codes.Code(want.GetCode()), want.GetMessage())
	}
	return &testpb.SimpleResponse{Payload: req.GetPayload()}, s.authorise(ctx)
}

func (s echoService) FullDuplexCall(stream testpb.TestService_FullDuplexCallServer) error {
	for {
		req, err := stream.Recv()
		if err != nil {
			return s.authorise(stream.Context())
		}
		if err := stream.Send(&testpb.StreamingOutputCallResponse{Payload: req.GetPayload()}); err != nil {
			return err
		}
	}
}

func TestGRPC(t *testing.T) {
	t.Parallel()
	token, server, socket := newSecret(), grpc.NewServer(), must(net.Listen("tcp", "127.0.0.1:0"))(t)
	testpb.RegisterTestServiceServer(server, echoService{token: token})
	serveGRPC(server, socket)
	t.Cleanup(server.Stop)
	p := startProxy(t, bootstrap{
		listeners: []listener{{routes: []string{
			"{match: {path: /grpc.testing.TestService/EmptyCall}, route: {cluster: empty}}",
			"{match: {prefix: /, grpc: {}}, route: {cluster: up, timeout: 0s}}",
		}}},
		clusters: []cluster{{endpoints: []string{socket.Addr().String()}, protocol: h2, filters: []string{injector("{name: token}")}}, {name: "empty"}},
		secrets:  []string{staticToken("token", inline(token))},
	}.String())
	conn := must(grpc.NewClient("passthrough:///"+p.address("in"), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy()))(t)
	t.Cleanup(func() { _ = conn.Close() })
	service := testpb.NewTestServiceClient(conn)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()

	t.Run("unary", func(t *testing.T) {
		var trailer metadata.MD
		resp := must(service.UnaryCall(ctx, &testpb.SimpleRequest{Payload: &testpb.Payload{Body: make([]byte, 3<<20)}}, grpc.Trailer(&trailer)))(t)
		wantEqual(t, "payload size", len(resp.GetPayload().GetBody()), 3<<20)
		wantEqual(t, "trailer", fmt.Sprint(trailer.Get("x-served")), "[yes]")
	})
	t.Run("the upstream's status", func(t *testing.T) {
		_, err := service.UnaryCall(ctx, &testpb.SimpleRequest{ResponseStatus: &testpb.EchoStatus{Code: int32(codes.NotFound), Message: "100% gone"}})
		wantEqual(t, "error", fmt.Sprint(err), "rpc error: code = NotFound desc = 100% gone")
	})
	t.Run("a local reply", func(t *testing.T) {
		_, err := service.EmptyCall(ctx, &testpb.Empty{})
		wantEqual(t, "error", fmt.Sprint(err), "rpc error: code = Unavailable desc = no healthy upstream")
	})
	t.Run("streaming", func(t *testing.T) {
		stream := must(service.FullDuplexCall(ctx))(t)
		for size := range 200 {
			if err := stream.Send(&testpb.StreamingOutputCallRequest{Payload: &testpb.Payload{Body: make([]byte, size*size)}}); err != nil {
				t.Fatal(err)
			}
			wantEqual(t, "payload size", len(must(stream.Recv())(t).GetPayload().GetBody()), size*size)
		}
		_ = stream.CloseSend()
		if _, err := stream.Recv(); !errors.Is(err, io.EOF) {
			t.Errorf("the stream ended with %v", err)
		}
	})
	t.Run("cancellation", func(t *testing.T) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		must(service.FullDuplexCall(ctx))(t)
		p.waitStat("cluster.up.upstream_rq_active", 1)
		cancel()
		p.waitStat("cluster.up.upstream_rq_active", 0)
	})
}
