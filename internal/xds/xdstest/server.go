package xdstest

import (
	"context"
	"net"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/service/cluster/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/service/endpoint/v3"
	extensionv3 "github.com/envoyproxy/go-control-plane/envoy/service/extension/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/service/listener/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/service/route/v3"
	runtimev3 "github.com/envoyproxy/go-control-plane/envoy/service/runtime/v3"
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

// Server is go-control-plane's server on grpc-go, with every service and the REST gateway.
// As a handler, it is a cluster that leads there.
type Server struct {
	t     testing.TB
	cache cache.Cache
	xds   server.Server
	conns sync.WaitGroup

	mu       sync.Mutex
	grpc     *grpc.Server
	address  string
	requests []*discoveryv3.DiscoveryRequest
	streams  int
}

type oneGroup struct{}

func (oneGroup) ID(*corev3.Node) string { return "" }

// NewServer starts a server of snapshots, which stops with the test.
func NewServer(t testing.TB) *Server { return NewServerOf(t, NewSnapshots(false)) }

// NewSnapshots returns a cache for all nodes alike. With ads, it is silent until a request names all that it has of a type.
func NewSnapshots(ads bool) cache.SnapshotCache { return cache.NewSnapshotCache(ads, oneGroup{}, nil) }

// NewServerOf starts a server of any cache.
func NewServerOf(t testing.TB, resources cache.Cache) *Server {
	s := &Server{t: t, cache: resources}
	opened := func(context.Context, int64, string) error { s.countStream(1); return nil }
	closed := func(int64, *corev3.Node) { s.countStream(-1) }
	s.xds = server.NewServer(t.Context(), resources, server.CallbackFuncs{
		StreamOpenFunc: opened, StreamClosedFunc: closed, StreamRequestFunc: s.record,
		DeltaStreamOpenFunc: opened, DeltaStreamClosedFunc: closed,
	})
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
	discoveryv3.RegisterAggregatedDiscoveryServiceServer(grpcServer, s.xds)
	clusterv3.RegisterClusterDiscoveryServiceServer(grpcServer, s.xds)
	endpointv3.RegisterEndpointDiscoveryServiceServer(grpcServer, s.xds)
	extensionv3.RegisterExtensionConfigDiscoveryServiceServer(grpcServer, s.xds)
	listenerv3.RegisterListenerDiscoveryServiceServer(grpcServer, s.xds)
	routev3.RegisterRouteDiscoveryServiceServer(grpcServer, s.xds)
	routev3.RegisterScopedRoutesDiscoveryServiceServer(grpcServer, s.xds)
	routev3.RegisterVirtualHostDiscoveryServiceServer(grpcServer, s.xds)
	runtimev3.RegisterRuntimeDiscoveryServiceServer(grpcServer, s.xds)
	secretv3.RegisterSecretDiscoveryServiceServer(grpcServer, s.xds)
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
	s.SetAll(version, resources...)
}

// SetAll replaces the snapshot.
func (s *Server) SetAll(version string, resources ...types.Resource) {
	byType := map[resource.Type][]types.Resource{resource.SecretType: nil, resource.ClusterType: nil, resource.ListenerType: nil}
	for _, r := range resources {
		url := resource.APITypePrefix + string(proto.MessageName(r))
		byType[url] = append(byType[url], r)
	}
	snapshot, err := cache.NewSnapshot(version, byType)
	if err == nil {
		err = s.cache.(cache.SnapshotCache).SetSnapshot(s.t.Context(), "", snapshot)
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
	if !req.IsGRPC() {
		return s.serveREST(req)
	}
	return RoundTrip(address, req, &s.conns)
}

func (s *Server) serveREST(req *message.Request) (*message.Response, error) {
	gateway := server.HTTPGateway{Server: s.xds}
	// The status says all that a client would learn of an error.
	body, code, _ := gateway.ServeHTTP(httptest.NewRequestWithContext(req.Context(), req.Method, req.Path, message.BodyReader(req.Body)))
	resp := message.NewResponse(code)
	resp.Body = message.BytesBody(body)
	return resp, nil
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
