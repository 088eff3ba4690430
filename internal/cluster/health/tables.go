package health

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	filesinkv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/health_check/event_sinks/file/v3"

	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles, those of an endpoint's
// health_check_config among them.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&corev3.HealthCheck{},
			"name", "http_health_check", "tcp_health_check", "grpc_health_check",
			"timeout", "healthy_threshold", "unhealthy_threshold", "reuse_connection", "tls_options", "transport_socket_match_criteria",
			"interval", "initial_jitter", "interval_jitter", "interval_jitter_percent",
			"unhealthy_interval", "unhealthy_edge_interval", "healthy_edge_interval",
			"no_traffic_interval", "no_traffic_healthy_interval",
			"always_log_health_check_failures", "always_log_health_check_success", "event_log_path").
			BestEffort("event_logger").
			Harmless("events go to files and to the proxy's own log", "event_service").
			Refused("set port_value in each endpoint's health_check_config", "alt_port").
			Refused("use http_health_check, tcp_health_check or grpc_health_check", "custom_health_check"),
		support.Honour(&corev3.HealthCheck_HttpHealthCheck{},
			"host", "path", "method", "send", "request_headers_to_add", "request_headers_to_remove", "use_alpn_protocol",
			"expected_statuses", "retriable_statuses", "receive", "response_buffer_size", "service_name_matcher").
			Only("codec_client_type", "HTTP1", "HTTP2", "HTTP3"),
		support.Honour(&corev3.HealthCheck_TcpHealthCheck{}, "send", "receive"),
		support.Honour(&corev3.HealthCheck_GrpcHealthCheck{}, "service_name", "authority", "initial_metadata"),
		support.Honour(&filesinkv3.HealthCheckEventFileSink{}, "event_log_path"),
		support.Honour(&corev3.HealthCheck_Payload{}, "text", "binary"),
		support.Honour(&corev3.HealthCheck_TlsOptions{}, "alpn_protocols"),
		support.Honour(&endpointv3.Endpoint_HealthCheckConfig{}, "port_value", "hostname", "address", "disable_active_health_check"),
	}
}
