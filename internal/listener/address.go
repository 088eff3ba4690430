package listener

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/socket"
)

// Address is somewhere to listen.
type Address struct {
	network, address string
	// mode is a Unix socket's permissions, or zero for the default.
	mode    fs.FileMode
	options []socketOption
	// keepalive is set on each connection.
	keepalive net.KeepAliveConfig
	multipath bool
	// unbound is true for an address that only takes connections from other listeners.
	unbound bool
	// quic is true for the UDP address of a listener with quic_options.
	quic bool
}

// CompileAddress compiles the address of a port that serves HTTP, such as the admin port.
func CompileAddress(s compile.Scope, cfg *corev3.Address) Address {
	if isUDP(cfg) {
		s.Field("socket_address").Field("protocol").Fail("this port serves TCP only", "remove protocol")
	}
	return compileAddress(s, cfg)
}

func compileAddress(s compile.Scope, cfg *corev3.Address) Address {
	if cfg.GetEnvoyInternalAddress() != nil {
		s.Field("envoy_internal_address").Fail("this address cannot be listened on", "use socket_address or pipe; an internal listener has internal_listener: {} and no address")
		return Address{}
	}
	addr, _ := compile.Address(s, cfg)
	switch addr := addr.(type) {
	case *net.UnixAddr:
		a := Address{network: "unix", address: addr.Name, mode: fs.FileMode(cfg.GetPipe().GetMode())}
		if a.mode != 0 && a.isAbstract() {
			s.Field("pipe").Field("mode").Fail("an abstract socket has no permissions", "remove mode, or use a path in the file system")
		}
		return a
	case *net.TCPAddr:
		// Go's "tcp" would open either wildcard address to both families.
		network := "tcp"
		if isUDP(cfg) {
			network = "udp"
		}
		if addr.IP.To4() != nil {
			network += "4"
		} else if !cfg.GetSocketAddress().GetIpv4Compat() {
			network += "6"
		}
		return Address{network: network, address: addr.String()}
	}
	return Address{}
}

func (a Address) String() string { return a.address }

// OnFreePort returns a free loopback port in place of an IP address.
func (a Address) OnFreePort() Address {
	if a.network == "unix" || a.isInternal() {
		return a
	}
	if a.isUDP() {
		return Address{network: "udp4", address: "127.0.0.1:0", quic: a.quic}
	}
	return Address{network: "tcp4", address: "127.0.0.1:0"}
}

// isExclusive reports whether a second listener on a would collide with the first.
func (a Address) isExclusive() bool {
	return a.network == "unix" || a.isInternal() || a.network != "" && !strings.HasSuffix(a.address, ":0")
}

func (a Address) isInternal() bool { return a.network == internalNetwork }

func (a Address) isAbstract() bool { return strings.HasPrefix(a.address, "@") }

// Listen binds the address.
func (a Address) Listen() (net.Listener, error) { return a.listen(false) }

func (a Address) listenBy(listen func(network, address string) (net.Listener, error)) (net.Listener, error) {
	if len(a.options) > 0 {
		return nil, fmt.Errorf("cannot set options on %s, whose socket is made elsewhere; remove them", a)
	}
	return listen(a.network, a.address)
}

// listenBeside binds the address although sockets of ours have its port on an address that
// overlaps it, as 0.0.0.0 does 127.0.0.1. Other processes still find the port taken.
func (a Address) listenBeside(ours []*net.TCPListener) (net.Listener, error) {
	for _, other := range ours {
		raw, err := other.SyscallConn()
		if err == nil {
			err = allowOverlap(raw)
		}
		if err != nil {
			return nil, explainBindFailure(a, err)
		}
	}
	return a.listen(true)
}

// sharesPortWith reports whether other is a different address with the same port.
func (a Address) sharesPortWith(other net.Addr) bool {
	own, err := netip.ParseAddrPort(a.address)
	return err == nil && own.Port() == socket.AddrPort(other).Port() && a.address != other.String()
}

func (a Address) listen(overlaps bool) (net.Listener, error) {
	if a.network == "unix" && !a.isAbstract() {
		removeStaleSocket(a.address)
	}
	config := net.ListenConfig{KeepAlive: -1, Control: func(_, _ string, raw syscall.RawConn) error {
		if overlaps {
			if err := allowOverlap(raw); err != nil {
				return err
			}
		}
		return a.setOptions(raw, true)
	}}
	// Go's default is Multipath TCP, whose sockets lack many options.
	config.SetMultipathTCP(a.multipath)
	bound, err := config.Listen(context.Background(), a.network, a.address)
	if err != nil {
		return nil, explainBindFailure(a, err)
	}
	if err := a.setLateOptions(bound.(syscall.Conn)); err != nil {
		return nil, errors.Join(explainBindFailure(a, err), bound.Close())
	}
	if a.mode != 0 {
		if err := os.Chmod(a.address, a.mode); err != nil {
			return nil, errors.Join(err, bound.Close())
		}
	}
	return bound, nil
}

// removeStaleSocket clears what a killed process left behind, and nothing that is in use.
func removeStaleSocket(path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
		return
	}
	conn, err := net.Dial("unix", path)
	if err == nil {
		_ = conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path)
	}
}

func explainBindFailure(a Address, err error) error {
	fix := "choose another address"
	switch option, isOption := errors.AsType[*optionError](err); {
	case isOption && errors.Is(option.cause, fs.ErrPermission):
		fix = "grant CAP_NET_ADMIN, or remove the option"
	case isOption:
		fix = "correct the option for this system, or remove it"
	case errors.Is(err, syscall.EADDRINUSE):
		fix = "stop what is using it, or choose another address"
	case errors.Is(err, fs.ErrPermission):
		fix = "choose a port above 1023 or a folder that this user can write"
	case errors.Is(err, fs.ErrNotExist):
		fix = "create the socket's folder"
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	return fmt.Errorf("cannot listen on %s: %w; %s", a, err, fix)
}
