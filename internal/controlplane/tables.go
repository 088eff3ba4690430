package controlplane

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	credentialv3 "github.com/envoyproxy/go-control-plane/envoy/config/grpc_credential/v3"

	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	const useFile = "use envoy_grpc with a credential_injector and a named source, or keep a token in a file for from_plugin's " + fileBasedMetadata
	return []support.Table{
		support.Honour(&corev3.GrpcService{}, "envoy_grpc", "google_grpc", "initial_metadata", "timeout", "retry_policy"),
		support.Honour(&corev3.GrpcService_EnvoyGrpc{},
			"cluster_name", "authority", "retry_policy", "max_receive_message_length", "skip_envoy_headers"),
		support.Honour(&corev3.GrpcService_GoogleGrpc{},
			"target_uri", "channel_credentials", "call_credentials", "stat_prefix", "credentials_factory_name", "channel_args").
			Harmless("HTTP/2 flow control bounds what a stream buffers", "per_stream_buffer_limit_bytes").
			Refused("use channel_credentials and call_credentials", "channel_credentials_plugin", "call_credentials_plugin"),
		support.Honour(&corev3.GrpcService_GoogleGrpc_ChannelCredentials{}, "ssl_credentials", "local_credentials").
			Refused("use ssl_credentials; for the token, "+useFile, "google_default"),
		support.Honour(&corev3.GrpcService_GoogleGrpc_SslCredentials{}, "root_certs", "private_key", "cert_chain"),
		support.Honour(&corev3.GrpcService_GoogleGrpc_GoogleLocalCredentials{}),
		support.Honour(&corev3.GrpcService_GoogleGrpc_CallCredentials{}, "access_token", "from_plugin", "sts_service").
			Refused(useFile, "google_compute_engine", "google_refresh_token", "service_account_jwt_access", "google_iam"),
		support.Honour(&STS{}, "token_exchange_service_uri", "resource", "audience", "scope", "requested_token_type",
			"subject_token_path", "subject_token_type", "actor_token_path", "actor_token_type"),
		support.Honour(&corev3.GrpcService_GoogleGrpc_CallCredentials_MetadataCredentialsFromPlugin{}, "name", "typed_config"),
		support.Honour(&credentialv3.FileBasedMetadataConfig{}, "secret_data", "header_key", "header_prefix"),
		support.Honour(&corev3.GrpcService_GoogleGrpc_ChannelArgs{}, "args"),
		support.Honour(&corev3.GrpcService_GoogleGrpc_ChannelArgs_Value{}, "string_value", "int_value"),
	}
}
