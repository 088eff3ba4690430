package stats

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// defaultBounds are Envoy's upper bounds, in milliseconds.
var defaultBounds = [...]float64{
	0.5, 1, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10000, 30000, 60000, 300000, 600000, 1800000, 3600000,
}

// Histogram counts durations in fixed buckets.
type Histogram struct {
	buckets [len(defaultBounds) + 1]atomic.Uint64
	sum     atomic.Int64
	// custom and latest are nil unless the rules ask for them.
	custom *customBuckets
	latest *samples
}

type customBuckets struct {
	bounds []float64
	counts []atomic.Uint64
}

func (h *Histogram) follow(rules *Rules, name string) {
	if rules.Shows != nil && !rules.Shows(name) {
		return
	}
	if rules.KeepSamples {
		h.latest = new(samples)
	}
	if rules.Bounds == nil {
		return
	}
	if bounds := rules.Bounds(name); bounds != nil {
		h.custom = &customBuckets{bounds, make([]atomic.Uint64, len(bounds)+1)}
	}
}

// layout returns one more count than bounds.
func (h *Histogram) layout() (bounds []float64, counts []atomic.Uint64) {
	if h.custom != nil {
		return h.custom.bounds, h.custom.counts
	}
	return defaultBounds[:], h.buckets[:]
}

// Observe records one duration.
func (h *Histogram) Observe(d time.Duration) {
	bounds, counts := h.layout()
	i, _ := slices.BinarySearch(bounds, milliseconds(d))
	counts[i].Add(1)
	h.sum.Add(d.Microseconds())
	if h.latest != nil {
		h.latest.add(float32(milliseconds(d)))
	}
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// Bucket is how many observations were at most UpperBound milliseconds.
type Bucket struct {
	UpperBound float64
	Count      uint64
}

// Snapshot returns the cumulative buckets, the number of observations, and their sum in milliseconds.
func (h *Histogram) Snapshot() (buckets []Bucket, count uint64, sum float64) {
	bounds, counts := h.layout()
	for i, bound := range bounds {
		count += counts[i].Load()
		buckets = append(buckets, Bucket{bound, count})
	}
	return buckets, count + counts[len(bounds)].Load(), float64(h.sum.Load()) / 1000
}

const maxSamples = 128

// samples is a ring of the latest observations.
type samples struct {
	mu   sync.Mutex
	ring []float32
	seen uint64
}

func (s *samples) add(milliseconds float32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.ring) < maxSamples {
		s.ring = append(s.ring, milliseconds)
	} else {
		s.ring[s.seen%maxSamples] = milliseconds
	}
	s.seen++
}

// Samples returns the latest of the observations that came after the first skip, in
// milliseconds, and how many there were in all. It needs [Rules.KeepSamples].
func (h *Histogram) Samples(skip uint64) (latest []float32, seen uint64) {
	s := h.latest
	if s == nil {
		return nil, 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := max(skip, s.seen-uint64(len(s.ring))); i < s.seen; i++ {
		latest = append(latest, s.ring[i%maxSamples])
	}
	return latest, s.seen
}

// Percentiles returns those that Envoy reports.
func Percentiles() []float64 { return []float64{0, 25, 50, 75, 90, 95, 99, 99.5, 99.9, 100} }

// Estimate returns the value at each of [Percentiles], or nil if there are no observations.
func Estimate(buckets []Bucket, count uint64) (estimates []float64) {
	if count == 0 {
		return nil
	}
	for _, percentile := range Percentiles() {
		estimates = append(estimates, valueAtRank(buckets, percentile/100*float64(count)))
	}
	return estimates
}

// valueAtRank takes the observations in a bucket to be evenly spread.
func valueAtRank(buckets []Bucket, rank float64) float64 {
	var below Bucket
	for _, bucket := range buckets {
		if bucket.Count > below.Count && float64(bucket.Count) >= rank {
			share := (rank - float64(below.Count)) / float64(bucket.Count-below.Count)
			return below.UpperBound + share*(bucket.UpperBound-below.UpperBound)
		}
		below = bucket
	}
	return below.UpperBound
}
