package cluster

import (
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/socket/sockopt"
)

// binding is a compiled upstream_bind_config.
type binding struct {
	// sources has at most one of each family. The first serves any family that has none.
	sources []source
	// options are all of the configuration's own, and confined says which sockets each is for.
	options  []socket.Option
	confined []*corev3.SocketOption
	freebind bool
}

type source struct {
	address netip.AddrPort
	// own is nil unless the address has socket options in place of the binding's.
	own *binding
}

// compileBinding takes a nil cfg. As in Envoy, one that has no socket options keeps those that it inherits.
func compileBinding(s compile.Scope, cfg *corev3.BindConfig, inherited binding) binding {
	if cfg == nil {
		return inherited
	}
	b := compileSocketOptions(s.Field("socket_options"), cfg.GetSocketOptions())
	if b.options == nil {
		b.options, b.confined = inherited.options, inherited.confined
	}
	if b.freebind = compile.Bool(cfg.GetFreebind(), inherited.freebind); b.freebind && !socket.CanRedirect {
		s.Field("freebind").Fail("freebind works only on Linux", "remove it, or run on Linux")
	}
	if cfg.GetSourceAddress() != nil {
		b.addSource(s.Field("source_address"), cfg.GetSourceAddress(), nil)
	} else if len(cfg.GetExtraSourceAddresses())+len(cfg.GetAdditionalSourceAddresses()) > 0 {
		s.Fail("there is a second source address but no first", "set source_address")
	}
	for i, extra := range cfg.GetExtraSourceAddresses() {
		at := s.Field("extra_source_addresses").Index(i)
		var own *binding
		if override := extra.GetSocketOptions(); override != nil {
			own = new(compileSocketOptions(at.Field("socket_options").Field("socket_options"), override.GetSocketOptions()))
		}
		b.addSource(at.Field("address"), extra.GetAddress(), own)
	}
	for i, address := range cfg.GetAdditionalSourceAddresses() {
		b.addSource(s.Field("additional_source_addresses").Index(i), address, nil)
	}
	return b
}

func (b *binding) addSource(s compile.Scope, cfg *corev3.SocketAddress, own *binding) {
	parsed, ok := ipAddress(cfg)
	if !ok {
		s.Field("address").Failf("write one of this machine's IP addresses", "%q is not an IP address", cfg.GetAddress())
		return
	}
	address := parsed.(*net.TCPAddr).AddrPort()
	if b.sourceOf(address.Addr().Unmap().Is4()) >= 0 {
		s.Field("address").Fail("there are two source addresses of one family", "give one for IPv4 and one for IPv6")
	}
	b.sources = append(b.sources, source{address, own})
}

func (b *binding) sourceOf(ipv4 bool) int {
	return slices.IndexFunc(b.sources, func(s source) bool { return s.address.Addr().Unmap().Is4() == ipv4 })
}

func compileSocketOptions(s compile.Scope, list []*corev3.SocketOption) binding {
	b := binding{confined: list}
	for i, cfg := range list {
		if cfg.GetState() != corev3.SocketOption_STATE_PREBIND {
			s.Index(i).Field("state").Fail("an upstream socket's options are set before it is bound", "write STATE_PREBIND")
		}
		b.options = append(b.options, sockopt.Compile(s.Index(i), cfg))
	}
	return b
}

// configure prepares a dialer for an address of the network "tcp" or "udp".
func (b *binding) configure(dialer *net.Dialer, network, address string) {
	chosen := b
	if len(b.sources) > 0 {
		from := b.sources[0]
		if to, err := netip.ParseAddrPort(address); err == nil {
			from = b.sources[max(b.sourceOf(to.Addr().Unmap().Is4()), 0)]
		}
		if dialer.LocalAddr = net.TCPAddrFromAddrPort(from.address); network == "udp" {
			dialer.LocalAddr = net.UDPAddrFromAddrPort(from.address)
		}
		if from.own != nil {
			chosen = from.own
		}
	}
	if chosen.options == nil && !b.freebind {
		return
	}
	// An option that cannot be set fails the dial: traffic without its mark could be redirected to ourselves.
	dialer.Control = func(network, _ string, raw syscall.RawConn) error {
		for _, option := range chosen.optionsFor(network, b.freebind) {
			if err := option.Set(raw); err != nil {
				return os.NewSyscallError("setsockopt", err)
			}
		}
		return nil
	}
}

// optionsFor takes a network such as tcp4 or udp6.
func (b *binding) optionsFor(network string, freebind bool) (options []socket.Option) {
	if freebind {
		options = append(options, socket.FreeBind())
	}
	kind := sockopt.KindOf(network)
	for i, option := range b.options {
		if kind.Takes(b.confined[i]) && (!kind.Datagram || option.Level != syscall.IPPROTO_TCP) {
			options = append(options, option)
		}
	}
	return options
}
