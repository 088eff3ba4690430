package listener

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"syscall"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"

	"github.com/sendling/sendling/internal/compile"
)

func isUDP(address *corev3.Address) bool {
	return address.GetSocketAddress().GetProtocol() == corev3.SocketAddress_UDP
}

func (a Address) isUDP() bool { return strings.HasPrefix(a.network, "udp") }

// refuseOtherProtocol refuses the fields that have no meaning for the listener's kind of socket.
func refuseOtherProtocol(s compile.Scope, cfg *listenerv3.Listener) {
	if !isUDP(cfg.GetAddress()) {
		if cfg.GetUdpListenerConfig() != nil {
			s.Field("udp_listener_config").Fail("the listener's address is not UDP", "add protocol: UDP to its socket_address, or remove this field")
		}
		return
	}
	refuse := func(field string, set bool) {
		if set {
			s.Field(field).Fail("this field is for TCP listeners", "remove it")
		}
	}
	refuse("bind_to_port", !bindsToPort(cfg))
	refuse("use_original_dst", cfg.GetUseOriginalDst().GetValue())
	refuse("tcp_keepalive", cfg.GetTcpKeepalive() != nil)
	refuse("enable_mptcp", cfg.GetEnableMptcp())
	if cfg.GetUdpListenerConfig().GetQuicOptions() != nil {
		refuse("listener_filters", len(cfg.GetListenerFilters()) > 0)
		return
	}
	refuseChains := func(field string, set bool) {
		if set {
			s.Field(field).Fail("a UDP listener has filter chains only for QUIC", "add udp_listener_config.quic_options, or remove this field")
		}
	}
	refuseChains("filter_chains", len(cfg.GetFilterChains()) > 0)
	refuseChains("default_filter_chain", cfg.GetDefaultFilterChain() != nil)
	refuseChains("filter_chain_matcher", cfg.GetFilterChainMatcher() != nil)
}

func (a Address) listenUDP() (*net.UDPConn, error) {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error { return a.setOptions(raw, true) }}
	opened, err := config.ListenPacket(context.Background(), a.network, a.address)
	if err != nil {
		return nil, explainBindFailure(a, err)
	}
	bound := opened.(*net.UDPConn)
	if err := a.setLateOptions(bound); err != nil {
		return nil, errors.Join(explainBindFailure(a, err), bound.Close())
	}
	return bound, nil
}

func (b *boundSocket) bindUDP(address Address, s *settings) (err error) {
	m := b.manager
	if b.packets != nil {
		return nil
	}
	if m.options.Listen != nil {
		return fmt.Errorf("cannot listen on %s: only TCP sockets can be made elsewhere; remove the UDP listener", address)
	}
	// A removed QUIC listener keeps its socket while its connections drain, unless another wants it.
	for former := range m.lingering {
		if former.packets.LocalAddr().String() == address.String() {
			_ = former.packets.Close()
		}
	}
	if b.packets, err = address.listenUDP(); err != nil {
		return err
	}
	serve := b.serveQUIC
	if !address.quic {
		if serve, err = b.newDatagramLoop(); err != nil {
			return errors.Join(explainBindFailure(address, err), b.packets.Close())
		}
	}
	if m.isStopped(s) {
		b.markClosed()
		b.served = true
		return b.packets.Close()
	}
	m.external.running.Go(func() {
		defer m.update(func() {
			_ = b.packets.Close()
			b.served = true
			delete(m.lingering, b)
		})
		select {
		case <-m.serving:
			s.log.Info("listening", "address", b.packets.LocalAddr().String(), "protocol", "UDP")
			serve()
		case <-b.open.Done():
		}
	})
	return nil
}

// closeUDP leaves a QUIC socket open for the connections that it still has.
func (b *boundSocket) closeUDP() {
	if b.address.quic && !b.served {
		b.manager.lingering[b] = true
	} else {
		_ = b.packets.Close()
	}
}
