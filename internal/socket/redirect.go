package socket

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
)

// ErrNotRedirected means that a client asked for the very address that it reached.
var ErrNotRedirected = errors.New("the connection was not redirected")

// Control is the type of net.Dialer's and net.ListenConfig's field of that name.
type Control = func(network, address string, raw syscall.RawConn) error

// OriginalDestination returns where an accepted connection was going before a NAT rule
// redirected it, or [ErrNotRedirected]. Without [CanRedirect] it returns errors.ErrUnsupported.
func OriginalDestination(conn net.Conn) (netip.AddrPort, error) {
	conn = bottom(conn)
	local := AddrPort(conn.LocalAddr())
	socket, ok := conn.(syscall.Conn)
	if !ok || !local.IsValid() {
		return netip.AddrPort{}, ErrNotRedirected
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return netip.AddrPort{}, err
	}
	var original netip.AddrPort
	err = control(raw, func(fd uintptr) (err error) {
		original, err = trackedDestination(fd, local.Addr().Is4())
		return err
	})
	// The kernel answers for every connection that it tracks, redirected or not.
	if err == nil && original == local {
		return netip.AddrPort{}, ErrNotRedirected
	}
	return original, err
}

// Mark returns a Control that puts a mark on a socket's packets, by which firewall rules
// can leave them alone. For zero it returns nil, which sets none.
func Mark(mark uint32) Control {
	if mark == 0 {
		return nil
	}
	return func(_, _ string, raw syscall.RawConn) error {
		err := control(raw, func(fd uintptr) error { return setMark(fd, mark) })
		switch {
		case errors.Is(err, syscall.EPERM):
			return fmt.Errorf("cannot set the packet mark %d: %w; grant CAP_NET_ADMIN", mark, err)
		case err != nil:
			return fmt.Errorf("cannot set the packet mark %d: %w", mark, err)
		}
		return nil
	}
}

func control(raw syscall.RawConn, use func(fd uintptr) error) (err error) {
	if closed := raw.Control(func(fd uintptr) { err = use(fd) }); closed != nil {
		return closed
	}
	return err
}
