package cluster

import (
	"time"

	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// clusterStats are those that no package below keeps.
type clusterStats struct {
	scope stats.Scope

	completed    *stats.Counter
	statuses     *stats.StatusCodes
	responseTime *stats.Histogram

	noneHealthy, panics               *stats.Counter
	retryOverflow, maxDurationReached *stats.Counter
	events                            []eventCounter

	membershipChanges                                                    *stats.Counter
	members, healthyMembers, degradedMembers, excludedMembers, maxWeight *stats.Gauge
}

type eventCounter struct {
	event   extension.RouterEvent
	counter *stats.Counter
}

func newClusterStats(scope stats.Scope) *clusterStats {
	s := &clusterStats{
		scope:              scope,
		completed:          scope.Counter("upstream_rq_completed"),
		statuses:           scope.StatusCodes("upstream_rq"),
		responseTime:       scope.Histogram("upstream_rq_time"),
		noneHealthy:        scope.Counter("upstream_cx_none_healthy"),
		panics:             scope.Counter("lb_healthy_panic"),
		retryOverflow:      scope.Counter("upstream_rq_retry_overflow"),
		maxDurationReached: scope.Counter("upstream_rq_max_duration_reached"),
		members:            scope.Gauge("membership_total"),
		healthyMembers:     scope.Gauge("membership_healthy"),
		degradedMembers:    scope.Gauge("membership_degraded"),
		excludedMembers:    scope.Gauge("membership_excluded"),
		maxWeight:          scope.Gauge("max_host_weight"),
		membershipChanges:  scope.Counter("membership_change"),
	}
	s.events = []eventCounter{
		{event: extension.RetryStarted}, {event: extension.RetrySucceeded}, {event: extension.RetryLimitExceeded},
		{event: extension.RetryAbandoned}, {event: extension.RouteTimedOut}, {event: extension.PerTryTimedOut},
	}
	for i := range s.events {
		s.events[i].counter = scope.Counter(string(s.events[i].event))
	}
	return s
}

// event returns a counter. Those that are not listed above appear on first use.
func (s *clusterStats) event(event extension.RouterEvent) *stats.Counter {
	for _, listed := range s.events {
		if listed.event == event {
			return listed.counter
		}
	}
	return s.scope.Counter(string(event))
}

func (s *clusterStats) countStatus(status int) {
	s.completed.Inc()
	s.statuses.Count(status)
}

func (s *clusterStats) countResponse(status int, untilHeaders time.Duration) {
	s.countStatus(status)
	s.responseTime.Observe(untilHeaders)
}

func (s *clusterStats) showMembers(members []balancer.Member[*endpoint]) {
	var byHealth [balancer.Excluded + 1]int64
	var maxWeight uint32
	for _, m := range members {
		byHealth[m.Health]++
		maxWeight = max(maxWeight, m.Weight)
	}
	s.members.Set(int64(len(members)))
	s.healthyMembers.Set(byHealth[balancer.Healthy])
	s.degradedMembers.Set(byHealth[balancer.Degraded])
	s.excludedMembers.Set(byHealth[balancer.Excluded])
	s.maxWeight.Set(int64(maxWeight))
}

// showHosts shows endpoints that were made on demand, which are always healthy.
func (s *clusterStats) showHosts(hosts int) {
	s.members.Set(int64(hosts))
	s.healthyMembers.Set(int64(hosts))
}
