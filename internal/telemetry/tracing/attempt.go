package tracing

import (
	"cmp"
	"errors"
	"strconv"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/message"
)

// Attempt is the span of one try at an upstream.
type Attempt struct {
	config  *Config
	span    trace.Span
	cluster string
}

// StartAttempt writes the trace's headers into a request that is about to be sent. It returns
// nil unless the attempt has a span to record, which the connection manager or ownSpan asks for.
func StartAttempt(req *message.Request, cluster string, retries int, ownSpan bool) *Attempt {
	s, traced := req.Info.Trace.(*Span)
	if !traced || s.span == nil {
		return nil
	}
	if req.Info.HealthCheck {
		s.withheld.Store(true)
	}
	if !s.Sampled() || !ownSpan && !s.config.upstreamSpans {
		s.Propagate(&req.Header)
		return nil
	}
	child := s.config.tracer.startChild(s.span.SpanContext())
	s.propagate(&req.Header, child)
	if retries > 0 {
		child.span.SetAttributes(attribute.String("retry.count", strconv.Itoa(retries)))
	}
	return &Attempt{config: s.config, span: child.span, cluster: cluster}
}

// Answered records the attempt's outcome. The span ends with the response's body.
func (a *Attempt) Answered(req *message.Request, resp *message.Response, err error) {
	// Tags are not shown the response: no filter has blanked an echoed credential in it yet.
	in, route, upstream := a.config.input(req), routeOf(req.Info), &req.Info.Upstream
	rename(a.span, cmp.Or(route.upstreamOperation, a.config.upstreamOperation), in, "router "+a.cluster+" egress")
	setTags(a.span, "http.protocol", upstream.Protocol.String(), "upstream_address", upstream.Host, "peer.address", upstream.Host)
	describeOutcome(a.span, trace.SpanKindClient, req.Info, resp)
	a.config.addCustomTags(a.span, route, in)
	if a.config.verbose && resp != nil {
		addEvent(a.span, "first_upstream_rx_byte_received", upstream.Answered)
	}
	switch {
	case err != nil:
		describeFailure(a.span, err)
	case resp.Body != nil && !req.AcceptsTunnel(resp.Status):
		resp.Body = &tracedBody{Body: resp.Body, span: a.span}
		return
	}
	a.span.End()
}

// describeFailure does not quote err, which may hold an upstream's words.
func describeFailure(span trace.Span, err error) {
	if reset, ok := errors.AsType[*message.UpstreamError](err); ok {
		setTags(span, "error.reason", reset.Reason.String())
	} else if timeout, ok := errors.AsType[message.Timeout](err); ok {
		setTags(span, "error.reason", timeout.Error())
	} else if !errors.Is(err, message.ErrNoHealthyUpstream) {
		setTags(span, "canceled", "true")
	}
	markFailed(span)
}

// tracedBody ends its span when it ends or is given up.
type tracedBody struct {
	message.Body
	span trace.Span
}

func (b *tracedBody) Next() ([]byte, error) {
	chunk, err := b.Body.Next()
	if err == nil {
		return chunk, nil
	}
	if bodyedit.IsEnd(err) {
		describeGRPCStatus(b.span, b.Trailer())
	} else {
		describeFailure(b.span, err)
	}
	b.span.End()
	return chunk, err
}

func (b *tracedBody) Close() {
	b.span.End()
	b.Body.Close()
}
