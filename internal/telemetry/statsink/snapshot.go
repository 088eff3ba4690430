package statsink

import (
	"slices"
	"time"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

// snapshot is the statistics that were ever used, and how they changed since the one before.
type snapshot struct {
	since, at  time.Time
	counters   []counter
	gauges     []gauge
	histograms []histogram
}

type counter struct {
	stats.Identity
	total, delta uint64
}

type gauge struct {
	stats.Identity
	value int64
}

type histogram struct {
	stats.Identity
	total, delta distribution
	// samples are the latest of the sampled new observations.
	samples []float32
	sampled uint64
}

type distribution struct {
	// buckets are cumulative.
	buckets []stats.Bucket
	count   uint64
	sum     float64
}

func (d distribution) minus(before distribution) distribution {
	d.buckets = slices.Clone(d.buckets)
	for i, bucket := range before.buckets {
		d.buckets[i].Count -= bucket.Count
	}
	return distribution{d.buckets, d.count - before.count, d.sum - before.sum}
}

// reader takes snapshots for one sink.
type reader struct {
	store   *stats.Store
	refresh func()

	last       time.Time
	counters   map[*stats.Counter]uint64
	histograms map[*stats.Histogram]histogramMark
}

type histogramMark struct {
	total distribution
	seen  uint64
}

func (r *reader) read() *snapshot {
	r.refresh()
	snap := &snapshot{since: r.last, at: time.Now(), counters: r.readCounters(), histograms: r.readHistograms()}
	for _, e := range r.store.Gauges() {
		if e.Stat.Used() {
			snap.gauges = append(snap.gauges, gauge{e.Identity, e.Stat.Value()})
		}
	}
	r.last = snap.at
	return snap
}

func (r *reader) readCounters() (list []counter) {
	marks := make(map[*stats.Counter]uint64, len(r.counters))
	for _, e := range r.store.Counters() {
		if !e.Stat.Used() {
			continue
		}
		total, before := e.Stat.Value(), r.counters[e.Stat]
		if before > total {
			before = 0 // An operator has reset it.
		}
		marks[e.Stat], list = total, append(list, counter{e.Identity, total, total - before})
	}
	r.counters = marks
	return list
}

func (r *reader) readHistograms() (list []histogram) {
	marks := make(map[*stats.Histogram]histogramMark, len(r.histograms))
	for _, e := range r.store.Histograms() {
		h, before := histogram{Identity: e.Identity}, r.histograms[e.Stat]
		if h.total.buckets, h.total.count, h.total.sum = e.Stat.Snapshot(); h.total.count == 0 {
			continue
		}
		var seen uint64
		h.samples, seen = e.Stat.Samples(before.seen)
		h.delta, h.sampled = h.total.minus(before.total), seen-before.seen
		marks[e.Stat], list = histogramMark{h.total, seen}, append(list, h)
	}
	r.histograms = marks
	return list
}
