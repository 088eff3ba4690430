package cluster

import (
	"net"
	"testing"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/socket/sockopt"
)

func aggregateOf(name string) string {
	return `cluster_type { name: "a" typed_config { [type.googleapis.com/envoy.extensions.clusters.aggregate.v3.ClusterConfig] { clusters: "` + name + `" } } } `
}

func TestRefusals(t *testing.T) {
	checker := newChecker(t)
	named := endpointAt(socketAddress("up.example.test", 80))
	tests := []struct{ config, want string }{
		{"type: EDS", "type: "},
		{"lb_policy: MAGLEV maglev_lb_config { table_size { value: 65536 } }", "not a prime number"},
		{"lb_policy: RING_HASH ring_hash_lb_config { maximum_ring_size { value: 10 } }", "less than minimum_ring_size"},
		{`lb_subset_config { subset_selectors { keys: "a" fallback_policy: KEYS_SUBSET fallback_keys_subset: "a" } }`, "and not all"},
		{`lb_subset_config { subset_selectors { keys: "a" } locality_weight_aware: true }`, "does not use locality weights"},
		{"lb_subset_config {} load_balancing_policy {}", "list the subset policy"},
		{aggregateOf("up"), "the cluster lists itself"},
		{aggregateOf("a") + withTLS(""), "transport_socket: each of the listed clusters"},
		{"eds_cluster_config {}", "only to an EDS cluster"},
		{"health_checks {}", "health_checks[0]"},
		{`load_assignment { policy { drop_overloads { category: "c" drop_percentage { numerator: 101 } } } }`, "more than all"},
		{"common_lb_config { locality_weighted_lb_config {} } load_balancing_policy {}", "do not apply beside load_balancing_policy"},
		{"lb_policy: LOAD_BALANCING_POLICY_CONFIG", "no policy is given"},
		{"load_balancing_policy { policies {} }", "no supported policy"},
		{"lb_policy: LEAST_REQUEST least_request_lb_config { active_request_bias { default_value: -1 } }", "not a usable bias"},
		{originalDstType + "common_lb_config { close_connections_on_host_set_change: true }", "lists no endpoints that could change"},
		{`round_robin_lb_config { slow_start_config {} } cluster_type { typed_config {
			[type.googleapis.com/envoy.extensions.clusters.dynamic_forward_proxy.v3.ClusterConfig] { sub_clusters_config {} } } }`, "do not start slowly"},
		{"type: ORIGINAL_DST", "has nothing to balance"},
		{"lb_policy: CLUSTER_PROVIDED", "proxy cluster chooses its own endpoint"},
		{"original_dst_lb_config {}", "applies only to an ORIGINAL_DST cluster"},
		{originalDstType + named, "load_assignment: an ORIGINAL_DST cluster has only"},
		{originalDstType + tcpChecks("seconds: 1"), "health_checks: an ORIGINAL_DST cluster has only"},
		{`transport_socket_matches { name: "m" }`, "no transport socket is given"},
		{"upstream_bind_config { socket_options { int_value: 1 state: STATE_LISTENING } }", "write STATE_PREBIND"},
		{"upstream_bind_config { socket_options { int_value: 4294967296 } }", "does not fit in 32 bits"},
		{withHBONE(""), "peer_identities: no identity is listed"},
		{withHBONE(""), "certificate: HBONE is mutual TLS"},
		{withHBONE(""), "ca_bundle: HBONE is mutual TLS"},
		{withHBONE(`peer_identities: "api"`), `"api" is not a SPIFFE ID`},
		{withHBONE(`peer_address: "peer.example.test"`), "is not a host and a port"},
		{withHBONE(`authority: "a b:80"`), "authority: "},
		{withHBONE("peer_port: 70000"), "70000 is not a port"},
		{withHBONE(`sni: "peer:443"`), "is not a server name"},
		{withHBONE("pool { stream_window: 1 }"), "stream_window: HTTP/2 does not allow 1"},
		{withHBONE(withHBONE("")), "sendling.hbone.v1.Upstream is not supported here"},
		{withHBONE("") + endpointAt(`pipe { path: "/s" }`), "behind an HBONE peer or a parent proxy needs an IP address"},
		{"cluster_type {}", "cluster_type.typed_config: no type is given"},
		{named, "is not an IP address"},
		{"load_assignment { endpoints { lb_endpoints {} } }", "no address is given"},
		{`load_assignment { endpoints { lb_endpoints { endpoint { hostname: "a\r\nb" } } } }`, "hostname: "},
		{"type: LOGICAL_DNS", "takes one endpoint, not 0"},
		{"type: STRICT_DNS" + endpointAt(`pipe { path: "/s" }`), "needs a socket_address"},
		{"type: STRICT_DNS" + endpointAt(socketAddress("up.example.test:80", 80)), "is not a host name"},
		{`type: STRICT_DNS dns_resolvers { pipe { path: "/s" } }`, "dns_resolvers[0]: a name server cannot be a pipe"},
		{"type: STRICT_DNS dns_failure_refresh_rate { base_interval { seconds: 2 } max_interval { seconds: 1 } }", "less than base_interval"},
		{`upstream_bind_config { source_address { address: "eth0" } }`, `"eth0" is not an IP address`},
		{"circuit_breakers { per_host_thresholds { max_retries {} } }", "per_host_thresholds[0].max_retries: "},
		{"http_protocol_options {} http2_protocol_options {}", "both HTTP/1 and HTTP/2"},
		{`typed_extension_protocol_options { key: "other" value {} }`, `["other"]: these options are not supported`},
		{withHTTP("auto_config {}"), "needs TLS"},
		{withHTTP("explicit_http_config { http3_protocol_options {} }"), "HTTP/3 needs a QuicUpstreamTransport"},
		{withHTTP("auto_config { http3_protocol_options {} }"), "http3_protocol_options: "},
		{withHTTP(useHTTP1) + "upstream_http_protocol_options { auto_san_validation: true }", "has no effect beside"},
		{withHTTP(useHTTP1+"common_http_protocol_options { max_requests_per_connection { value: 1 } }") + "max_requests_per_connection { value: 1 }", "also set"},
		{"common_http_protocol_options { headers_with_underscores_action: DROP_HEADER }", "only to clients' requests"},
	}
	for _, tt := range tests {
		t.Run(tt.want, func(t *testing.T) {
			r := newRig(t).compile(tt.config)
			checker.Check(r.ctx.Scope, compiletest.Parse(t, &clusterv3.Cluster{}, `name: "up" `+tt.config))
			compiletest.WantProblem(t, r.resource, tt.want)
		})
	}
}

