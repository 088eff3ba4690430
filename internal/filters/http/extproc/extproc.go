// Package extproc lets an external server read and change requests and responses.
//
// Each exchange is a [session] with one stream to the server, and a [flow] for each direction.
package extproc

import (
	filterv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_proc/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// Extension registers envoy.filters.http.ext_proc, as a downstream and an upstream filter.
func Extension() extension.Extension {
	const noSpan = "a call carries the request's trace headers, and has no span of its own"
	bodyModes := []string{"NONE", "STREAMED", "BUFFERED", "BUFFERED_PARTIAL", "FULL_DUPLEX_STREAMED"}
	readers := new(readers)
	factory := func(upstream bool) *extension.Factory[message.Filter] {
		return extension.NewFactory(func(ctx extension.Context, cfg *filterv3.ExternalProcessor) message.Filter {
			return compileFilter(ctx, cfg, upstream, readers)
		})
	}
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&filterv3.ExternalProcessor{},
				"grpc_service", "http_service", "failure_mode_allow", "status_on_error", "processing_mode", "request_attributes",
				"response_attributes", "message_timeout", "max_message_timeout", "stat_prefix", "mutation_rules", "forward_rules",
				"allow_mode_override", "allowed_override_modes", "disable_immediate_response", "metadata_options",
				"observability_mode", "deferred_close_timeout", "disable_clear_route_cache", "route_cache_action",
				"send_body_without_waiting_for_header_response", "allow_content_length_header").
				Harmless("no record of the calls is left in filter state for logs", "filter_metadata").
				Harmless(noSpan, "emit_client_span"),
			support.Honour(&filterv3.ExtProcHttpService{}, "http_service"),
			support.Honour(&filterv3.ProcessingMode{}, "request_header_mode", "response_header_mode", "request_trailer_mode", "response_trailer_mode").
				Only("request_body_mode", bodyModes...).
				Only("response_body_mode", bodyModes...),
			support.Honour(&filterv3.HeaderForwardingRules{}, "allowed_headers", "disallowed_headers"),
			support.Honour(&filterv3.MetadataOptions{}, "forwarding_namespaces", "receiving_namespaces", "cluster_metadata_forwarding_namespaces"),
			support.Honour(&filterv3.MetadataOptions_MetadataNamespaces{}, "untyped").
				Refused("no metadata is kept in typed form; name the namespace under untyped", "typed"),
			support.Honour(&filterv3.ExtProcPerRoute{}, "disabled", "overrides"),
			support.Honour(&filterv3.ExtProcOverrides{},
				"processing_mode", "grpc_service", "grpc_initial_metadata", "metadata_options", "failure_mode_allow").
				Harmless(noSpan, "emit_client_span").
				Refused("remove it; Envoy does not act on it either", "async_mode", "request_attributes", "response_attributes"),
		},
		HTTPFilter:         factory(false),
		UpstreamHTTPFilter: factory(true),
		RouteConfig:        extension.NewFactory(compileOverrides),
	}
}
