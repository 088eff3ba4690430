package report

import (
	"context"
	"time"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	// maxSeries bounds memory, since peers choose some of the labels.
	maxSeries = 2048
	// seriesLife is how long a series outlasts its last connection.
	seriesLife    = time.Hour
	sweepInterval = 5 * time.Minute
)

// series is the counters with one set of labels.
type series struct {
	opened, closed, received, sent *stats.Counter
	// failed is nil unless the labels have a flag.
	failed *stats.Counter
	drops  []func()

	// The Reporter's lock guards these.
	users    int
	lastUsed time.Time
}

// hold returns a series that stays until it is released.
func (r *Reporter) hold(labels Labels) *series {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.series[labels] == nil && len(r.series) >= maxSeries {
		r.overflows.Inc()
		labels = Labels{Inbound: labels.Inbound, MutualTLS: labels.MutualTLS, flag: labels.flag}
	}
	s := r.series[labels]
	if s == nil {
		s = newSeries(r.stats, &labels)
		r.series[labels] = s
	}
	s.users++
	return s
}

func (r *Reporter) release(s *series) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s.users--
	s.lastUsed = time.Now()
}

func newSeries(scope stats.Scope, labels *Labels) *series {
	s, list := &series{}, labels.list()
	counter := func(name string) *stats.Counter {
		c, drop := scope.ForeignCounter("istio_tcp_"+name+"_total", list)
		s.drops = append(s.drops, drop)
		return c
	}
	s.opened, s.closed = counter("connections_opened"), counter("connections_closed")
	s.received, s.sent = counter("received_bytes"), counter("sent_bytes")
	if labels.flag != "" {
		s.failed = counter("connections_failed")
	}
	return s
}

// Expire drops the series that are no longer in use, until ctx ends.
func (r *Reporter) Expire(ctx context.Context) {
	ticker := time.NewTicker(sweepInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			r.sweep()
		case <-ctx.Done():
			return
		}
	}
}

func (r *Reporter) sweep() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for labels, s := range r.series {
		if s.users > 0 || time.Since(s.lastUsed) < seriesLife {
			continue
		}
		delete(r.series, labels)
		for _, drop := range s.drops {
			drop()
		}
	}
}
