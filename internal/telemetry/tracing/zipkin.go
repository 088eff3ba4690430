package tracing

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"net/url"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tracev3 "github.com/envoyproxy/go-control-plane/envoy/config/trace/v3"
	"github.com/openzipkin/zipkin-go/model"
	"github.com/openzipkin/zipkin-go/proto/zipkin_proto3"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/telemetry/otlp"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

type zipkinCollector struct {
	service  *otlp.HTTPService
	protobuf bool
	local    *model.Endpoint

	reportsSent, reportsFailed *stats.Counter
}

func (ts *Tracers) compileZipkin(s compile.Scope, cfg *tracev3.ZipkinConfig) *tracer {
	scope := ts.Stats.Sub("tracing").Sub("zipkin")
	c := &zipkinCollector{
		service:       locateZipkin(s, ts.Dialer, cfg),
		protobuf:      cfg.GetCollectorEndpointVersion() == tracev3.ZipkinConfig_HTTP_PROTO,
		local:         &model.Endpoint{ServiceName: ts.Node.GetCluster()},
		reportsSent:   scope.Counter("reports_sent"),
		reportsFailed: scope.Counter("reports_failed"),
	}
	return &tracer{
		dialect:     b3{withW3C: cfg.GetTraceContextOption() == tracev3.ZipkinConfig_USE_B3_WITH_W3C_PROPAGATION},
		ids:         idGenerator{short: !cfg.GetTraceId_128Bit(), timestamped: cfg.GetTimestampTraceIds()},
		queue:       ts.newQueue(s, "zipkin", defaultQueueSize, c.send),
		namesByHost: true,
		sharesSpans: compile.Bool(cfg.GetSharedSpanContext(), true),
		splitsSpans: cfg.GetSplitSpansForRequest(),
	}
}

// locateZipkin returns nil if there is no collector to use, which it reports.
func locateZipkin(s compile.Scope, dialer *controlplane.Dialer, cfg *tracev3.ZipkinConfig) *otlp.HTTPService {
	at, service, host := s.Field("collector_service"), proto.CloneOf(cfg.GetCollectorService()), ""
	if service == nil {
		at, host = s.Field("collector_cluster"), cfg.GetCollectorHostname()
		service = &corev3.HttpService{HttpUri: &corev3.HttpUri{
			Uri:              "/" + strings.TrimPrefix(cfg.GetCollectorEndpoint(), "/"),
			HttpUpstreamType: &corev3.HttpUri_Cluster{Cluster: cfg.GetCollectorCluster()},
		}}
	}
	cluster := service.GetHttpUri().GetCluster()
	switch {
	case cluster == "" || cfg.GetCollectorService() == nil && cfg.GetCollectorEndpoint() == "":
		s.Fail("no collector is given", "set collector_cluster and collector_endpoint, or collector_service")
		return nil
	case host != "" && !isAuthority(host):
		s.Field("collector_hostname").Failf("write a host name, with a port or without", "%q cannot be a Host header", host)
		return nil
	case host == "" && isAuthority(cluster):
		host = cluster
	}
	if strings.HasPrefix(service.HttpUri.Uri, "/") {
		service.HttpUri.Uri = "http://" + cmp.Or(host, "zipkin") + service.HttpUri.Uri
	}
	return otlp.CompileHTTP(at, dialer, service)
}

// isAuthority is false for a cluster's name such as outbound|9411||zipkin.
func isAuthority(name string) bool {
	parsed, err := url.Parse("http://" + name)
	return err == nil && parsed.Host == name
}

func (c *zipkinCollector) send(ctx context.Context, spans []sdktrace.ReadOnlySpan) (rejected int64, err error) {
	contentType, body, err := c.encode(spans)
	if err == nil {
		_, err = c.service.Post(ctx, contentType, body)
	}
	if err != nil {
		c.reportsFailed.Inc()
		return 0, err
	}
	c.reportsSent.Inc()
	return 0, nil
}

func (c *zipkinCollector) encode(spans []sdktrace.ReadOnlySpan) (contentType string, body []byte, err error) {
	models := make([]*model.SpanModel, len(spans))
	for i, span := range spans {
		models[i] = c.model(span)
	}
	if c.protobuf {
		body, err = zipkin_proto3.SpanSerializer{}.Serialize(models)
		return "application/x-protobuf", body, err
	}
	body, err = json.Marshal(models)
	return "application/json", body, err
}

func (c *zipkinCollector) model(span sdktrace.ReadOnlySpan) *model.SpanModel {
	traceID := span.SpanContext().TraceID()
	out := &model.SpanModel{
		SpanContext: model.SpanContext{
			TraceID: model.TraceID{High: binary.BigEndian.Uint64(traceID[:8]), Low: binary.BigEndian.Uint64(traceID[8:])},
			ID:      zipkinID(span.SpanContext().SpanID()),
		},
		Name:          span.Name(),
		Kind:          model.Server,
		Timestamp:     span.StartTime(),
		Duration:      span.EndTime().Sub(span.StartTime()),
		LocalEndpoint: c.local,
		Tags:          make(map[string]string),
	}
	if span.SpanKind() == trace.SpanKindClient {
		out.Kind = model.Client
	}
	if parent := span.Parent().SpanID(); parent.IsValid() {
		out.ParentID = new(zipkinID(parent))
	}
	for _, tag := range span.Attributes() {
		if tag.Key == sharedKey {
			out.Shared = true
		} else {
			out.Tags[string(tag.Key)] = tag.Value.AsString()
		}
	}
	for _, event := range span.Events() {
		out.Annotations = append(out.Annotations, model.Annotation{Timestamp: event.Time, Value: event.Name})
	}
	return out
}

func zipkinID(id trace.SpanID) model.ID { return model.ID(binary.BigEndian.Uint64(id[:])) }
