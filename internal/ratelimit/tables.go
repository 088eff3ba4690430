package ratelimit

import (
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"

	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&typev3.TokenBucket{}, "max_tokens", "tokens_per_fill", "fill_interval"),
		support.Honour(&commonv3.RateLimitDescriptor_Entry{}, "key", "value"),
		support.Honour(&routev3.RateLimit{},
			"stage", "disable_key", "actions", "limit", "hits_addend", "apply_on_stream_done", "x_ratelimit_option"),
		support.Honour(&routev3.RateLimit_HitsAddend{}, "number", "format", "is_negative_hits"),
		support.Honour(&routev3.RateLimit_Override{}, "dynamic_metadata", "rate_limit"),
		support.Honour(&routev3.RateLimit_Override_DynamicMetadata{}, "metadata_key"),
		support.Honour(&routev3.RateLimit_Override_RateLimitOverride{}, "requests_per_unit", "unit"),
		support.Honour(&routev3.RateLimit_Action{},
			"source_cluster", "destination_cluster", "request_headers", "query_parameters", "remote_address", "masked_remote_address",
			"generic_key", "header_value_match", "query_parameter_value_match", "remote_address_match", "dynamic_metadata", "metadata"),
		support.Honour(&routev3.RateLimit_Action_SourceCluster{}),
		support.Honour(&routev3.RateLimit_Action_DestinationCluster{}),
		support.Honour(&routev3.RateLimit_Action_RemoteAddress{}),
		support.Honour(&routev3.RateLimit_Action_MaskedRemoteAddress{}, "v4_prefix_mask_len", "v6_prefix_mask_len"),
		support.Honour(&routev3.RateLimit_Action_RequestHeaders{}, "header_name", "descriptor_key", "skip_if_absent"),
		support.Honour(&routev3.RateLimit_Action_QueryParameters{}, "query_parameter_name", "descriptor_key", "skip_if_absent"),
		support.Honour(&routev3.RateLimit_Action_GenericKey{}, "descriptor_value", "default_value", "descriptor_key"),
		support.Honour(&routev3.RateLimit_Action_HeaderValueMatch{},
			"descriptor_value", "default_value", "descriptor_key", "expect_match", "headers"),
		support.Honour(&routev3.RateLimit_Action_QueryParameterValueMatch{},
			"descriptor_value", "default_value", "descriptor_key", "expect_match", "query_parameters"),
		support.Honour(&routev3.RateLimit_Action_RemoteAddressMatch{}, "descriptor_value", "default_value", "descriptor_key", "address_matcher"),
		support.Honour(&routev3.RateLimit_Action_DynamicMetaData{}, "descriptor_key", "metadata_key", "default_value"),
		support.Honour(&routev3.RateLimit_Action_MetaData{}, "descriptor_key", "metadata_key", "default_value", "skip_if_absent").
			Only("source", "DYNAMIC", "ROUTE_ENTRY", "CLUSTER_ENTRY", "CLUSTER_LOCALITY_ENTRY"),
	}
}
