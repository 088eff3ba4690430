package logging

import (
	"sync/atomic"
	"time"
)

// Throttle spaces out the warnings of one lasting fault. The zero value is ready, and it is
// safe for concurrent use.
type Throttle struct {
	last atomic.Pointer[time.Time]
}

// Allow reports whether to warn now: the first time, and then once in each interval.
func (t *Throttle) Allow(interval time.Duration) bool {
	last := t.last.Load()
	if last != nil && time.Since(*last) < interval {
		return false
	}
	now := time.Now()
	return t.last.CompareAndSwap(last, &now)
}

// Reset marks the end of the fault, so that the next one is reported at once.
func (t *Throttle) Reset() { t.last.Store(nil) }
