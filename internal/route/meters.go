package route

import (
	"cmp"
	"time"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// MeteredEvent is something that happens to a request on its way to a cluster.
type MeteredEvent uint8

// The events that virtual clusters and routes count.
const (
	Attempted MeteredEvent = iota
	Retried
	RetryLimitExceeded
	RetryOverflowed
	RetrySucceeded
	TimedOut
	completed
	meteredEvents
)

// Meters are the statistics of a request's virtual cluster and of its route. Either may be nil.
type Meters [2]*meter

type meter struct {
	events [meteredEvents]*stats.Counter
	codes  *stats.StatusCodes
	time   *stats.Histogram
}

// newMeter takes the kind as it stands in a statistic's name, and the label that holds the name.
func newMeter(ctx extension.Context, host, kind, label, name string) *meter {
	scope := ctx.HoldStats(ctx.RootStats.Sub("vhost").Labelled("envoy_virtual_host", host).Sub(kind).Labelled(label, name))
	m := &meter{codes: scope.StatusCodes("upstream_rq"), time: scope.Histogram("upstream_rq_time")}
	for event, name := range [meteredEvents]string{"total", "retry", "retry_limit_exceeded", "retry_overflow", "retry_success", "timeout", "completed"} {
		m.events[event] = scope.Counter("upstream_rq_" + name)
	}
	return m
}

type virtualCluster struct {
	// name is empty for the one that takes every other request.
	name    string
	headers matcher.Headers
	meter   *meter
}

// compileVirtualClusters ends the list with one that takes every other request.
func compileVirtualClusters(ctx extension.Context, host *routev3.VirtualHost) (clusters []virtualCluster) {
	add := func(name string, headers matcher.Headers) {
		counts := newMeter(ctx, host.GetName(), "vcluster", "envoy_virtual_cluster", cmp.Or(name, "other"))
		clusters = append(clusters, virtualCluster{name, headers, counts})
	}
	for i, cfg := range host.GetVirtualClusters() {
		s := ctx.Scope.Field("virtual_clusters").Index(i)
		if len(cfg.GetHeaders()) == 0 {
			s.Fail("the virtual cluster has nothing to match", `list headers, such as ":path"`)
		}
		add(cfg.GetName(), matcher.CompileHeaders(s.Field("headers"), cfg.GetHeaders()))
	}
	if clusters != nil {
		add("", nil)
	}
	return clusters
}

// Meters returns where req is counted, and notes its virtual cluster in its Info.
func (e *Entry) Meters(req *message.Request) Meters {
	for _, cluster := range e.host.virtualClusters {
		if cluster.headers.MatchAll(req) {
			req.Info.VirtualCluster = cluster.name
			return Meters{e.meter, cluster.meter}
		}
	}
	return Meters{e.meter}
}

// Count records an event.
func (ms Meters) Count(event MeteredEvent) {
	for _, m := range ms {
		if m != nil {
			m.events[event].Inc()
		}
	}
}

// CountAnswer records the status that a request ended with. Since is when the request was
// all there, or zero if the answer is not to be timed.
func (ms Meters) CountAnswer(status int, since time.Time) {
	for _, m := range ms {
		if m == nil {
			continue
		}
		m.events[completed].Inc()
		m.codes.Count(status)
		if !since.IsZero() {
			m.time.Observe(time.Since(since))
		}
	}
}
