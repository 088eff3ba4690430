package controlplane

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
)

// channelIdleTime is how long a shared connection outlasts its last call. That is what
// closes it, since a service may outlive the resource that it was compiled for.
const channelIdleTime = 5 * time.Minute

// connections are the google_grpc connections that calls share, by their configuration.
type connections struct {
	mu   sync.Mutex
	open map[string]*connection
}

// connection is closed by end. The other fields of a shared one are guarded by the lock of connections.
type connection struct {
	*grpc.ClientConn
	end context.CancelFunc

	calls     int
	idleSince time.Time
	retired   bool
}

// acquire returns the connection for one call, and what to call when that has ended.
func (c *channel) acquire() (conn *grpc.ClientConn, release func(), err error) {
	if c.sharedAs == "" {
		own, err := c.open(func(ctx context.Context, _ *connection) { <-ctx.Done() })
		if err != nil {
			return nil, nil, err
		}
		return own.ClientConn, own.end, nil
	}
	pool := &c.service.dialer.connections
	pool.mu.Lock()
	defer pool.mu.Unlock()
	shared := pool.open[c.sharedAs]
	if shared != nil && shared.GetState() == connectivity.TransientFailure {
		// grpc-go would fail calls for up to two minutes before it dials again.
		pool.retire(c.sharedAs, shared)
		shared = nil
	}
	if shared == nil {
		if shared, err = c.open(c.holdUntilIdle); err != nil {
			return nil, nil, err
		}
		if pool.open == nil {
			pool.open = make(map[string]*connection)
		}
		pool.open[c.sharedAs] = shared
	}
	shared.calls++
	return shared.ClientConn, func() { pool.release(shared) }, nil
}

// open returns a connection that is closed when hold returns, which it must once its context ends.
func (c *channel) open(hold func(context.Context, *connection)) (*connection, error) {
	client, err := c.connect()
	if err != nil {
		return nil, err
	}
	dialer := c.service.dialer
	lifetime, end := context.WithCancel(dialer.ctx)
	conn := &connection{ClientConn: client, end: end}
	// While the exchanges are held open, calls find their tokens there.
	var exchanges []Exchanged
	for _, token := range c.tokens {
		if token.exchange != nil {
			exchanges = append(exchanges, token.exchange())
		}
	}
	closeAll := func() {
		end()
		_ = client.Close()
		for _, exchange := range exchanges {
			exchange.Close()
		}
	}
	if !dialer.spawn(func() { hold(lifetime, conn); closeAll() }) {
		closeAll()
		return nil, errStopping
	}
	return conn, nil
}

func (c *channel) holdUntilIdle(ctx context.Context, conn *connection) {
	pool := &c.service.dialer.connections
	check := time.NewTicker(channelIdleTime)
	defer check.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-check.C:
		}
		pool.mu.Lock()
		if !conn.retired && conn.calls == 0 && time.Since(conn.idleSince) >= channelIdleTime {
			pool.retire(c.sharedAs, conn)
		}
		pool.mu.Unlock()
	}
}

// retire keeps new calls off conn, which is closed after its last. The caller holds mu.
func (p *connections) retire(key string, conn *connection) {
	delete(p.open, key)
	if conn.retired = true; conn.calls == 0 {
		conn.end()
	}
}

func (p *connections) release(conn *connection) {
	p.mu.Lock()
	defer p.mu.Unlock()
	conn.idleSince = time.Now()
	if conn.calls--; conn.calls == 0 && conn.retired {
		conn.end()
	}
}