func TestNames(t *testing.T) {
	r := start(t, `alt_stat_name: "other"`+endpointAt(socketAddress("127.0.0.1", 1)))
	root := r.store.Root()
	if root.Gauge("cluster.other.membership_total").Value() != 1 {
		t.Error("the cluster is not counted under alt_stat_name")
	}
	if _, ok := r.manager.Get("other"); ok {
		t.Error("alt_stat_name finds the cluster")
	}
	r.manager.Require(r.ctx.Scope, "pu")
	compiletest.WantProblem(t, r.resource, `there is no cluster named "pu"; define it under static_resources.clusters, or name one of "up"`)
}

func TestKeepalive(t *testing.T) {
	if sockopt.Keepalive(nil).Enable || sockopt.Keepalive(compiletest.Parse(t, &corev3.TcpKeepalive{}, "keepalive_time {}")).Enable {
		t.Error("keepalive is on without being asked for")
	}
	got := sockopt.Keepalive(compiletest.Parse(t, &corev3.TcpKeepalive{}, "keepalive_time { value: 300 }"))
	if want := (net.KeepAliveConfig{Enable: true, Idle: 300 * time.Second, Interval: -time.Second, Count: -1}); got != want {
		t.Errorf("keepalive = %+v, want %+v", got, want)
	}
}
