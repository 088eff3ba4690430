package admin

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

// exposition gathers statistics into families. Names that differ in the store can become
// equal here, and a scraper rejects a whole page for one clash, so it keeps them apart.
//
// It does without the Prometheus client's registry, which costs start-up time.
type exposition struct {
	families map[string]*dto.MetricFamily
	series   map[string]bool
	common   []stats.Label
}

// commonLabels are those of --stats-tag.
func (h *handler) commonLabels() (labels []stats.Label) {
	for _, tag := range h.source.CommandLine.GetStatsTag() {
		name, value, _ := strings.Cut(tag, ":")
		labels = append(labels, stats.Label{Name: name, Value: value})
	}
	return labels
}

func (s selection) writePrometheus(w io.Writer, common []stats.Label) {
	page := exposition{families: make(map[string]*dto.MetricFamily), series: make(map[string]bool), common: common}
	// Histograms go first, to claim the names of their _bucket, _sum and _count series.
	for _, e := range s.histograms {
		page.add(e.Identity, dto.MetricType_HISTOGRAM).Histogram = toHistogram(e.Stat)
	}
	for _, e := range s.counters {
		page.add(e.Identity, dto.MetricType_COUNTER).Counter = &dto.Counter{Value: new(float64(e.Stat.Value()))}
	}
	for _, e := range s.gauges {
		page.add(e.Identity, dto.MetricType_GAUGE).Gauge = &dto.Gauge{Value: new(float64(e.Stat.Value()))}
	}
	for _, e := range s.texts {
		e.Labels = append(slices.Clip(e.Labels), stats.Label{Name: "text_value", Value: e.Stat.Value()})
		page.add(e.Identity, dto.MetricType_GAUGE).Gauge = &dto.Gauge{Value: new(0.0)}
	}
	for _, name := range slices.Sorted(maps.Keys(page.families)) {
		if _, err := expfmt.MetricFamilyToText(w, page.families[name]); err != nil {
			return // The client has gone.
		}
	}
}

func (x exposition) add(id stats.Identity, kind dto.MetricType) *dto.Metric {
	name := stats.PrometheusName(id.Family)
	if !id.Foreign {
		name = "envoy_" + name
	}
	for x.clashes(name, kind) {
		name += "_" + strings.ToLower(kind.String())
	}
	if x.families[name] == nil {
		x.families[name] = &dto.MetricFamily{Name: &name, Type: &kind}
	}

	labels := toLabels(slices.Concat(x.common, id.Labels))
	series := fmt.Sprintf("%s%q", name, labels) // Maps print in the order of their keys.
	if x.series[series] {
		labels["envoy_stat_name"] = strings.Trim(strconv.QuoteToASCII(id.Name), `"`)
	}
	x.series[series] = true

	metric := &dto.Metric{}
	for _, label := range slices.Sorted(maps.Keys(labels)) {
		metric.Label = append(metric.Label, &dto.LabelPair{Name: &label, Value: new(labels[label])})
	}
	x.families[name].Metric = append(x.families[name].Metric, metric)
	return metric
}

func (x exposition) clashes(name string, kind dto.MetricType) bool {
	if family := x.families[name]; family != nil {
		return family.GetType() != kind
	}
	return slices.ContainsFunc([]string{"_bucket", "_sum", "_count"}, func(suffix string) bool {
		base, ok := strings.CutSuffix(name, suffix)
		return ok && x.families[base].GetType() == dto.MetricType_HISTOGRAM
	})
}

func toLabels(list []stats.Label) map[string]string {
	labels := make(map[string]string, len(list))
	for _, label := range list {
		// To Prometheus an empty label is an absent one.
		if label.Value != "" {
			name := stats.PrometheusName(label.Name)
			if name == "le" || name == "" || name[0] <= '9' {
				name = "_" + name // A tag of the configuration's would otherwise spoil the page.
			}
			labels[name] = strings.ToValidUTF8(label.Value, "\ufffd")
		}
	}
	return labels
}

func toHistogram(histogram *stats.Histogram) *dto.Histogram {
	buckets, count, sum := histogram.Snapshot()
	result := &dto.Histogram{SampleCount: &count, SampleSum: &sum}
	for _, bucket := range buckets {
		result.Bucket = append(result.Bucket, &dto.Bucket{UpperBound: &bucket.UpperBound, CumulativeCount: &bucket.Count})
	}
	return result
}
