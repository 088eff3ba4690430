// Package listener accepts connections and runs each through TLS and its network filters.
package listener

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"runtime/debug"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Listener is bound when its resource starts, so that a taken port shows at once, but
// leaves clients in the backlog until Accept. It is closed when its resource is released.
type Listener struct {
	name        string
	addresses   []Address
	chain       filterChain
	bufferLimit int

	log                  *slog.Logger
	total, destroyed     *stats.Counter
	active, serverActive *stats.Gauge

	sockets                     []net.Listener
	draining, closing           context.Context
	startDraining, startClosing context.CancelFunc
	running                     sync.WaitGroup
}

// Name returns the configured name, or else the address.
func (l *Listener) Name() string { return l.name }

// Addresses returns the configured addresses.
func (l *Listener) Addresses() []Address { return l.addresses }

// Bound returns the addresses in use, where port 0 has become a real one.
func (l *Listener) Bound() []net.Addr {
	var bound []net.Addr
	for _, socket := range l.sockets {
		bound = append(bound, socket.Addr())
	}
	return bound
}

func (l *Listener) bind() error {
	for _, address := range l.addresses {
		bound, err := address.Listen()
		if err != nil {
			return err
		}
		l.sockets = append(l.sockets, bound)
	}
	return nil
}

// Accept starts serving. nextID numbers the connections.
func (l *Listener) Accept(nextID func() uint64) {
	for _, bound := range l.sockets {
		l.log.Info("listening", "address", bound.Addr().String())
		l.running.Go(func() { l.acceptLoop(bound, nextID) })
	}
}

// Drain stops accepting, and asks connections to finish what is under way and close.
func (l *Listener) Drain() {
	for _, bound := range l.sockets {
		_ = bound.Close()
	}
	l.startDraining()
}

// Wait returns once a draining listener has no connections. When ctx ends it cuts off those left.
func (l *Listener) Wait(ctx context.Context) {
	defer context.AfterFunc(ctx, l.startClosing)()
	l.running.Wait()
}

func (l *Listener) close() {
	l.Drain()
	l.startClosing()
	l.running.Wait()
}

func (l *Listener) acceptLoop(bound net.Listener, nextID func() uint64) {
	pause := backoff.Policy{Base: 10 * time.Millisecond, Max: time.Second}
	for failures := 0; ; {
		raw, err := bound.Accept()
		switch {
		case err == nil:
			failures = 0
			l.running.Go(func() { l.serve(socket.Wrap(raw), nextID()) })
		case errors.Is(err, net.ErrClosed):
			return
		default:
			// Out of descriptors, most likely, which passes as connections end.
			if failures++; failures == 1 {
				l.log.Warn("cannot accept connections; trying again", "error", err)
			}
			if backoff.Sleep(l.draining, pause.Delay(failures)) != nil {
				return
			}
		}
	}
}

func (l *Listener) serve(raw net.Conn, id uint64) {
	l.total.Inc()
	l.active.Add(1)
	l.serverActive.Add(1)
	conn := &message.Conn{Conn: raw, ID: id, BufferLimit: l.bufferLimit, Draining: l.draining, Closing: l.closing}
	stopWatching := context.AfterFunc(l.closing, func() { _ = raw.Close() })
	defer func() {
		if recovered := recover(); recovered != nil {
			l.log.Error("a connection panicked; please report this", "panic", recovered, "stack", string(debug.Stack()))
		}
		_ = conn.Close()
		stopWatching()
		l.destroyed.Inc()
		l.active.Add(-1)
		l.serverActive.Add(-1)
	}()

	if l.chain.tls == nil || l.handshake(conn) {
		l.chain.filters.Serve(conn)
	}
}

// handshake turns conn into a TLS connection. The transport logs a failure.
func (l *Listener) handshake(conn *message.Conn) bool {
	ctx := l.draining
	if l.chain.handshakeTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, l.chain.handshakeTimeout)
		defer cancel()
	}
	secured, presented, err := l.chain.tls.Handshake(ctx, conn.Conn)
	if err != nil {
		return false
	}
	conn.Conn, conn.TLS, conn.LocalCertificate = secured, new(secured.ConnectionState()), presented
	return true
}
