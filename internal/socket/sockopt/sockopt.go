// Package sockopt compiles the settings of sockets, for listeners and clusters alike.
package sockopt

import (
	"math"
	"net"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/socket"
)

// Kind is what an option may be confined by. A Unix socket is neither IPv4 nor IPv6.
type Kind struct{ Datagram, IPv4, IPv6 bool }

// KindOf takes a network such as tcp4, udp6 or unix. Plain tcp and udp are IPv6 sockets that take both families.
func KindOf(network string) Kind {
	ipv4 := strings.HasSuffix(network, "4")
	return Kind{Datagram: strings.HasPrefix(network, "udp"), IPv4: ipv4, IPv6: !ipv4 && network != "unix"}
}

// Takes reports whether an option is meant for this kind of socket.
func (k Kind) Takes(cfg *corev3.SocketOption) bool {
	stream, datagram := cfg.GetType().GetStream() != nil, cfg.GetType().GetDatagram() != nil
	switch {
	case stream && k.Datagram, datagram && !stream && !k.Datagram:
		return false
	case cfg.GetIpVersion() == corev3.SocketOption_SOCKET_IP_VERSION_IPV4:
		return k.IPv4
	case cfg.GetIpVersion() == corev3.SocketOption_SOCKET_IP_VERSION_IPV6:
		return k.IPv6
	}
	return true
}

// Compile compiles the level, name and value of the option at s.
func Compile(s compile.Scope, cfg *corev3.SocketOption) socket.Option {
	level, name := int(cfg.GetLevel()), int(cfg.GetName())
	number, isNumber := cfg.GetValue().(*corev3.SocketOption_IntValue)
	if !isNumber {
		return socket.Option{Level: level, Name: name, Value: string(cfg.GetBufValue())}
	}
	// A mark may use all 32 bits.
	if number.IntValue < math.MinInt32 || number.IntValue > math.MaxUint32 {
		s.Field("int_value").Fail("the number does not fit in 32 bits", "write a smaller one, or use buf_value")
	}
	return socket.IntOption(level, name, int32(number.IntValue))
}

// Keepalive leaves what is unset to the system. As in Envoy, a zero turns it all off.
func Keepalive(cfg *corev3.TcpKeepalive) net.KeepAliveConfig {
	orSystem := func(v *wrapperspb.UInt32Value) int {
		if v == nil {
			return -1
		}
		return int(v.GetValue())
	}
	idle, interval, probes := orSystem(cfg.GetKeepaliveTime()), orSystem(cfg.GetKeepaliveInterval()), orSystem(cfg.GetKeepaliveProbes())
	return net.KeepAliveConfig{
		Enable:   cfg != nil && idle != 0 && interval != 0 && probes != 0,
		Idle:     time.Duration(idle) * time.Second,
		Interval: time.Duration(interval) * time.Second,
		Count:    probes,
	}
}
