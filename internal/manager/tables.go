package manager

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&hcmv3.HttpConnectionManager{},
			"stat_prefix", "append_local_overload", "route_config", "rds", "scoped_routes", "http_filters", "upgrade_configs", "access_log",
			"common_http_protocol_options", "http_protocol_options", "http2_protocol_options", "max_request_headers_kb",
			"stream_idle_timeout", "request_timeout", "request_headers_timeout", "drain_timeout", "delayed_close_timeout",
			"use_remote_address", "xff_num_trusted_hops", "skip_xff_append", "internal_address_config",
			"append_x_forwarded_port", "scheme_header_transformation", "via", "add_user_agent",
			"generate_request_id", "preserve_external_request_id", "always_set_request_id_in_response",
			"forward_client_cert_details", "set_current_client_cert_details", "proxy_100_continue",
			"normalize_path", "merge_slashes", "path_with_escaped_slashes_action",
			"strip_matching_host_port", "strip_any_host_port", "strip_trailing_host_dot",
			"server_name", "server_header_transformation").
			Only("codec_type", "AUTO", "HTTP1", "HTTP2").
			Harmless("no traces are exported; trace headers pass through", "tracing").
			Harmless("a request is logged once, when it ends",
				"access_log_options", "access_log_flush_interval", "flush_access_log_on_new_request").
			Harmless("an invalid message always ends its HTTP/2 stream or its HTTP/1 connection", "stream_error_on_invalid_http_message").
			Harmless("a client that does not read is bounded by the stream idle timeout", "stream_flush_timeout").
			Harmless("a draining HTTP/1 connection closes once it has no request under way", "http1_safe_max_connection_duration"),
		support.Honour(&hcmv3.HttpConnectionManager_InternalAddressConfig{}, "unix_sockets", "cidr_ranges"),
		support.Honour(&hcmv3.HttpConnectionManager_SetCurrentClientCertDetails{}, "subject", "cert", "chain", "dns", "uri"),
		support.Honour(&hcmv3.HttpConnectionManager_UpgradeConfig{}, "upgrade_type", "filters", "enabled"),
		support.Honour(&corev3.SchemeHeaderTransformation{}, "scheme_to_overwrite"),
	}
}
