package pool

import (
	"context"
	"net"
	"sync"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/tasks"
)

// Open dials a connection that the caller has to itself. It counts against the limits
// on connections until it is closed, and has CloseWrite and NetConn.
func (p *Pool) Open(ctx context.Context, key Key) (net.Conn, error) {
	if err := p.admitOpaque(); err != nil {
		return nil, err
	}
	group := p.cfg.Group
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(group.ctx, func() { cancel(errClosed()) })()

	var conn net.Conn
	var err error
	tasks.Aside(func() { conn, _, err = p.countedDial(ctx, key) })
	if err != nil {
		p.releaseOpaque(nil)
		return nil, err
	}
	conn, state := splitState(conn)
	c := &opaqueConn{Conn: conn, state: state}
	c.release = sync.OnceFunc(func() { p.releaseOpaque(conn) })
	c.probation.begin(p.cfg, conn)
	p.mu.Lock()
	p.track(conn)
	p.mu.Unlock()
	c.leaveGroup = context.AfterFunc(group.ctx, func() {
		socket.Reset(conn)
		c.release()
	})
	return c, nil
}

func (p *Pool) admitOpaque() error {
	breakers := p.cfg.Breakers.For(false)
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.hasRoomForConnection(breakers) {
		p.cfg.Stats.connectionOverflow.Inc()
		return errOverflow()
	}
	if !p.cfg.Group.join() {
		return errClosed()
	}
	p.addConnection(breakers)
	p.load.Add(1)
	return nil
}

// releaseOpaque takes nil for a dial that failed.
func (p *Pool) releaseOpaque(conn net.Conn) {
	defer p.cfg.Group.leave()
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.severable, conn)
	p.removeConnection(p.cfg.Breakers.For(false))
	p.load.Add(-1)
}

type opaqueConn struct {
	net.Conn
	state      *message.LateState
	probation  probation
	release    func()
	leaveGroup func() bool
}

func (c *opaqueConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.probation.pass()
	} else if err != nil {
		err = c.probation.explain(err)
	}
	return n, err
}

// CloseWrite ends our half of the connection.
func (c *opaqueConn) CloseWrite() error { return socket.CloseWrite(c.Conn) }

// NetConn returns the connection below, as that of a tls.Conn does.
func (c *opaqueConn) NetConn() net.Conn { return c.Conn }

// Beneath implements [socket.Passthrough]. Only the failures of TLS need explaining.
func (c *opaqueConn) Beneath() net.Conn {
	if !c.probation.passed.Load() {
		return nil
	}
	return c.Conn
}

func (c *opaqueConn) Close() error {
	c.leaveGroup()
	defer c.release()
	return c.Conn.Close()
}
