package protocol

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile"
)

// CompileHTTP3 returns the options that cfg, which may be nil, describes.
func CompileHTTP3(cfg *corev3.Http3ProtocolOptions) codec.HTTP3Options {
	defaults := codec.DefaultOptions().HTTP3
	opts := codec.HTTP3Options{
		AllowConnect: cfg.GetAllowExtendedConnect(),
		ASCIIValues:  compile.Bool(cfg.GetDisallowObsText(), defaults.ASCIIValues),
		QUIC:         CompileQUIC(cfg.GetQuicProtocolOptions(), defaults.QUIC),
	}
	if cfg.GetDisableConnectionFlowControlForStreams() {
		// Every stream can then fill its window, with one more to spare.
		opts.QUIC.ConnectionWindow = max(opts.QUIC.ConnectionWindow, (uint64(opts.QUIC.MaxStreams)+1)*opts.QUIC.StreamWindow)
	}
	return opts
}

// CompileQUIC lays cfg, which may be nil, over defaults.
func CompileQUIC(cfg *corev3.QuicProtocolOptions, defaults codec.QUICOptions) codec.QUICOptions {
	const minWindow = 16 << 10
	opts := defaults
	opts.MaxStreams = compile.Uint32(cfg.GetMaxConcurrentStreams(), defaults.MaxStreams)
	opts.StreamWindow = uint64(max(compile.Uint32(cfg.GetInitialStreamWindowSize(), uint32(defaults.StreamWindow)), minWindow))
	opts.ConnectionWindow = uint64(max(compile.Uint32(cfg.GetInitialConnectionWindowSize(), uint32(defaults.ConnectionWindow)), minWindow))
	opts.IdleTimeout = compile.Duration(cfg.GetIdleNetworkTimeout(), defaults.IdleTimeout)

	// Envoy backs off from the initial interval to the longest. We keep to the shorter of the two.
	keepalive := cfg.GetConnectionKeepalive()
	opts.Keepalive = compile.Duration(keepalive.GetMaxInterval(), defaults.Keepalive)
	if initial := compile.Duration(keepalive.GetInitialInterval(), 0); initial > 0 && (keepalive.GetMaxInterval() == nil || initial < opts.Keepalive) {
		opts.Keepalive = initial
	}
	return opts
}
