package health

import "github.com/sendling/sendling/internal/telemetry/stats"

type checkerStats struct {
	attempt, success, failure                     *stats.Counter
	networkFailure, passiveFailure, verifyCluster *stats.Counter
	healthy, degraded                             *stats.Gauge
	// connections is the pools' count, which checks only read.
	connections *stats.Counter
}

func newStats(cluster stats.Scope, checkName string) checkerStats {
	scope := cluster.Sub("health_check")
	if checkName != "" {
		scope = scope.Sub("name").Sub(checkName)
	}
	return checkerStats{
		attempt:        scope.Counter("attempt"),
		success:        scope.Counter("success"),
		failure:        scope.Counter("failure"),
		networkFailure: scope.Counter("network_failure"),
		passiveFailure: scope.Counter("passive_failure"),
		verifyCluster:  scope.Counter("verify_cluster"),
		healthy:        scope.Gauge("healthy"),
		degraded:       scope.Gauge("degraded"),
		connections:    cluster.Counter("upstream_cx_total"),
	}
}

func (s *checkerStats) count(v verdict) {
	switch v {
	case passed:
		s.success.Inc()
		return
	case unreachable, timedOut:
		s.networkFailure.Inc()
	case withdrawn:
		s.passiveFailure.Inc()
	}
	s.failure.Inc()
}

func (s *checkerStats) show(c census, sign int64) {
	s.healthy.Add(sign * c.healthy)
	s.degraded.Add(sign * c.degraded)
}

// census counts endpoints by their state.
type census struct{ healthy, degraded, pending int64 }

func censusOf(state State) (one census) {
	if !state.Failed {
		one.healthy = 1
	}
	if state.Degraded {
		one.degraded = 1
	}
	if state.Pending {
		one.pending = 1
	}
	return one
}

func (c *census) add(other census, sign int64) {
	c.healthy += sign * other.healthy
	c.degraded += sign * other.degraded
	c.pending += sign * other.pending
}
