// Package extauthz asks an external server whether a request or a connection may go on.
package extauthz

import (
	"time"

	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_authz/v3"
	networkv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/ext_authz/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/support"
)

// Extension registers envoy.filters.http.ext_authz and envoy.filters.network.ext_authz.
func Extension() extension.Extension {
	const (
		untyped = "no metadata is kept in typed form; name the namespace in the untyped list"
		noSpan  = "a call carries the request's trace headers, and has no span of its own"
	)
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&httpv3.ExtAuthz{},
				"grpc_service", "http_service", "failure_mode_allow", "failure_mode_allow_header_add", "with_request_body",
				"clear_route_cache", "clear_route_cache_headers", "status_on_error", "validate_mutations",
				"metadata_context_namespaces", "route_metadata_context_namespaces", "filter_enabled", "filter_enabled_metadata",
				"deny_at_disable", "include_peer_certificate", "include_tls_session", "stat_prefix", "bootstrap_metadata_labels_key",
				"allowed_headers", "disallowed_headers", "charge_cluster_response_stats", "encode_raw_headers",
				"decoder_header_mutation_rules", "enable_dynamic_metadata_ingestion", "max_denied_response_body_bytes",
				"enforce_response_header_limits", "shadow_mode").
				Only("transport_api_version", "AUTO", "V3").
				Harmless("no record of the call is left in filter state for logs", "emit_filter_state_stats", "filter_metadata").
				Harmless(noSpan, "emit_client_span").
				Refused(untyped, "typed_metadata_context_namespaces", "route_typed_metadata_context_namespaces"),
			support.Honour(&httpv3.BufferSettings{}, "max_request_bytes", "allow_partial_message", "pack_as_bytes"),
			support.Honour(&httpv3.HttpService{},
				"server_uri", "path_prefix", "path_override", "authorization_request", "authorization_response", "retry_policy"),
			support.Honour(&httpv3.AuthorizationRequest{}, "allowed_headers", "headers_to_add"),
			support.Honour(&httpv3.AuthorizationResponse{}, "allowed_upstream_headers", "allowed_upstream_headers_to_append",
				"allowed_client_headers", "allowed_client_headers_on_success", "dynamic_metadata_from_headers"),
			support.Honour(&httpv3.ExtAuthzPerRoute{}, "disabled", "check_settings"),
			support.Honour(&httpv3.CheckSettings{},
				"context_extensions", "disable_request_body_buffering", "with_request_body", "grpc_service", "http_service").
				Harmless(noSpan, "emit_client_span"),
			support.Honour(&networkv3.ExtAuthz{},
				"stat_prefix", "grpc_service", "failure_mode_allow", "include_peer_certificate", "include_tls_session",
				"filter_enabled_metadata", "bootstrap_metadata_labels_key", "metadata_context_namespaces", "shadow_mode").
				Only("transport_api_version", "AUTO", "V3").
				Harmless("the connection is closed all the same, but crypto/tls cannot send that alert", "send_tls_alert_on_denial").
				Refused(untyped, "typed_metadata_context_namespaces"),
		},
		HTTPFilter:    extension.NewFactory(compileHTTPFilter),
		RouteConfig:   extension.NewFactory(compileRouteSettings),
		NetworkFilter: extension.NewFactory(compileNetworkFilter),
	}
}

const defaultTimeout = 200 * time.Millisecond
