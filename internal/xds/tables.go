package xds

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&corev3.ConfigSource{}, "path", "path_config_source", "api_config_source", "ads", "initial_fetch_timeout").
			Only("resource_api_version", "AUTO", "V3").
			Refused("name the source: use ads, api_config_source or path_config_source", "self"),
		support.Honour(&corev3.AggregatedConfigSource{}),
		support.Honour(&corev3.PathConfigSource{}, "path", "watched_directory", "poll_interval"),
		support.Honour(&corev3.ApiConfigSource{},
			"grpc_services", "set_node_on_first_message_only", "cluster_names", "refresh_delay", "request_timeout").
			Only("api_type", "GRPC", "DELTA_GRPC", "REST").
			Only("transport_api_version", "AUTO", "V3").
			Harmless("requests are batched, and repeated rejections are slowed", "rate_limit_settings"),
	}
}
