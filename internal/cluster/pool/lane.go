package pool

import (
	"container/list"
	"context"
	"slices"

	"github.com/sendling/sendling/internal/cluster/breaker"
)

type laneKey struct {
	Key
	// singleUse connections carry one request and close.
	singleUse bool
}

// lane holds the connections for one key. Its methods need the pool's lock, except await.
type lane struct {
	pool     *Pool
	key      laneKey
	breakers *breaker.Breakers
	lastUsed uint64

	// conns are all that are not retired, from the start of their dial.
	conns map[*conn]struct{}
	// ready is a stack of those that may have room. Reusing the latest lets the others
	// reach their idle timeout.
	ready []*conn
	// awaited counts those that the queue is counting on, for streamsPerConn requests each.
	awaited, streamsPerConn int
	streams                 int
	queue                   list.List // of *waiter
}

// waiter is a request without a connection. Either conn or err is set when done closes.
type waiter struct {
	place *list.Element
	done  chan struct{}
	conn  *conn
	err   error
}

func newLane(p *Pool, key laneKey) *lane {
	l := &lane{pool: p, key: key, breakers: p.cfg.Breakers.For(key.HighPriority), conns: make(map[*conn]struct{})}
	// Until ALPN says otherwise, hope for HTTP/2: a wrong guess costs one handshake's wait.
	l.expect(key.Protocol != HTTP1)
	return l
}

func (l *lane) expect(http2 bool) {
	l.streamsPerConn = 1
	if http2 && !l.key.singleUse {
		l.streamsPerConn = max(l.pool.cfg.StreamsPerConn, 1)
	}
}

func (l *lane) idle() bool { return l.streams == 0 && l.queue.Len() == 0 }

// reserve claims room on a connection. It returns neither one nor an error if all are full.
func (l *lane) reserve() (*conn, error) {
	for len(l.ready) > 0 {
		if l.breakers.Requests.Full() {
			l.pool.cfg.Stats.requestOverflow.Inc()
			return nil, errOverflow()
		}
		c := l.ready[len(l.ready)-1]
		reserved := c.client.Reserve()
		if !reserved || !c.http2 {
			l.unlist(c)
		}
		if reserved {
			c.startStream()
			return c, nil
		}
	}
	return nil, nil
}

// list offers c to the next request.
func (l *lane) list(c *conn) {
	if !c.listed && !c.retired {
		c.listed = true
		l.ready = append(l.ready, c)
	}
}

func (l *lane) unlist(c *conn) {
	if !c.listed {
		return
	}
	c.listed = false
	i := len(l.ready) - 1
	for l.ready[i] != c {
		i--
	}
	l.ready = slices.Delete(l.ready, i, i+1)
}

func (l *lane) enqueue() (*waiter, error) {
	stats := l.pool.cfg.Stats
	if l.breakers.Pending.Full() {
		stats.requestOverflow.Inc()
		l.advance()
		return nil, errOverflow()
	}
	w := &waiter{done: make(chan struct{})}
	w.place = l.queue.PushBack(w)
	l.breakers.Pending.Take()
	l.pool.load.Add(1)
	stats.pending.Inc()
	stats.nowQueued.Add(1)
	if l.uncovered() > 0 && !l.pool.hasRoomForConnection(l.breakers) {
		stats.connectionOverflow.Inc()
	}
	l.advance()
	return w, nil
}

func (l *lane) await(ctx context.Context, w *waiter) (*conn, error) {
	select {
	case <-w.done:
	case <-ctx.Done():
		l.pool.mu.Lock()
		defer l.pool.mu.Unlock()
		// If room was reserved meanwhile, the codec must see the request to free it.
		if w.place != nil {
			l.pool.cfg.Stats.cancelled.Inc()
			l.settle(w, nil, context.Cause(ctx))
			l.advance()
		}
	}
	return w.conn, w.err
}

func (l *lane) first() *waiter { return l.queue.Front().Value.(*waiter) }

func (l *lane) settle(w *waiter, c *conn, err error) {
	l.queue.Remove(w.place)
	l.breakers.Pending.Release()
	l.pool.load.Add(-1)
	l.pool.cfg.Stats.nowQueued.Add(-1)
	w.place, w.conn, w.err = nil, c, err
	close(w.done)
}

// uncovered returns how many waiting requests no dial in progress will serve.
func (l *lane) uncovered() int { return l.queue.Len() - l.awaited*l.streamsPerConn }

// advance does whatever the latest change allows.
func (l *lane) advance() {
	l.serveQueue()
	// A lane may always have one connection, or it would starve behind the others.
	for l.uncovered() > 0 && (len(l.conns) == 0 || l.pool.hasRoomForConnection(l.breakers)) {
		l.startDial()
	}
	if l.pool.draining || l.key.singleUse {
		l.retireUnwanted()
	}
	if len(l.conns) == 0 && l.idle() {
		l.pool.forget(l)
	}
}

func (l *lane) serveQueue() {
	for l.queue.Len() > 0 {
		c, err := l.reserve()
		if c == nil && err == nil {
			return
		}
		l.settle(l.first(), c, err)
	}
}

func (l *lane) startDial() {
	if !l.pool.cfg.Group.join() {
		l.failUncovered(errClosed())
		return
	}
	ctx, cancel := context.WithCancel(l.pool.cfg.Group.ctx)
	c := &conn{lane: l, cancelDial: cancel, awaited: true}
	l.conns[c] = struct{}{}
	l.awaited++
	l.pool.addConnection(l.breakers)
	go c.dial(ctx)
}

// failUncovered fails the requests that were counting on a dial that failed, oldest first.
func (l *lane) failUncovered(err error) {
	for l.uncovered() > 0 {
		l.pool.cfg.Stats.pendingFailed.Inc()
		l.settle(l.first(), nil, err)
	}
}

// retireUnwanted keeps nothing for later requests.
func (l *lane) retireUnwanted() {
	if l.queue.Len() == 0 {
		for c := range l.conns {
			c.retire()
		}
	}
}

func (l *lane) renew() {
	for c := range l.conns {
		c.retire()
	}
	l.advance()
}
