package outlier

import (
	"time"

	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/cluster/v3"

	"github.com/sendling/sendling/internal/message"
)

// Degraded reports whether the endpoint has lately said that it is, under detect_degraded_hosts.
func (h *Host) Degraded() bool { return h != nil && h.degraded.Load() }

// Inspect looks for x-envoy-degraded in a response, and like [Host.Observe] may call changed.
func (h *Host) Inspect(resp *message.Response) {
	if h.detector.detectDegraded && !h.degraded.Load() && resp.Header.Has("x-envoy-degraded") && h.degrade() {
		h.changed()
	}
}

func (h *Host) degrade() bool {
	d := h.detector
	d.mu.Lock()
	defer d.mu.Unlock()
	if h.stopped || h.degraded.Swap(true) {
		return false
	}
	h.degradedFor = min(h.degradedFor+d.baseTime, d.maxTime)
	h.degradedUntil = time.Now().Add(h.degradedFor)
	d.stats.degraded.Inc()
	d.log.Info("endpoint is degraded", "upstream", h.address, "reason", "a response had x-envoy-degraded", "duration", h.degradedFor)
	d.writeEvent(h, &datav3.OutlierDetectionEvent{Type: datav3.OutlierEjectionType_DEGRADED, Action: datav3.Action_EJECT, Enforced: true})
	return true
}

// mend ends a degradation whose time is up, and shortens the next for each interval without one. d.mu is held.
func (d *Detector) mend(h *Host, now time.Time) (mended bool) {
	if !h.degraded.Load() {
		h.degradedFor = max(h.degradedFor-d.baseTime, 0)
		return false
	}
	if now.Before(h.degradedUntil) {
		return false
	}
	h.degraded.Store(false)
	d.log.Info("endpoint is no longer degraded", "upstream", h.address)
	d.writeEvent(h, &datav3.OutlierDetectionEvent{Type: datav3.OutlierEjectionType_DEGRADED, Action: datav3.Action_UNEJECT})
	return true
}
