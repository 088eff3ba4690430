package tracing

import (
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	tracev3 "github.com/envoyproxy/go-control-plane/envoy/config/trace/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	fluentdv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/tracers/fluentd/v3"
	samplersv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/tracers/opentelemetry/samplers/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	tables := []support.Table{
		support.Honour(&hcmv3.HttpConnectionManager_Tracing{},
			"client_sampling", "random_sampling", "overall_sampling", "verbose", "max_path_tag_length", "custom_tags",
			"provider", "spawn_upstream_span", "operation", "upstream_operation", "no_context_propagation"),
		support.Honour(&routev3.Tracing{}, "client_sampling", "random_sampling", "overall_sampling", "custom_tags", "operation", "upstream_operation"),
		support.Honour(&routev3.Decorator{}, "operation", "propagate"),
		support.Honour(&tracev3.Tracing{}, "http"),
		support.Honour(&tracev3.Tracing_Http{}, "name", "typed_config"),

		support.Honour(&tracev3.OpenTelemetryConfig{},
			"grpc_service", "http_service", "service_name", "resource_detectors", "sampler", "max_cache_size",
			"set_telemetry_sdk_resource_attributes", "set_service_name_resource_attribute", "set_instrumentation_scope"),
		support.Honour(&samplersv3.AlwaysOnSamplerConfig{}),
		support.Honour(&samplersv3.ParentBasedSamplerConfig{}, "wrapped_sampler"),
		support.Honour(&samplersv3.TraceIdRatioBasedSamplerConfig{}, "sampling_percentage"),
		support.Honour(&samplersv3.CELSamplerConfig{}, "expression"),
		leftOut(&samplersv3.DynatraceSamplerConfig{}, "Dynatrace is not asked how much to sample"),

		support.Honour(&tracev3.ZipkinConfig{},
			"collector_cluster", "collector_endpoint", "collector_hostname", "collector_service", "trace_id_128bit",
			"timestamp_trace_ids", "shared_span_context", "split_spans_for_request", "trace_context_option").
			Only("collector_endpoint_version", "DEPRECATED_AND_UNAVAILABLE_DO_NOT_USE", "HTTP_JSON", "HTTP_PROTO"),
	}
	for _, vendor := range vendorTracers() {
		tables = append(tables, leftOut(vendor, "this tracer exports nothing"))
	}
	return tables
}

// vendorTracers are those that load and do nothing.
func vendorTracers() []proto.Message {
	return []proto.Message{
		&tracev3.DatadogConfig{}, &tracev3.SkyWalkingConfig{}, &tracev3.XRayConfig{}, &tracev3.LightstepConfig{},
		&tracev3.DynamicOtConfig{}, &fluentdv3.FluentdConfig{},
	}
}

// leftOut makes every field of msg harmless.
func leftOut(msg proto.Message, reason string) support.Table {
	table, fields := support.Honour(msg), msg.ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		table = table.Harmless(reason, string(fields.Get(i).Name()))
	}
	return table
}
