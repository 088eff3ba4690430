package listener

import (
	"time"

	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	"github.com/quic-go/quic-go"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/http3"
	"github.com/sendling/sendling/internal/codec/protocol"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/transport"
)

func quicTable() support.Table {
	return support.Honour(&listenerv3.QuicProtocolOptions{},
		"quic_protocol_options", "idle_timeout", "crypto_handshake_timeout", "enabled", "reject_new_connections").
		Harmless("one goroutine reads the socket, and there is no event loop to share",
			"packets_to_read_to_connection_count_ratio", "max_sessions_per_event_loop")
}

// quicSettings are a listener's quic_options.
type quicSettings struct {
	config  *quic.Config
	enabled runtimekeys.BoolValue
	rejects bool
}

func compileQUIC(ctx extension.Context, cfg *listenerv3.QuicProtocolOptions) *quicSettings {
	opts := codec.DefaultOptions().HTTP3.QUIC
	opts.IdleTimeout = max(compile.Duration(cfg.GetIdleTimeout(), 5*time.Minute), time.Millisecond)
	opts.HandshakeTimeout = max(compile.Duration(cfg.GetCryptoHandshakeTimeout(), 20*time.Second), 5*time.Second)
	opts.Keepalive = 0
	return &quicSettings{
		config:  http3.Config(new(protocol.CompileQUIC(cfg.GetQuicProtocolOptions(), opts))),
		enabled: runtimekeys.Flag(ctx.Scope.Field("enabled"), cfg.GetEnabled()),
		rejects: cfg.GetRejectNewConnections(),
	}
}

// compileQUICChain returns the transport of a QUIC listener's filter chain, and refuses what such a chain cannot have.
func compileQUICChain(s compile.Scope, deps transport.Deps, cfg *listenerv3.FilterChain) *transport.Server {
	if filters := cfg.GetFilters(); len(filters) > 0 && !filters[len(filters)-1].GetTypedConfig().MessageIs(new(hcmv3.HttpConnectionManager)) {
		s.Field("filters").Index(len(filters)-1).Fail("a QUIC listener carries only HTTP/3",
			"end the chain with an HttpConnectionManager, written in typed_config")
	}
	if cfg.GetTransportSocketConnectTimeout() != nil {
		s.Field("transport_socket_connect_timeout").Fail("a QUIC handshake begins before its filter chain is known",
			"set udp_listener_config.quic_options.crypto_handshake_timeout instead")
	}
	return transport.CompileQUICServer(s.Field("transport_socket"), deps, cfg.GetTransportSocket())
}
