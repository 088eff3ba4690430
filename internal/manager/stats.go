package manager

import (
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func statsScope(parent stats.Scope, prefix string) stats.Scope {
	return parent.Sub("http").Labelled("envoy_http_conn_manager_prefix", prefix)
}

type managerStats struct {
	connections, http1Connections, http2Connections, requests usage

	http1Requests, http2Requests, completed, upgrades  *stats.Counter
	protocolErrors, resetsSent, resetsReceived         *stats.Counter
	requestTimeouts, idleTimeouts, maxDurationsReached *stats.Counter
	drainCloses                                        *stats.Counter

	// Only a manager that speaks HTTP/3 has these.
	http3Connections usage
	http3Requests    *stats.Counter

	statuses, listenerStatuses *stats.StatusClasses
	duration                   *stats.Histogram
}

func newManagerStats(scope, listenerScope stats.Scope) managerStats {
	return managerStats{
		connections:         newUsage(scope, "downstream_cx"),
		http1Connections:    newUsage(scope, "downstream_cx_http1"),
		http2Connections:    newUsage(scope, "downstream_cx_http2"),
		requests:            newUsage(scope, "downstream_rq"),
		http1Requests:       scope.Counter("downstream_rq_http1_total"),
		http2Requests:       scope.Counter("downstream_rq_http2_total"),
		completed:           scope.Counter("downstream_rq_completed"),
		upgrades:            scope.Counter("downstream_cx_upgrades_total"),
		protocolErrors:      scope.Counter("downstream_cx_protocol_error"),
		resetsSent:          scope.Counter("downstream_rq_tx_reset"),
		resetsReceived:      scope.Counter("downstream_rq_rx_reset"),
		requestTimeouts:     scope.Counter("downstream_rq_timeout"),
		idleTimeouts:        scope.Counter("downstream_rq_idle_timeout"),
		maxDurationsReached: scope.Counter("downstream_rq_max_duration_reached"),
		drainCloses:         scope.Counter("downstream_cx_drain_close"),
		statuses:            scope.StatusClasses("downstream_rq"),
		listenerStatuses:    listenerScope.StatusClasses("downstream_rq"),
		duration:            scope.Histogram("downstream_rq_time"),
	}
}

func (s *managerStats) beginRequest(protocol message.Protocol) {
	s.requests.open()
	switch protocol {
	case message.HTTP3:
		s.http3Requests.Inc()
	case message.HTTP2:
		s.http2Requests.Inc()
	default:
		s.http1Requests.Inc()
	}
}

func (s *managerStats) finishRequest(info *message.Info, resp *message.Response, end time.Time) {
	s.requests.close()
	s.duration.Observe(end.Sub(info.Start))
	if resp != nil && !info.HealthCheck {
		s.completed.Inc()
		s.statuses.Count(resp.Status)
		s.listenerStatuses.Count(resp.Status)
	}
}

// usage is a pair of statistics, NAME_total and NAME_active.
type usage struct {
	total  *stats.Counter
	active *stats.Gauge
}

func newUsage(scope stats.Scope, name string) usage {
	return usage{scope.Counter(name + "_total"), scope.Gauge(name + "_active")}
}

func (u usage) open() {
	u.total.Inc()
	u.active.Add(1)
}

func (u usage) close() { u.active.Add(-1) }
