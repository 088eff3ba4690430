// Package protocol compiles Envoy's HTTP protocol options, which listeners and clusters share.
package protocol

import (
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	preservev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/header_formatters/preserve_case/v3"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	const streamErrors = "an invalid message always ends its stream, or its HTTP/1 connection"
	return []support.Table{
		support.Honour(&corev3.HttpProtocolOptions{},
			"idle_timeout", "max_connection_duration", "max_headers_count", "max_response_headers_kb",
			"max_stream_duration", "headers_with_underscores_action", "max_requests_per_connection"),
		support.Honour(&corev3.Http1ProtocolOptions{},
			"allow_absolute_url", "accept_http_10", "default_host_for_http_10", "header_key_format",
			"enable_trailers", "send_fully_qualified_url", "allow_custom_methods", "ignore_http_11_upgrade").
			Harmless(streamErrors, "override_stream_error_on_invalid_http_message").
			Harmless("there is one HTTP/1 parser", "use_balsa_parser").
			Refused("remove it: a message with both content-length and transfer-encoding is always refused", "allow_chunked_length"),
		support.Honour(&corev3.Http1ProtocolOptions_HeaderKeyFormat{}, "proper_case_words", "stateful_formatter"),
		support.Honour(&preservev3.PreserveCaseFormatterConfig{}, "forward_reason_phrase", "formatter_type_on_envoy_headers"),
		support.Honour(&corev3.Http1ProtocolOptions_HeaderKeyFormat_ProperCaseWords{}),
		support.Honour(&corev3.Http2ProtocolOptions{},
			"hpack_table_size", "max_concurrent_streams", "initial_stream_window_size",
			"initial_connection_window_size", "allow_connect", "max_outbound_frames", "max_outbound_control_frames",
			"max_consecutive_inbound_frames_with_empty_payload", "max_inbound_priority_frames_per_stream",
			"max_inbound_window_update_frames_per_data_frame_sent", "connection_keepalive", "disallow_obs_text").
			Harmless(streamErrors, "stream_error_on_invalid_http_messaging", "override_stream_error_on_invalid_http_message").
			Harmless("there is one HTTP/2 codec", "use_oghttp2_codec").
			Harmless("a header is Huffman-coded where that pays", "enable_huffman_encoding").
			Harmless("early resets have a budget that grows with max_concurrent_streams", "stream_reset_burst", "stream_reset_rate"),
		support.Honour(&corev3.KeepaliveSettings{}, "interval", "timeout", "interval_jitter", "connection_idle_interval"),
		support.Honour(&corev3.Http3ProtocolOptions{},
			"quic_protocol_options", "allow_extended_connect", "disallow_obs_text", "disable_connection_flow_control_for_streams").
			Harmless(streamErrors, "override_stream_error_on_invalid_http_message").
			Harmless("there is never a QPACK dynamic table", "disable_qpack"),
		support.Honour(&corev3.QuicProtocolOptions{},
			"max_concurrent_streams", "initial_stream_window_size", "initial_connection_window_size",
			"connection_keepalive", "idle_network_timeout").
			Harmless("packets start at 1280 bytes, and grow as far as the path allows", "max_packet_length").
			Harmless("a connection keeps its port", "num_timeouts_to_trigger_port_migration").
			Harmless("it tunes QUICHE, which is not used", "connection_options", "client_connection_options", "memory_reduction_timeout"),
		support.Honour(&corev3.QuicKeepAliveSettings{}, "max_interval", "initial_interval"),
	}
}

// Compile returns the codec options that the three messages describe. Any may be nil,
// and s is the message that holds h1.
// The caller acts on common's max_stream_duration and headers_with_underscores_action.
func Compile(s compile.Scope, common *corev3.HttpProtocolOptions, h1 *corev3.Http1ProtocolOptions, h2 *corev3.Http2ProtocolOptions) codec.Options {
	opts := codec.DefaultOptions()
	opts.IdleTimeout = compile.Duration(common.GetIdleTimeout(), opts.IdleTimeout)
	opts.MaxDuration = compile.Duration(common.GetMaxConnectionDuration(), 0)
	opts.MaxRequests = int(common.GetMaxRequestsPerConnection().GetValue())
	opts.MaxHeaderCount = int(compile.Uint32(common.GetMaxHeadersCount(), uint32(opts.MaxHeaderCount)))
	opts.MaxResponseHeaderBytes = int(common.GetMaxResponseHeadersKb().GetValue()) << 10
	opts.HTTP1 = compileHTTP1(s.Field("http_protocol_options"), h1, opts.HTTP1)
	opts.HTTP2 = compileHTTP2(h2, opts.HTTP2)
	return opts
}

func compileHTTP2(cfg *corev3.Http2ProtocolOptions, defaults codec.HTTP2Options) codec.HTTP2Options {
	return codec.HTTP2Options{
		HPACKTableSize:               compile.Uint32(cfg.GetHpackTableSize(), defaults.HPACKTableSize),
		MaxConcurrentStreams:         compile.Uint32(cfg.GetMaxConcurrentStreams(), defaults.MaxConcurrentStreams),
		StreamWindow:                 compile.Uint32(cfg.GetInitialStreamWindowSize(), defaults.StreamWindow),
		ConnectionWindow:             compile.Uint32(cfg.GetInitialConnectionWindowSize(), defaults.ConnectionWindow),
		AllowConnect:                 cfg.GetAllowConnect(),
		ASCIIValues:                  cfg.GetDisallowObsText().GetValue(),
		MaxOutboundFrames:            compile.Uint32(cfg.GetMaxOutboundFrames(), defaults.MaxOutboundFrames),
		MaxOutboundControlFrames:     compile.Uint32(cfg.GetMaxOutboundControlFrames(), defaults.MaxOutboundControlFrames),
		MaxConsecutiveEmptyFrames:    compile.Uint32(cfg.GetMaxConsecutiveInboundFramesWithEmptyPayload(), defaults.MaxConsecutiveEmptyFrames),
		MaxPriorityFramesPerStream:   compile.Uint32(cfg.GetMaxInboundPriorityFramesPerStream(), defaults.MaxPriorityFramesPerStream),
		MaxWindowUpdatesPerDataFrame: compile.Uint32(cfg.GetMaxInboundWindowUpdateFramesPerDataFrameSent(), defaults.MaxWindowUpdatesPerDataFrame),
		Keepalive:                    compileKeepalive(cfg.GetConnectionKeepalive()),
	}
}

func compileKeepalive(cfg *corev3.KeepaliveSettings) codec.Keepalive {
	if cfg == nil {
		return codec.Keepalive{}
	}
	jitter := 0.15
	if cfg.GetIntervalJitter() != nil {
		jitter = cfg.GetIntervalJitter().GetValue() / 100
	}
	return codec.Keepalive{
		Interval:     compile.Duration(cfg.GetInterval(), 0),
		Jitter:       jitter,
		Timeout:      compile.Duration(cfg.GetTimeout(), time.Second),
		IdleInterval: compile.Duration(cfg.GetConnectionIdleInterval(), 0),
	}
}
