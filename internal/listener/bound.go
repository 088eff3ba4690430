package listener

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/telemetry/logging"
)

// boundSocket is an address that is listened on. It passes from one version of a listener
// to the next, so that no client is refused in between. While no version is in service,
// clients wait in the backlog.
type boundSocket struct {
	manager *Manager
	// claimants are the versions that have the address, under the configuration's lock.
	claimants []*listener
	// address is that of the first of them.
	address Address
	// socket is nil until the first of them starts, and for good if the address is unbound.
	socket net.Listener
	// packets takes the place of socket for UDP. served says that its goroutine has ended, under the configuration's lock.
	packets *net.UDPConn
	served  bool
	// backlog is nil unless the listener is internal.
	backlog      *backlog
	ringWarnings logging.Throttle
	// mode is what a Unix socket's permissions were last set to, or zero if they are defaultMode.
	mode, defaultMode fs.FileMode

	target atomic.Pointer[listener]
	// retargeted wakes a connection that waits for a target.
	retargeted chan struct{}
	open       context.Context
	markClosed context.CancelFunc
	// held ends when no listener has the address any more, or the proxy shuts down.
	held         context.Context
	markReleased context.CancelFunc
}

// socketKey is equal for addresses that share a socket.
type socketKey struct {
	address string
	udp     bool
	// owner and index tell apart those with port 0.
	owner string
	index int
}

// claim returns the socket for one of l's addresses, and holds it until ctx is released.
func (m *Manager) claim(ctx extension.Context, l *listener, address Address) *boundSocket {
	s, key := ctx.Scope, socketKey{address: address.String(), udp: address.isUDP()}
	if !address.isExclusive() {
		key.owner, key.index = l.name, len(l.sockets)
	}
	b := m.sockets[key]
	if b == nil {
		b = &boundSocket{manager: m, address: address, retargeted: make(chan struct{}, 1)}
		b.open, b.markClosed = context.WithCancel(context.Background())
		b.held, b.markReleased = context.WithCancel(m.tierOf(l.settings).draining)
		if address.isInternal() {
			b.backlog = newBacklog(ctx.Services, l.name)
		}
		m.socketsMu.Lock()
		m.sockets[key] = b
		m.socketsMu.Unlock()
	}
	for _, other := range b.claimants {
		// A listener that this update removes can be taken over from.
		if other == l || other.name != l.name && m.set.Entry(other.name) != nil {
			s.Field("address").Failf("give each listener an address of its own", "listener %q has the address %s too", other.name, address)
			break
		}
	}
	if b.address.network != address.network {
		s.Field("address").Failf("keep ipv4_compat as it is, or remove the listener in one update and add it in the next",
			"the socket for %s is open with the other value of ipv4_compat", address)
	}
	if b.address.quic != address.quic {
		s.Field("udp_listener_config").Failf("remove the listener in one update and add it in the next",
			"the socket for %s cannot change between QUIC and plain UDP", address)
	}
	if b.address.unbound != address.unbound || b.address.multipath != address.multipath || !slices.Equal(b.address.options, address.options) {
		s.Field("address").Failf("keep them as they are, or remove the listener in one update and add it in the next",
			"%s is in use with other values of bind_to_port, transparent, freebind, enable_mptcp or socket_options", address)
	}
	b.claimants = append(b.claimants, l)
	if m.options.FreePorts {
		address = address.OnFreePort()
	}
	if !b.address.unbound {
		s.OnStart(func() error { return b.bind(address, l.settings) })
	}
	s.OnRelease(func() {
		b.target.CompareAndSwap(l, nil)
		if b.claimants = slices.DeleteFunc(b.claimants, func(other *listener) bool { return other == l }); len(b.claimants) == 0 {
			b.close()
			b.markReleased()
			m.socketsMu.Lock()
			delete(m.sockets, key)
			m.socketsMu.Unlock()
		}
	})
	return b
}

// find returns the socket with an address, or nil. It does not need the configuration's lock.
func (m *Manager) find(address string) *boundSocket {
	m.socketsMu.RLock()
	defer m.socketsMu.RUnlock()
	return m.sockets[socketKey{address: address}]
}

// addr returns the address of a socket whose listener has started.
func (b *boundSocket) addr() net.Addr {
	if b.socket != nil {
		return b.socket.Addr()
	}
	if b.packets != nil {
		return b.packets.LocalAddr()
	}
	if b.backlog != nil {
		return b.backlog.Addr()
	}
	configured, _ := netip.ParseAddrPort(b.address.String())
	return net.TCPAddrFromAddrPort(configured)
}

func (b *boundSocket) bind(address Address, s *settings) (err error) {
	if b.socket != nil {
		return nil
	}
	if address.isUDP() {
		return b.bindUDP(address, s)
	}
	if b.backlog != nil {
		// It does not wait for Serve, since what the proxy needs to get ready may come through it.
		b.socket = b.backlog
		b.manager.internal.running.Go(func() { b.acceptLoop(s) })
		return nil
	}
	mode := address.mode
	address.mode = 0
	if b.socket, err = b.manager.listen(address); err != nil {
		return err
	}
	if err := b.setMode(mode); err != nil {
		return err
	}
	if b.manager.isStopped(s) {
		b.close()
		return nil
	}
	b.manager.external.running.Go(func() {
		select {
		case <-b.manager.serving:
			s.log.Info("listening", "address", b.socket.Addr().String())
			b.acceptLoop(s)
		case <-b.open.Done():
		}
	})
	return nil
}

func (m *Manager) listen(address Address) (net.Listener, error) {
	if m.options.Listen != nil {
		return address.listenBy(m.options.Listen)
	}
	socket, err := address.Listen()
	if !errors.Is(err, syscall.EADDRINUSE) {
		return socket, err
	}
	var ours []*net.TCPListener
	for _, b := range m.sockets {
		if other, ok := b.socket.(*net.TCPListener); ok && b.open.Err() == nil && address.sharesPortWith(other.Addr()) {
			ours = append(ours, other)
		}
	}
	if len(ours) == 0 {
		return nil, err
	}
	return address.listenBeside(ours)
}

// setMode gives an open Unix socket its permissions. Zero brings back those that it was made with.
func (b *boundSocket) setMode(mode fs.FileMode) error {
	if mode == b.mode || b.socket == nil || b.open.Err() != nil {
		return nil
	}
	path := b.socket.Addr().String()
	if b.mode == 0 {
		info, err := os.Stat(path)
		if err != nil {
			return err
		}
		b.defaultMode = info.Mode().Perm()
	}
	if err := os.Chmod(path, cmp.Or(mode, b.defaultMode)); err != nil {
		return err
	}
	b.mode = mode
	return nil
}

func (b *boundSocket) close() {
	b.markClosed()
	switch {
	case b.backlog != nil:
		_ = b.backlog.Close()
	case b.socket != nil:
		// Another process may serve on a socket that was handed to us.
		if tcp, ok := b.socket.(*net.TCPListener); ok && b.manager.options.Listen == nil {
			if raw, err := tcp.SyscallConn(); err == nil {
				stopListening(raw)
			}
		}
		_ = b.socket.Close()
	case b.packets != nil:
		b.closeUDP()
	}
}

func (b *boundSocket) retarget(l *listener) {
	b.target.Store(l)
	select {
	case b.retargeted <- struct{}{}:
	default:
	}
}
