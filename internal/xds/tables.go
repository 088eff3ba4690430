package xds

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&corev3.ConfigSource{}, "path", "path_config_source", "api_config_source", "initial_fetch_timeout").
			Only("resource_api_version", "AUTO", "V3").
			Refused("use api_config_source with api_type: GRPC, or path_config_source", "ads", "self"),
		support.Honour(&corev3.PathConfigSource{}, "path", "watched_directory", "poll_interval"),
		support.Honour(&corev3.ApiConfigSource{}, "grpc_services", "set_node_on_first_message_only").
			Only("api_type", "GRPC").
			Only("transport_api_version", "AUTO", "V3").
			Harmless("it applies to REST polling only", "refresh_delay", "request_timeout").
			Harmless("a request is sent only to open a stream or to answer a response", "rate_limit_settings").
			Refused("name the cluster in grpc_services[0].envoy_grpc.cluster_name", "cluster_names"),
		support.Honour(&corev3.GrpcService{}, "envoy_grpc", "initial_metadata").
			Harmless("a discovery stream has no deadline", "timeout").
			Harmless("a discovery stream is always reopened, after the back-off in envoy_grpc.retry_policy", "retry_policy").
			Refused("define a cluster for the server, and name it in envoy_grpc.cluster_name", "google_grpc"),
		support.Honour(&corev3.GrpcService_EnvoyGrpc{},
			"cluster_name", "authority", "retry_policy", "max_receive_message_length", "skip_envoy_headers"),
	}
}
