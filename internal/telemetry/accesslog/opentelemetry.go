package accesslog

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"

	otelv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/access_loggers/open_telemetry/v3"
	"go.opentelemetry.io/otel/attribute"
	otellog "go.opentelemetry.io/otel/log"
	"go.opentelemetry.io/otel/trace"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	resourcepb "go.opentelemetry.io/proto/otlp/resource/v1"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/otlp"
)

func otelTables() []support.Table {
	return []support.Table{
		support.Honour(&otelv3.OpenTelemetryAccessLogConfig{}, "common_config", "grpc_service", "http_service", "log_name",
			"disable_builtin_labels", "resource_attributes", "resource_detectors", "body", "attributes", "formatters",
			"stat_prefix", "buffer_flush_interval", "buffer_size_bytes", "filter_state_objects_to_log", "custom_tags"),
	}
}

// otelOutput makes OpenTelemetry log records.
type otelOutput struct {
	// body is nil if records have none.
	body       otelValue
	attributes otelFields
	tags       format.Tags
	stateKeys  []string
	// pipeline is nil until the logger's resource is started.
	pipeline atomic.Pointer[pipeline]
}

// otelValue renders a value, and adds the length of its text to size.
type otelValue func(in format.Input, size *int) attribute.Value

type otelFields []otelField

type otelField struct {
	key    attribute.Key
	render otelValue
}

func (o *otelOutput) write(in format.Input, _ *[]byte) {
	p := o.pipeline.Load()
	if p == nil {
		return
	}
	var record otellog.Record
	var size int
	record.SetTimestamp(in.Info.Start)
	if o.body != nil {
		record.SetBody(o.body(in, &size))
	}
	record.AddAttributes(o.attributes.render(in, &size)...)
	add := func(key, text string) bool {
		size += len(key) + len(text)
		record.AddAttributes(attribute.String(key, text))
		return true
	}
	o.tags.All(in)(add)
	in.States(o.stateKeys)(add)
	p.emit(withinTrace(in), record, size)
}

// withinTrace returns the context from which the SDK takes a record's trace and span.
func withinTrace(in format.Input) context.Context {
	traceID, spanID := in.TraceIDs()
	if traceID == "" {
		return context.Background()
	}
	// An ID that cannot be read stays zero, and is left out. Zipkin's may have half the length.
	var ids trace.SpanContextConfig
	ids.TraceID, _ = trace.TraceIDFromHex(strings.Repeat("0", max(2*len(ids.TraceID)-len(traceID), 0)) + traceID)
	ids.SpanID, _ = trace.SpanIDFromHex(spanID)
	return trace.ContextWithSpanContext(context.Background(), trace.NewSpanContext(ids))
}

func (fields otelFields) render(in format.Input, size *int) []attribute.KeyValue {
	list := make([]attribute.KeyValue, len(fields))
	for i, field := range fields {
		*size += len(field.key)
		list[i] = attribute.KeyValue{Key: field.key, Value: field.render(in, size)}
	}
	return list
}

func compileOtelFields(s compile.Scope, cfg *commonpb.KeyValueList, opts format.Options) (fields otelFields) {
	for i, pair := range cfg.GetValues() {
		fields = append(fields, otelField{attribute.Key(pair.GetKey()), compileOtelValue(s.Field("values").Index(i).Field("value"), pair.GetValue(), opts)})
	}
	return fields
}

func compileOtelValue(s compile.Scope, cfg *commonpb.AnyValue, opts format.Options) otelValue {
	switch kind := cfg.GetValue().(type) {
	case *commonpb.AnyValue_StringValue:
		template := format.CompileText(s.Field("string_value"), kind.StringValue, opts)
		return func(in format.Input, size *int) attribute.Value {
			text := template.Text(in)
			*size += len(text)
			return attribute.StringValue(text)
		}
	case *commonpb.AnyValue_KvlistValue:
		fields := compileOtelFields(s.Field("kvlist_value"), kind.KvlistValue, opts)
		return func(in format.Input, size *int) attribute.Value {
			return attribute.MapValue(fields.render(in, size)...)
		}
	case *commonpb.AnyValue_ArrayValue:
		var elements []otelValue
		for i, element := range kind.ArrayValue.GetValues() {
			elements = append(elements, compileOtelValue(s.Field("array_value").Field("values").Index(i), element, opts))
		}
		return func(in format.Input, size *int) attribute.Value {
			values := make([]attribute.Value, len(elements))
			for i, render := range elements {
				values[i] = render(in, size)
			}
			return attribute.SliceValue(values...)
		}
	}
	s.Fail("a log's format holds only text, and lists and maps of it", "set string_value, array_value or kvlist_value")
	return nil
}

