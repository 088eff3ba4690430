package tracing

import (
	"strings"

	"go.opentelemetry.io/otel/trace"

	"github.com/sendling/sendling/internal/message"
)

const (
	b3Single   = "b3"
	b3TraceID  = "x-b3-traceid"
	b3SpanID   = "x-b3-spanid"
	b3ParentID = "x-b3-parentspanid"
	b3Sampled  = "x-b3-sampled"
	b3Flags    = "x-b3-flags"
	// shortIDPadding makes a trace ID of 64 bits one of 128.
	shortIDPadding = "0000000000000000"
)

// b3 is Zipkin's dialect. OpenTelemetry's propagator for it loses the parent's ID, a decision
// that comes without IDs, and the length of a short ID.
type b3 struct {
	// withW3C reads traceparent if there is no B3, and writes both.
	withW3C bool
}

func (d b3) extract(header *message.Header) caller {
	// The four parts of the single header, in its order.
	parts := [...]string{header.Get(b3TraceID), header.Get(b3SpanID), header.Get(b3Sampled), header.Get(b3ParentID)}
	if header.Get(b3Flags) == "1" {
		parts[2] = "d"
	}
	if single := header.Get(b3Single); len(single) == 1 {
		parts = [...]string{"", "", single, ""}
	} else if single != "" {
		clear(parts[:])
		copy(parts[:], strings.SplitN(single, "-", len(parts)))
	}

	var from caller
	switch parts[2] {
	case "1", "true", "d":
		from.decided, from.sampled = true, true
	case "0", "false":
		from.decided = true
	}
	if len(parts[0]) == len(shortIDPadding) {
		parts[0] = shortIDPadding + parts[0]
	}
	traceID, badTrace := trace.TraceIDFromHex(parts[0])
	spanID, badSpan := trace.SpanIDFromHex(parts[1])
	if badTrace == nil && badSpan == nil {
		from.span = trace.NewSpanContext(trace.SpanContextConfig{TraceID: traceID, SpanID: spanID, Remote: true})
		if parent, err := trace.SpanIDFromHex(parts[3]); err == nil {
			from.parent = parent
		}
	} else if d.withW3C && !from.decided {
		return w3c{}.extract(header)
	}
	return from
}

func (d b3) inject(header *message.Header, own trace.SpanContext, parent trace.SpanID) {
	traceID, spanID, sampled := d.traceID(own.TraceID()), own.SpanID().String(), "0"
	if own.IsSampled() {
		sampled = "1"
	}
	header.Set(b3TraceID, traceID)
	header.Set(b3SpanID, spanID)
	header.Set(b3Sampled, sampled)
	header.Del(b3ParentID)
	if parent.IsValid() {
		header.Add(b3ParentID, parent.String())
	}
	// It takes precedence, so as the caller wrote it, it would hide our span.
	if header.Has(b3Single) {
		single := traceID + "-" + spanID + "-" + sampled
		if parent.IsValid() {
			single += "-" + parent.String()
		}
		header.Set(b3Single, single)
	}
	if d.withW3C {
		w3c{}.inject(header, own, parent)
	}
}

func (b3) traceID(id trace.TraceID) string { return strings.TrimPrefix(id.String(), shortIDPadding) }
