package outlier

import (
	"context"
	"math"
	"sync/atomic"
	"time"
)

// origin is where a failure arose. Unless they are split, all count as the upstream's.
type origin uint8

const (
	fromUpstream origin = iota
	fromProxy
	origins
)

// Rate is a percentage, which is unknown without enough requests or endpoints.
type Rate struct {
	Percent float64
	Known   bool
}

// tally counts one interval's attempts in its upper half and the successes in its lower,
// so that a sweep takes both at one instant.
type tally struct{ packed atomic.Uint64 }

func (t *tally) count(success bool) {
	step := uint64(1) << 32
	if success {
		step++
	}
	t.packed.Add(step)
}

func (t *tally) take() (attempts, successes uint32) {
	packed := t.packed.Swap(0)
	return uint32(packed >> 32), uint32(packed)
}

// sample is how one host did over the last interval.
type sample struct {
	host                *Host
	attempts, successes uint32
}

func (s sample) percent() float64 { return 100 * float64(s.successes) / float64(s.attempts) }

func (d *Detector) run(ctx context.Context) {
	timer := time.NewTimer(d.interval)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		}
		for _, h := range d.sweep(time.Now()) {
			h.changed()
		}
		timer.Reset(d.interval)
	}
}

// sweep does the work of one interval, and returns the hosts that left or came back.
func (d *Detector) sweep(now time.Time) (changed []*Host) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, h := range d.hosts {
		if h.ejected.Load() && !now.Before(h.until) {
			d.restore(h, now, "its time is up")
			changed = append(changed, h)
		}
		if d.mend(h, now) {
			changed = append(changed, h)
		}
	}
	for from := range origins {
		samples := d.takeSamples(from)
		changed = append(changed, d.judgeSuccessRates(from, d.successRate.eligible(samples))...)
		changed = append(changed, d.judgeFailures(from, d.failurePercentage.eligible(samples))...)
	}
	for _, h := range d.hosts {
		if !h.ejected.Load() && now.Sub(h.returned) >= d.interval {
			h.penalty = max(h.penalty-d.baseTime, 0)
		}
	}
	return changed
}

// takeSamples starts a new interval, and returns the last one of the hosts in service.
func (d *Detector) takeSamples(from origin) (samples []sample) {
	for _, h := range d.hosts {
		s := sample{host: h}
		s.attempts, s.successes = h.tallies[from].take()
		h.rates[from] = Rate{}
		if s.attempts == 0 || h.ejected.Load() {
			continue
		}
		if s.attempts >= min(d.successRate.attempts, d.failurePercentage.attempts) {
			h.rates[from] = Rate{Percent: s.percent(), Known: true}
		}
		samples = append(samples, s)
	}
	return samples
}

// quorum is how much a rule needs to see before it judges.
type quorum struct{ hosts, attempts uint32 }

// eligible returns the samples that are large enough, if there are enough of them.
func (q quorum) eligible(samples []sample) (large []sample) {
	for _, s := range samples {
		if s.attempts >= q.attempts {
			large = append(large, s)
		}
	}
	if len(large) < int(q.hosts) {
		return nil
	}
	return large
}

// roundingError keeps hosts with equal rates from falling below their own mean.
const roundingError = 1e-9

func (d *Detector) judgeSuccessRates(from origin, samples []sample) (ejected []*Host) {
	d.thresholds[from] = Rate{}
	if len(samples) == 0 {
		return nil
	}
	var sum, squares float64
	for _, s := range samples {
		sum += s.percent()
	}
	mean := sum / float64(len(samples))
	for _, s := range samples {
		squares += (s.percent() - mean) * (s.percent() - mean)
	}
	threshold := mean - d.deviations*math.Sqrt(squares/float64(len(samples)))
	d.thresholds[from], d.means[from] = Rate{Percent: threshold, Known: true}, mean

	broken := [origins]rule{successRate, localSuccessRate}[from]
	for _, s := range samples {
		if s.percent() < threshold-roundingError && d.eject(s.host, broken) {
			ejected = append(ejected, s.host)
		}
	}
	return ejected
}

func (d *Detector) judgeFailures(from origin, samples []sample) (ejected []*Host) {
	broken := [origins]rule{failurePercentage, localFailurePercentage}[from]
	for _, s := range samples {
		tooMany := 100*uint64(s.attempts-s.successes) >= uint64(d.failureThreshold)*uint64(s.attempts)
		if tooMany && !s.host.ejected.Load() && d.eject(s.host, broken) {
			ejected = append(ejected, s.host)
		}
	}
	return ejected
}
