package http2

import (
	"math/rand/v2"
	"time"

	"golang.org/x/net/http2"
)

// What our PINGs carry, so that their answers can be told apart.
const (
	keepalivePing = "sendling"
	drainPing     = "draining"
)

// alarm is a timer that is set, stopped and run with the connection locked, so that one
// which was stopped never runs.
type alarm struct{ timer *time.Timer }

func (a *alarm) isSet() bool { return a.timer != nil }

func (a *alarm) stop() {
	if a.timer != nil {
		a.timer.Stop()
		a.timer = nil
	}
}

// setAlarm has ring called after wait, unless the connection ends first.
func (c *conn) setAlarm(a *alarm, wait time.Duration, ring func()) {
	a.stop()
	if c.err != nil {
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(wait, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if a.timer == timer && c.err == nil {
			a.timer = nil
			ring()
		}
	})
	a.timer = timer
}

// connClock holds the connection's timers. No ordinary request touches them.
type connClock struct {
	idle, maxDuration, nextPing, pingTimeout alarm
	heardFromPeer                            bool
}

func (k *connClock) stop() {
	k.idle.stop()
	k.maxDuration.stop()
	k.nextPing.stop()
	k.pingTimeout.stop()
}

func (c *conn) startClock() {
	if c.opts.IdleTimeout > 0 {
		c.setAlarm(&c.clock.idle, c.opts.IdleTimeout, c.checkIdle)
	}
	if c.opts.MaxDuration > 0 {
		c.setAlarm(&c.clock.maxDuration, c.opts.MaxDuration, c.side.drain)
	}
	c.schedulePing()
}

func (c *conn) checkIdle() {
	wait := c.opts.IdleTimeout
	if c.active == 0 {
		if idle := time.Since(c.idleSince); idle < wait {
			wait -= idle
		} else {
			c.side.idleTimeout()
		}
	}
	c.setAlarm(&c.clock.idle, wait, c.checkIdle)
}

func (c *conn) schedulePing() {
	if k := c.opts.HTTP2.Keepalive; k.Timeout > 0 && k.Interval > 0 {
		jitter := time.Duration(rand.Float64() * k.Jitter * float64(k.Interval))
		c.setAlarm(&c.clock.nextPing, k.Interval+jitter, c.sendKeepalive)
	}
}

func (c *conn) sendKeepalive() {
	if !c.clock.pingTimeout.isSet() {
		c.queuePing(keepalivePing)
		c.awaitPingAnswer()
	}
}

// awaitPingAnswer goes on waiting while other frames arrive, since the answer may be
// behind them.
func (c *conn) awaitPingAnswer() {
	c.clock.heardFromPeer = false
	c.setAlarm(&c.clock.pingTimeout, c.opts.HTTP2.Keepalive.Timeout, func() {
		if c.clock.heardFromPeer {
			c.awaitPingAnswer()
		} else {
			c.abort(errKeepalive)
		}
	})
}

func (c *conn) handlePing(f *http2.PingFrame) {
	switch {
	case !f.IsAck():
		c.out.replies++
		_ = c.framer.WritePing(true, f.Data)
	case string(f.Data[:]) == drainPing:
		c.side.drainAcknowledged()
	case string(f.Data[:]) == keepalivePing && c.clock.pingTimeout.isSet():
		c.clock.pingTimeout.stop()
		c.schedulePing()
	}
}
