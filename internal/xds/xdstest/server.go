package xdstest

import (
	"context"
	"net"
	"slices"
	"sync"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	secretv3 "github.com/envoyproxy/go-control-plane/envoy/service/secret/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/types"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"github.com/envoyproxy/go-control-plane/pkg/server/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/http2"
	"github.com/sendling/sendling/internal/message"
)

// Forbidden is a name that a [Server] ends the stream for, as SPIRE does for one that is not the caller's.
const Forbidden = "forbidden"

// Server is go-control-plane's SDS server on grpc-go. As a handler, it is a cluster that leads there.
type Server struct {
	t     testing.TB
	cache cache.SnapshotCache
	conns sync.WaitGroup

	mu       sync.Mutex
	grpc     *grpc.Server
	address  string
	requests []*discoveryv3.DiscoveryRequest
	streams  int
}

type oneGroup struct{}

func (oneGroup) ID(*corev3.Node) string { return "" }

// NewServer starts a server, which stops with the test.
func NewServer(t testing.TB) *Server {
	s := &Server{t: t, cache: cache.NewSnapshotCache(false, oneGroup{}, nil)}
	s.Start()
	t.Cleanup(func() {
		s.Stop()
		s.conns.Wait()
	})
	return s
}

// Start serves again after Stop, with the same secrets.
func (s *Server) Start() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		s.t.Fatal(err)
	}
	grpcServer := grpc.NewServer(grpc.WaitForHandlers(true))
	secretv3.RegisterSecretDiscoveryServiceServer(grpcServer, server.NewServer(s.t.Context(), s.cache, server.CallbackFuncs{
		StreamOpenFunc:    func(context.Context, int64, string) error { s.countStream(1); return nil },
		StreamClosedFunc:  func(int64, *corev3.Node) { s.countStream(-1) },
		StreamRequestFunc: s.record,
	}))
	s.conns.Go(func() { _ = grpcServer.Serve(listener) })
	s.mu.Lock()
	defer s.mu.Unlock()
	s.grpc, s.address = grpcServer, listener.Addr().String()
}

// Stop drops every connection, and takes no more.
func (s *Server) Stop() {
	s.mu.Lock()
	grpcServer := s.grpc
	s.address = ""
	s.mu.Unlock()
	grpcServer.Stop()
}

func (s *Server) countStream(change int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.streams += change
}

func (s *Server) record(_ int64, req *discoveryv3.DiscoveryRequest) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.requests = append(s.requests, proto.CloneOf(req))
	if slices.Contains(req.GetResourceNames(), Forbidden) {
		return status.Error(codes.InvalidArgument, "not authorised\nfor this 100% private name")
	}
	return nil
}

// Set replaces all the secrets.
func (s *Server) Set(version string, secrets ...*tlsv3.Secret) {
	var resources []types.Resource
	for _, secret := range secrets {
		resources = append(resources, secret)
	}
	snapshot, err := cache.NewSnapshot(version, map[resource.Type][]types.Resource{resource.SecretType: resources})
	if err == nil {
		err = s.cache.SetSnapshot(s.t.Context(), "", snapshot)
	}
	if err != nil {
		s.t.Fatal(err)
	}
}

// Streams returns how many are open.
func (s *Server) Streams() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.streams
}

// Requests returns all that came, in order.
func (s *Server) Requests() []*discoveryv3.DiscoveryRequest {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

// RoundTrip sends req to the server.
func (s *Server) RoundTrip(req *message.Request) (*message.Response, error) {
	s.mu.Lock()
	address := s.address
	s.mu.Unlock()
	if address == "" {
		return nil, &message.UpstreamError{Reason: message.ConnectFailure}
	}
	return RoundTrip(address, req, &s.conns)
}

// RoundTrip sends req on an HTTP/2 connection of its own, which counts in conns until it closes.
func RoundTrip(address string, req *message.Request, conns *sync.WaitGroup) (*message.Response, error) {
	socket, err := net.Dial("tcp", address)
	if err != nil {
		return nil, &message.UpstreamError{Reason: message.ConnectFailure, Err: err}
	}
	conns.Add(1)
	conn := http2.NewClient(socket, new(codec.DefaultOptions()), owner{conns})
	defer conn.Drain()
	if !conn.Reserve() {
		return nil, &message.UpstreamError{Reason: message.ConnectionTerminated}
	}
	req.Scheme, req.Info.Upstream.Protocol = "http", message.HTTP2
	return conn.RoundTrip(req)
}

type owner struct{ conns *sync.WaitGroup }

func (owner) StreamEnded()     {}
func (owner) CapacityChanged() {}
func (o owner) Closed(error)   { o.conns.Done() }
