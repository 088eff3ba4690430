package router

import (
	"sync"
	"time"

	"github.com/sendling/sendling/internal/message"
)

// clock runs a request's timeouts, all of which start when its body ends. The goroutine
// that sends the body is the one to see that, and may do so after the exchange is over,
// when the request already serves another. So the clock is stopped before then.
type clock struct {
	req    *message.Request
	limits timeouts

	mu      sync.Mutex
	start   time.Time
	stopped bool
	// attempt is the latest fork, if the request is forked at all.
	attempt *message.Request
	// What the attempt is waiting for: its response's headers, or any part of its response.
	awaitingHeaders, awaiting bool
}

func newClock(req *message.Request, limits timeouts) *clock { return &clock{req: req, limits: limits} }

func startRouteTimeout(req *message.Request, timeout time.Duration, now time.Time) {
	if timeout > 0 {
		req.SetDeadline(message.RouteTimeout, now.Add(timeout))
	}
}

// requestEnded starts the clock. Only the first call counts.
func (c *clock) requestEnded() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopped || !c.start.IsZero() {
		return
	}
	c.start = time.Now()
	startRouteTimeout(c.req, c.limits.route, c.start)
	c.setAttemptDeadlines()
}

// started returns when the request ended, or zero.
func (c *clock) started() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.start
}

// elapsed returns the time since the request ended, in whole milliseconds.
func (c *clock) elapsed() time.Duration {
	if start := c.started(); !start.IsZero() {
		return time.Since(start).Truncate(time.Millisecond)
	}
	return 0
}

// awaitHeaders runs both per-try timeouts until pause.
func (c *clock) awaitHeaders(attempt *message.Request) { c.follow(attempt, true, true) }

// awaitBody runs the per-try idle timeout until pause.
func (c *clock) awaitBody(attempt *message.Request) { c.follow(attempt, false, true) }

func (c *clock) pause(attempt *message.Request) { c.follow(attempt, false, false) }

func (c *clock) follow(attempt *message.Request, awaitingHeaders, awaiting bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.attempt, c.awaitingHeaders, c.awaiting = attempt, awaitingHeaders, awaiting
	c.setAttemptDeadlines()
}

func (c *clock) setAttemptDeadlines() {
	if c.attempt == nil || c.start.IsZero() {
		return
	}
	if c.limits.perTry > 0 {
		c.attempt.SetDeadline(message.PerTryTimeout, deadlineIf(c.awaitingHeaders, c.limits.perTry))
	}
	if c.limits.perTryIdle > 0 {
		c.attempt.SetDeadline(message.IdleTimeout, deadlineIf(c.awaiting, c.limits.perTryIdle))
	}
}

func deadlineIf(running bool, timeout time.Duration) time.Time {
	if running {
		return time.Now().Add(timeout)
	}
	return time.Time{}
}

// stopWith sees that the clock cannot start once resp, which may be nil, is finished with.
func (c *clock) stopWith(resp *message.Response) {
	switch {
	case !c.started().IsZero():
	case resp == nil || resp.Body == nil:
		c.stop()
	default:
		resp.Body = &stoppingBody{Body: resp.Body, clock: c}
	}
}

func (c *clock) stop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stopped = true
}

// stoppingBody is the body of a response that began before its request ended.
type stoppingBody struct {
	message.Body
	clock *clock
}

func (b *stoppingBody) Close() {
	b.clock.stop()
	b.Body.Close()
}
