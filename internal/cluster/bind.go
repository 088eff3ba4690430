package cluster

import (
	"math"
	"net"
	"os"
	"syscall"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/socket"
)

// binding is a compiled upstream_bind_config.
type binding struct {
	// source is nil to let the system choose.
	source  net.Addr
	options []socket.Option
}

// compileBinding takes a nil cfg. As in Envoy, one that has no socket options keeps those that it inherits.
func compileBinding(s compile.Scope, cfg *corev3.BindConfig, inherited binding) binding {
	if cfg == nil {
		return inherited
	}
	var b binding
	if source := cfg.GetSourceAddress(); source != nil {
		var ok bool
		if b.source, ok = ipAddress(source); !ok {
			s.Field("source_address").Field("address").Failf("write one of this machine's IP addresses", "%q is not an IP address", source.GetAddress())
		}
	}
	for i, option := range cfg.GetSocketOptions() {
		b.options = append(b.options, compileSocketOption(s.Field("socket_options").Index(i), option))
	}
	if b.options == nil {
		b.options = inherited.options
	}
	return b
}

func compileSocketOption(s compile.Scope, cfg *corev3.SocketOption) socket.Option {
	if cfg.GetState() != corev3.SocketOption_STATE_PREBIND {
		s.Field("state").Fail("an upstream socket's options are set before it is bound", "write STATE_PREBIND")
	}
	option := socket.Option{Level: int(cfg.GetLevel()), Name: int(cfg.GetName()), Value: string(cfg.GetBufValue())}
	if number, ok := cfg.GetValue().(*corev3.SocketOption_IntValue); ok {
		// A mark may use all 32 bits.
		if number.IntValue < math.MinInt32 || number.IntValue > math.MaxUint32 {
			s.Field("int_value").Fail("the number does not fit in 32 bits", "write a smaller one, or use buf_value")
		}
		return socket.IntOption(option.Level, option.Name, int32(number.IntValue))
	}
	return option
}

func (b *binding) configure(dialer *net.Dialer) {
	dialer.LocalAddr = b.source
	if b.options != nil {
		dialer.Control = b.setOptions
	}
}

// setOptions fails the dial if one cannot be set: traffic without its mark could be redirected to ourselves.
func (b *binding) setOptions(_, _ string, raw syscall.RawConn) error {
	for _, option := range b.options {
		if err := option.Set(raw); err != nil {
			return os.NewSyscallError("setsockopt", err)
		}
	}
	return nil
}
