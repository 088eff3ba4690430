package xds

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/compile"
)

// rejectionPause slows the answer to a version that was rejected already. Many servers
// meet each rejection with the same response, which would otherwise keep both ends spinning.
const rejectionPause = 500 * time.Millisecond

// sotwTransport gives each subscription a state-of-the-world gRPC stream of its own.
type sotwTransport struct {
	*service
	node     *corev3.Node
	nodeOnce bool
}

func (c *Client) compileSotW(s compile.Scope, cfg *corev3.ApiConfigSource) transport {
	if c.opts.Node.GetId() == "" || c.opts.Node.GetCluster() == "" {
		s.Fail("a discovery server must be told the node's id and cluster",
			"add node: {id: NAME, cluster: GROUP} at the top of the bootstrap")
	}
	if n := len(cfg.GetGrpcServices()); n != 1 {
		s.Field("grpc_services").Failf("give exactly one, with envoy_grpc.cluster_name", "%d services are given", n)
		return nil
	}
	service := c.compileService(s.Field("grpc_services").Index(0), cfg.GetGrpcServices()[0])
	if service == nil {
		return nil
	}
	return &sotwTransport{service: service, node: c.opts.Node, nodeOnce: cfg.GetSetNodeOnFirstMessageOnly()}
}

func (t *sotwTransport) prepare(_ compile.Scope, sub *Subscription) func(context.Context) {
	return func(ctx context.Context) {
		conn := t.connect()
		for retry := 1; ; retry++ {
			delivered, err := t.stream(ctx, conn, sub)
			if ctx.Err() != nil {
				return
			}
			sub.fail(describeEnd(err))
			if delivered {
				retry = 1
			}
			if backoff.Sleep(ctx, t.backOff.Delay(retry)) != nil {
				return
			}
		}
	}
}

// stream runs one stream to its end, and reports whether any response came.
func (t *sotwTransport) stream(ctx context.Context, conn grpc.ClientConnInterface, sub *Subscription) (delivered bool, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	sub.attempts.Inc()
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, sub.watch.Type.StreamMethod)
	if err != nil {
		return false, err
	}
	req := t.request(sub, sub.openingVersion())
	var rejected *discoveryv3.DiscoveryResponse
	for {
		// io.EOF means that the stream is over, and RecvMsg says why.
		if err := stream.SendMsg(req); err != nil && !errors.Is(err, io.EOF) {
			return delivered, err
		}
		resp := new(discoveryv3.DiscoveryResponse)
		if err := stream.RecvMsg(resp); err != nil {
			return delivered, err
		}
		delivered = true
		verdict := sub.deliverResponse(resp)
		sub.attempts.Inc()
		if verdict == nil {
			rejected = nil
		} else {
			if rejected != nil && rejected.GetVersionInfo() == resp.GetVersionInfo() {
				_ = backoff.Sleep(ctx, rejectionPause) // If ctx ends, so does the stream.
			}
			rejected = resp
		}
		req = t.answer(sub, resp.GetNonce(), verdict)
	}
}

func (t *sotwTransport) request(sub *Subscription, version string) *discoveryv3.DiscoveryRequest {
	return &discoveryv3.DiscoveryRequest{
		Node:          t.node,
		TypeUrl:       sub.watch.Type.url(),
		ResourceNames: sub.watch.Names,
		VersionInfo:   version,
	}
}

// answer returns the ACK, or with a verdict the NACK, of a response.
func (t *sotwTransport) answer(sub *Subscription, nonce string, verdict error) *discoveryv3.DiscoveryRequest {
	req := t.request(sub, sub.acceptedVersion())
	if t.nodeOnce {
		req.Node = nil
	}
	req.ResponseNonce = nonce
	if verdict != nil {
		const maxDetail = 4096
		req.ErrorDetail = status.New(codes.Internal, clip(verdict.Error(), maxDetail)).Proto()
	}
	return req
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

// clip returns at most limit bytes of text, as valid UTF-8.
func clip(text string, limit int) string {
	return strings.ToValidUTF8(text[:min(len(text), limit)], "")
}
