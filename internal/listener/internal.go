package listener

import (
	"fmt"
	"net"
	"sync"
	"syscall"
	"time"

	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/socket"
)

const (
	internalNetwork = "envoy_internal"
	// internalClient is the address of every client of an internal listener, as in Envoy.
	internalClient = socket.InternalAddr("internal_client_address")

	defaultInternalBuffer = 1 << 20
	// maxHops is more internal listeners in a row than any configuration needs that is not a ring.
	maxHops = 8
	// maxBacklog is Linux's default for a socket.
	maxBacklog          = 4096
	ringWarningInterval = 10 * time.Second
)

func compileInternalAddress(s compile.Scope, name string, cfg *listenerv3.Listener) Address {
	refuse := func(field string, set bool) {
		if set {
			s.Field(field).Fail("an internal listener has no socket, and is reached by its name", "remove this field, or internal_listener")
		}
	}
	refuse("address", cfg.GetAddress() != nil)
	refuse("additional_addresses", len(cfg.GetAdditionalAddresses()) > 0)
	refuse("socket_options", len(cfg.GetSocketOptions()) > 0)
	refuse("transparent", cfg.GetTransparent().GetValue())
	refuse("enable_mptcp", cfg.GetEnableMptcp())
	refuse("freebind", cfg.GetFreebind().GetValue())
	return Address{network: internalNetwork, address: socket.InternalAddr(name).String()}
}

// Connect implements [extension.InternalListeners].
func (m *Manager) Connect(name string, with extension.Handover) (net.Conn, error) {
	b := m.find(socket.InternalAddr(name).String())
	if b == nil || b.backlog == nil {
		return nil, fmt.Errorf("there is no internal listener %q: %w", name, syscall.ECONNREFUSED)
	}
	if with.Hops >= maxHops {
		if b.ringWarnings.Allow(ringWarningInterval) {
			m.log.Warn("refused a connection that has passed through too many internal listeners; look for a ring among their clusters",
				"listener", name, "hops", with.Hops)
		}
		return nil, fmt.Errorf("internal listener %q would follow %d others, which looks like a ring: %w", name, with.Hops, syscall.ECONNREFUSED)
	}
	return b.backlog.connect(with)
}

// backlog is an internal listener's socket.
type backlog struct {
	name        socket.InternalAddr
	bufferLimit int

	// mu keeps a connection from being sent once waiting is closed.
	mu      sync.Mutex
	closed  bool
	waiting chan *handedConn
}

// handedConn is the listener's end of a connection in memory.
type handedConn struct {
	net.Conn
	extension.Handover
}

func newBacklog(services *extension.Services, name string) *backlog {
	b := &backlog{name: socket.InternalAddr(name), bufferLimit: defaultInternalBuffer, waiting: make(chan *handedConn, maxBacklog)}
	if limit, ok := extension.Find[extension.InternalBuffer](services); ok && limit > 0 {
		b.bufferLimit = int(limit)
	}
	return b
}

func (b *backlog) connect(with extension.Handover) (net.Conn, error) {
	client, server := socket.Pipe(b.bufferLimit, internalClient, b.name)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return nil, fmt.Errorf("internal listener %q has stopped: %w", string(b.name), syscall.ECONNREFUSED)
	}
	select {
	case b.waiting <- &handedConn{server, with}:
		return client, nil
	default:
		return nil, fmt.Errorf("internal listener %q has %d connections waiting: %w", string(b.name), maxBacklog, syscall.ECONNREFUSED)
	}
}

func (b *backlog) Accept() (net.Conn, error) {
	if conn, ok := <-b.waiting; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (b *backlog) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.closed {
		b.closed = true
		close(b.waiting)
		for conn := range b.waiting {
			socket.Reset(conn.Conn)
		}
	}
	return nil
}

func (b *backlog) Addr() net.Addr { return b.name }
