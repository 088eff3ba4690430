package endpoint

import (
	"net"
	"sync"
	"sync/atomic"
)

// Limit returns l, closing at once each connection for which hasRoom, told how many are open, says no.
func Limit(l net.Listener, hasRoom func(open int64) bool) net.Listener {
	return &limited{Listener: l, hasRoom: hasRoom}
}

// limited differs from netutil's in that its limit can change, and [Endpoint.Evidence] sees through it.
type limited struct {
	net.Listener
	hasRoom func(open int64) bool
	open    atomic.Int64
}

func (l *limited) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if l.hasRoom(l.open.Load()) {
			l.open.Add(1)
			return &counted{Conn: conn, by: l}, nil
		}
		_ = conn.Close()
	}
}

type counted struct {
	net.Conn
	by      *limited
	closing sync.Once
}

func (c *counted) Close() error {
	c.closing.Do(func() { c.by.open.Add(-1) })
	return c.Conn.Close()
}
