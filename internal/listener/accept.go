package listener

import (
	"errors"
	"net"
	"slices"
	"time"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/telemetry/logging"
)

func (b *boundSocket) acceptLoop(s *settings) {
	pause := backoff.Policy{Base: 10 * time.Millisecond, Max: time.Second}
	// At the limit, each connection that ends lets one more in.
	var warnings logging.Throttle
	for failures := 0; ; {
		conn, err := b.socket.Accept()
		switch {
		case err == nil:
			failures = 0
			b.dispatch(conn)
		case errors.Is(err, net.ErrClosed) || b.open.Err() != nil:
			return
		default:
			// Out of descriptors, most likely, which passes as connections end.
			if failures++; warnings.Allow(time.Minute) {
				s.log.Warn("cannot accept connections, so clients wait; raise the limit on open files, or limit connections", "error", err)
			}
			if backoff.Sleep(b.open, pause.Delay(failures)) != nil {
				return
			}
		}
	}
}

func newConn(accepted net.Conn) *message.Conn {
	if handed, ok := accepted.(*handedConn); ok {
		return &message.Conn{Conn: handed.Conn, Metadata: handed.Metadata, State: handed.State, Hops: handed.Hops + 1, Caller: handed.Caller}
	}
	return &message.Conn{Conn: socket.Wrap(accepted)}
}

// awaitTarget returns the listener in service, or nil if the socket closes first. One goroutine at a time may wait.
func (b *boundSocket) awaitTarget() *listener {
	for {
		if l := b.target.Load(); l != nil {
			return l
		}
		select {
		case <-b.retargeted:
		case <-b.open.Done():
			return nil
		}
	}
}

func (b *boundSocket) dispatch(accepted net.Conn) {
	l := b.awaitCapacity()
	if l == nil || !l.settings.limits.enter() {
		_ = accepted.Close()
		return
	}
	if keepalive := l.addresses[slices.Index(l.sockets, b)].keepalive; keepalive.Enable {
		if tcp, ok := accepted.(*net.TCPConn); ok {
			_ = tcp.SetKeepAliveConfig(keepalive)
		}
	}
	conn, limits := newConn(accepted), l.settings.limits
	for ; l != nil; l = b.awaitTarget() {
		running := &b.manager.tierOf(l.settings).running
		if l.settings.inspection != nil {
			running.Go(func() {
				defer limits.leave()
				b.inspectAndServe(conn)
			})
			return
		}
		c := l.chainFor(&message.Arrival{Conn: conn, Transport: message.TransportRaw})
		if c == nil {
			break
		}
		// A chain retires only after the target has changed.
		if c.enter() {
			running.Go(func() {
				defer limits.leave()
				c.serve(conn)
			})
			return
		}
	}
	limits.leave()
	_ = conn.Close()
}
