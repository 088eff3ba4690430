package health

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/message"
)

// State is what the checks say of an endpoint. The zero value is healthy.
type State struct {
	// Failed makes the endpoint unhealthy. The others refine it, but for Degraded.
	Failed bool
	// Pending is true until the first result.
	Pending bool
	// TimedOut is true if the latest check of a failed endpoint had no answer in time.
	TimedOut bool
	// Excluded is true if the endpoint sent x-envoy-immediate-health-check-fail. Envoy then
	// leaves it out when it works out panic and how to share traffic among priorities.
	Excluded bool
	// Degraded is true if the latest check that passed had x-envoy-degraded. Failed comes first.
	Degraded bool
}

// Monitor checks one endpoint. It is safe for concurrent use.
type Monitor struct {
	checker *Checker
	target  Target
	ctx     context.Context
	stop    context.CancelFunc

	// The checker's lock guards the rest.
	state   State
	stopped bool
	// judged is false until the first result of its own, even if it has inherited a state.
	judged bool
	// streak counts the results in a row that disagree with state.Failed.
	streak uint32
}

// State returns the endpoint's state. It takes a lock, and so is not for each request.
func (m *Monitor) State() State {
	if m == nil {
		return State{}
	}
	m.checker.mu.Lock()
	defer m.checker.mu.Unlock()
	return m.state
}

// Inherit takes over the state of the same endpoint in the cluster that is being replaced,
// which may be nil, so that the first round need not wait for it. It does nothing if the
// check differs, or once there is a result. It does not call Changed.
func (m *Monitor) Inherit(previous *Monitor) {
	if m == nil || previous == nil {
		return
	}
	c, state := m.checker, previous.State()
	if m.target.Override != previous.target.Override || !proto.Equal(c.source, previous.checker.source) {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if m.state.Pending && !m.stopped {
		m.setState(state)
		c.endRoundIfDone()
	}
}

// Inspect looks at the response to an ordinary request, by which an endpoint can ask to be
// taken out of service at once. If it does not, Inspect neither locks nor allocates.
func (m *Monitor) Inspect(resp *message.Response) {
	if m != nil && resp.Header.Has(immediateFailHeader) {
		m.record(result{verdict: withdrawn, exclude: true, reason: "a response had " + immediateFailHeader})
	}
}

// Stop ends the endpoint's checks, without waiting. It may be called again.
func (m *Monitor) Stop() {
	if m == nil {
		return
	}
	m.stop()
	c := m.checker
	c.mu.Lock()
	defer c.mu.Unlock()
	if !m.stopped {
		m.stopped = true
		c.count(m.state, -1)
		c.endRoundIfDone()
	}
}

func (m *Monitor) run() {
	c := m.checker
	p := c.newProbe(m.target)
	defer p.disconnect()
	timer := time.NewTimer(c.firstDelay())
	defer timer.Stop()
	for {
		select {
		case <-m.ctx.Done():
			return
		case <-timer.C:
		}
		r := m.check(p)
		if m.ctx.Err() != nil {
			return
		}
		undecided := m.record(r)
		if !c.reuseConnection || r.verdict == timedOut {
			p.disconnect()
		}
		timer.Reset(c.delayAfter(r.verdict == passed, undecided, c.stats.connections.Value() > 0))
	}
}

var errTimeout = errors.New("no answer within the check's timeout")

func (m *Monitor) check(p probe) result {
	m.checker.stats.attempt.Inc()
	deadline := time.Now().Add(m.checker.timeout)
	ctx, cancel := context.WithDeadlineCause(m.ctx, deadline, errTimeout)
	defer cancel()
	r, err := p.check(ctx)
	if err != nil {
		r = result{verdict: unreachable, reason: err.Error()}
	}
	// A gRPC server that reports the deadline must not make a timeout count for more.
	if r.verdict != passed && !time.Now().Before(deadline) {
		return result{verdict: timedOut, reason: errTimeout.Error()}
	}
	return r
}

// record acts on a result, and reports whether it is one of a streak that is still too short
// to change the state.
func (m *Monitor) record(r result) (undecided bool) {
	c := m.checker
	c.mu.Lock()
	if m.stopped || m.ctx.Err() != nil {
		c.mu.Unlock()
		return false
	}
	before := m.state
	after := m.judge(r)
	m.setState(after)
	undecided = m.streak > 0
	c.stats.count(r.verdict)
	c.announcing++
	c.mu.Unlock()

	m.log(before, after, r)
	m.writeEvents(before, after, r)
	if after != before {
		m.target.Changed()
	}
	if r.verdict == passed && !after.Failed && m.target.Passed != nil {
		m.target.Passed()
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.announcing--
	c.endRoundIfDone()
	return undecided
}

// judge advances the streak, and returns the state that follows from a result.
func (m *Monitor) judge(r result) State {
	next, pass := m.state, r.verdict == passed
	threshold := m.checker.unhealthyThreshold
	switch {
	case pass && !m.judged:
		// The cluster's new version may have mended what made the old one's checks fail.
		threshold = 1
	case pass:
		threshold = m.checker.healthyThreshold
	}
	m.judged = true
	m.streak++
	if agrees := pass != next.Failed; agrees || next.Pending || r.verdict.isFinal() || m.streak >= threshold {
		next.Failed, m.streak = !pass, 0
	}
	next.Pending = false
	next.Excluded = next.Failed && (next.Excluded || r.exclude)
	if pass {
		next.Degraded, next.TimedOut = r.degraded, next.TimedOut && next.Failed
	} else {
		next.TimedOut = next.Failed && r.verdict == timedOut
	}
	return next
}

func (m *Monitor) setState(next State) {
	if next != m.state {
		m.checker.count(m.state, -1)
		m.checker.count(next, +1)
		m.state = next
	}
}

func (m *Monitor) log(before, after State, r result) {
	c, upstream := m.checker, m.target.name()
	log := c.cluster.Log
	switch {
	case after.Failed && (!before.Failed || before.Pending):
		log.Warn("endpoint is unhealthy", "upstream", upstream, "reason", r.reason)
	case before.Failed && !after.Failed && !before.Pending:
		log.Info("endpoint is healthy again", "upstream", upstream, "degraded", after.Degraded)
	case after.Degraded && !before.Degraded:
		log.Info("endpoint is degraded", "upstream", upstream, "reason", "its answer has "+degradedHeader)
	case before.Degraded && !after.Degraded:
		log.Info("endpoint is no longer degraded", "upstream", upstream)
	case r.verdict == passed:
		log.Log(m.ctx, levelFor(c.source.GetAlwaysLogHealthCheckSuccess()), "health check passed", "upstream", upstream)
	default:
		log.Log(m.ctx, levelFor(c.source.GetAlwaysLogHealthCheckFailures()), "health check failed", "upstream", upstream, "reason", r.reason)
	}
}

func levelFor(alwaysLog bool) slog.Level {
	if alwaysLog {
		return slog.LevelInfo
	}
	return slog.LevelDebug
}
