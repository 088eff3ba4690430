package stats

import (
	"cmp"
	"slices"
	"strings"
	"time"
	"unique"

	statspb "istio.io/api/envoy/extensions/stats"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	// namespace is Istio's, by which a bootstrap's stats_config selects these metrics.
	namespace = "istiocustom."
	prefix    = "istio_"
	// terminator is no part of any valid UTF-8.
	terminator = "\xff"
	// overflow stands for the values that the table had no room for.
	overflow = "overflow"
)

func validText(value string) string { return strings.ToValidUTF8(value, "\ufffd") }

// key tells one row from another.
type key struct {
	shape unique.Handle[string]
	labels
	// computed holds the value of each dimension, and a terminator after it.
	computed string
}

// weight counts a row with unusually long labels as several.
func (k *key) weight() uint64 {
	size := len(k.computed)
	for _, text := range &k.text {
		size += len(text)
	}
	return uint64(1 + size/1024)
}

// detach copies the values, each of which may keep a request's whole head in memory.
func (k *key) detach() {
	for i, text := range &k.text {
		k.text[i] = strings.Clone(text)
	}
}

// blur leaves only what has few values.
func (k *key) blur(g *group) {
	for i := range reporter {
		k.text[i] = overflow
	}
	k.keepOnly(g.kept &^ (1<<responseFlags | 1<<grpcStatus))
	k.computed = strings.Repeat(overflow+terminator, len(g.dimensions))
}

// list is in one form for all keys that Prometheus would take for the same, to which an empty label is an absent one.
func (k *key) list(g *group) []stats.Label {
	list := make([]stats.Label, 0, int(standardLabels)+len(g.dimensions))
	for l := range standardLabels {
		if g.kept.has(l) {
			list = append(list, stats.Label{Name: labelNames[l], Value: validText(k.value(l))})
		}
	}
	values := strings.Split(k.computed, terminator)
	for i, name := range g.dimensions {
		list = append(list, stats.Label{Name: name, Value: values[i]})
	}
	list = slices.DeleteFunc(list, func(l stats.Label) bool { return l.Value == "" })
	slices.SortFunc(list, func(a, b stats.Label) int { return cmp.Compare(a.Name, b.Name) })
	return list
}

// row is a group's series for one key.
type row struct {
	// instruments has one for each of the group's metrics.
	instruments []instrument
	life        time.Duration
}

// instrument has one field set.
type instrument struct {
	counter   *stats.Counter
	gauge     *stats.Gauge
	histogram *stats.Histogram
}

func newRow(scope stats.Scope, g *group, k *key) (row, *stats.Foreign) {
	source := scope.Foreign(namespace, k.list(g))
	r := row{instruments: make([]instrument, len(g.metrics)), life: g.life}
	for i, m := range g.metrics {
		switch m.kind {
		case statspb.MetricType_GAUGE:
			r.instruments[i].gauge = source.Gauge(prefix + m.name)
		case statspb.MetricType_HISTOGRAM:
			r.instruments[i].histogram = source.Histogram(prefix + m.name)
		default:
			r.instruments[i].counter = source.Counter(prefix + m.name)
		}
	}
	return r, source
}

func (i *instrument) record(m *metric, amount uint64) {
	switch {
	case i.counter != nil:
		i.counter.Add(amount)
	case i.gauge != nil:
		i.gauge.Set(int64(amount))
	default:
		i.histogram.Observe(m.inHistogram(amount))
	}
}
