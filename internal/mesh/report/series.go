package report

import (
	"context"
	"time"

	"github.com/sendling/sendling/internal/telemetry/series"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	// maxSeries bounds memory, since peers choose some of the labels.
	maxSeries = 2048
	// seriesLife is how long a series outlasts its last connection.
	seriesLife    = time.Hour
	sweepInterval = 5 * time.Minute
)

// counters have one set of labels.
type counters struct {
	opened, closed, received, sent *stats.Counter
	// failed is nil unless the labels have a flag.
	failed *stats.Counter
}

// hold returns a series that stays until it is released.
func (r *Reporter) hold(labels Labels) *series.Row[counters] {
	build := func() (counters, *stats.Foreign) { return newCounters(r.stats, &labels) }
	if row := r.series.Add(labels, 1, maxSeries, build); row != nil {
		return row
	}
	r.overflows.Inc()
	labels = Labels{Inbound: labels.Inbound, MutualTLS: labels.MutualTLS, flag: labels.flag}
	return r.series.Add(labels, 1, series.Unlimited, build)
}

func newCounters(scope stats.Scope, labels *Labels) (c counters, source *stats.Foreign) {
	source = scope.Foreign("", labels.list())
	counter := func(name string) *stats.Counter { return source.Counter("istio_tcp_" + name + "_total") }
	c.opened, c.closed = counter("connections_opened"), counter("connections_closed")
	c.received, c.sent = counter("received_bytes"), counter("sent_bytes")
	if labels.flag != "" {
		c.failed = counter("connections_failed")
	}
	return c, source
}

// Expire drops the series that are no longer in use, until ctx ends.
func (r *Reporter) Expire(ctx context.Context) {
	ticker := time.NewTicker(sweepInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			r.series.Sweep(func(_ counters, idle time.Duration) bool { return idle >= seriesLife })
		case <-ctx.Done():
			return
		}
	}
}
