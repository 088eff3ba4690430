// Package breaker holds a cluster's circuit breakers: limits on what it has under way.
// They outlive each version of the cluster, so what an old version still has under way
// counts against the limits of the new one.
package breaker

import (
	"sync"
	"sync/atomic"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Breakers are the limits for one routing priority.
type Breakers struct {
	Connections, Pending, Requests Limit

	connectionsPerHost atomic.Int64
	retries            retryLimit
	// recent is nil unless the retry budget has an interval.
	recent atomic.Pointer[window]
	// tracked is true once any version has asked for the gauges of what remains.
	tracked bool
}

// ConnectionsPerHost is the limit that each endpoint's pool enforces.
func (b *Breakers) ConnectionsPerHost() int64 { return b.connectionsPerHost.Load() }

// gauges show one breaker.
type gauges struct {
	open *stats.Gauge
	// remaining is nil unless it is tracked.
	remaining *stats.Gauge
}

func (g gauges) show(room int64) {
	if room > 0 {
		g.open.Set(0)
	} else {
		g.open.Set(1)
	}
	if g.remaining != nil {
		g.remaining.Set(max(room, 0))
	}
}

// Limit counts one kind of thing. Asking and taking are separate steps, so that nothing
// is locked; as in Envoy, callers that race may pass the limit by a few.
type Limit struct {
	used  atomic.Int64
	bound atomic.Pointer[bound]
}

type bound struct {
	max int64
	gauges
}

// Full reports whether the breaker is open.
func (l *Limit) Full() bool { return l.used.Load() >= l.bound.Load().max }

// NearlyFull reports whether at most an eighth of the room is left.
func (l *Limit) NearlyFull() bool { return 8*l.used.Load() >= 7*l.bound.Load().max }

// Take counts one more, whether or not there is room.
func (l *Limit) Take() { l.changed(l.used.Add(1)) }

// Release undoes one Take.
func (l *Limit) Release() { l.changed(l.used.Add(-1) + 1) }

// changed follows the taking or freeing of the nth place.
func (l *Limit) changed(nth int64) {
	if b := l.bound.Load(); nth >= b.max || b.remaining != nil {
		l.publish()
	}
}

// publish sets the gauges until what it has set is current, so that the order in which
// callers arrive does not matter.
func (l *Limit) publish() {
	for {
		b, used := l.bound.Load(), l.used.Load()
		b.show(b.max - used)
		if b == l.bound.Load() && used == l.used.Load() {
			return
		}
	}
}

// retryLimit is a fixed number or, with a budget, the least that is allowed.
type retryLimit struct {
	mu            sync.Mutex
	floor         int64
	budgetPercent float64
	used          int64
	gauges
}

// TakeRetry claims room for a retry, if there is any.
func (b *Breakers) TakeRetry() bool { return b.changeRetries(1) }

// ReleaseRetry undoes one successful TakeRetry.
func (b *Breakers) ReleaseRetry() { b.changeRetries(-1) }

func (b *Breakers) changeRetries(change int64) bool {
	r := &b.retries
	underWay := b.Requests.used.Load() + b.Pending.used.Load()
	if w := b.recent.Load(); w != nil {
		underWay = w.add(0)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	allowed := max(r.floor, int64(r.budgetPercent*float64(underWay)/100))
	ok := change < 0 || r.used < allowed
	if ok {
		r.used += change
	}
	r.show(allowed - r.used)
	return ok
}
