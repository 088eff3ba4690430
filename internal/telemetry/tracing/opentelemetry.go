package tracing

import (
	"cmp"
	"context"

	tracev3 "github.com/envoyproxy/go-control-plane/envoy/config/trace/v3"
	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	resourcepb "go.opentelemetry.io/proto/otlp/resource/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/telemetry/otlp"
	"github.com/sendling/sendling/internal/version"
)

func (ts *Tracers) compileOpenTelemetry(s compile.Scope, cfg *tracev3.OpenTelemetryConfig) *tracer {
	collector := &otlpCollector{resource: compileResource(s, cfg)}
	if compile.Bool(cfg.GetSetInstrumentationScope(), true) {
		collector.scope = &commonpb.InstrumentationScope{Name: "envoy", Version: version.String()}
	}
	sampler := ts.compileSampler(s.Field("sampler"), cfg.GetSampler())
	if cfg.GetGrpcService() == nil && cfg.GetHttpService() == nil {
		s.Warn("no collector is given, so this tracer only passes its context on; set grpc_service or http_service to export spans")
	} else if collector.client = otlp.Compile(s, ts.Dialer, otlp.Traces, cfg.GetGrpcService(), cfg.GetHttpService()); collector.client == nil {
		return nil
	}
	return &tracer{
		dialect: w3c{},
		sampler: sampler,
		queue:   ts.newQueue(s, "opentelemetry", compile.Uint32(cfg.GetMaxCacheSize(), defaultQueueSize), collector.send),
	}
}

func compileResource(s compile.Scope, cfg *tracev3.OpenTelemetryConfig) *resourcepb.Resource {
	var own []*commonpb.KeyValue
	if compile.Bool(cfg.GetSetServiceNameResourceAttribute(), true) {
		own = append(own, otlp.Text("service.name", cmp.Or(cfg.GetServiceName(), "unknown_service:envoy")))
	}
	if compile.Bool(cfg.GetSetTelemetrySdkResourceAttributes(), true) {
		own = append(own,
			otlp.Text("telemetry.sdk.language", "go"), otlp.Text("telemetry.sdk.name", "sendling"), otlp.Text("telemetry.sdk.version", version.String()))
	}
	return &resourcepb.Resource{Attributes: otlp.Merge(own, otlp.Detect(s.Field("resource_detectors"), cfg.GetResourceDetectors()))}
}

type otlpCollector struct {
	// client is nil if spans go nowhere.
	client   *otlp.Client
	resource *resourcepb.Resource
	scope    *commonpb.InstrumentationScope
}

func (c *otlpCollector) send(ctx context.Context, spans []sdktrace.ReadOnlySpan) (rejected int64, err error) {
	if c.client == nil {
		return int64(len(spans)), nil
	}
	batch := &tracepb.ScopeSpans{Scope: c.scope}
	for _, span := range spans {
		batch.Spans = append(batch.Spans, otlpSpan(span))
	}
	return c.client.Export(ctx, &tracepb.TracesData{
		ResourceSpans: []*tracepb.ResourceSpans{{Resource: c.resource, ScopeSpans: []*tracepb.ScopeSpans{batch}}},
	})
}

func otlpSpan(span sdktrace.ReadOnlySpan) *tracepb.Span {
	own := span.SpanContext()
	traceID, id := own.TraceID(), own.SpanID()
	out := &tracepb.Span{
		TraceId:                traceID[:],
		SpanId:                 id[:],
		TraceState:             own.TraceState().String(),
		Name:                   span.Name(),
		Kind:                   tracepb.Span_SpanKind(span.SpanKind()),
		StartTimeUnixNano:      uint64(span.StartTime().UnixNano()),
		EndTimeUnixNano:        uint64(span.EndTime().UnixNano()),
		DroppedAttributesCount: uint32(span.DroppedAttributes()),
	}
	if parent := span.Parent().SpanID(); parent.IsValid() {
		out.ParentSpanId = parent[:]
	}
	if span.Status().Code == codes.Error {
		out.Status = &tracepb.Status{Code: tracepb.Status_STATUS_CODE_ERROR}
	}
	for _, tag := range span.Attributes() {
		out.Attributes = append(out.Attributes, otlp.Text(string(tag.Key), tag.Value.AsString()))
	}
	for _, event := range span.Events() {
		out.Events = append(out.Events, &tracepb.Span_Event{Name: event.Name, TimeUnixNano: uint64(event.Time.UnixNano())})
	}
	return out
}
