package listener

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"

	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&listenerv3.Listener{},
			"name", "address", "additional_addresses", "stat_prefix", "filter_chains", "default_filter_chain",
			"per_connection_buffer_limit_bytes", "drain_type", "traffic_direction", "internal_listener",
			"listener_filters", "listener_filters_timeout", "continue_on_listener_filters_timeout",
			"use_original_dst", "bind_to_port", "transparent", "freebind", "socket_options", "udp_listener_config",
			"ignore_global_conn_limit", "bypass_overload_manager", "filter_chain_matcher", "access_log", "tcp_keepalive", "enable_mptcp", "deprecated_v1").
			Harmless("one socket feeds every core, with the system's largest backlog",
				"reuse_port", "enable_reuse_port", "connection_balance_config", "tcp_backlog_size",
				"max_connections_to_accept_per_socket_event", "tcp_fast_open_queue_length").
			Harmless("nothing reads it", "metadata").
			Harmless("every statistic is kept", "stats_matcher"),
		support.Honour(&listenerv3.UdpListenerConfig{}, "downstream_socket_config", "quic_options").
			Harmless("it tunes how Envoy sends", "udp_packet_packet_writer_config"),
		support.Honour(&corev3.UdpSocketConfig{}, "max_rx_datagram_size").Harmless("it tunes how Envoy receives", "prefer_gro"),
		quicTable(),
		support.Honour(&listenerv3.AdditionalAddress{}, "address", "socket_options", "tcp_keepalive"),
		support.Honour(&listenerv3.Listener_DeprecatedV1{}, "bind_to_port"),
		support.Honour(&listenerv3.Listener_InternalListenerConfig{}),
		support.Honour(&corev3.SocketOptionsOverride{}, "socket_options"),
		support.Honour(&listenerv3.ListenerFilter{}, "name", "typed_config", "filter_disabled").
			Refused("write the filter in typed_config: listener filters are not discovered", "config_discovery"),
		support.Honour(&listenerv3.ListenerFilterChainMatchPredicate{}, "or_match", "and_match", "not_match", "any_match", "destination_port_range"),
		support.Honour(&listenerv3.ListenerFilterChainMatchPredicate_MatchSet{}, "rules"),
		support.Honour(&typev3.Int32Range{}, "start", "end"),
		support.Honour(&listenerv3.FilterChain{},
			"name", "filters", "filter_chain_match", "transport_socket", "transport_socket_connect_timeout").
			Refused("add the proxy_protocol listener filter instead", "use_proxy_proto").
			Harmless("nothing reads it", "metadata"),
		support.Honour(&listenerv3.FilterChainMatch{},
			"destination_port", "prefix_ranges", "direct_source_prefix_ranges", "source_type", "source_prefix_ranges", "source_ports",
			"server_names", "transport_protocol", "application_protocols"),
	}
}
