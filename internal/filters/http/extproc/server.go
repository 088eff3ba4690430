package extproc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	procv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/sendling/sendling/internal/callout"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// server is a processor of either protocol.
type server interface {
	// prepare takes what a stream needs of req, and returns what opens it on any goroutine.
	prepare(ctx context.Context, req *message.Request, metadata controlplane.RequestMetadata) func() (stream, error)
}

// stream ends with the context that it was prepared in. Recv returns io.EOF after a good end.
type stream interface {
	Send(*procv3.ProcessingRequest) error
	Recv() (*procv3.ProcessingResponse, error)
	CloseSend() error
}

type grpcServer struct {
	conn *callout.GRPC
	// cluster is empty for google_grpc.
	cluster  string
	clusters extension.Clusters
}

func compileGRPCServer(ctx extension.Context, cfg *corev3.GrpcService) *grpcServer {
	if cfg.GetTimeout() != nil {
		ctx.Field("timeout").Harmless("a stream has no deadline, as in Envoy; message_timeout bounds each answer")
	}
	return &grpcServer{callout.CompileGRPC(ctx, cfg), cfg.GetEnvoyGrpc().GetClusterName(), ctx.Clusters}
}

func (s *grpcServer) prepare(ctx context.Context, req *message.Request, metadata controlplane.RequestMetadata) func() (stream, error) {
	ctx = s.conn.Context(ctx, req, metadata)
	return func() (stream, error) {
		// Some modes have no timeout that would end a wait for CDS.
		if _, found := s.clusters.Get(s.cluster); s.cluster != "" && !found {
			return nil, status.Errorf(codes.Unavailable, "there is no cluster named '%s'", s.cluster)
		}
		return procv3.NewExternalProcessorClient(s.conn).Process(ctx)
	}
}

var errHTTP = errors.New("the HTTP processor gave no usable answer")

// maxHTTPAnswer bounds the JSON of one answer.
const maxHTTPAnswer = 4 << 20

// httpServer is sent each message as JSON, in a POST of its own.
type httpServer struct {
	handler         message.Handler
	authority, path string
	timeout         time.Duration
	additions       headeredit.Edits
}

func compileHTTPServer(ctx extension.Context, cfg *corev3.HttpService) *httpServer {
	uri := cfg.GetHttpUri()
	if uri == nil {
		ctx.Fail("no server is given", "set http_uri, with its cluster")
		return nil
	}
	ctx.Clusters.Expect(ctx.Scope.Field("http_uri").Field("cluster"), uri.GetCluster())
	s := &httpServer{handler: ctx.Clusters.Handler(uri.GetCluster()), timeout: uri.GetTimeout().AsDuration()}
	s.authority, s.path = callout.SplitURI(uri.GetUri())
	format.CheckFormatters(ctx.Scope.Field("formatters"), cfg.GetFormatters())
	s.additions.Add(ctx.Scope.Field("request_headers_to_add"), cfg.GetRequestHeadersToAdd(),
		headeredit.Advice{Reserved: "put the host and the path in http_uri.uri", Framing: "remove it"})
	return s
}

func (s *httpServer) prepare(ctx context.Context, req *message.Request, _ controlplane.RequestMetadata) func() (stream, error) {
	posts := &httpStream{httpServer: s, ctx: ctx, answers: make(chan *procv3.ProcessingResponse)}
	if id := req.Header.Get("x-request-id"); id != "" && !req.Header.IsCredential("x-request-id") {
		posts.header.Set("x-request-id", id)
	}
	if req.Info.Trace != nil {
		req.Info.Trace.Propagate(&posts.header)
	}
	callout.Show(req, func(in format.Input) { s.additions.Apply(&posts.header, in) })
	posts.header.Set("content-type", "application/json")
	return func() (stream, error) { return posts, nil }
}

type httpStream struct {
	*httpServer
	ctx    context.Context
	header message.Header
	// answers is closed once err is set.
	answers chan *procv3.ProcessingResponse
	err     error
}

func (h *httpStream) Send(msg *procv3.ProcessingRequest) error {
	answer, err := h.post(msg)
	if err != nil {
		h.err = fmt.Errorf("%w: %w", errHTTP, err)
		close(h.answers)
		return h.err
	}
	select {
	case h.answers <- answer:
		return nil
	case <-h.ctx.Done():
		return h.ctx.Err()
	}
}

func (h *httpStream) post(msg *procv3.ProcessingRequest) (*procv3.ProcessingResponse, error) {
	body, err := protojson.Marshal(msg)
	if err != nil {
		return nil, err
	}
	ctx, cancel := callout.Within(h.ctx, h.timeout)
	defer cancel()
	req := message.NewRequest(ctx, "POST", h.authority, h.path)
	req.Header, req.Body, req.ContentLength = h.header.Clone(), message.BytesBody(body), int64(len(body))
	resp, err := h.handler.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer resp.Close()
	if resp.Status != 200 {
		return nil, fmt.Errorf("status %d", resp.Status)
	}
	if body, err = message.ReadAll(resp.Body, maxHTTPAnswer); err != nil {
		return nil, err
	}
	answer := new(procv3.ProcessingResponse)
	if (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(body, answer) != nil {
		// The decoder's own error quotes the body.
		return nil, errors.New("the body is not a ProcessingResponse in JSON")
	}
	return answer, nil
}

func (h *httpStream) Recv() (*procv3.ProcessingResponse, error) {
	select {
	case answer, open := <-h.answers:
		if !open {
			return nil, h.err
		}
		return answer, nil
	case <-h.ctx.Done():
		return nil, h.ctx.Err()
	}
}

func (h *httpStream) CloseSend() error {
	h.err = io.EOF
	close(h.answers)
	return nil
}
