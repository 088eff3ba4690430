package pool

import (
	"context"
	"net"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

// conn is one HTTP connection, from the start of its dial. It is the codec's owner.
type conn struct {
	lane       *lane
	cancelDial context.CancelFunc

	// These are set once, when the dial succeeds.
	socket   net.Conn
	client   codec.ClientConn
	http2    bool
	protocol message.Protocol
	local    net.Addr
	// secured is nil for plaintext.
	secured    message.SecuredConn
	state      *message.LateState
	probation  probation
	leaveGroup func() bool

	// The pool's lock guards the rest.
	streams int
	// awaited is true until the connection is of use to the queue, or is not needed.
	awaited bool
	listed  bool
	// retired connections take no more requests, and close when theirs have ended.
	retired bool
}

func (c *conn) dial(ctx context.Context) {
	p := c.lane.pool
	socket, http2, err := p.countedDial(ctx, c.lane.key.Key)
	c.cancelDial()
	if err != nil {
		c.end(err)
		return
	}
	// The codec may call back at once, and must find c complete.
	p.mu.Lock()
	defer p.mu.Unlock()
	socket, c.state = splitState(socket)
	c.socket, c.http2, c.local = socket, http2, socket.LocalAddr()
	p.track(socket)
	c.probation.begin(p.cfg, socket)
	c.client = p.cfg.NewClient(socket, http2, c)
	c.leaveGroup = context.AfterFunc(p.cfg.Group.ctx, c.client.Close)
	c.secured, _ = socket.(message.SecuredConn)
	switch {
	case c.lane.key.Protocol == HTTP3:
		c.protocol = message.HTTP3
		p.cfg.Stats.scope.Counter("upstream_cx_http3_total").Inc()
	case http2:
		c.protocol = message.HTTP2
		p.cfg.Stats.http2.Inc()
	default:
		c.protocol = message.HTTP11
		p.cfg.Stats.http1.Inc()
	}
	if c.retired {
		c.client.Drain()
	} else {
		c.enterService()
	}
}

func (c *conn) enterService() {
	l := c.lane
	l.expect(c.http2)
	l.list(c)
	l.serveQueue()
	switch {
	case l.queue.Len() == 0:
		c.stopBeingAwaited()
	case c.streams > 0:
		l.streamsPerConn = c.streams // It is full, and the next will take no more.
	default:
		// It refused its first request, so it is probably closing. It stays awaited, so
		// that its end fails the queue instead of starting an endless round of dials.
	}
	l.advance()
}

func (c *conn) stopBeingAwaited() {
	if c.awaited {
		c.awaited = false
		c.lane.awaited--
	}
}

func (c *conn) startStream() {
	l := c.lane
	c.stopBeingAwaited()
	c.streams++
	l.streams++
	l.pool.totalRequests++
	l.breakers.Requests.Take()
	l.pool.load.Add(1)
	l.pool.cfg.Stats.requests.Inc()
	l.pool.cfg.Stats.openRequests.Add(1)
	if l.key.singleUse {
		c.retire()
	}
}

// roundTrip is called without the lock, once room is reserved.
func (c *conn) roundTrip(req *message.Request) (*message.Response, error) {
	info := &req.Info.Upstream
	info.Host, info.LocalAddr, info.Protocol, info.TLS = c.probation.upstream, c.local, c.protocol, c.secured
	info.State = c.state
	resp, err := c.client.RoundTrip(req)
	if err == nil {
		c.probation.pass()
	} else if req.Err() == nil {
		err = c.probation.explain(err)
	}
	return resp, err
}

func (c *conn) retire() {
	if c.retired {
		return
	}
	c.withdraw()
	switch {
	case c.client == nil:
		c.cancelDial()
	case c.streams == 0:
		c.client.Drain()
	}
}

// withdraw takes c out of its lane.
func (c *conn) withdraw() {
	c.retired = true
	c.stopBeingAwaited()
	c.lane.unlist(c)
	delete(c.lane.conns, c)
}

// StreamEnded implements [codec.ConnOwner].
func (c *conn) StreamEnded() {
	l := c.lane
	l.breakers.Requests.Release()
	l.pool.load.Add(-1)
	l.pool.cfg.Stats.openRequests.Add(-1)

	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	c.streams--
	l.streams--
	if c.retired && c.streams == 0 {
		c.client.Drain()
	}
	l.list(c)
	l.advance()
}

// CapacityChanged implements [codec.ConnOwner]. Only Reserve can tell which way it went.
func (c *conn) CapacityChanged() {
	l := c.lane
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	if c.http2 || c.streams == 0 {
		l.list(c)
	}
	l.advance()
}

// Closed implements [codec.ConnOwner].
func (c *conn) Closed(err error) {
	p := c.lane.pool
	p.mu.Lock() // Waits for dial to finish with c.
	c.leaveGroup()
	p.mu.Unlock()
	c.end(c.probation.explain(&message.UpstreamError{Reason: message.ConnectionTerminated, Err: err}))
}

// end forgets a connection that closed or never opened. Requests that were counting on
// it fail with err.
func (c *conn) end(err error) {
	l := c.lane
	defer l.pool.cfg.Group.leave()
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	awaited := c.awaited
	c.withdraw()
	delete(l.pool.severable, c.socket)
	l.pool.removeConnection(l.breakers)
	if awaited {
		l.failUncovered(err)
	}
	l.advance()
}
