package outlier

import "github.com/sendling/sendling/internal/telemetry/stats"

type detectorStats struct {
	detected, enforced                [rules]*stats.Counter
	enforcedTotal, overflow, degraded *stats.Counter
	active                            *stats.Gauge

	// Envoy has deprecated these, but dashboards still read them.
	oldTotal, old5xx, oldSuccessRate *stats.Counter
}

func newStats(scope stats.Scope) detectorStats {
	s := detectorStats{
		enforcedTotal:  scope.Counter("ejections_enforced_total"),
		overflow:       scope.Counter("ejections_overflow"),
		degraded:       scope.Counter("ejections_detected_degradation"),
		active:         scope.Gauge("ejections_active"),
		oldTotal:       scope.Counter("ejections_total"),
		old5xx:         scope.Counter("ejections_consecutive_5xx"),
		oldSuccessRate: scope.Counter("ejections_success_rate"),
	}
	for r := range rules {
		s.detected[r] = scope.Counter("ejections_detected_" + r.String())
		s.enforced[r] = scope.Counter("ejections_enforced_" + r.String())
	}
	return s
}

func (s *detectorStats) countDetected(broken rule) {
	s.detected[broken].Inc()
	switch broken {
	case consecutive5xx:
		s.old5xx.Inc()
	case successRate, localSuccessRate:
		s.oldSuccessRate.Inc()
	}
}

// countEligible is for an outlier that max_ejection_percent does not protect.
func (s *detectorStats) countEligible(broken rule) {
	if broken == consecutive5xx || broken == successRate {
		s.oldTotal.Inc()
	}
}

func (s *detectorStats) countEnforced(broken rule) {
	s.enforced[broken].Inc()
	s.enforcedTotal.Inc()
}
