package cluster

import (
	"slices"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	aggregatev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/clusters/aggregate/v3"
	compositev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/clusters/composite/v3"
	dynamicv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/clusters/dynamic_forward_proxy/v3"
	originaldstv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/clusters/original_dst/v3"
	providedv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/cluster_provided/v3"
	socketv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/common_inputs/transport_socket/v3"
	http11v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/http_11_proxy/v3"
	internalv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/internal_upstream/v3"
	proxyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/proxy_protocol/v3"
	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/upstreams/http/v3"

	hbonev1 "github.com/sendling/sendling/api/hbone/v1"
	parentv1 "github.com/sendling/sendling/api/parent/v1"
	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/cluster/breaker"
	"github.com/sendling/sendling/internal/cluster/dns"
	"github.com/sendling/sendling/internal/cluster/health"
	"github.com/sendling/sendling/internal/cluster/orca"
	"github.com/sendling/sendling/internal/cluster/outlier"
	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package and those below it handle.
func Tables() []support.Table {
	return slices.Concat(clusterTables(), endpointTables(), httpTables(), socketTables(),
		balancer.Tables(), breaker.Tables(), dns.Tables(), health.Tables(), orca.Tables(), outlier.Tables())
}

func clusterTables() []support.Table {
	return []support.Table{
		support.Honour(&bootstrapv3.ClusterManager{}, "local_cluster_name", "upstream_bind_config", "outlier_detection").
			BestEffort("load_stats_config").
			Harmless("a cluster exists once, not once for each thread", "enable_deferred_cluster_creation"),
		support.Honour(&bootstrapv3.ClusterManager_OutlierDetection{}, "event_log_path").
			Harmless("events go to a file and to the proxy's own log", "event_service"),
		support.Honour(&clusterv3.Cluster{},
			"name", "alt_stat_name", "cluster_type", "load_assignment", "eds_cluster_config", "circuit_breakers",
			"health_checks", "outlier_detection", "ignore_health_on_host_removal", "close_connections_on_host_health_failure",
			"connect_timeout", "transport_socket", "transport_socket_matches", "upstream_connection_options", "upstream_bind_config",
			"metadata", "filters", "cleanup_interval", "original_dst_lb_config",
			"load_balancing_policy", "common_lb_config", "round_robin_lb_config", "least_request_lb_config",
			"lb_policy", "ring_hash_lb_config", "maglev_lb_config", "lb_subset_config",
			"preconnect_policy", "lrs_report_endpoint_metrics", "transport_socket_matcher",
			"typed_extension_protocol_options", "common_http_protocol_options", "upstream_http_protocol_options",
			"http_protocol_options", "http2_protocol_options", "protocol_selection", "max_requests_per_connection",
			"dns_lookup_family", "dns_refresh_rate", "dns_failure_refresh_rate", "dns_jitter", "respect_dns_ttl",
			"typed_dns_resolver_config", "dns_resolution_config", "dns_resolvers", "use_tcp_for_dns_lookups", "wait_for_warm_on_init").
			Only("type", "STATIC", "STRICT_DNS", "LOGICAL_DNS", "EDS", "ORIGINAL_DST").
			Harmless("bodies are pulled, so a connection holds only a small buffer", "per_connection_buffer_limit_bytes").
			Harmless("load is reported to the cluster manager's load_stats_config", "lrs_server").
			Harmless("these statistics are not kept", "track_cluster_stats", "track_timeout_budgets"),
		support.Honour(&clusterv3.Filter{}, "name", "typed_config"),
		support.Honour(&clusterv3.Cluster_PreconnectPolicy{}, "per_upstream_preconnect_ratio").
			Harmless("only an endpoint that has requests is connected to ahead of need", "predictive_preconnect_ratio", "preconnect_enabled_metadata"),
		support.Honour(&clusterv3.Cluster_OriginalDstLbConfig{}, "use_http_header", "http_header_name", "upstream_port_override", "metadata_key"),
		support.Honour(&dynamicv3.ClusterConfig{}, "dns_cache_config", "sub_clusters_config", "allow_insecure_cluster_options").
			Harmless("each host has connections of its own", "allow_coalesced_connections"),
		support.Honour(&dynamicv3.SubClustersConfig{}, "lb_policy", "max_sub_clusters", "sub_cluster_ttl", "preresolve_clusters", "dns_cluster_config"),
		support.Honour(&originaldstv3.OriginalDstCluster{}, "use_http_header", "http_header_name", "upstream_port_override", "metadata_key"),
		support.Honour(&aggregatev3.ClusterConfig{}, "clusters"),
		support.Honour(&compositev3.ClusterConfig{}, "clusters"),
		support.Honour(&compositev3.ClusterConfig_ClusterEntry{}, "name"),
		support.Honour(&providedv3.ClusterProvided{}),
		support.Honour(&clusterv3.Cluster_EdsClusterConfig{}, "eds_config", "service_name"),
		support.Honour(&clusterv3.UpstreamConnectionOptions{}, "tcp_keepalive").
			Harmless("logs do not show interface names", "set_local_interface_name_on_upstream_connections"),
		support.Honour(&corev3.TcpKeepalive{}, "keepalive_probes", "keepalive_time", "keepalive_interval"),
		support.Honour(&corev3.BindConfig{}, "source_address", "socket_options", "freebind", "extra_source_addresses", "additional_source_addresses"),
		support.Honour(&corev3.ExtraSourceAddress{}, "address", "socket_options"),
	}
}

func endpointTables() []support.Table {
	return []support.Table{
		support.Honour(&endpointv3.ClusterLoadAssignment{}, "cluster_name", "endpoints", "policy"),
		support.Honour(&endpointv3.ClusterLoadAssignment_Policy{}, "overprovisioning_factor", "weighted_priority_health", "endpoint_stale_after", "drop_overloads"),
		support.Honour(&endpointv3.ClusterLoadAssignment_Policy_DropOverload{}, "category", "drop_percentage"),
		support.Honour(&endpointv3.LocalityLbEndpoints{}, "lb_endpoints", "priority", "locality", "load_balancing_weight", "metadata").
			Harmless("it bears on no choice, in Envoy either", "proximity"),
		support.Honour(&endpointv3.LbEndpoint{}, "endpoint", "health_status", "load_balancing_weight", "metadata"),
		support.Honour(&endpointv3.Endpoint_AdditionalAddress{}, "address"),
		support.Honour(&endpointv3.Endpoint{}, "address", "additional_addresses", "hostname", "health_check_config").
			Harmless("endpoints are shown by their addresses", "observability_name"),
	}
}

func socketTables() []support.Table {
	return []support.Table{
		support.Honour(&clusterv3.Cluster_TransportSocketMatch{}, "name", "match", "transport_socket"),
		support.Honour(&socketv3.TransportSocketNameAction{}, "name"),
		support.Honour(&hbonev1.Upstream{}, "certificate", "ca_bundle", "peer_identities", "bearer_token",
			"peer_address", "peer_port", "sni", "authority", "use_hostname", "transport_socket", "pool"),
		support.Honour(&hbonev1.Pool{}, "max_tunnels_per_connection", "idle_timeout", "stream_window", "connection_window",
			"ping_interval", "ping_timeout"),
		support.Honour(&proxyv3.ProxyProtocolUpstreamTransport{}, "config", "transport_socket").
			Harmless("a connection is shared only by requests whose whole header is the same", "tlv_as_pool_key"),
		support.Honour(&parentv1.Proxy{}, "address", "user", "password", "transport_socket"),
		support.Honour(&http11v3.Http11ProxyUpstreamTransport{}, "transport_socket", "default_proxy_address"),
		support.Honour(&internalv3.InternalUpstreamTransport{}, "passthrough_metadata", "transport_socket"),
		support.Honour(&internalv3.InternalUpstreamTransport_MetadataValueSource{}, "kind", "name"),
	}
}

func httpTables() []support.Table {
	versions := []string{"http_protocol_options", "http2_protocol_options"}
	return []support.Table{
		support.Honour(&httpv3.HttpProtocolOptions{}, "common_http_protocol_options", "upstream_http_protocol_options",
			"explicit_http_config", "use_downstream_protocol_config", "auto_config", "http_filters", "hash_policy"),
		support.Honour(&httpv3.HttpProtocolOptions_ExplicitHttpConfig{}, append(versions, "http3_protocol_options")...),
		support.Honour(&httpv3.HttpProtocolOptions_UseDownstreamHttpConfig{}, append(versions, "http3_protocol_options")...),
		support.Honour(&httpv3.HttpProtocolOptions_AutoHttpConfig{}, versions...).
			Refused("remove it, or use explicit_http_config: HTTP/3 is not discovered through alt-svc",
				"http3_protocol_options", "alternate_protocols_cache_options"),
		support.Honour(&corev3.UpstreamHttpProtocolOptions{}, "auto_sni", "auto_san_validation", "override_auto_sni_header"),
	}
}
