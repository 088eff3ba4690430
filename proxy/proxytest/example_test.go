package proxytest_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/types"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"github.com/envoyproxy/go-control-plane/pkg/server/v3"
	sample "github.com/envoyproxy/go-control-plane/pkg/test/resource/v3"
	"google.golang.org/grpc"

	"github.com/sendling/sendling/proxy/proxytest"
)

// A static bootstrap. Its listener asks for port 80, and gets a free one.
func Example() {
	t := newExampleTest() // stands for a test's *testing.T
	defer t.end()

	p := proxytest.Start(t, `
static_resources:
  listeners:
  - name: ingress
    address: {socket_address: {address: 127.0.0.1, port_value: 80}}
    filter_chains:
    - filters:
      - name: http
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: ingress
          route_config:
            virtual_hosts:
            - name: all
              domains: ["*"]
              routes: [{match: {prefix: /}, direct_response: {status: 200, body: {inline_string: hello}}}]
          http_filters:
          - name: router
            typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}
`)
	p.WaitReady()

	resp, err := http.Get(p.URL("ingress"))
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	fmt.Println(string(body), p.Stat("http.ingress.downstream_rq_total"))
	// Output: hello 1
}

// Testing a control plane: one version that serves, and one that is rejected.
func Example_controlPlane() {
	t := newExampleTest() // stands for a test's *testing.T
	defer t.end()

	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello") }))
	defer backend.Close()

	// The control plane under test. Here it is go-control-plane's own server.
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	snapshots, plane := cache.NewSnapshotCache(true, cache.IDHash{}, nil), grpc.NewServer()
	discoveryv3.RegisterAggregatedDiscoveryServiceServer(plane, server.NewServer(context.Background(), snapshots, nil))
	go func() { _ = plane.Serve(socket) }()
	defer plane.Stop()
	push := func(version string, port uint32) {
		snapshot, _ := cache.NewSnapshot(version, map[resource.Type][]types.Resource{
			resource.ListenerType: {sample.MakeTCPListener("ingress", port, "backend")},
			resource.ClusterType:  {sample.MakeCluster(sample.Ads, "backend")},
			resource.EndpointType: {sample.MakeEndpoint("backend", uint32(backend.Listener.Addr().(*net.TCPAddr).Port))},
		})
		if err := snapshots.SetSnapshot(context.Background(), "node-1", snapshot); err != nil {
			t.Fatal(err)
		}
	}

	p := proxytest.Start(t, fmt.Sprintf(`
node: {id: node-1, cluster: example}
dynamic_resources:
  ads_config: {api_type: GRPC, grpc_services: [{envoy_grpc: {cluster_name: xds}}]}
  cds_config: {ads: {}}
  lds_config: {ads: {}}
static_resources:
  clusters:
  - name: xds
    http2_protocol_options: {}
    load_assignment:
      cluster_name: xds
      endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: %d}}}}]}]
`, socket.Addr().(*net.TCPAddr).Port))

	push("1", 9000)
	if err := p.WaitForVersion(resource.ListenerType, "1"); err != nil {
		t.Fatal(err)
	}

	push("2", 70000) // there is no such port
	fmt.Println("rejected:", p.WaitForVersion(resource.ListenerType, "2") != nil)

	// Version 1 still serves.
	resp, err := http.Get(p.URL("ingress"))
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	fmt.Println(string(body))
	// Output:
	// rejected: true
	// hello
}
