package outlier

import (
	"slices"
	"sync/atomic"
	"time"
)

// Host is the record of one endpoint. It is safe for concurrent use.
type Host struct {
	detector *Detector
	address  string
	changed  func()

	ejected, degraded atomic.Bool
	streaks           [streakRules]atomic.Uint32
	tallies           [origins]tally

	// The detector's lock guards the rest.
	stopped bool
	// penalty grows by base_ejection_time with each ejection, and shrinks by as much
	// with each interval in service.
	penalty         time.Duration
	until, returned time.Time
	rates           [origins]Rate
	// degradedFor is to a degradation what penalty is to an ejection.
	degradedFor   time.Duration
	degradedUntil time.Time
	// These are for the event log.
	ejections  uint32
	lastAction time.Time
}

// Ejected reports whether the endpoint is to count as unhealthy.
func (h *Host) Ejected() bool { return h != nil && h.ejected.Load() }

// Observe records the outcome of one attempt. It neither allocates nor locks, unless the
// outcome completes a streak of failures: the host is then ejected before it returns.
func (h *Host) Observe(outcome Outcome) {
	if h == nil || outcome == ignored {
		return
	}
	if h.detector.splitOrigins {
		h.tallies[fromProxy].count(outcome != unanswered)
		h.follow(consecutiveLocalFailure, outcome == unanswered)
		if outcome == unanswered || outcome == Connected {
			return
		}
	}
	gateway := outcome == gatewayError || outcome == unanswered
	failed := gateway || outcome == serverError
	h.tallies[fromUpstream].count(!failed)
	h.follow(consecutiveGatewayFailure, gateway)
	h.follow(consecutive5xx, failed)
}

// follow extends or ends a streak.
func (h *Host) follow(r rule, failed bool) {
	streak := &h.streaks[r]
	switch {
	case failed:
		if streak.Add(1) == h.detector.streakLimits[r] && h.completeStreak(r) {
			h.changed()
		}
	case streak.Load() != 0: // a write would take the cache line from other cores
		streak.Store(0)
	}
}

func (h *Host) completeStreak(r rule) (ejected bool) {
	d := h.detector
	d.mu.Lock()
	defer d.mu.Unlock()
	if h.stopped || h.ejected.Load() {
		return false
	}
	h.streaks[r].Store(0)
	return d.eject(h, r)
}

// CheckPassed says that the endpoint passed an active health check and is healthy by it,
// which ends an ejection unless successful_active_health_check_uneject_host is off.
func (h *Host) CheckPassed() {
	if !h.Ejected() || !h.detector.checkRestores {
		return
	}
	d := h.detector
	d.mu.Lock()
	restored := !h.stopped && h.ejected.Load()
	if restored {
		d.restore(h, time.Now(), "it passed a health check")
	}
	d.mu.Unlock()
	if restored {
		h.changed()
	}
}

// Inherit takes over the ejection and the history of the same endpoint in the cluster that
// is being replaced, which may be nil. Call it as the new cluster goes into service, with
// all its endpoints watched. It does not call changed.
func (h *Host) Inherit(previous *Host) {
	if h == nil || previous == nil {
		return
	}
	previous.detector.mu.Lock()
	ejected, penalty, until, returned := previous.ejected.Load(), previous.penalty, previous.until, previous.returned
	previous.detector.mu.Unlock()

	d := h.detector
	// Under other rules the endpoint might not have been ejected, so it starts afresh.
	if d.config != previous.detector.config {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if h.stopped || h.ejected.Load() {
		return
	}
	h.penalty, h.returned = penalty, returned
	if ejected {
		d.markEjected(h, until)
	}
}

// SuccessRates returns the endpoint's rates over the last interval, for /clusters.
func (h *Host) SuccessRates() (external, localOrigin Rate) {
	if h == nil {
		return Rate{}, Rate{}
	}
	h.detector.mu.Lock()
	defer h.detector.mu.Unlock()
	return h.rates[fromUpstream], h.rates[fromProxy]
}

// Stop removes the endpoint from its cluster's detector. It may be called again.
func (h *Host) Stop() {
	if h == nil {
		return
	}
	d := h.detector
	d.mu.Lock()
	defer d.mu.Unlock()
	if i := slices.Index(d.hosts, h); i >= 0 {
		d.hosts = slices.Delete(d.hosts, i, i+1)
		d.forget(h)
	}
}
