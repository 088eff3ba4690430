package http1

import (
	"io"
	"net"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/due"
	"github.com/sendling/sendling/internal/socket"
)

// client is an upstream connection between its exchanges. While it is in steady use it
// has neither a goroutine nor a buffer.
type client struct {
	conn   net.Conn
	stream io.ReadWriter
	opts   *codec.Options
	owner  codec.ConnOwner
	// exchanger is nil unless conn is a plain socket.
	exchanger socket.Exchanger
	// watchDelay is zero if nothing but a blocked read can see the peer leave.
	watchDelay time.Duration
	expires    time.Time
	// turn belongs to whoever has reserved the connection.
	turn turn
	// streams counts reservations until the owner has heard of their end.
	streams sync.WaitGroup

	mu                         sync.Mutex
	alarm                      alarm
	reserved, draining, closed bool
	requests                   int
	idleSince                  time.Time
	// watched is not nil while a watcher reads conn. It yields what the watcher saw.
	watched chan error
}

// NewClient returns the client's side of conn, which it then owns.
func NewClient(conn net.Conn, opts *codec.Options, owner codec.ConnOwner) codec.ClientConn {
	now := time.Now()
	c := &client{conn: conn, stream: socket.Batched(conn), opts: opts, owner: owner, turn: newTurn(), expires: after(now, opts.MaxDuration)}
	c.exchanger, _ = conn.(socket.Exchanger)
	if socket.CanProbe(conn) {
		c.watchDelay = watchDelay
	}
	c.alarm.ring = c.ring
	c.mu.Lock()
	defer c.mu.Unlock()
	c.becomeIdle(now)
	return c
}

func (c *client) Reserve() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reserved || c.closed {
		return false
	}
	c.reserved = true
	c.requests++
	c.streams.Add(1)
	return true
}

func (c *client) Drain() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.draining = true
	if !c.reserved {
		c.shutDown(nil)
	}
}

func (c *client) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reserved {
		socket.Reset(c.conn)
	}
	c.shutDown(nil)
}

// shutDown leaves the closing to a goroutine, since TLS may block on it and the caller
// may hold the owner's lock. The owner waits for that goroutine by waiting for Closed.
func (c *client) shutDown(cause error) {
	if c.closed {
		return
	}
	c.closed = true
	c.alarm.clear()
	watched, wasIdle := c.watched, !c.reserved
	if wasIdle {
		c.watched = nil
	}
	go func() {
		if wasIdle {
			c.owner.CapacityChanged()
		}
		_ = c.conn.Close() // nothing is left to lose
		if wasIdle && watched != nil {
			<-watched
		}
		c.streams.Wait()
		c.owner.Closed(cause)
	}()
}

// acquire takes the reserved connection from any watcher. It fails if it is not fit for use.
func (c *client) acquire() (reused bool, err error) {
	c.mu.Lock()
	watched, closed, reused := c.watched, c.closed, c.requests > 1
	c.watched = nil
	c.mu.Unlock()
	if watched != nil {
		setReadDeadline(c.conn, socket.LongAgo())
		err = <-watched
		setReadDeadline(c.conn, time.Time{})
	}
	if closed {
		err = net.ErrClosed
	}
	return reused, err
}

// release ends a reservation. Unless the connection is reusable, cause is what Closed is told.
func (c *client) release(reusable bool, cause error) {
	now := time.Now()
	c.mu.Lock()
	spent := c.requests == c.opts.MaxRequests || (!c.expires.IsZero() && !now.Before(c.expires))
	if !reusable || spent || c.draining {
		c.shutDown(cause)
	}
	c.reserved = false
	closed := c.closed
	if !closed {
		c.becomeIdle(now)
	}
	c.mu.Unlock()

	if closed {
		c.owner.CapacityChanged()
	}
	c.owner.StreamEnded()
	c.streams.Done()
}

// abandon ends a reservation in the middle of a message.
func (c *client) abandon(cause error) {
	socket.Reset(c.conn)
	c.release(false, cause)
}

func (c *client) becomeIdle(now time.Time) {
	c.idleSince = now
	c.alarm.set(c.watchAt())
}

func (c *client) watchAt() time.Time { return due.Earlier(c.idleSince.Add(c.watchDelay), c.closeAt()) }

func (c *client) closeAt() time.Time {
	return due.Earlier(after(c.idleSince, c.opts.IdleTimeout), c.expires)
}

func (c *client) ring() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.alarm.clear()
	switch {
	case c.reserved || c.closed || c.watched != nil:
	case hasCome(c.watchAt()):
		c.watched = make(chan error, 1)
		setReadDeadline(c.conn, c.closeAt())
		go c.watch(c.watched)
	default:
		c.alarm.set(c.watchAt())
	}
}

// watch closes an idle connection when the peer stirs or its time is up. If it has been
// reserved meanwhile, that is for acquire to judge.
func (c *client) watch(result chan<- error) {
	err := socket.AwaitActivity(c.conn, make([]byte, 1))
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.reserved {
		c.shutDown(err)
	}
	result <- err
}
