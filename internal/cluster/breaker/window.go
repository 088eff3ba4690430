package breaker

import (
	"sync"
	"time"
)

const windowParts = 10

// window counts the requests that began within a retry budget's interval, to a tenth of it.
type window struct {
	start time.Time
	part  time.Duration

	mu sync.Mutex
	// latest numbers the part that was last counted in, from start.
	latest int64
	counts [windowParts]int64
}

func newWindow(interval time.Duration) *window {
	return &window{start: time.Now(), part: max(interval/windowParts, 1)}
}

// add returns the total.
func (w *window) add(requests int64) (total int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := int64(time.Since(w.start) / w.part)
	for passed := max(w.latest, now-windowParts) + 1; passed <= now; passed++ {
		w.counts[passed%windowParts] = 0
	}
	w.latest = now
	w.counts[now%windowParts] += requests
	for _, count := range w.counts {
		total += count
	}
	return total
}

// CountRequest notes that one begins, for a retry budget that has an interval.
func (b *Breakers) CountRequest() {
	if w := b.recent.Load(); w != nil {
		w.add(1)
	}
}
