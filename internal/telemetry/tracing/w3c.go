package tracing

import (
	"context"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/sendling/sendling/internal/message"
)

// w3c is the dialect of traceparent and tracestate.
type w3c struct{}

func (w3c) extract(header *message.Header) caller {
	span := trace.SpanContextFromContext(propagation.TraceContext{}.Extract(context.Background(), carrier{header}))
	return caller{span: span, decided: span.IsValid(), sampled: span.IsSampled()}
}

func (w3c) inject(header *message.Header, own trace.SpanContext, _ trace.SpanID) {
	header.Del("tracestate")
	propagation.TraceContext{}.Inject(trace.ContextWithSpanContext(context.Background(), own), carrier{header})
}

func (w3c) traceID(id trace.TraceID) string { return id.String() }

// carrier is a header as OpenTelemetry's propagators take it.
type carrier struct{ header *message.Header }

func (c carrier) Get(name string) string {
	if c.header.IsCredential(name) {
		return ""
	}
	value, _ := c.header.Joined(name)
	return value
}

func (c carrier) Set(name, value string) { c.header.Set(name, value) }

func (c carrier) Keys() (names []string) {
	for _, field := range c.header.Fields() {
		names = append(names, field.Name)
	}
	return names
}
