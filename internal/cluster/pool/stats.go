package pool

import "github.com/sendling/sendling/internal/telemetry/stats"

// Stats are the statistics that the pools of one cluster share.
type Stats struct {
	// scope is for the counters that few clusters need.
	scope stats.Scope

	connections, http1, http2, destroyed     *stats.Counter
	connectFailed, connectTimedOut           *stats.Counter
	connectionOverflow, requestOverflow      *stats.Counter
	requests, replays                        *stats.Counter
	pending, pendingFailed, cancelled        *stats.Counter
	openConnections, openRequests, nowQueued *stats.Gauge
	connectTime                              *stats.Histogram
}

// NewStats returns the statistics below a cluster's scope.
func NewStats(cluster stats.Scope) *Stats {
	return &Stats{
		scope:              cluster,
		connections:        cluster.Counter("upstream_cx_total"),
		http1:              cluster.Counter("upstream_cx_http1_total"),
		http2:              cluster.Counter("upstream_cx_http2_total"),
		destroyed:          cluster.Counter("upstream_cx_destroy"),
		connectFailed:      cluster.Counter("upstream_cx_connect_fail"),
		connectTimedOut:    cluster.Counter("upstream_cx_connect_timeout"),
		connectionOverflow: cluster.Counter("upstream_cx_overflow"),
		requestOverflow:    cluster.Counter("upstream_rq_pending_overflow"),
		requests:           cluster.Counter("upstream_rq_total"),
		replays:            cluster.Counter("upstream_rq_replayed"),
		pending:            cluster.Counter("upstream_rq_pending_total"),
		pendingFailed:      cluster.Counter("upstream_rq_pending_failure_eject"),
		cancelled:          cluster.Counter("upstream_rq_cancelled"),
		openConnections:    cluster.Gauge("upstream_cx_active"),
		openRequests:       cluster.Gauge("upstream_rq_active"),
		nowQueued:          cluster.Gauge("upstream_rq_pending_active"),
		connectTime:        cluster.Histogram("upstream_cx_connect_ms"),
	}
}

// Usage is what one pool has done, and has under way.
type Usage struct {
	Connections, ConnectFailures, Requests uint64
	OpenConnections, OpenRequests          uint64
}

// Usage returns the pool's own counts.
func (p *Pool) Usage() Usage {
	p.mu.Lock()
	defer p.mu.Unlock()
	u := Usage{
		Connections: p.totalConnections, ConnectFailures: p.connectFailures.Load(), Requests: p.totalRequests,
		OpenConnections: uint64(p.connections),
	}
	for _, l := range p.lanes {
		u.OpenRequests += uint64(l.streams)
	}
	return u
}
