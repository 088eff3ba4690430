package listener

import (
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"

	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&listenerv3.Listener{},
			"name", "address", "additional_addresses", "stat_prefix", "filter_chains", "default_filter_chain",
			"per_connection_buffer_limit_bytes", "drain_type", "traffic_direction").
			Harmless("one socket feeds every core, with the system's largest backlog",
				"reuse_port", "enable_reuse_port", "connection_balance_config", "tcp_backlog_size",
				"max_connections_to_accept_per_socket_event", "tcp_fast_open_queue_length").
			Harmless("there is no overload manager to be exempt from", "ignore_global_conn_limit", "bypass_overload_manager").
			Harmless("nothing reads it", "metadata").
			Harmless("there are no listener filters to wait for", "listener_filters_timeout", "continue_on_listener_filters_timeout").
			Harmless("only a connection manager's or a TCP proxy's access log is written", "access_log").
			Harmless("every statistic is kept", "stats_matcher"),
		support.Honour(&listenerv3.AdditionalAddress{}, "address"),
		support.Honour(&listenerv3.FilterChain{},
			"name", "filters", "filter_chain_match", "transport_socket", "transport_socket_connect_timeout").
			Harmless("nothing reads it", "metadata"),
		support.Honour(&listenerv3.FilterChainMatch{},
			"destination_port", "prefix_ranges", "direct_source_prefix_ranges", "source_type", "source_prefix_ranges", "source_ports").
			Refused("tell the chains apart by address or port, since there is no TLS inspector",
				"server_names", "transport_protocol", "application_protocols"),
	}
}
