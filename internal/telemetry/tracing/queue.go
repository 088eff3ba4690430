package tracing

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	defaultQueueSize = 1024
	// maxQueueSize is a bound because the SDK allocates its queue whole.
	maxQueueSize = 1 << 16
	maxBatch     = 256
)

// sender sends one batch, and returns how many of its spans the collector rejected.
type sender func(ctx context.Context, spans []sdktrace.ReadOnlySpan) (rejected int64, err error)

// queue stands on both sides of the SDK's batching processor, which does not tell what it drops.
type queue struct {
	send     sender
	size     int
	interval time.Duration
	waiting  atomic.Int64

	// life ends when the last spans are given up.
	life   context.Context
	giveUp context.CancelFunc

	log           *slog.Logger
	failing       atomic.Bool
	sent, dropped *stats.Counter
}

// newQueue takes the tracer's name as statistics and runtime keys have it.
func (ts *Tracers) newQueue(s compile.Scope, name string, size uint32, send sender) *queue {
	const defaultMilliseconds, maxMilliseconds = 1000, 3_600_000
	interval := runtimekeys.Uint(s, "tracing."+name+".flush_interval_ms", defaultMilliseconds).Load()
	scope := ts.Stats.Sub("tracing").Sub(name)
	return &queue{
		send:     send,
		size:     int(min(max(size, 1), maxQueueSize)),
		interval: time.Duration(min(max(interval, 1), maxMilliseconds)) * time.Millisecond,
		log:      s.Log().With("component", "tracing", "tracer", name),
		sent:     scope.Counter("spans_sent"),
		dropped:  scope.Counter("spans_dropped"),
	}
}

// open starts the goroutine that sends, which ends with the processor.
func (q *queue) open() sdktrace.SpanProcessor {
	q.life, q.giveUp = context.WithCancel(context.Background())
	return admitter{queue: q, SpanProcessor: sdktrace.NewBatchSpanProcessor(q,
		sdktrace.WithMaxQueueSize(q.size), sdktrace.WithMaxExportBatchSize(min(maxBatch, (q.size+1)/2)), sdktrace.WithBatchTimeout(q.interval))}
}

type admitter struct {
	sdktrace.SpanProcessor
	queue *queue
}

func (a admitter) OnEnd(span sdktrace.ReadOnlySpan) {
	if q := a.queue; q.waiting.Add(1) > int64(q.size) {
		q.waiting.Add(-1)
		q.dropped.Inc()
		return
	}
	a.SpanProcessor.OnEnd(span)
}

// ExportSpans returns no error, which the SDK would print past our log.
func (q *queue) ExportSpans(_ context.Context, spans []sdktrace.ReadOnlySpan) error {
	count := int64(len(spans))
	q.waiting.Add(-count)
	lost, err := q.send(q.life, spans)
	if lost = min(lost, count); err != nil {
		lost = count
	}
	if wasFailing := q.failing.Swap(err != nil); err != nil && !wasFailing {
		q.log.Warn("spans are dropped until the collector takes them again", "error", err)
	}
	q.sent.Add(uint64(count - lost))
	q.dropped.Add(uint64(lost))
	return nil
}

func (*queue) Shutdown(context.Context) error { return nil }
