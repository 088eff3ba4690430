// Package breaker holds a cluster's circuit breakers: limits on what it has under way.
package breaker

import (
	"sync"
	"sync/atomic"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Breakers are the limits for one routing priority.
type Breakers struct {
	Connections, Pending, Requests Limit
	// ConnectionsPerHost is enforced by each endpoint's pool.
	ConnectionsPerHost int64

	retries retryLimit
}

// Limit counts one kind of thing. Asking and taking are separate steps, so that nothing
// is locked; as in Envoy, callers that race may pass the limit by a few.
type Limit struct {
	max  int64
	used atomic.Int64
	open *stats.Gauge
	// remaining is nil unless it is tracked.
	remaining *stats.Gauge
}

// Full reports whether the breaker is open.
func (l *Limit) Full() bool { return l.used.Load() >= l.max }

// Take counts one more, whether or not there is room.
func (l *Limit) Take() { l.publish(l.used.Add(1), 1) }

// Release undoes one Take.
func (l *Limit) Release() { l.publish(l.used.Add(-1)+1, -1) }

// publish records that the nth place was taken or freed. It adds to the gauges rather
// than setting them, so that the order in which callers arrive does not matter.
func (l *Limit) publish(nth, change int64) {
	if nth == l.max {
		l.open.Add(change)
	}
	if l.remaining != nil && nth <= l.max {
		l.remaining.Add(-change)
	}
}

// retryLimit is a fixed number or, with a budget, the least that is allowed.
type retryLimit struct {
	floor         int64
	budgetPercent float64

	mu              sync.Mutex
	used            int64
	open, remaining *stats.Gauge
}

// TakeRetry claims room for a retry, if there is any.
func (b *Breakers) TakeRetry() bool { return b.changeRetries(1) }

// ReleaseRetry undoes one successful TakeRetry.
func (b *Breakers) ReleaseRetry() { b.changeRetries(-1) }

func (b *Breakers) changeRetries(change int64) bool {
	r := &b.retries
	underWay := b.Requests.used.Load() + b.Pending.used.Load()
	allowed := max(r.floor, int64(r.budgetPercent*float64(underWay)/100))

	r.mu.Lock()
	defer r.mu.Unlock()
	ok := change < 0 || r.used < allowed
	if ok {
		r.used += change
	}
	setGauges(r.open, r.remaining, allowed-r.used)
	return ok
}

func setGauges(open, remaining *stats.Gauge, room int64) {
	if room > 0 {
		open.Set(0)
	} else {
		open.Set(1)
	}
	if remaining != nil {
		remaining.Set(max(room, 0))
	}
}
