package traffic

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	meshv1 "github.com/sendling/sendling/api/mesh/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/mesh/dnsproxy"
)

// compileDNS serves before the proxy is ready, since finding the control plane may need it.
func (m *Mesh) compileDNS(ctx extension.Context, cfg *meshv1.Dns) {
	s := ctx.Scope
	if len(cfg.GetAddresses()) == 0 {
		s.Field("addresses").Fail("there is no address to serve on", "add one, such as 127.0.0.1:15053")
	}
	addresses := compileAddresses(s.Field("addresses"), cfg.GetAddresses())
	m.standIns = newStandIns(m.outside)
	server, err := dnsproxy.New(dnsproxy.Options{
		Directory: m.known.Directory, Resolvers: compileResolvers(s, cfg), Dial: m.dialer.DialContext, NoIPv6: cfg.GetDisableIpv6(),
		StandIn: m.standIns.addressOf, Log: s.Log().With("component", "dns"), Stats: ctx.Stats.Sub("dns"), Panics: ctx.Panics,
	})
	if err != nil {
		s.Fail(err.Error(), "list a DNS server under resolvers")
		return
	}
	for _, address := range addresses {
		s.OnStart(func() error {
			if err := m.serveDNS(s, server, address); err != nil {
				return fmt.Errorf("the DNS proxy cannot serve on %v: %w", address, err)
			}
			return nil
		})
	}
}

func (m *Mesh) serveDNS(s compile.Scope, server *dnsproxy.Server, address netip.AddrPort) error {
	tcp, udp, err := listenForDNS(address)
	if err != nil {
		return err
	}
	// Serve closes both, but never runs if start-up fails.
	s.OnRelease(func() { _, _ = tcp.Close(), udp.Close() })
	m.log.Info("serving DNS", "address", tcp.Addr().String())
	m.tasks.Spawn(m.life, func(ctx context.Context) {
		if err := server.Serve(ctx, udp, tcp); err != nil && !errors.Is(err, net.ErrClosed) && ctx.Err() == nil {
			m.log.Error("the DNS proxy has stopped", "address", tcp.Addr().String(), "error", err)
		}
	})
	return nil
}

// listenForDNS tries again for port 0, since the port that is free for TCP may be taken for UDP.
func listenForDNS(address netip.AddrPort) (tcp net.Listener, udp net.PacketConn, err error) {
	const attempts = 16
	for range attempts {
		if tcp, err = net.Listen("tcp", address.String()); err != nil {
			break
		}
		if udp, err = net.ListenPacket("udp", tcp.Addr().String()); err == nil {
			return tcp, udp, nil
		}
		if _ = tcp.Close(); address.Port() != 0 {
			break
		}
	}
	return nil, nil, err
}

func compileResolvers(s compile.Scope, cfg *meshv1.Dns) (resolvers dnsproxy.Resolvers) {
	path, listed := cfg.GetResolvConf(), compileAddresses(s.Field("resolvers"), cfg.GetResolvers())
	if path == "" && len(cfg.GetResolvers()) == 0 {
		path = "/etc/resolv.conf"
	}
	if path != "" {
		var err error
		if resolvers, err = dnsproxy.ReadResolvers(path); err != nil {
			s.Field("resolv_conf").Fail(err.Error(), "name a readable file, or list resolvers")
		}
	}
	if len(listed) > 0 {
		resolvers.Servers = listed
	}
	return resolvers
}

func compileAddresses(s compile.Scope, texts []string) (addresses []netip.AddrPort) {
	for i, text := range texts {
		if address, err := netip.ParseAddrPort(text); err != nil {
			s.Index(i).Failf("write ip:port, with an IPv6 address in brackets", "%q is not an IP address and a port", text)
		} else {
			addresses = append(addresses, address)
		}
	}
	return addresses
}
