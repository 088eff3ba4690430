package xds

import (
	"context"
	"errors"
	"fmt"
	"io"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
)

// protocol is what differs between the two forms of a gRPC stream.
type protocol interface {
	// verb starts the names of its methods.
	verb() string
	// receive waits for a response and decodes it. It alone is called without the lock.
	receive(stream grpc.ClientStream, kindOf func(url string) Type) (*response, error)
	// note sees a response before its topic does.
	note(t *topic, resp *response)
	// requests returns those that ask for wanted and give the answers that are owed, if any.
	requests(t *topic, wanted interest, node func() *corev3.Node) []proto.Message
	// reply returns a request that is nothing but an answer.
	reply(url string, a answer, node *corev3.Node) proto.Message
}

// grpcTransport keeps a stream open.
type grpcTransport struct {
	service              *controlplane.Service
	protocol             protocol
	aggregated, nodeOnce bool
}

func (c *Client) compileGRPC(s compile.Scope, cfg *corev3.ApiConfigSource, p protocol, aggregated bool) transport {
	if len(cfg.GetClusterNames()) > 0 {
		s.Field("cluster_names").Fail("it applies to REST polling only", "name the cluster in grpc_services[0].envoy_grpc.cluster_name")
	}
	if cfg.GetRefreshDelay() != nil {
		s.Field("refresh_delay").Harmless("it applies to REST polling only")
	}
	if cfg.GetRequestTimeout() != nil {
		s.Field("request_timeout").Harmless("it applies to REST polling only")
	}
	if n := len(cfg.GetGrpcServices()); n != 1 {
		s.Field("grpc_services").Failf("give exactly one, with envoy_grpc.cluster_name", "%d services are given", n)
		return nil
	}
	service := c.opts.Calls.GRPC(s.Field("grpc_services").Index(0), cfg.GetGrpcServices()[0])
	if service == nil {
		return nil
	}
	return &grpcTransport{service: service, protocol: p, aggregated: aggregated, nodeOnce: cfg.GetSetNodeOnFirstMessageOnly()}
}

func (g *grpcTransport) String() string { return g.service.String() }

func (g *grpcTransport) prepare(s compile.Scope, t *topic) {
	if g.protocol != (delta{}) {
		refuseDeltaOnly(s, t.kind)
	}
}

func refuseDeltaOnly(s compile.Scope, kind Type) {
	if kind.restName == "" {
		s.Failf("use api_type: DELTA_GRPC", "only the delta protocol carries %ss", kind.noun)
	}
}

func (g *grpcTransport) run(ctx context.Context, f *feed) {
	client, session := f.client, g.service.Session(f.secrets()...)
	defer session.Close()
	var kind Type
	client.Update(func() {
		client.streams++
		client.showConnections()
		if !g.aggregated {
			kind = f.topics[0].kind
			f.countAttempt()
		}
	})
	defer client.Update(func() {
		client.streams--
		setDisconnected(f)
	})
	for {
		s := &stream{grpcTransport: g, feed: f, session: session, kind: kind}
		err := s.run(ctx, g.service.Conn())
		client.updateUnlessDone(ctx, func() {
			setDisconnected(f)
			f.fail(describeEnd(err))
			f.countAttempt()
		})
		if ctx.Err() != nil || session.Retry(ctx, err) != nil {
			return
		}
	}
}

func setConnected(f *feed) {
	if !f.connected {
		f.client.connected++
		f.reach()
		f.client.showConnections()
	}
}

// setDisconnected also forgets what was said, which means nothing to the next stream.
func setDisconnected(f *feed) {
	if f.connected {
		f.client.connected--
		f.connected = false
	}
	f.client.showConnections()
	for _, t := range f.topics {
		t.talk = conversation{stale: true}
	}
}

// describeEnd says why a stream ended. The server's words are quoted, so they stay text wherever they go.
func describeEnd(err error) error {
	if errors.Is(err, io.EOF) {
		return errors.New("the server ended the stream")
	}
	const maxText = 1024
	ended := status.Convert(err)
	return fmt.Errorf("gRPC status %s: %q", ended.Code(), clip(ended.Message(), maxText))
}