func (ss *Sinks) compileOpenTelemetry(s compile.Scope, cfg *otelv3.OpenTelemetryAccessLogConfig) output {
	common, opts := cfg.GetCommonConfig(), ss.formatOptions(s, cfg.GetFormatters())
	o := &otelOutput{
		attributes: compileOtelFields(s.Field("attributes"), cfg.GetAttributes(), opts),
		stateKeys:  union(common.GetFilterStateObjectsToLog(), cfg.GetFilterStateObjectsToLog()),
		tags: slices.Concat(
			format.CompileTags(s.Field("common_config").Field("custom_tags"), common.GetCustomTags()),
			format.CompileTags(s.Field("custom_tags"), cfg.GetCustomTags())),
	}
	if cfg.GetBody().GetValue() != nil {
		o.body = compileOtelValue(s.Field("body"), cfg.GetBody(), opts)
	}
	destination := ss.compileDestination(s, cfg)
	// Loggers that differ only in what a record holds share a pipeline.
	key, err := proto.MarshalOptions{Deterministic: true}.Marshal(
		compile.Without(cfg, "body", "attributes", "formatters", "custom_tags", "filter_state_objects_to_log"))
	if err != nil {
		s.Fail("the value is not a valid OpenTelemetryAccessLogConfig", "check that its text is valid Unicode")
	}
	s.OnStart(func() error {
		p, err := ss.acquirePipeline(string(key), destination)
		o.pipeline.Store(p)
		return err
	})
	s.OnRelease(func() {
		if p := o.pipeline.Load(); p != nil {
			ss.releasePipeline(string(key), p)
		}
	})
	return o
}

// compileDestination prefers each field to its forerunner in common_config.
func (ss *Sinks) compileDestination(s compile.Scope, cfg *otelv3.OpenTelemetryAccessLogConfig) destination {
	common := cfg.GetCommonConfig()
	d := destination{
		statPrefix: strings.TrimSuffix(cfg.GetStatPrefix(), "."),
		patience: compilePatience(s,
			cmp.Or(cfg.GetBufferSizeBytes(), common.GetBufferSizeBytes()), cmp.Or(cfg.GetBufferFlushInterval(), common.GetBufferFlushInterval())),
	}
	switch {
	case common.GetGrpcService() == nil:
		d.client = otlp.Compile(s, ss.dialer, otlp.Logs, cfg.GetGrpcService(), cfg.GetHttpService())
	case cfg.GetGrpcService() == nil && cfg.GetHttpService() == nil:
		d.client = otlp.Compile(s.Field("common_config"), ss.dialer, otlp.Logs, common.GetGrpcService(), nil)
	default:
		s.Field("common_config").Fail("the collector is given twice", "keep only one of common_config, grpc_service and http_service")
	}
	var builtIn []*commonpb.KeyValue
	if !cfg.GetDisableBuiltinLabels() {
		builtIn = []*commonpb.KeyValue{
			otlp.Text("log_name", cmp.Or(cfg.GetLogName(), common.GetLogName())), otlp.Text("zone_name", ss.node.GetLocality().GetZone()),
			otlp.Text("cluster_name", ss.node.GetCluster()), otlp.Text("node_name", ss.node.GetId()),
		}
	}
	detected := otlp.Detect(s.Field("resource_detectors"), cfg.GetResourceDetectors())
	d.resource = &resourcepb.Resource{Attributes: otlp.Merge(builtIn, detected, cfg.GetResourceAttributes().GetValues())}
	return d
}

func (ss *Sinks) acquirePipeline(key string, d destination) (*pipeline, error) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if ss.closed {
		return nil, errors.New("the proxy is shutting down")
	}
	p := ss.pipelines[key]
	if p == nil {
		p = newPipeline(d, ss.log, ss.root.Sub("access_logs").Sub("open_telemetry_access_log"))
		ss.pipelines[key] = p
		ss.sending.Go(p.run)
	}
	p.users++
	return p, nil
}

func (ss *Sinks) releasePipeline(key string, p *pipeline) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if p.users--; p.users == 0 {
		delete(ss.pipelines, key)
		p.stop()
	}
}
