package manager

import (
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/codec/protocol"
	"github.com/sendling/sendling/internal/extension"
)

// compileHTTP3 follows the statistics. As in Envoy, codec_type must be HTTP3 in a QUIC listener and nowhere else.
func (m *Manager) compileHTTP3(ctx extension.Context, cfg *hcmv3.HttpConnectionManager) {
	switch isHTTP3 := m.codecType == hcmv3.HttpConnectionManager_HTTP3; {
	case isHTTP3 && !ctx.InQUICListener:
		ctx.Field("codec_type").Fail("HTTP/3 needs a QUIC listener", "give the listener a UDP address and udp_listener_config.quic_options")
	case !isHTTP3 && ctx.InQUICListener:
		ctx.Field("codec_type").Fail("a QUIC listener carries only HTTP/3", "write HTTP3")
	case isHTTP3:
		options := cfg.GetHttp3ProtocolOptions()
		m.options.HTTP3 = protocol.CompileHTTP3(options)
		m.stats.http3Connections, m.stats.http3Requests = newUsage(ctx.Stats, "downstream_cx_http3"), ctx.Stats.Counter("downstream_rq_http3_total")
		if options.GetQuicProtocolOptions() != nil || options.GetDisableConnectionFlowControlForStreams() {
			ctx.Field("http3_protocol_options").Warn("limits, windows and keep-alives are agreed before a filter chain is chosen, " +
				"so only those in the listener's udp_listener_config.quic_options.quic_protocol_options apply")
		}
	}
}
