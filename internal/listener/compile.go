package listener

import (
	"cmp"
	"context"
	"time"

	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/transport"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&listenerv3.Listener{},
			"name", "address", "additional_addresses", "stat_prefix", "filter_chains", "default_filter_chain",
			"per_connection_buffer_limit_bytes").
			Harmless("one socket feeds every core, with the system's largest backlog",
				"reuse_port", "enable_reuse_port", "connection_balance_config", "tcp_backlog_size",
				"max_connections_to_accept_per_socket_event", "tcp_fast_open_queue_length").
			Harmless("there is no overload manager to be exempt from", "ignore_global_conn_limit", "bypass_overload_manager").
			Harmless("a listener drains only at shutdown", "drain_type").
			Harmless("nothing reads it", "metadata", "traffic_direction").
			Harmless("there are no listener filters to wait for", "listener_filters_timeout", "continue_on_listener_filters_timeout").
			Harmless("only a connection manager's or a TCP proxy's access log is written", "access_log").
			Harmless("every statistic is kept", "stats_matcher"),
		support.Honour(&listenerv3.AdditionalAddress{}, "address"),
		support.Honour(&listenerv3.FilterChain{},
			"name", "filters", "filter_chain_match", "transport_socket", "transport_socket_connect_timeout").
			Harmless("nothing reads it", "metadata"),
		support.Honour(&listenerv3.FilterChainMatch{}),
	}
}

const defaultBufferLimit = 1 << 20

// filterChain is what a connection goes through.
type filterChain struct {
	// tls is nil for plaintext.
	tls              *transport.Server
	handshakeTimeout time.Duration
	filters          message.ConnHandler
}

// Compile builds a listener that is not yet bound.
func Compile(ctx extension.Context, cfg *listenerv3.Listener) *Listener {
	l := &Listener{
		addresses:   []Address{CompileAddress(ctx.Scope.Field("address"), cfg.GetAddress())},
		bufferLimit: int(compile.Uint32(cfg.GetPerConnectionBufferLimitBytes(), defaultBufferLimit)),
	}
	for i, extra := range cfg.GetAdditionalAddresses() {
		l.addresses = append(l.addresses, CompileAddress(ctx.Scope.Field("additional_addresses").Index(i).Field("address"), extra.GetAddress()))
	}
	l.name = cmp.Or(cfg.GetName(), l.addresses[0].String())
	l.log = ctx.Log().With("component", "listener", "listener", l.name)

	ctx.Stats = ctx.RootStats.Sub("listener").Labelled("envoy_listener_address", cmp.Or(cfg.GetStatPrefix(), l.addresses[0].String()))
	l.total, l.active = ctx.Stats.Counter("downstream_cx_total"), ctx.Stats.Gauge("downstream_cx_active")
	l.destroyed = ctx.Stats.Counter("downstream_cx_destroy")
	l.serverActive = ctx.RootStats.Sub("server").Gauge("total_connections")

	if fallback := cfg.GetDefaultFilterChain(); fallback != nil {
		l.chain = l.compileChain(ctx.Field("default_filter_chain"), fallback)
	} else if len(cfg.GetFilterChains()) == 0 {
		ctx.Fail("the listener has no filter chain", "add filter_chains")
	}
	for i, chain := range cfg.GetFilterChains() {
		at := ctx.Field("filter_chains").Index(i)
		if i > 0 {
			at.Fail("choosing between filter chains is not supported", "give each chain a listener of its own")
		}
		l.chain = l.compileChain(at, chain)
	}

	l.draining, l.startDraining = context.WithCancel(context.Background())
	l.closing, l.startClosing = context.WithCancel(context.Background())
	ctx.OnStart(l.bind)
	ctx.OnRelease(l.close)
	return l
}

func (l *Listener) compileChain(ctx extension.Context, cfg *listenerv3.FilterChain) filterChain {
	deps := transport.Deps{Secrets: ctx.Secrets, Stats: ctx.Stats, Log: l.log}
	return filterChain{
		tls: transport.CompileServer(ctx.Scope.Field("transport_socket"), deps, cfg.GetTransportSocket()),
		// Envoy leaves a silent client to the HTTP idle timeout, which we start only after the handshake.
		handshakeTimeout: compile.Duration(cfg.GetTransportSocketConnectTimeout(), time.Hour),
		filters:          ctx.Registry.CompileNetworkChain(ctx.Field("filters"), cfg.GetFilters()),
	}
}
