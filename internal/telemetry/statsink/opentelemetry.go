package statsink

import (
	"cmp"
	"context"
	"math"
	"time"

	otelv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/stat_sinks/open_telemetry/v3"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.opentelemetry.io/otel/sdk/resource"
	resourcepb "go.opentelemetry.io/proto/otlp/resource/v1"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/protopart"
	"github.com/sendling/sendling/internal/telemetry/otlp"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// openTelemetry produces the store's statistics for the SDK's periodic reader.
type openTelemetry struct {
	cfg      *otelv3.SinkConfig
	exporter metricsExporter
	started  time.Time
}

func compileOpenTelemetry(ctx extension.Context, cfg *otelv3.SinkConfig) sink {
	return &openTelemetry{cfg: cfg, exporter: metricsExporter{
		client:    otlp.Compile(ctx.Scope, ctx.Callouts, otlp.Metrics, cfg.GetGrpcService(), cfg.GetHttpService()),
		resource:  &resourcepb.Resource{Attributes: otlp.Detect(ctx.Scope.Field("resource_detectors"), cfg.GetResourceDetectors())},
		maxPoints: cmp.Or(int(cfg.GetMaxDataPointsPerRequest()), math.MaxInt32),
	}}
}

func (o *openTelemetry) run(s *schedule) {
	const never = 100 * 365 * 24 * time.Hour
	o.started, o.exporter.schedule = s.last, s
	// The exporter keeps its own time limits, and reports its own errors.
	periodic := sdkmetric.NewPeriodicReader(&o.exporter,
		sdkmetric.WithProducer(o), sdkmetric.WithInterval(cmp.Or(s.interval, never)), sdkmetric.WithTimeout(never))
	provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(periodic), sdkmetric.WithResource(resource.Empty()))
	for {
		select {
		case <-s.asked:
			s.report(provider.ForceFlush(context.Background()))
		case <-s.stop:
			s.report(provider.Shutdown(context.Background()))
			return
		}
	}
}

// Produce implements [sdkmetric.Producer]. Statistics of one name become the points of one metric.
func (o *openTelemetry) Produce(context.Context) ([]metricdata.ScopeMetrics, error) {
	snap := o.exporter.schedule.read()
	var metrics []metricdata.Metrics

	temporality, start := o.period(o.cfg.GetReportCountersAsDeltas(), snap)
	for name, points := range group(o, snap.counters, func(c counter) (stats.Identity, metricdata.DataPoint[int64]) {
		value := c.total
		if temporality == metricdata.DeltaTemporality {
			value = c.delta
		}
		return c.Identity, metricdata.DataPoint[int64]{Attributes: o.attributes(c.Identity), StartTime: start, Time: snap.at, Value: int64(value)}
	}) {
		metrics = append(metrics, metricdata.Metrics{Name: name, Data: metricdata.Sum[int64]{DataPoints: points, Temporality: temporality, IsMonotonic: true}})
	}

	for name, points := range group(o, snap.gauges, func(g gauge) (stats.Identity, metricdata.DataPoint[int64]) {
		return g.Identity, metricdata.DataPoint[int64]{Attributes: o.attributes(g.Identity), Time: snap.at, Value: g.value}
	}) {
		metrics = append(metrics, metricdata.Metrics{Name: name, Data: metricdata.Gauge[int64]{DataPoints: points}})
	}

	temporality, start = o.period(o.cfg.GetReportHistogramsAsDeltas(), snap)
	for name, points := range group(o, snap.histograms, func(h histogram) (stats.Identity, metricdata.HistogramDataPoint[float64]) {
		point := h.total.point()
		if temporality == metricdata.DeltaTemporality {
			point = h.delta.point()
		}
		point.Attributes, point.StartTime, point.Time = o.attributes(h.Identity), start, snap.at
		return h.Identity, point
	}) {
		metrics = append(metrics, metricdata.Metrics{Name: name, Data: metricdata.Histogram[float64]{DataPoints: points, Temporality: temporality}})
	}
	return []metricdata.ScopeMetrics{{Metrics: metrics}}, nil
}

func group[Stat, Point any](o *openTelemetry, list []Stat, convert func(Stat) (stats.Identity, Point)) map[string][]Point {
	byName := make(map[string][]Point)
	for _, stat := range list {
		id, point := convert(stat)
		name := o.name(id)
		byName[name] = append(byName[name], point)
	}
	return byName
}

func (o *openTelemetry) period(asDeltas bool, snap *snapshot) (_ metricdata.Temporality, start time.Time) {
	if asDeltas {
		return metricdata.DeltaTemporality, snap.since
	}
	return metricdata.CumulativeTemporality, o.started
}

func (o *openTelemetry) name(id stats.Identity) string {
	name := id.Name
	if compile.Bool(o.cfg.GetUseTagExtractedName(), true) {
		name = id.Family
	}
	if o.cfg.GetPrefix() != "" {
		name = o.cfg.GetPrefix() + "." + name
	}
	return protopart.Text(name)
}

func (o *openTelemetry) attributes(id stats.Identity) attribute.Set {
	var list []attribute.KeyValue
	if compile.Bool(o.cfg.GetEmitTagsAsAttributes(), true) {
		for _, label := range id.Labels {
			list = append(list, attribute.String(label.Tag(), label.Value))
		}
	}
	return attribute.NewSet(list...)
}

func (d distribution) point() metricdata.HistogramDataPoint[float64] {
	point := metricdata.HistogramDataPoint[float64]{Count: d.count, Sum: d.sum}
	var below uint64
	for _, bucket := range d.buckets {
		point.Bounds, point.BucketCounts = append(point.Bounds, bucket.UpperBound), append(point.BucketCounts, bucket.Count-below)
		below = bucket.Count
	}
	point.BucketCounts = append(point.BucketCounts, d.count-below)
	return point
}
