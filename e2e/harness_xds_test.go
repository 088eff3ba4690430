package e2e

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	extensionv3 "github.com/envoyproxy/go-control-plane/envoy/service/extension/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/types"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"github.com/envoyproxy/go-control-plane/pkg/server/v3"
	planetest "github.com/envoyproxy/go-control-plane/pkg/test"
	planetestv3 "github.com/envoyproxy/go-control-plane/pkg/test/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/document"
	_ "github.com/sendling/sendling/proxy" // links every type that a resource can name
)

// controlPlane is go-control-plane's server with a snapshot cache. It serves every
// discovery service, over gRPC and REST, and gives all nodes the same snapshot:
//
//	plane := startControlPlane(t)
//	plane.set("1", listener{}.resource(), up.cluster(h1).resource())
//	p := startProxy(t, plane.bootstrap(modeADS).String())
//
// harness_resources_test.go builds the resources and the bootstrap.
type controlPlane struct {
	t       *testing.T
	options controlPlaneOptions
	// address serves gRPC, and restAddress the REST gateway.
	address, restAddress string
	snapshots            cache.SnapshotCache
	stopServers          func()

	mu      sync.Mutex
	token   string
	refused int
	calls   []metadata.MD
	answers []xdsAnswer
}

type controlPlaneOptions struct {
	// loopback listens on TCP ports, and not on Unix sockets.
	loopback bool
	// tls can demand a client certificate: see serverTLS.
	tls *tls.Config
	// grpc is more options for the gRPC server.
	grpc []grpc.ServerOption
}

// xdsAnswer is an ACK, or a NACK if it has a rejection.
type xdsAnswer struct{ typeURL, version, rejection string }

type everyNode struct{}

func (everyNode) ID(*corev3.Node) string { return "" }

// startControlPlane starts one on Unix sockets. It answers nothing until the first set.
func startControlPlane(t *testing.T) *controlPlane {
	return startControlPlaneWith(t, controlPlaneOptions{})
}

func startControlPlaneWith(t *testing.T, options controlPlaneOptions) *controlPlane {
	newAddress := socketPath
	if options.loopback {
		newAddress = reservedAddress
	}
	c := &controlPlane{
		t: t, options: options, address: newAddress(t), restAddress: newAddress(t),
		snapshots: cache.NewSnapshotCache(false, everyNode{}, nil),
	}
	c.start()
	t.Cleanup(c.stop)
	return c
}

func (c *controlPlane) listen(address string) net.Listener {
	if c.options.loopback {
		return listenOnceFree(c.t, address)
	}
	return must(net.Listen("unix", address))(c.t)
}

// start brings a stopped control plane back, at its addresses and with its snapshot.
func (c *controlPlane) start() {
	xds := server.NewServer(context.Background(), c.snapshots, c.callbacks())
	options := append([]grpc.ServerOption{grpc.StreamInterceptor(c.admitStream)}, c.options.grpc...)
	grpcListener, restListener := c.listen(c.address), c.listen(c.restAddress)
	if c.options.tls != nil {
		options = append(options, grpc.Creds(credentials.NewTLS(c.options.tls)))
		restListener = tls.NewListener(restListener, c.options.tls)
	}
	grpcServer := grpc.NewServer(options...)
	planetestv3.RegisterServer(grpcServer, xds)
	extensionv3.RegisterExtensionConfigDiscoveryServiceServer(grpcServer, xds)
	restServer := &http.Server{
		Handler:  c.admitFetch(&planetest.HTTPGateway{Gateway: server.HTTPGateway{Server: xds}}),
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelInfo),
	}
	var serving sync.WaitGroup
	serving.Go(func() { _ = grpcServer.Serve(grpcListener) })
	serving.Go(func() { _ = restServer.Serve(restListener) })
	c.stopServers = func() {
		grpcServer.Stop()
		_ = restServer.Close()
		serving.Wait()
	}
}

// stop cuts every connection, and refuses new ones.
func (c *controlPlane) stop() { c.stopServers() }

func (c *controlPlane) restart() {
	c.stop()
	c.start()
}

// set replaces the snapshot. Each resource is a mapping with an "@type", as xdsResource makes.
// The types go out in any order, so send a new cluster a version before a listener that names it.
func (c *controlPlane) set(version string, resourcesYAML ...string) {
	c.t.Helper()
	var messages []proto.Message
	for _, text := range resourcesYAML {
		messages = append(messages, decodeResource(c.t, text))
	}
	c.setMessages(version, messages...)
}

func (c *controlPlane) setMessages(version string, messages ...proto.Message) {
	c.t.Helper()
	byType := make(map[string][]types.Resource)
	for _, typeURL := range []string{ldsType, rdsType, srdsType, vhdsType, cdsType, edsType, sdsType, ecdsType, rtdsType} {
		byType[typeURL] = nil
	}
	for _, message := range messages {
		typeURL := "type.googleapis.com/" + string(proto.MessageName(message))
		byType[typeURL] = append(byType[typeURL], message)
	}
	if err := c.snapshots.SetSnapshot(context.Background(), "", must(cache.NewSnapshot(version, byType))(c.t)); err != nil {
		c.t.Fatal(err)
	}
}

func decodeResource(t *testing.T, text string) proto.Message {
	t.Helper()
	var packed anypb.Any
	if err := must(document.Decode("resource.yaml", []byte(text), &packed))(t).Err(); err != nil {
		t.Fatalf("%v, in:\n%s", err, text)
	}
	return must(packed.UnmarshalNew())(t)
}

