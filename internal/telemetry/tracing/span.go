package tracing

import (
	"cmp"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

const operationHeader = "x-envoy-decorator-operation"

// Span is one request's place in a trace. It is that request's Info.Trace.
type Span struct {
	config *Config
	reason reason
	// position has no span if there is no tracer.
	position
	kind        trace.SpanKind
	defaultName string
	// peerName is what the client or the upstream called the operation.
	peerName  string
	responded time.Time
	// withheld is set once the request turns out to be a health check.
	withheld atomic.Bool
}

// Start decides whether a routed request is traced, and sets its Info.Trace.
func (c *Config) Start(req *message.Request) {
	route := routeOf(req.Info)
	s := &Span{config: c, reason: c.id.decide(&req.Header, cmp.Or(route.shares, &c.shares))}
	req.Info.Trace = s

	// A client's proxy tells the server's what it calls the operation, and may hear another name back.
	if !c.outbound {
		s.peerName = c.requestTags.operation.Text(c.input(req))
		req.Header.Del(operationHeader)
	} else if route.announces {
		req.Header.Set(operationHeader, route.decoration)
	}
	if c.tracer == nil {
		return
	}
	s.kind, s.defaultName = trace.SpanKindServer, "ingress"
	if c.outbound {
		s.defaultName = "egress " + req.Authority
		if !c.upstreamSpans && !c.tracer.splitsSpans {
			s.kind = trace.SpanKindClient
		}
	}
	if c.tracer.namesByHost {
		s.defaultName = req.Authority
	}
	s.position = c.tracer.startRequest(req, s.kind, s.reason != notTraceable)
}

func (c *Config) input(req *message.Request) format.Input {
	return format.Input{Request: req, Info: req.Info, Tokens: c.tracers.Tokens()}
}

// TraceID returns the ID as the tracer writes it, or "" if there is no tracer.
func (s *Span) TraceID() string {
	if s.span == nil {
		return ""
	}
	return s.config.tracer.dialect.traceID(s.span.SpanContext().TraceID())
}

// SpanID returns the ID in hexadecimal, or "" if there is no tracer.
func (s *Span) SpanID() string {
	if s.span == nil {
		return ""
	}
	return s.span.SpanContext().SpanID().String()
}

// Sampled reports whether the request is traced.
func (s *Span) Sampled() bool {
	if s.withheld.Load() {
		return false
	}
	if s.span == nil {
		return s.reason != notTraceable
	}
	return s.span.SpanContext().IsSampled()
}

// Propagate writes the headers by which a service that we call joins the trace.
func (s *Span) Propagate(header *message.Header) { s.propagate(header, s.position) }

func (s *Span) propagate(header *message.Header, from position) {
	if s.span != nil && s.config.propagates {
		own := from.span.SpanContext()
		s.config.tracer.dialect.inject(header, own.WithTraceFlags(own.TraceFlags().WithSampled(s.Sampled())), from.parent)
	}
}

// Respond sees the response's headers just before the client does.
func (s *Span) Respond(req *message.Request, resp *message.Response) {
	if s.config.verbose {
		s.responded = time.Now()
	}
	if s.config.outbound {
		in := s.config.input(req)
		in.Response = resp
		s.peerName = s.config.requestTags.answeredOperation.Text(in)
		resp.Header.Del(operationHeader)
	} else if route := routeOf(req.Info); route.announces && s.peerName == "" {
		resp.Header.Set(operationHeader, route.decoration)
	}
}

// Finish counts the request, and queues its span if that is sampled.
func (s *Span) Finish(in format.Input) {
	c := s.config
	if in.Info.HealthCheck {
		s.withheld.Store(true)
		c.healthChecks.Inc()
		return
	}
	c.reasons[s.reason].Inc()
	if s.span == nil || !s.span.IsRecording() {
		return
	}
	in.Tokens = c.tracers.Tokens()
	route := routeOf(in.Info)
	rename(s.span, cmp.Or(route.operation, c.operation), in, cmp.Or(s.peerName, route.decoration, s.defaultName))
	c.describeRequest(s.span, in)
	describeOutcome(s.span, s.kind, in.Info, in.Response)
	describeGRPCStatus(s.span, in.Trailer)
	c.addCustomTags(s.span, route, in)
	if c.verbose {
		addEvent(s.span, "first_upstream_rx_byte_received", in.Info.Upstream.Answered)
		addEvent(s.span, "first_downstream_tx_byte_sent", s.responded)
		if in.Response != nil {
			addEvent(s.span, "last_downstream_tx_byte_sent", in.End)
		}
	}
	s.span.End(trace.WithTimestamp(in.End))
}

// rename goes by template, unless that is nil or gives nothing.
func rename(span trace.Span, template *format.Template, in format.Input, name string) {
	if template != nil {
		name = cmp.Or(template.Text(in), name)
	}
	span.SetName(cut(name, maxText))
}

func addEvent(span trace.Span, name string, at time.Time) {
	if !at.IsZero() {
		span.AddEvent(name, trace.WithTimestamp(at))
	}
}
