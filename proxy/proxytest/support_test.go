package proxytest_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/types"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"github.com/envoyproxy/go-control-plane/pkg/server/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/document"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// exampleTest is a testing.TB for examples, and for tests of how a test is failed.
// It has only the methods that proxytest may call.
type exampleTest struct {
	testing.TB
	cleanups []func()
	log      strings.Builder
}

type failure string

func newExampleTest() *exampleTest { return &exampleTest{} }

func (*exampleTest) Helper()                           {}
func (*exampleTest) Fatal(args ...any)                 { panic(failure(fmt.Sprint(args...))) }
func (*exampleTest) Fatalf(format string, args ...any) { panic(failure(fmt.Sprintf(format, args...))) }
func (e *exampleTest) Cleanup(f func())                { e.cleanups = append(e.cleanups, f) }
func (e *exampleTest) Output() io.Writer               { return &e.log }

func (e *exampleTest) end() {
	for _, cleanup := range slices.Backward(e.cleanups) {
		cleanup()
	}
}

// failureOf runs test to its end, and returns the message that failed it, if any.
func failureOf(test func(testing.TB)) (message failure) {
	t := newExampleTest()
	defer t.end()
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case failure:
			message = cause
		default:
			panic(cause)
		}
	}()
	test(t)
	return ""
}

// controlPlane gives every node the same snapshot, over ADS.
type controlPlane struct {
	port      int
	snapshots cache.SnapshotCache
}

type everyNode struct{}

func (everyNode) ID(*corev3.Node) string { return "" }

func startControlPlane(t *testing.T) *controlPlane {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	c := &controlPlane{socket.Addr().(*net.TCPAddr).Port, cache.NewSnapshotCache(false, everyNode{}, nil)}
	plane := grpc.NewServer()
	discoveryv3.RegisterAggregatedDiscoveryServiceServer(plane, server.NewServer(t.Context(), c.snapshots, nil))
	go func() { _ = plane.Serve(socket) }()
	t.Cleanup(plane.Stop)
	return c
}

func (c *controlPlane) set(t *testing.T, version string, resourcesYAML ...string) {
	t.Helper()
	byType := make(map[string][]types.Resource)
	for _, text := range resourcesYAML {
		var packed anypb.Any
		if doc, err := document.Decode("resource.yaml", []byte(text), &packed); err != nil {
			t.Fatal(err)
		} else if err := doc.Err(); err != nil {
			t.Fatal(err)
		}
		message, err := packed.UnmarshalNew()
		if err != nil {
			t.Fatal(err)
		}
		byType[packed.GetTypeUrl()] = append(byType[packed.GetTypeUrl()], message)
	}
	snapshot, err := cache.NewSnapshot(version, byType)
	if err == nil {
		err = c.snapshots.SetSnapshot(context.Background(), "", snapshot)
	}
	if err != nil {
		t.Fatal(err)
	}
}

// bootstrap ends inside static_resources. The protocol is GRPC or DELTA_GRPC.
func (c *controlPlane) bootstrap(protocol string) string {
	return fmt.Sprintf(`
node: {id: test, cluster: test}
dynamic_resources:
  ads_config: {api_type: %s, grpc_services: [{envoy_grpc: {cluster_name: xds}}]}
  cds_config: {ads: {}, initial_fetch_timeout: 0s}
  lds_config: {ads: {}, initial_fetch_timeout: 0s}
static_resources:
  clusters: [{name: xds, http2_protocol_options: {}, %s}]
`, protocol, assignment("xds", c.port))
}

func assignment(cluster string, port int) string {
	return fmt.Sprintf(`load_assignment: {cluster_name: %s, endpoints: [{lb_endpoints: [{endpoint: {address:
    {socket_address: {address: 127.0.0.1, port_value: %d}}}}]}]}`, cluster, port)
}

func clusterResource(name string, port int) string {
	return fmt.Sprintf(`{"@type": type.googleapis.com/envoy.config.cluster.v3.Cluster, name: %s, %s}`, name, assignment(name, port))
}

// listenerFields is a listener named "in", which asks for port 80. It takes the connection manager's routing fields.
func listenerFields(routing string) string {
	return `name: in, address: {socket_address: {address: 127.0.0.2, port_value: 80}},
  filter_chains: [{filters: [{name: http, typed_config: {
    "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager,
    stat_prefix: in, ` + routing + `,
    http_filters: [{name: router, typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}}]}}]}]`
}

func listenerResource(routing string) string {
	return `{"@type": type.googleapis.com/envoy.config.listener.v3.Listener, ` + listenerFields(routing) + "}"
}

func oneRoute(route string) string {
	return `route_config: {virtual_hosts: [{name: all, domains: ["*"], routes: [` + route + `]}]}`
}

func saying(text string) string {
	return oneRoute(`{match: {prefix: /}, direct_response: {status: 200, body: {inline_string: ` + text + `}}}`)
}

func wantBody(t *testing.T, url, want string) {
	t.Helper()
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: time.Minute}
	resp, err := client.Get(url)
	if err != nil {
		t.Error(err)
		return
	}
	defer resp.Body.Close()
	if body, err := io.ReadAll(resp.Body); err != nil || string(body) != want {
		t.Errorf("GET %s = %q, %v, want %q", url, body, err, want)
	}
}

func wantContains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}
