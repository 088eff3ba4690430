package statsink

import (
	"context"
	"fmt"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	metricspb "go.opentelemetry.io/proto/otlp/metrics/v1"
	resourcepb "go.opentelemetry.io/proto/otlp/resource/v1"

	"github.com/sendling/sendling/internal/telemetry/otlp"
)

// metricsExporter is an [sdkmetric.Exporter] that sends over the proxy's own clusters.
type metricsExporter struct {
	client    *otlp.Client
	resource  *resourcepb.Resource
	maxPoints int
	schedule  *schedule
}

func (*metricsExporter) Temporality(kind sdkmetric.InstrumentKind) metricdata.Temporality {
	return sdkmetric.DefaultTemporalitySelector(kind)
}

func (*metricsExporter) Aggregation(kind sdkmetric.InstrumentKind) sdkmetric.Aggregation {
	return sdkmetric.DefaultAggregationSelector(kind)
}

func (*metricsExporter) ForceFlush(context.Context) error { return nil }
func (*metricsExporter) Shutdown(context.Context) error   { return nil }

// Export returns no error, which the SDK would print past the proxy's log. It also does
// without the SDK's context, which ends at shutdown and would lose the deltas under way.
func (e *metricsExporter) Export(_ context.Context, data *metricdata.ResourceMetrics) error {
	b := batches{limit: e.maxPoints}
	for _, scope := range data.ScopeMetrics {
		for _, metric := range scope.Metrics {
			b.add(metric)
		}
	}
	for _, metrics := range b.all {
		rejected, err := e.client.Export(e.schedule.life, &metricspb.MetricsData{ResourceMetrics: []*metricspb.ResourceMetrics{{
			Resource: e.resource, ScopeMetrics: []*metricspb.ScopeMetrics{{Metrics: metrics}},
		}}})
		if err != nil {
			e.schedule.report(fmt.Errorf("%s: %w", e.client, err))
			break
		}
		if rejected > 0 {
			e.schedule.report(fmt.Errorf("%s rejected %d data points", e.client, rejected))
		}
	}
	return nil
}

// batches sorts metrics into requests of at most limit points.
type batches struct {
	limit, room int
	all         [][]*metricspb.Metric
}

func (b *batches) add(metric metricdata.Metrics) {
	switch data := metric.Data.(type) {
	case metricdata.Gauge[int64]:
		split(b, convertAll(data.DataPoints, numberPoint), func(points []*metricspb.NumberDataPoint) *metricspb.Metric {
			return &metricspb.Metric{Name: metric.Name, Data: &metricspb.Metric_Gauge{Gauge: &metricspb.Gauge{DataPoints: points}}}
		})
	case metricdata.Sum[int64]:
		split(b, convertAll(data.DataPoints, numberPoint), func(points []*metricspb.NumberDataPoint) *metricspb.Metric {
			return &metricspb.Metric{Name: metric.Name, Data: &metricspb.Metric_Sum{Sum: &metricspb.Sum{
				DataPoints: points, IsMonotonic: data.IsMonotonic, AggregationTemporality: wireTemporality(data.Temporality),
			}}}
		})
	case metricdata.Histogram[float64]:
		split(b, convertAll(data.DataPoints, histogramPoint), func(points []*metricspb.HistogramDataPoint) *metricspb.Metric {
			return &metricspb.Metric{Name: metric.Name, Data: &metricspb.Metric_Histogram{Histogram: &metricspb.Histogram{
				DataPoints: points, AggregationTemporality: wireTemporality(data.Temporality),
			}}}
		})
	}
}

func split[Point any](b *batches, points []Point, metricOf func([]Point) *metricspb.Metric) {
	for len(points) > 0 {
		if b.room == 0 {
			b.all, b.room = append(b.all, nil), b.limit
		}
		n, last := min(b.room, len(points)), len(b.all)-1
		b.all[last] = append(b.all[last], metricOf(points[:n]))
		points, b.room = points[n:], b.room-n
	}
}

func convertAll[From, To any](list []From, convert func(From) To) []To {
	converted := make([]To, len(list))
	for i, item := range list {
		converted[i] = convert(item)
	}
	return converted
}

func numberPoint(p metricdata.DataPoint[int64]) *metricspb.NumberDataPoint {
	point := &metricspb.NumberDataPoint{
		Attributes: wireAttributes(p.Attributes), TimeUnixNano: uint64(p.Time.UnixNano()), Value: &metricspb.NumberDataPoint_AsInt{AsInt: p.Value},
	}
	if !p.StartTime.IsZero() {
		point.StartTimeUnixNano = uint64(p.StartTime.UnixNano())
	}
	return point
}

func histogramPoint(p metricdata.HistogramDataPoint[float64]) *metricspb.HistogramDataPoint {
	return &metricspb.HistogramDataPoint{
		Attributes: wireAttributes(p.Attributes), StartTimeUnixNano: uint64(p.StartTime.UnixNano()), TimeUnixNano: uint64(p.Time.UnixNano()),
		Count: p.Count, Sum: &p.Sum, ExplicitBounds: p.Bounds, BucketCounts: p.BucketCounts,
	}
}

func wireAttributes(set attribute.Set) []*commonpb.KeyValue {
	return convertAll(set.ToSlice(), func(kv attribute.KeyValue) *commonpb.KeyValue { return otlp.Text(string(kv.Key), kv.Value.AsString()) })
}

func wireTemporality(t metricdata.Temporality) metricspb.AggregationTemporality {
	if t == metricdata.DeltaTemporality {
		return metricspb.AggregationTemporality_AGGREGATION_TEMPORALITY_DELTA
	}
	return metricspb.AggregationTemporality_AGGREGATION_TEMPORALITY_CUMULATIVE
}
