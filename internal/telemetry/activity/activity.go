// Package activity keeps a short memory of a proxy's traffic, for the status page.
package activity

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Interval is the time between samples.
const Interval = 2 * time.Second

const keptSamples = int(10 * time.Minute / Interval)

// Log is ready as its zero value. A nil one keeps nothing.
type Log struct {
	sampling sync.Mutex
	meters   map[*stats.Counter]*meter
	// leftOver is what meters had counted since the last sample, when they were released.
	leftOver Sample
	samples  []Sample

	refusals refusals
}

// Sample counts what happened in the interval that ends at Time.
type Sample struct {
	Time     time.Time `json:"time"`
	Requests uint64    `json:"requests"`
	// ClientErrors are replies of 4xx and ServerErrors those of 5xx, whoever made them.
	ClientErrors uint64 `json:"client_errors"`
	ServerErrors uint64 `json:"server_errors"`
}

// meter reads counters that requests keep anyway.
type meter struct {
	requests, clientErrors, serverErrors reading
	users                                int
}

type reading struct {
	counter *stats.Counter
	last    uint64
}

func (r *reading) growth() uint64 {
	before := r.last
	if r.last = r.counter.Value(); r.last < before {
		// The counters were reset.
		return r.last
	}
	return r.last - before
}

func (m *meter) addTo(s *Sample) {
	s.Requests += m.requests.growth()
	s.ClientErrors += m.clientErrors.growth()
	s.ServerErrors += m.serverErrors.growth()
}

// Follow has the samples include a connection manager's counters, until release is called.
// Managers that share counters are counted once.
func (l *Log) Follow(requests *stats.Counter, statuses *stats.StatusClasses) (release func()) {
	if l == nil {
		return func() {}
	}
	l.sampling.Lock()
	defer l.sampling.Unlock()
	m := l.meters[requests]
	if m == nil {
		m = &meter{requests: reading{counter: requests}, clientErrors: reading{counter: statuses[3]}, serverErrors: reading{counter: statuses[4]}}
		m.addTo(new(Sample))
		if l.meters == nil {
			l.meters = make(map[*stats.Counter]*meter)
		}
		l.meters[requests] = m
	}
	m.users++
	return func() {
		l.sampling.Lock()
		defer l.sampling.Unlock()
		if m.users--; m.users == 0 {
			m.addTo(&l.leftOver)
			delete(l.meters, requests)
		}
	}
}

// Run takes samples until ctx ends.
func (l *Log) Run(ctx context.Context) {
	ticker := time.NewTicker(Interval)
	defer ticker.Stop()
	for {
		select {
		case now := <-ticker.C:
			l.sample(now)
		case <-ctx.Done():
			return
		}
	}
}

func (l *Log) sample(now time.Time) {
	l.sampling.Lock()
	defer l.sampling.Unlock()
	s := l.leftOver
	s.Time, l.leftOver = now.UTC().Truncate(time.Millisecond), Sample{}
	for _, m := range l.meters {
		m.addTo(&s)
	}
	if len(l.samples) == keptSamples {
		l.samples = slices.Delete(l.samples, 0, 1)
	}
	l.samples = append(l.samples, s)
}

// Samples returns those of the last ten minutes, oldest first.
func (l *Log) Samples() []Sample {
	l.sampling.Lock()
	defer l.sampling.Unlock()
	return slices.Clone(l.samples)
}
