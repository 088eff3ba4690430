package accesslog

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	otellog "go.opentelemetry.io/otel/log"
	sdklog "go.opentelemetry.io/otel/sdk/log"
	"go.opentelemetry.io/otel/sdk/resource"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	logspb "go.opentelemetry.io/proto/otlp/logs/v1"
	resourcepb "go.opentelemetry.io/proto/otlp/resource/v1"

	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/otlp"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	// maxRecords and maxRecordText bound what waits for a collector.
	maxRecords    = 2048
	maxRecordText = 2 * maxMessage
	// recordOverhead is about what a record takes on the wire besides its text.
	recordOverhead = 32
)

// destination is where records go, and as whose.
type destination struct {
	client     *otlp.Client
	resource   *resourcepb.Resource
	patience   patience
	statPrefix string
}

// pipeline is the SDK's batch processor, with an exporter that sends over the proxy's own clusters.
type pipeline struct {
	destination
	provider         *sdklog.LoggerProvider
	logger           otellog.Logger
	log              *slog.Logger
	warned           logging.Throttle
	written, dropped *stats.Counter
	// users is guarded by the lock of Sinks.
	users int

	// inUse ends at stop, and life closeTimeout later.
	inUse, life   context.Context
	stop, endLife func()
	// full says that enough has gathered to be sent before its time.
	full chan struct{}

	// The SDK's queue neither weighs its records nor tells of those that it drops, so they
	// are admitted here.
	mu          sync.Mutex
	count, size int
}

func newPipeline(d destination, log *slog.Logger, scope stats.Scope) *pipeline {
	if d.statPrefix != "" {
		scope = scope.Sub(d.statPrefix)
	}
	p := &pipeline{
		destination: d, log: log.With("collector", d.client.String()), full: make(chan struct{}, 1),
		written: scope.Counter("logs_written"), dropped: scope.Counter("logs_dropped"),
	}
	p.inUse, p.stop = context.WithCancel(context.Background())
	p.life, p.endLife = outlast(p.inUse, closeTimeout)
	// Every limit is stated, since the SDK would otherwise take it from the environment.
	batcher := sdklog.NewBatchProcessor(p,
		sdklog.WithMaxQueueSize(maxRecords), sdklog.WithExportMaxBatchSize(maxRecords/4), sdklog.WithExportInterval(d.patience.interval))
	p.provider = sdklog.NewLoggerProvider(sdklog.WithProcessor(batcher), sdklog.WithResource(resource.Empty()),
		sdklog.WithAttributeCountLimit(-1), sdklog.WithAttributeValueLengthLimit(-1), sdklog.WithAttributeValueDepthLimit(-1))
	p.logger = p.provider.Logger("access_log")
	return p
}

// emit never waits. size is the length of the record's text.
func (p *pipeline) emit(ctx context.Context, record otellog.Record, size int) {
	size += recordOverhead
	p.mu.Lock()
	admitted := p.count < maxRecords && p.size+size <= maxRecordText && p.inUse.Err() == nil
	if admitted {
		p.count, p.size = p.count+1, p.size+size
	}
	full := p.size >= p.patience.size
	p.mu.Unlock()
	if !admitted {
		p.dropped.Inc()
		return
	}
	if p.logger.Emit(ctx, record); full {
		signal(p.full)
	}
}

// run can leave the SDK's errors aside, as they are only Export's.
func (p *pipeline) run() {
	defer p.endLife()
	for {
		select {
		case <-p.full:
			_ = p.provider.ForceFlush(context.Background())
		case <-p.inUse.Done():
			_ = p.provider.Shutdown(context.Background())
			return
		}
	}
}

// Export implements [sdklog.Exporter]. It returns no error, which the SDK would print past the proxy's log.
func (p *pipeline) Export(_ context.Context, records []sdklog.Record) error {
	if len(records) == 0 {
		return nil
	}
	p.mu.Lock()
	p.size, p.count = p.size-p.size*len(records)/p.count, p.count-len(records)
	p.mu.Unlock()

	wire := make([]*logspb.LogRecord, len(records))
	for i := range records {
		wire[i] = wireRecord(&records[i])
	}
	rejected, err := p.client.Export(p.life, &logspb.LogsData{ResourceLogs: []*logspb.ResourceLogs{{
		Resource: p.resource, ScopeLogs: []*logspb.ScopeLogs{{LogRecords: wire}},
	}}})
	lost := min(int(rejected), len(records))
	if err != nil {
		if lost = len(records); p.warned.Allow(10 * time.Minute) {
			p.log.Warn("cannot export access logs, so entries are lost", "error", err)
		}
	}
	p.dropped.Add(uint64(lost))
	p.written.Add(uint64(len(records) - lost))
	return nil
}

func (*pipeline) ForceFlush(context.Context) error { return nil }
func (*pipeline) Shutdown(context.Context) error   { return nil }

func wireRecord(r *sdklog.Record) *logspb.LogRecord {
	wire := &logspb.LogRecord{
		TimeUnixNano: uint64(r.Timestamp().UnixNano()), ObservedTimeUnixNano: uint64(r.ObservedTimestamp().UnixNano()), Body: wireValue(r.Body()),
	}
	for pair := range r.WalkAttributes {
		wire.Attributes = append(wire.Attributes, wirePair(pair))
	}
	if id := r.TraceID(); id.IsValid() {
		wire.TraceId = id[:]
	}
	if id := r.SpanID(); id.IsValid() {
		wire.SpanId = id[:]
	}
	return wire
}

func wirePair(pair attribute.KeyValue) *commonpb.KeyValue {
	return &commonpb.KeyValue{Key: string(pair.Key), Value: wireValue(pair.Value)}
}

// wireValue knows the kinds that a log's format can make.
func wireValue(v attribute.Value) *commonpb.AnyValue {
	switch v.Type() {
	case attribute.STRING:
		return &commonpb.AnyValue{Value: &commonpb.AnyValue_StringValue{StringValue: v.AsString()}}
	case attribute.MAP:
		list := new(commonpb.KeyValueList)
		for _, pair := range v.AsMap() {
			list.Values = append(list.Values, wirePair(pair))
		}
		return &commonpb.AnyValue{Value: &commonpb.AnyValue_KvlistValue{KvlistValue: list}}
	case attribute.SLICE:
		list := new(commonpb.ArrayValue)
		for _, element := range v.AsSlice() {
			list.Values = append(list.Values, wireValue(element))
		}
		return &commonpb.AnyValue{Value: &commonpb.AnyValue_ArrayValue{ArrayValue: list}}
	}
	return nil
}
