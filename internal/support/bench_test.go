package support_test

import (
	"fmt"
	"testing"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/support"
)

func largeTables() []support.Table {
	return append(support.CoreTables(),
		support.Honour(&routev3.RouteConfiguration{}, "virtual_hosts"),
		support.Honour(&routev3.VirtualHost{}, "name", "domains", "routes"),
		support.Honour(&routev3.Route{}, "name", "match", "route").Harmless("there is no tracing", "decorator"),
		support.Honour(&routev3.RouteMatch{}, "prefix"),
		support.Honour(&routev3.RouteAction{}, "cluster", "timeout"),
		support.Honour(&clusterv3.Cluster{}, "name", "type", "connect_timeout", "eds_cluster_config", "transport_socket"),
		support.Honour(&clusterv3.Cluster_EdsClusterConfig{}, "eds_config"),
		support.Honour(&corev3.ConfigSource{}, "ads"),
		support.Honour(&corev3.AggregatedConfigSource{}),
		support.Honour(&corev3.TransportSocket{}, "name", "typed_config"),
		support.Honour(&tlsv3.UpstreamTlsContext{}, "sni"),
	)
}

func manyRoutes(t testing.TB, n int) *routev3.RouteConfiguration {
	host := &routev3.VirtualHost{Name: "all", Domains: []string{"*"}}
	for i := range n {
		host.Routes = append(host.Routes, compiletest.Parse(t, &routev3.Route{}, fmt.Sprintf(
			`name: "r%d" match {prefix: "/%[1]d"} route {cluster: "c%[1]d" timeout {seconds: 1}} decorator {operation: "o"}`, i)))
	}
	return &routev3.RouteConfiguration{VirtualHosts: []*routev3.VirtualHost{host}}
}

func benchmarkCheck(b *testing.B, messages ...proto.Message) {
	checker := newChecker(b, largeTables()...)
	b.ReportAllocs()
	for b.Loop() {
		for _, msg := range messages {
			resource := compile.NewResource(compile.Env{}, "")
			if checker.Check(resource.Scope(), msg); len(resource.Problems()) > 0 {
				b.Fatal(resource.Problems()[0])
			}
		}
	}
}

func BenchmarkCheckRoutes(b *testing.B) { benchmarkCheck(b, manyRoutes(b, 50_000)) }

func BenchmarkCheckClusters(b *testing.B) {
	var clusters []proto.Message
	for i := range 10_000 {
		clusters = append(clusters, compiletest.Parse(b, &clusterv3.Cluster{}, fmt.Sprintf(
			`name: "c%d" type: EDS connect_timeout {seconds: 1} eds_cluster_config {eds_config {ads {}}} transport_socket {name: "tls"
			typed_config {[type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext] {sni: "c%[1]d"}}}`, i)))
	}
	benchmarkCheck(b, clusters...)
}
