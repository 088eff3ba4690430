package listener

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/backoff"
)

// internalGrace is how long internal listeners get to pass on what they hold, once no client is left.
const internalGrace = 250 * time.Millisecond

// DrainOptions are the parameters of the admin port's /drain_listeners.
type DrainOptions struct {
	// Graceful goes on accepting for the drain time, while asking clients to close.
	Graceful    bool
	InboundOnly bool
	// SkipExit has a graceful drain never stop accepting.
	SkipExit bool
}

// direction is how far an operator has drained the inbound listeners, or the others.
type direction struct {
	drainingSince atomic.Pointer[time.Time]
	// stopped is under the configuration's lock.
	stopped bool
}

func (m *Manager) directionOf(s *settings) *direction {
	if s.inbound {
		return &m.inbound
	}
	return &m.others
}

func (m *Manager) isStopped(s *settings) bool { return !s.internal && m.directionOf(s).stopped }

// SetHealthCheckFailed has connections close after each response, or stop doing so.
func (m *Manager) SetHealthCheckFailed(failed bool) { m.unhealthy.Store(failed) }

// Drain takes listeners out of service, and leaves the connections that they have. Internal
// listeners stay, since those connections may need them.
func (m *Manager) Drain(opts DrainOptions) {
	directions := []*direction{&m.inbound, &m.others}
	if opts.InboundOnly {
		directions = directions[:1]
	}
	if !opts.Graceful {
		m.stopAccepting(directions...)
		return
	}
	for _, d := range directions {
		d.drainingSince.CompareAndSwap(nil, new(time.Now()))
	}
	m.update(func() {
		if opts.SkipExit || m.external.draining.Err() != nil {
			return
		}
		m.timers.Go(func() {
			if backoff.Sleep(m.external.draining, m.options.DrainTime) == nil {
				m.stopAccepting(directions...)
			}
		})
	})
}

func (m *Manager) stopAccepting(directions ...*direction) {
	m.update(func() {
		for _, d := range directions {
			d.stopped = true
		}
		for _, b := range m.sockets {
			if m.isStopped(b.claimants[0].settings) && b.open.Err() == nil {
				b.close()
				m.stoppedCount.Inc()
			}
		}
	})
}

// DrainInternal closes the idle connections of internal listeners ahead of [Manager.Shutdown].
// That suits those that end clients' tunnels, and not those that requests under way may yet need.
func (m *Manager) DrainInternal() { m.update(m.internal.startDraining) }

// Shutdown stops accepting, and lets requests under way finish until ctx ends. It returns
// once there are no connections. No update may follow.
func (m *Manager) Shutdown(ctx context.Context) {
	m.stopAccepting(&m.inbound, &m.others)
	m.update(m.external.startDraining)
	defer context.AfterFunc(ctx, m.startClosing)()
	m.external.running.Wait()

	m.update(func() {
		for _, b := range m.sockets {
			b.close()
		}
		m.internal.startDraining()
	})
	// An idle connection in a cluster's pool would keep a TCP proxy's open for good.
	defer time.AfterFunc(internalGrace, m.startClosing).Stop()
	m.internal.running.Wait()
	m.timers.Wait()
}

func (c *chain) shouldDrain() bool {
	m := c.manager
	return c.drainsWhenUnhealthy && m.unhealthy.Load() ||
		m.isDue(c.retiredAt.Load()) || m.isDue(m.directionOf(c.settings).drainingSince.Load())
}

// isDue spreads closes over the drain time, so that clients do not all reconnect at once.
func (m *Manager) isDue(since *time.Time) bool {
	return since != nil && (m.options.DrainAtOnce || time.Since(*since) >= rand.N(m.options.DrainTime+1))
}

// retire lets go of a listener's chains. Those that no other version has are released
// once their connections have ended, which the drain time bounds.
func (m *Manager) retire(l *listener) {
	var busy []*chain
	for _, c := range l.allChains() {
		switch c.listeners--; {
		case c.listeners > 0:
		case c.retire():
			busy = append(busy, c)
		default:
			c.resource.Release()
		}
	}
	if len(busy) == 0 {
		return
	}
	m.retiring[l] = true
	m.drainingListeners.Add(1)
	m.drainingChains.Add(int64(len(busy)))
	m.timers.Go(func() {
		m.awaitDrained(busy)
		m.update(func() {
			for _, c := range busy {
				c.resource.Release()
			}
			delete(m.retiring, l)
			m.drainingListeners.Add(-1)
			m.drainingChains.Add(-int64(len(busy)))
		})
	})
}

func (m *Manager) awaitDrained(chains []*chain) {
	for _, c := range chains {
		// Idle connections are closed in good order shortly before the rest are cut off.
		defer time.AfterFunc(m.options.DrainTime/10*9, c.startDraining).Stop()
		defer time.AfterFunc(m.options.DrainTime, c.startClosing).Stop()
	}
	for _, c := range chains {
		<-c.empty
	}
}
