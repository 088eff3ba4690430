package listener

import (
	"errors"
	"net"
	"net/netip"
	"time"

	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// datagramSettings are those of a UDP listener that is not for QUIC.
type datagramSettings struct {
	filter  extension.DatagramFilter
	maxSize int
	dropped *stats.Counter
}

func compileDatagrams(ctx extension.Context, cfg *listenerv3.Listener) *datagramSettings {
	d := &datagramSettings{
		maxSize: socket.DatagramLimit(cfg.GetUdpListenerConfig().GetDownstreamSocketConfig().GetMaxRxDatagramSize().GetValue()),
		dropped: ctx.Stats.Sub("udp").Counter("downstream_rx_datagram_dropped"),
	}
	filters, at := cfg.GetListenerFilters(), ctx.Field("listener_filters")
	if len(filters) != 1 {
		at.Failf("give it the UDP proxy, or add udp_listener_config.quic_options", "a UDP listener takes one listener filter, and this has %d", len(filters))
		return d
	}
	if at = at.Index(0); filters[0].GetFilterDisabled() != nil {
		at.Field("filter_disabled").Fail("a UDP listener's filter cannot be disabled", "remove this field")
	}
	d.filter = ctx.Registry.CompileDatagramFilter(at.Field("typed_config"), filters[0].GetTypedConfig())
	return d
}

// datagramSocket implements [extension.DatagramSocket].
type datagramSocket struct {
	*net.UDPConn
	bound netip.AddrPort
}

// newDatagramLoop returns what hands each datagram to the listener in service, until the socket closes.
func (b *boundSocket) newDatagramLoop() (func(), error) {
	s := &datagramSocket{b.packets, socket.AddrPort(b.packets.LocalAddr())}
	var err error
	// On a wildcard address a reply must leave from the address that the client chose.
	switch s.bound.Addr() {
	case netip.IPv4Unspecified():
		err = ipv4.NewPacketConn(s.UDPConn).SetControlMessage(ipv4.FlagDst, true)
	case netip.IPv6Unspecified():
		err = ipv6.NewPacketConn(s.UDPConn).SetControlMessage(ipv6.FlagDst, true)
	}
	return func() { b.datagramLoop(s) }, err
}

func (b *boundSocket) datagramLoop(s *datagramSocket) {
	payload, control := make([]byte, socket.MaxDatagram), make([]byte, 256)
	for {
		n, controlSize, _, peer, err := s.ReadMsgUDPAddrPort(payload, control)
		if err != nil {
			if errors.Is(err, net.ErrClosed) || backoff.Sleep(b.open, time.Millisecond) != nil {
				return
			}
			continue
		}
		l := b.awaitCapacity()
		if l == nil {
			return
		}
		if n > l.settings.datagrams.maxSize {
			l.settings.datagrams.dropped.Inc()
			continue
		}
		peer = netip.AddrPortFrom(peer.Addr().Unmap(), peer.Port())
		l.settings.receive(extension.Flow{Socket: s, Local: s.destination(control[:controlSize]), Peer: peer}, payload[:n])
	}
}

func (s *settings) receive(flow extension.Flow, payload []byte) {
	defer s.panics.Recover(nil)
	s.datagrams.filter.Receive(flow, payload)
}

// destination returns the address that a datagram was sent to, given its control messages.
func (s *datagramSocket) destination(control []byte) netip.AddrPort {
	var reached net.IP
	switch s.bound.Addr() {
	case netip.IPv4Unspecified():
		if parsed := new(ipv4.ControlMessage); parsed.Parse(control) == nil {
			reached = parsed.Dst
		}
	case netip.IPv6Unspecified():
		if parsed := new(ipv6.ControlMessage); parsed.Parse(control) == nil {
			reached = parsed.Dst
		}
	}
	if ip, ok := netip.AddrFromSlice(reached); ok {
		return netip.AddrPortFrom(ip.Unmap(), s.bound.Port())
	}
	return s.bound
}

func (s *datagramSocket) Reply(flow extension.Flow, payload []byte) error {
	var control []byte
	switch from := flow.Local.Addr(); {
	case flow.Local == s.bound:
	case from.Is4():
		control = (&ipv4.ControlMessage{Src: from.AsSlice()}).Marshal()
	default:
		control = (&ipv6.ControlMessage{Src: from.AsSlice()}).Marshal()
	}
	_, _, err := s.WriteMsgUDPAddrPort(payload, control, flow.Peer)
	return err
}
