package listener

import (
	"fmt"
	"slices"
	"syscall"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/socket/sockopt"
)

// socketOption is set on a listening socket. Connections inherit most.
type socketOption struct {
	socket.Option
	// label names it in an error.
	label      string
	beforeBind bool
}

// compileAddresses returns at least one address.
func compileAddresses(s compile.Scope, name string, cfg *listenerv3.Listener) []Address {
	refuseOtherProtocol(s, cfg)
	if cfg.GetInternalListener() != nil {
		return []Address{compileInternalAddress(s, name, cfg)}
	}
	flags := compileFlags(s, cfg)
	compileOne := func(at compile.Scope, address *corev3.Address, optionsAt compile.Scope, options []*corev3.SocketOption) Address {
		a := compileAddress(at, address)
		if isUDP(address) != isUDP(cfg.GetAddress()) {
			at.Fail("a listener's addresses must all be TCP or all be UDP", "give this address a listener of its own")
		}
		a.quic = a.isUDP() && cfg.GetUdpListenerConfig().GetQuicOptions() != nil
		a.unbound = !bindsToPort(cfg)
		if a.network == "unix" && (a.unbound || len(flags) > 0) {
			at.Fail("transparent, freebind and bind_to_port: false need an IP address", "remove them, or use a socket_address")
		}
		a.options = slices.Concat(flags, compileOptions(optionsAt.Field("socket_options"), options, sockopt.KindOf(a.network)))
		a.keepalive = sockopt.Keepalive(cfg.GetTcpKeepalive())
		if a.multipath = cfg.GetEnableMptcp(); a.multipath && a.network == "unix" {
			at.Fail("enable_mptcp needs an IP address", "remove it, or use a socket_address")
		}
		return a
	}
	addresses := []Address{compileOne(s.Field("address"), cfg.GetAddress(), s, cfg.GetSocketOptions())}
	for i, extra := range cfg.GetAdditionalAddresses() {
		at := s.Field("additional_addresses").Index(i)
		optionsAt, options := s, cfg.GetSocketOptions()
		if own := extra.GetSocketOptions(); own != nil {
			optionsAt, options = at.Field("socket_options"), own.GetSocketOptions()
		}
		addresses = append(addresses, compileOne(at.Field("address"), extra.GetAddress(), optionsAt, options))
		if own := extra.GetTcpKeepalive(); own != nil {
			addresses[i+1].keepalive = sockopt.Keepalive(own)
		}
	}
	return addresses
}

func bindsToPort(cfg *listenerv3.Listener) bool {
	return compile.Bool(cfg.GetBindToPort(), compile.Bool(cfg.GetDeprecatedV1().GetBindToPort(), true))
}

func compileFlags(s compile.Scope, cfg *listenerv3.Listener) (options []socketOption) {
	add := func(field string, option socket.Option) {
		if !socket.CanRedirect {
			s.Field(field).Failf("remove it, or run on Linux", "%s works only on Linux", field)
		}
		options = append(options, socketOption{Option: option, label: field, beforeBind: true})
	}
	if cfg.GetTransparent().GetValue() {
		add("transparent", socket.Transparent())
	}
	if cfg.GetFreebind().GetValue() {
		add("freebind", socket.FreeBind())
	}
	return options
}

func compileOptions(s compile.Scope, list []*corev3.SocketOption, kind sockopt.Kind) (options []socketOption) {
	for i, cfg := range list {
		option := sockopt.Compile(s.Index(i), cfg)
		if !kind.Takes(cfg) {
			continue
		}
		options = append(options, socketOption{
			Option: option, label: fmt.Sprintf("the socket option with level %d and name %d", option.Level, option.Name),
			beforeBind: cfg.GetState() == corev3.SocketOption_STATE_PREBIND,
		})
	}
	return options
}

// optionError is the system's refusal of a socket option.
type optionError struct {
	label string
	cause error
}

func (e *optionError) Error() string { return fmt.Sprintf("cannot set %s: %v", e.label, e.cause) }

func (a Address) setOptions(raw syscall.RawConn, beforeBind bool) error {
	for _, option := range a.options {
		if option.beforeBind != beforeBind {
			continue
		}
		if err := option.Set(raw); err != nil {
			return &optionError{option.label, err}
		}
	}
	return nil
}

func (a Address) setLateOptions(bound syscall.Conn) error {
	raw, err := bound.SyscallConn()
	if err != nil {
		return err
	}
	return a.setOptions(raw, false)
}
