package proxytest_test

import (
	"log/slog"
	"testing"

	"github.com/sendling/sendling/proxy"
	"github.com/sendling/sendling/proxy/proxytest"
)

const oneRoute = `
static_resources:
  listeners:
  - name: in
    address: {socket_address: {address: 127.0.0.1, port_value: 0}}
    filter_chains:
    - filters:
      - name: http
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: in
          route_config:
            virtual_hosts: [{name: all, domains: ["*"], routes: [{match: {prefix: /}, route: {cluster: backend}}]}]
          http_filters:
          - {name: router, typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}}
  clusters:
  - name: backend
    load_assignment:
      cluster_name: backend
      endpoints: [lb_endpoints: [endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9}}}]]
`

// BenchmarkStartToReady keeps its proxies until it ends, so give it a count: -benchtime 200x.
func BenchmarkStartToReady(b *testing.B) {
	b.ReportAllocs()
	for b.Loop() {
		proxytest.Start(b, oneRoute, proxy.WithLogger(slog.New(slog.DiscardHandler))).WaitReady()
	}
}
