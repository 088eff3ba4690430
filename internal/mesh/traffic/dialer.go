package traffic

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"syscall"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	meshv1 "github.com/sendling/sendling/api/mesh/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/socket"
)

const dialTimeout = 10 * time.Second

// dialer opens every socket that the mesh dials, so that none lacks the packet mark.
type dialer struct {
	net.Dialer
	// keepsSource is settled before any connection is served.
	keepsSource bool
}

func compileDialer(s compile.Scope, cfg *meshv1.Mesh, log *slog.Logger) *dialer {
	mark := socket.Mark(cfg.GetPacketMark())
	d := &dialer{Dialer: net.Dialer{Timeout: dialTimeout, Control: mark, KeepAlive: -1, KeepAliveConfig: keepalive(cfg.GetTcpKeepalive())}}
	if mark != nil {
		// The C library's resolver would open sockets without it.
		d.Resolver = &net.Resolver{PreferGo: true, Dial: (&net.Dialer{Control: mark}).DialContext}
		s.OnStart(func() error { return probe(mark) })
	}
	if mode := cfg.GetOriginalSource(); mode != meshv1.Mesh_OFF {
		s.OnStart(func() error {
			err := probe(makeTransparent)
			if d.keepsSource = err == nil; err != nil && mode == meshv1.Mesh_ON {
				return fmt.Errorf("original_source is ON, but a transparent socket cannot be opened: %w; run on Linux with CAP_NET_ADMIN, or write TRY", err)
			}
			log.Info("inbound connections' source addresses", "preserved", d.keepsSource)
			return nil
		})
	}
	return d
}

func keepalive(cfg *corev3.TcpKeepalive) net.KeepAliveConfig {
	idle, interval := compile.Uint32(cfg.GetKeepaliveTime(), 180), compile.Uint32(cfg.GetKeepaliveInterval(), 180)
	probes := compile.Uint32(cfg.GetKeepaliveProbes(), 9)
	return net.KeepAliveConfig{
		Enable: idle != 0 && interval != 0 && probes != 0,
		Idle:   time.Duration(idle) * time.Second, Interval: time.Duration(interval) * time.Second, Count: int(probes),
	}
}

// probe finds out at start-up, and not with each connection, that a privilege is missing.
func probe(control socket.Control) error {
	conn, err := (&net.ListenConfig{Control: control}).ListenPacket(context.Background(), "udp4", "127.0.0.1:0")
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		return failure.Err
	} else if err != nil {
		return err
	}
	return conn.Close()
}

func makeTransparent(_, _ string, raw syscall.RawConn) error {
	if !socket.CanRedirect {
		return errors.ErrUnsupported
	}
	return socket.Transparent().Set(raw)
}

func (d *dialer) resolve(ctx context.Context, host string) ([]netip.Addr, error) {
	return d.Resolver.LookupNetIP(ctx, "ip", host)
}

func (d *dialer) dial(ctx context.Context, address string) (net.Conn, error) {
	return wrapped(d.DialContext(ctx, "tcp", address))
}

// dialAs connects from the source's address, if that is wanted and possible.
func (d *dialer) dialAs(ctx context.Context, source netip.Addr, to netip.AddrPort) (net.Conn, error) {
	if !d.keepsSource || !source.IsValid() || source == to.Addr() || source.Is4() != to.Addr().Is4() {
		return d.dial(ctx, to.String())
	}
	disguised := d.Dialer
	disguised.LocalAddr = &net.TCPAddr{IP: source.AsSlice()}
	disguised.Control = func(network, address string, raw syscall.RawConn) error {
		if err := makeTransparent(network, address, raw); err != nil || d.Control == nil {
			return err
		}
		return d.Control(network, address, raw)
	}
	return wrapped(disguised.DialContext(ctx, "tcp", to.String()))
}

func wrapped(conn net.Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	return socket.Wrap(conn), nil
}
