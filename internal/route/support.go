package route

import (
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/cors"
	"github.com/sendling/sendling/internal/hashpolicy"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/uritemplate"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return slices.Concat(levelTables(), matchTables(), actionTables(), retryTables(), selectionTables(), redirectTables(), matcherTables(),
		hashpolicy.Tables(), headeredit.Tables(), uritemplate.Tables())
}

const unreadMetadata = "no supported filter or format string reads it"

func levelTables() []support.Table {
	honourLevel := func(msg proto.Message, fields ...string) support.Table {
		return support.Honour(msg, append(fields, "typed_per_filter_config",
			"request_headers_to_add", "request_headers_to_remove", "response_headers_to_add", "response_headers_to_remove")...)
	}
	return []support.Table{
		honourLevel(&routev3.RouteConfiguration{},
			"name", "virtual_hosts", "vhds", "internal_only_headers", "most_specific_header_mutations_wins", "validate_clusters",
			"max_direct_response_body_size_bytes", "ignore_port_in_host_matching", "ignore_path_parameters_in_path_matching",
			"request_mirror_policies", "vhost_header", "cluster_specifier_plugins").
			Harmless(unreadMetadata, "metadata"),
		honourLevel(&routev3.VirtualHost{},
			"name", "domains", "routes", "require_tls", "retry_policy", "include_request_attempt_count",
			"include_attempt_count_in_response", "include_is_timeout_retry_header",
			"per_request_buffer_limit_bytes", "request_body_buffer_limit", "metadata",
			"virtual_clusters", "rate_limits", "cors", "request_mirror_policies", "hedge_policy", "matcher"),
		honourLevel(&routev3.Route{},
			"name", "match", "route", "redirect", "direct_response", "per_request_buffer_limit_bytes", "request_body_buffer_limit", "metadata",
			"stat_prefix", "decorator", "tracing"),
		support.Honour(&routev3.VirtualCluster{}, "name", "headers"),
		support.Honour(&routev3.CorsPolicy{}, cors.Fields()...),
		support.Honour(&routev3.RouteAction_RequestMirrorPolicy{}, "cluster", "cluster_header", "runtime_fraction",
			"disable_shadow_host_suffix_append", "request_headers_mutations", "host_rewrite_literal").
			Harmless("a mirrored request has no span of its own", "trace_sampled"),
		honourLevel(&routev3.WeightedCluster_ClusterWeight{}, "name", "cluster_header", "weight", "host_rewrite_literal", "metadata_match"),
		support.Honour(&routev3.Vhds{}, "config_source"),
		support.Honour(&routev3.FilterConfig{}, "config", "is_optional", "disabled"),
		support.Honour(&corev3.HeaderValueOption{}, "header", "append", "append_action", "keep_empty_value"),
	}
}

func matchTables() []support.Table {
	return []support.Table{
		support.Honour(&routev3.RouteMatch{},
			"prefix", "path", "safe_regex", "path_separated_prefix", "connect_matcher", "case_sensitive", "runtime_fraction",
			"headers", "query_parameters", "cookies", "grpc", "tls_context", "dynamic_metadata", "filter_state", "path_match_policy"),
		support.Honour(&routev3.RouteMatch_ConnectMatcher{}),
		support.Honour(&routev3.RouteMatch_GrpcRouteMatchOptions{}),
		support.Honour(&routev3.RouteMatch_TlsContextMatchOptions{}, "presented").
			Refused("match on presented, and let the listener refuse certificates that it does not trust", "validated"),
		support.Honour(&routev3.QueryParameterMatcher{}, "name", "string_match", "present_match"),
		support.Honour(&routev3.CookieMatcher{}, "name", "string_match", "invert_match"),
	}
}

func actionTables() []support.Table {
	return []support.Table{
		support.Honour(&routev3.RouteAction{},
			"cluster", "cluster_header", "weighted_clusters", "cluster_not_found_response_code",
			"prefix_rewrite", "regex_rewrite", "path_rewrite", "path_rewrite_policy", "host_rewrite_literal", "auto_host_rewrite",
			"host_rewrite_header", "host_rewrite_path_regex", "host_rewrite", "append_x_forwarded_host",
			"timeout", "idle_timeout", "max_stream_duration", "max_grpc_timeout", "grpc_timeout_offset",
			"priority", "retry_policy", "upgrade_configs", "rate_limits", "include_vh_rate_limits", "cors",
			"hash_policy", "metadata_match", "request_mirror_policies", "hedge_policy", "cluster_specifier_plugin", "inline_cluster_specifier_plugin",
			"internal_redirect_policy", "internal_redirect_action", "max_internal_redirects").
			Harmless("nothing is ever sent as TLS early data", "early_data_policy").
			Harmless("the idle timeout also ends a response that the client does not read", "flush_timeout"),
		support.Honour(&routev3.WeightedCluster{}, "clusters", "header_name", "runtime_key_prefix", "use_hash_policy").
			Harmless("as in Envoy, the total is the sum of the weights", "total_weight"),
		support.Honour(&routev3.RouteAction_MaxStreamDuration{}, "max_stream_duration", "grpc_timeout_header_max", "grpc_timeout_header_offset"),
		support.Honour(&routev3.RouteAction_UpgradeConfig{}, "upgrade_type", "enabled", "connect_config"),
		support.Honour(&routev3.RouteAction_UpgradeConfig_ConnectConfig{}, "allow_post").
			Refused("give the cluster a ProxyProtocolUpstreamTransport instead", "proxy_protocol_config"),
		support.Honour(&matcherv3.RegexMatchAndSubstitute{}, "pattern", "substitution"),
		support.Honour(&routev3.RedirectAction{},
			"https_redirect", "scheme_redirect", "host_redirect", "port_redirect", "path_redirect",
			"prefix_rewrite", "regex_rewrite", "path_rewrite", "response_code", "strip_query"),
		support.Honour(&routev3.DirectResponseAction{}, "status", "body", "body_format"),
	}
}

func retryTables() []support.Table {
	return []support.Table{
		support.Honour(&routev3.RetryPolicy{},
			"retry_on", "num_retries", "per_try_timeout", "per_try_idle_timeout", "retriable_status_codes",
			"retriable_headers", "retriable_request_headers", "retry_back_off", "rate_limited_retry_back_off",
			"retry_host_predicate", "retry_priority", "host_selection_retry_max_attempts"),
		support.Honour(&routev3.HedgePolicy{}, "hedge_on_per_try_timeout").
			Refused("remove it; Envoy does not act on it either", "initial_requests", "additional_request_chance"),
		support.Honour(&routev3.RetryPolicy_RetryBackOff{}, "base_interval", "max_interval"),
		support.Honour(&routev3.RetryPolicy_RateLimitedRetryBackOff{}, "reset_headers", "max_interval"),
		support.Honour(&routev3.RetryPolicy_ResetHeader{}, "name", "format"),
	}
}
