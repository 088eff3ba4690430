package manager

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	earlyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/early_header_mutation/header_mutation/v3"
	customheaderv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/original_ip_detection/custom_header/v3"
	xffv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/original_ip_detection/xff/v3"
	uuidv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/request_id/uuid/v3"

	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&hcmv3.HttpConnectionManager{},
			"stat_prefix", "append_local_overload", "route_config", "rds", "scoped_routes", "http_filters", "upgrade_configs", "access_log",
			"common_http_protocol_options", "http_protocol_options", "http2_protocol_options", "http3_protocol_options", "max_request_headers_kb",
			"stream_idle_timeout", "request_timeout", "request_headers_timeout", "drain_timeout", "delayed_close_timeout",
			"use_remote_address", "xff_num_trusted_hops", "skip_xff_append", "internal_address_config",
			"append_x_forwarded_port", "scheme_header_transformation", "via", "add_user_agent",
			"generate_request_id", "preserve_external_request_id", "always_set_request_id_in_response",
			"forward_client_cert_details", "set_current_client_cert_details", "proxy_100_continue",
			"normalize_path", "merge_slashes", "path_with_escaped_slashes_action",
			"strip_matching_host_port", "strip_any_host_port", "strip_trailing_host_dot",
			"original_ip_detection_extensions", "early_header_mutation_extensions", "request_id_extension", "forward_proto_config",
			"forward_client_cert_matcher", "local_reply_config", "proxy_status_config",
			"access_log_options", "access_log_flush_interval", "flush_access_log_on_new_request",
			"server_name", "server_header_transformation").
			BestEffort("tracing").
			Only("codec_type", "AUTO", "HTTP1", "HTTP2", "HTTP3").
			Refused("remove it: Envoy's releases do not act on it either",
				"represent_ipv4_remote_address_as_ipv4_mapped_ipv6", "path_normalization_options").
			Refused("use normalize_path, merge_slashes, path_with_escaped_slashes_action and headers_with_underscores_action",
				"typed_header_validation_config").
			Harmless("the time that matching a route takes is not measured", "record_route_resolution_stats").
			Harmless("every connection is given the same time to drain", "drain_timeout_jitter").
			Harmless("an invalid message always ends its HTTP/2 stream or its HTTP/1 connection", "stream_error_on_invalid_http_message").
			Harmless("a client that does not read is bounded by the stream idle timeout", "stream_flush_timeout").
			Harmless("a draining HTTP/1 connection closes once it has no request under way", "http1_safe_max_connection_duration"),
		support.Honour(&hcmv3.HttpConnectionManager_InternalAddressConfig{}, "unix_sockets", "cidr_ranges"),
		support.Honour(&hcmv3.HttpConnectionManager_SetCurrentClientCertDetails{}, "subject", "cert", "chain", "dns", "uri", "issuer").
			Only("format", "TEXT"),
		support.Honour(&hcmv3.HttpConnectionManager_UpgradeConfig{}, "upgrade_type", "filters", "enabled"),
		support.Honour(&corev3.SchemeHeaderTransformation{}, "scheme_to_overwrite", "match_upstream"),
		support.Honour(&hcmv3.HttpConnectionManager_ForwardClientCertConfig{}, "forward_client_cert_details", "set_current_client_cert_details"),
		support.Honour(&hcmv3.ForwardProtoConfig{}, "https_destination_ports", "http_destination_ports"),
		support.Honour(&hcmv3.HttpConnectionManager_HcmAccessLogOptions{},
			"access_log_flush_interval", "flush_access_log_on_new_request", "flush_log_on_tunnel_successfully_established"),
		support.Honour(&hcmv3.HttpConnectionManager_ProxyStatusConfig{},
			"remove_details", "remove_response_flags", "set_recommended_response_code", "use_node_id", "literal_proxy_name").
			Harmless("the header never holds them", "remove_connection_termination_details"),
		support.Honour(&hcmv3.LocalReplyConfig{}, "mappers", "body_format"),
		support.Honour(&hcmv3.ResponseMapper{}, "filter", "status_code", "body", "body_format_override", "headers_to_add"),
		support.Honour(&hcmv3.RequestIDExtension{}, "typed_config"),
		support.Honour(&uuidv3.UuidRequestIdConfig{}, "pack_trace_reason", "use_request_id_for_trace_sampling"),
		support.Honour(&earlyv3.HeaderMutation{}, "mutations"),
		support.Honour(&xffv3.XffConfig{}, "xff_num_trusted_hops", "xff_trusted_cidrs", "skip_xff_append"),
		support.Honour(&xffv3.XffTrustedCidrs{}, "cidrs"),
		support.Honour(&customheaderv3.CustomHeaderConfig{}, "header_name", "allow_extension_to_set_address_as_trusted", "reject_with_status"),
	}
}