// demandToken refuses new streams and fetches that lack "authorization: Bearer " and this token.
func (c *controlPlane) demandToken(token string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.token = token
}

func (c *controlPlane) admit(headers metadata.MD) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.token != "" && !slices.Equal(headers.Get("authorization"), []string{"Bearer " + c.token}) {
		c.refused++
		return false
	}
	c.calls = append(c.calls, headers)
	return true
}

func (c *controlPlane) admitStream(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if headers, _ := metadata.FromIncomingContext(stream.Context()); !c.admit(headers) {
		return status.Error(codes.Unauthenticated, "the token is not accepted")
	}
	return handler(service, stream)
}

func (c *controlPlane) admitFetch(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		headers := metadata.MD{}
		for name, values := range r.Header {
			headers.Set(name, values...)
		}
		if !c.admit(headers) {
			http.Error(w, "the token is not accepted", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	}
}

// refusals counts the streams and fetches that lacked the token.
func (c *controlPlane) refusals() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.refused
}

// admitted returns the headers of every stream and fetch that was let in.
func (c *controlPlane) admitted() []metadata.MD {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.calls)
}

// callbacks match each request with the response that it answers.
func (c *controlPlane) callbacks() server.Callbacks {
	// A fetch has no stream or nonce: it answers the latest response of its type.
	type response struct {
		delta          bool
		stream         int64
		typeURL, nonce string
	}
	versions := make(map[response]string)
	sent := func(r response, version string) {
		c.mu.Lock()
		defer c.mu.Unlock()
		versions[r] = version
	}
	answered := func(r response, rejection string) (version string) {
		c.mu.Lock()
		defer c.mu.Unlock()
		version, known := versions[r]
		if answer := (xdsAnswer{r.typeURL, version, rejection}); known && !slices.Contains(c.answers, answer) {
			c.answers = append(c.answers, answer)
		}
		return version
	}
	return server.CallbackFuncs{
		StreamResponseFunc: func(_ context.Context, id int64, _ *discoveryv3.DiscoveryRequest, resp *discoveryv3.DiscoveryResponse) {
			sent(response{false, id, resp.GetTypeUrl(), resp.GetNonce()}, resp.GetVersionInfo())
		},
		StreamRequestFunc: func(id int64, req *discoveryv3.DiscoveryRequest) error {
			version := answered(response{false, id, req.GetTypeUrl(), req.GetResponseNonce()}, req.GetErrorDetail().GetMessage())
			if req.GetErrorDetail() != nil {
				// Or the cache would send the rejected version again at once, for ever.
				req.VersionInfo = version
			}
			return nil
		},
		StreamDeltaResponseFunc: func(id int64, _ *discoveryv3.DeltaDiscoveryRequest, resp *discoveryv3.DeltaDiscoveryResponse) {
			sent(response{true, id, resp.GetTypeUrl(), resp.GetNonce()}, resp.GetSystemVersionInfo())
		},
		StreamDeltaRequestFunc: func(id int64, req *discoveryv3.DeltaDiscoveryRequest) error {
			answered(response{true, id, req.GetTypeUrl(), req.GetResponseNonce()}, req.GetErrorDetail().GetMessage())
			return nil
		},
		FetchResponseFunc: func(_ *discoveryv3.DiscoveryRequest, resp *discoveryv3.DiscoveryResponse) {
			sent(response{typeURL: resp.GetTypeUrl()}, resp.GetVersionInfo())
		},
		FetchRequestFunc: func(_ context.Context, req *discoveryv3.DiscoveryRequest) error {
			answered(response{typeURL: req.GetTypeUrl()}, req.GetErrorDetail().GetMessage())
			return nil
		},
	}
}

// waitAnswer waits for an ACK or a NACK. In the delta modes, a type in which a version
// changed nothing is not sent, and so never answered.
func (c *controlPlane) waitAnswer(typeURL, version string) (found xdsAnswer) {
	c.t.Helper()
	eventually(c.t, "the proxy has answered version "+version+" of "+typeURL, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, found = range slices.Backward(c.answers) {
			if found.typeURL == typeURL && found.version == version {
				return true
			}
		}
		return false
	})
	return found
}

// waitAck fails the test on a NACK. What was accepted may still be warming.
func (c *controlPlane) waitAck(typeURL, version string) {
	c.t.Helper()
	if answer := c.waitAnswer(typeURL, version); answer.rejection != "" {
		c.t.Fatalf("version %s of %s was rejected: %s", version, typeURL, answer.rejection)
	}
}

// waitNack returns the NACK's message, and fails the test on an ACK.
func (c *controlPlane) waitNack(typeURL, version string) string {
	c.t.Helper()
	answer := c.waitAnswer(typeURL, version)
	if answer.rejection == "" {
		c.t.Fatalf("version %s of %s was accepted", version, typeURL)
	}
	wantNoSecret(c.t, "the NACK", answer.rejection)
	return answer.rejection
}

// rejections returns the message of every NACK so far, one on each line.
func (c *controlPlane) rejections() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	var messages []string
	for _, answer := range c.answers {
		if answer.rejection != "" {
			messages = append(messages, answer.rejection)
		}
	}
	return strings.Join(messages, "\n")
}
