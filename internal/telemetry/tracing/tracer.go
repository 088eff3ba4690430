package tracing

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/sendling/sendling/internal/message"
)

// sharedKey marks a span that has its caller's ID. Only Zipkin has such spans, and it does not export the key.
const sharedKey = attribute.Key("sendling.shared_span")

// tracer is a compiled provider. It builds its part of OpenTelemetry's SDK for the first request.
type tracer struct {
	dialect dialect
	// sampler is nil if the caller, or else the connection manager, decides.
	sampler sdktrace.Sampler
	ids     idGenerator
	queue   *queue

	namesByHost, sharesSpans, splitsSpans bool

	once     sync.Once
	provider *sdktrace.TracerProvider
	sdk      trace.Tracer
}

// dialect is a way to write a trace's context in headers.
type dialect interface {
	extract(header *message.Header) caller
	inject(header *message.Header, own trace.SpanContext, parent trace.SpanID)
	traceID(id trace.TraceID) string
}

// caller is what a request says of the span that it came from.
type caller struct {
	// span is invalid if the request starts a trace, even if it is decided.
	span             trace.SpanContext
	parent           trace.SpanID
	decided, sampled bool
}

// position is a span with its parent's ID, which B3 passes on.
type position struct {
	span   trace.Span
	parent trace.SpanID
}

// opening tells the SDK's sampler and generator of IDs about the span that is starting.
type opening struct {
	// req is nil for the span of an attempt.
	req     *message.Request
	sampled bool
	// id is zero unless the span takes its caller's.
	id trace.SpanID
}

type openingKey struct{}

func openingOf(ctx context.Context) opening {
	o, _ := ctx.Value(openingKey{}).(opening)
	return o
}

func (t *tracer) startRequest(req *message.Request, kind trace.SpanKind, sampled bool) position {
	from := t.dialect.extract(&req.Header)
	if from.decided {
		sampled = from.sampled
	}
	o := opening{req: req, sampled: sampled}
	options := []trace.SpanStartOption{trace.WithSpanKind(kind), trace.WithTimestamp(req.Info.Start)}
	if t.sharesSpans && kind == trace.SpanKindServer && from.span.IsValid() {
		o.id, from.span = from.span.SpanID(), from.span.WithSpanID(from.parent)
		options = append(options, trace.WithAttributes(sharedKey.Bool(true)))
	}
	return t.start(from.span, o, options...)
}

func (t *tracer) startChild(parent trace.SpanContext) position {
	return t.start(parent, opening{sampled: true}, trace.WithSpanKind(trace.SpanKindClient))
}

// start leaves the name for the end, when the last route is known.
func (t *tracer) start(parent trace.SpanContext, o opening, options ...trace.SpanStartOption) position {
	t.once.Do(t.build)
	ctx := context.WithValue(trace.ContextWithSpanContext(context.Background(), parent), openingKey{}, o)
	_, span := t.sdk.Start(ctx, "", options...)
	return position{span, parent.SpanID()}
}

// build gives every setting that the SDK would otherwise take from OTEL_* variables.
func (t *tracer) build() {
	const maxTags, maxEvents = 256, 16
	t.provider = sdktrace.NewTracerProvider(
		sdktrace.WithSampler(decider{t.sampler}),
		sdktrace.WithIDGenerator(t.ids),
		sdktrace.WithRawSpanLimits(sdktrace.SpanLimits{AttributeValueLengthLimit: -1, AttributeCountLimit: maxTags, EventCountLimit: maxEvents}),
		sdktrace.WithSpanProcessor(t.queue.open()),
	)
	t.sdk = t.provider.Tracer("envoy")
}

// stop sends what is queued, if the collector takes it in time.
func (t *tracer) stop() {
	t.once.Do(func() { t.sdk = noop.Tracer{} })
	if t.provider != nil {
		const patience = 2 * time.Second
		defer t.queue.giveUp()
		defer time.AfterFunc(patience, t.queue.giveUp).Stop()
		_ = t.provider.Shutdown(context.Background()) // The queue counts what is lost.
	}
}

// decider asks the configured sampler about a request's span, and otherwise follows the opening.
type decider struct{ configured sdktrace.Sampler }

func (d decider) ShouldSample(p sdktrace.SamplingParameters) sdktrace.SamplingResult {
	o := openingOf(p.ParentContext)
	if d.configured != nil && o.req != nil {
		return d.configured.ShouldSample(p)
	}
	return verdict(p, o.sampled)
}

func (decider) Description() string { return "ConnectionManager" }

func verdict(p sdktrace.SamplingParameters, sampled bool) sdktrace.SamplingResult {
	result := sdktrace.SamplingResult{Tracestate: trace.SpanContextFromContext(p.ParentContext).TraceState()}
	if sampled {
		result.Decision = sdktrace.RecordAndSample
	}
	return result
}

// idGenerator makes IDs that are unique, not secret.
type idGenerator struct {
	// short leaves the first half of a trace's ID zero, and timestamped starts it with the time.
	short, timestamped bool
}

func (g idGenerator) NewIDs(ctx context.Context) (trace.TraceID, trace.SpanID) {
	var id trace.TraceID
	binary.BigEndian.PutUint64(id[8:], max(1, rand.Uint64()))
	used := id[8:]
	if !g.short {
		used = id[:]
		binary.BigEndian.PutUint64(used, rand.Uint64())
	}
	if g.timestamped {
		binary.BigEndian.PutUint32(used, uint32(time.Now().Unix()))
	}
	return id, g.NewSpanID(ctx, id)
}

func (idGenerator) NewSpanID(ctx context.Context, _ trace.TraceID) trace.SpanID {
	id := openingOf(ctx).id
	if !id.IsValid() {
		binary.BigEndian.PutUint64(id[:], max(1, rand.Uint64()))
	}
	return id
}
