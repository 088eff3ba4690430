// Package outlier ejects the endpoints of a cluster that fail real requests, as Envoy's
// outlier detection does.
//
// A nil *Detector gives nil *Hosts, which do nothing and are never ejected, so a cluster
// without outlier_detection needs no special case.
package outlier

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/cluster/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Detector judges the endpoints of one cluster. It is safe for concurrent use.
type Detector struct {
	config
	log   *slog.Logger
	stats detectorStats
	// events is nil without an event log.
	events      *accesslog.EventLog
	clusterName string
	// bodies holds spare *watchedBody values.
	bodies sync.Pool

	mu sync.Mutex
	// hosts are in the order in which they came, which decides who is ejected when not all can be.
	hosts   []*Host
	ejected int
	// thresholds are the success rates below which the last sweep ejected.
	thresholds [origins]Rate
	means      [origins]float64
}

// Compile returns nil if cfg is. The detector runs from the start of s's resource to its
// release, which waits for any call of a host's changed function that a sweep has begun.
// cluster is the scope of the cluster's statistics, and log names the cluster.
func Compile(s compile.Scope, cfg *clusterv3.OutlierDetection, cluster stats.Scope, log *slog.Logger) *Detector {
	if cfg == nil {
		return nil
	}
	d := &Detector{config: compileConfig(s, cfg), log: log, stats: newStats(cluster.Sub("outlier_detection"))}
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	s.OnStart(func() error {
		running.Go(func() { d.run(ctx) })
		return nil
	})
	s.OnRelease(func() {
		stop()
		running.Wait()
		d.mu.Lock()
		defer d.mu.Unlock()
		for _, h := range d.hosts {
			d.forget(h)
		}
		d.hosts = nil
	})
	return d
}

// Watch adds an endpoint, which logs call by address.
//
// changed is called after each ejection and return, with no lock of this package held, and
// should read [Host.Ejected] afresh. Only [Host.Observe], [Host.Inspect] and [Host.CheckPassed] call it on
// their caller's goroutine, so everything else may be called under a lock that changed
// takes. It must not take the configuration lock.
func (d *Detector) Watch(address string, changed func()) *Host {
	if d == nil {
		return nil
	}
	h := &Host{detector: d, address: address, changed: changed}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.hosts = append(d.hosts, h)
	return h
}

// EjectionThresholds returns the success rates below which the last sweep ejected, for /clusters.
func (d *Detector) EjectionThresholds() (external, localOrigin Rate) {
	if d == nil {
		return Rate{}, Rate{}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.thresholds[fromUpstream], d.thresholds[fromProxy]
}

// eject acts on a host that broke a rule, and reports whether it was ejected. d.mu is held.
func (d *Detector) eject(h *Host, broken rule) bool {
	d.stats.countDetected(broken)
	fits := 100*(d.ejected+1) <= d.maxPercent*len(d.hosts)
	if !fits && (!d.alwaysEjectOne || d.ejected > 0) {
		d.stats.overflow.Inc()
		d.log.Debug("outlier is kept, because of max_ejection_percent", "upstream", h.address, "reason", broken.String())
		return false
	}
	d.stats.countEligible(broken)
	if rand.Uint32N(100) >= d.enforcing[broken] {
		d.writeEjection(h, broken, false)
		return false
	}
	d.stats.countEnforced(broken)
	h.ejections++
	d.writeEjection(h, broken, true)
	if h.penalty < d.maxTime+d.baseTime {
		h.penalty += d.baseTime
	}
	duration := min(h.penalty, d.maxTime) + rand.N(max(d.maxJitter, 1))
	d.markEjected(h, time.Now().Add(duration))
	d.log.Warn("endpoint is ejected as an outlier", "upstream", h.address, "reason", broken.String(), "duration", duration)
	return true
}

func (d *Detector) markEjected(h *Host, until time.Time) {
	h.until = until
	h.ejected.Store(true)
	d.ejected++
	d.stats.active.Add(1)
}

// restore ends an ejection. d.mu is held.
func (d *Detector) restore(h *Host, now time.Time, reason string) {
	// A streak that was close to its limit would otherwise eject the host again at once.
	for i := range h.streaks {
		h.streaks[i].Store(0)
	}
	h.returned = now
	h.ejected.Store(false)
	d.ejected--
	d.stats.active.Add(-1)
	d.writeEvent(h, &datav3.OutlierDetectionEvent{Action: datav3.Action_UNEJECT})
	d.log.Info("ejected endpoint is back", "upstream", h.address, "reason", reason)
}

// forget stops counting a host. d.mu is held.
func (d *Detector) forget(h *Host) {
	h.stopped = true
	if h.ejected.Load() {
		d.ejected--
		d.stats.active.Add(-1)
	}
}
