package statsink

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	metricsv3 "github.com/envoyproxy/go-control-plane/envoy/config/metrics/v3"
	servicev3 "github.com/envoyproxy/go-control-plane/envoy/service/metrics/v3"
	dto "github.com/prometheus/client_model/go"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/protopart"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// metricsService streams to Envoy's MetricsService.
type metricsService struct {
	cfg    *metricsv3.MetricsServiceConfig
	node   *corev3.Node
	server *controlplane.Service
	// call is nil until the first flush.
	call *metricsCall
}

type metricsCall struct {
	stream servicev3.MetricsService_StreamMetricsClient
	cancel context.CancelFunc
	// identifier is nil once it is sent.
	identifier *servicev3.StreamMetricsMessage_Identifier
	// ended is closed once outcome is set.
	ended   chan struct{}
	outcome error
}

func (m *metricsService) run(s *schedule) {
	s.repeat(func(ctx context.Context, snap *snapshot) error {
		if err := m.connect(s); err != nil {
			return err
		}
		defer context.AfterFunc(ctx, m.call.cancel)()
		for families := range slices.Chunk(m.families(snap), cmp.Or(int(m.cfg.GetBatchSize()), math.MaxInt32)) {
			if m.call.stream.Send(&servicev3.StreamMetricsMessage{Identifier: m.call.identifier, EnvoyMetrics: families}) != nil {
				return m.hangUp()
			}
			m.call.identifier = nil
		}
		return nil
	})
	if m.call != nil {
		_ = m.call.stream.CloseSend()
		<-m.call.ended // The schedule's life bounds this.
		m.call.cancel()
	}
}

// connect replaces a call that has ended.
func (m *metricsService) connect(s *schedule) error {
	if m.call != nil {
		select {
		case <-m.call.ended:
			s.report(m.hangUp())
		default:
			return nil
		}
	}
	ctx, cancel := context.WithCancel(s.life)
	stream, err := servicev3.NewMetricsServiceClient(m.server.Conn()).StreamMetrics(ctx)
	if err != nil {
		cancel()
		return m.describe(err)
	}
	call := &metricsCall{stream: stream, cancel: cancel, identifier: &servicev3.StreamMetricsMessage_Identifier{Node: m.node}, ended: make(chan struct{})}
	go func() {
		defer close(call.ended)
		call.outcome = stream.RecvMsg(new(servicev3.StreamMetricsResponse))
	}()
	m.call = call
	return nil
}

func (m *metricsService) hangUp() error {
	call := m.call
	m.call = nil
	call.cancel()
	<-call.ended
	return m.describe(call.outcome)
}

// describe gives only the status, since a server's words may repeat a credential.
func (m *metricsService) describe(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the call to %s ended with gRPC status %s", m.server, status.Code(err))
}

func (m *metricsService) families(snap *snapshot) (families []*dto.MetricFamily) {
	add := func(id stats.Identity, kind dto.MetricType, metric *dto.Metric) {
		name := id.Name
		if m.cfg.GetEmitTagsAsLabels() {
			name = id.Family
			for _, label := range id.Labels {
				metric.Label = append(metric.Label, &dto.LabelPair{Name: new(label.Tag()), Value: new(protopart.Text(label.Value))})
			}
		}
		metric.TimestampMs = new(snap.at.UnixMilli())
		families = append(families, &dto.MetricFamily{Name: new(protopart.Text(name)), Type: &kind, Metric: []*dto.Metric{metric}})
	}
	for _, c := range snap.counters {
		value := c.total
		if m.cfg.GetReportCountersAsDeltas().GetValue() {
			value = c.delta
		}
		add(c.Identity, dto.MetricType_COUNTER, &dto.Metric{Counter: &dto.Counter{Value: new(float64(value))}})
	}
	for _, g := range snap.gauges {
		add(g.Identity, dto.MetricType_GAUGE, &dto.Metric{Gauge: &dto.Gauge{Value: new(float64(g.value))}})
	}
	for _, h := range snap.histograms {
		if m.cfg.GetHistogramEmitMode() != metricsv3.HistogramEmitMode_HISTOGRAM {
			add(h.Identity, dto.MetricType_SUMMARY, &dto.Metric{Summary: h.delta.summary()})
		}
		if m.cfg.GetHistogramEmitMode() != metricsv3.HistogramEmitMode_SUMMARY {
			add(h.Identity, dto.MetricType_HISTOGRAM, &dto.Metric{Histogram: h.delta.histogram()})
		}
	}
	return families
}

func (d distribution) summary() *dto.Summary {
	summary, estimates := &dto.Summary{SampleCount: &d.count, SampleSum: &d.sum}, stats.Estimate(d.buckets, d.count)
	for i, percentile := range stats.Percentiles() {
		value := math.NaN()
		if estimates != nil {
			value = estimates[i]
		}
		summary.Quantile = append(summary.Quantile, &dto.Quantile{Quantile: new(percentile / 100), Value: &value})
	}
	return summary
}

func (d distribution) histogram() *dto.Histogram {
	result := &dto.Histogram{SampleCount: &d.count, SampleSum: &d.sum}
	for _, bucket := range d.buckets {
		result.Bucket = append(result.Bucket, &dto.Bucket{UpperBound: &bucket.UpperBound, CumulativeCount: &bucket.Count})
	}
	return result
}
