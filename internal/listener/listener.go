package listener

import (
	"cmp"
	"log/slog"
	"slices"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const defaultBufferLimit = 1 << 20

// listener is one version of a listener. Its sockets and its filter chains may be shared
// with the versions before and after it.
type listener struct {
	name     string
	settings *settings
	// sockets has one for each of addresses.
	addresses []Address
	sockets   []*boundSocket
	chains    []*chain
	// matcher is nil if the chains' own filter_chain_match decide.
	matcher *chainMatcher
	// fallback is the default chain, or nil.
	fallback *chain
	// version is nil until the listener is in service.
	version *version
}

// settings are all of a listener but its filter chains.
type settings struct {
	config      *listenerv3.Listener
	bufferLimit int
	inbound     bool
	internal    bool
	// inspection is nil if there are no listener filters.
	inspection *inspection
	limits     *limits
	// A UDP listener has one of these two.
	quic      *quicSettings
	datagrams *datagramSettings
	// drainsWhenUnhealthy is false for drain_type MODIFY_ONLY.
	drainsWhenUnhealthy bool

	log                         *slog.Logger
	panics                      *panics.Reporter
	accessLogs                  *connectionLogs
	total, destroyed, unmatched *stats.Counter
	active                      *stats.Gauge
}

func (m *Manager) compile(ctx extension.Context, name string, cfg *listenerv3.Listener) *listener {
	refuseSidecarCapture(ctx, name)
	addresses := compileAddresses(ctx.Scope, name, cfg)
	label := addresses[0].String()
	ctx.Inbound = cfg.GetTrafficDirection() == corev3.TrafficDirection_INBOUND
	ctx.Outbound = cfg.GetTrafficDirection() == corev3.TrafficDirection_OUTBOUND
	if ctx.InInternalListener = addresses[0].isInternal(); ctx.InInternalListener {
		label = "envoy_internal_" + name
	}
	ctx.Stats = ctx.HoldStats(ctx.RootStats.Sub("listener").Labelled("envoy_listener_address", cmp.Or(cfg.GetStatPrefix(), label)))
	l := &listener{name: name, addresses: addresses, settings: compileSettings(ctx, name, cfg)}
	l.settings.limits = m.compileLimits(ctx, name, cfg)

	// As in Envoy, connections stay only if nothing but filter chains has changed.
	var reusable []*chain
	for _, v := range m.set.Entry(name).Versions() {
		if proto.Equal(v.Compiled.settings.config, l.settings.config) {
			reusable = append(reusable, v.Compiled.allChains()...)
		}
	}
	if l.settings.datagrams == nil {
		m.compileChains(ctx, l, cfg, reusable)
	}
	ctx.OnRelease(func() { m.retire(l) })
	// Registered last, so that the sockets let go of the listener before its chains retire.
	for _, address := range addresses {
		l.sockets = append(l.sockets, m.claim(ctx, l, address))
	}
	return l
}

func compileSettings(ctx extension.Context, name string, cfg *listenerv3.Listener) *settings {
	log := ctx.Log().With("component", "listener", "listener", name)
	s := &settings{
		internal:            ctx.InInternalListener,
		config:              compile.Without(cfg, "filter_chains", "default_filter_chain", "filter_chain_matcher"),
		bufferLimit:         int(compile.Uint32(cfg.GetPerConnectionBufferLimitBytes(), defaultBufferLimit)),
		inbound:             cfg.GetTrafficDirection() == corev3.TrafficDirection_INBOUND,
		drainsWhenUnhealthy: cfg.GetDrainType() == listenerv3.Listener_DEFAULT,
		log:                 log,
		panics:              ctx.Panics,
		accessLogs:          compileConnectionLogs(ctx.Field("access_log"), cfg.GetAccessLog()),
		total:               ctx.Stats.Counter("downstream_cx_total"),
		destroyed:           ctx.Stats.Counter("downstream_cx_destroy"),
		unmatched:           ctx.Stats.Counter("no_filter_chain_match"),
		active:              ctx.Stats.Gauge("downstream_cx_active"),
	}
	switch options := cfg.GetUdpListenerConfig().GetQuicOptions(); {
	case !isUDP(cfg.GetAddress()):
		s.inspection = compileInspection(ctx, cfg, log)
	case options != nil:
		s.quic = compileQUIC(ctx.Field("udp_listener_config").Field("quic_options"), options)
	default:
		s.datagrams = compileDatagrams(ctx, cfg)
	}
	return s
}

func (m *Manager) compileChains(ctx extension.Context, l *listener, cfg *listenerv3.Listener, reusable []*chain) {
	acquire := func(at extension.Context, cfg *listenerv3.FilterChain) *chain {
		var c *chain
		if i := slices.IndexFunc(reusable, func(c *chain) bool { return proto.Equal(c.config, cfg) }); i >= 0 {
			c = reusable[i]
		} else {
			c = m.compileChain(at, l.settings, cfg)
			at.OnStart(c.resource.Start)
		}
		c.listeners++
		at.Include(c.resource)
		return c
	}
	if fallback := cfg.GetDefaultFilterChain(); fallback != nil {
		l.fallback = acquire(ctx.Field("default_filter_chain"), fallback)
	} else if len(cfg.GetFilterChains()) == 0 {
		ctx.Fail("the listener has no filter chain", "add filter_chains")
	}
	l.matcher = compileChainMatcher(ctx, cfg)
	for i, chainConfig := range cfg.GetFilterChains() {
		at := ctx.Field("filter_chains").Index(i)
		c := acquire(at, chainConfig)
		if l.matcher != nil {
			l.chains = append(l.chains, c)
			continue
		}
		if rival := slices.IndexFunc(l.chains, func(other *chain) bool { return other.match.ties(&c.match) }); rival >= 0 {
			at.Field("filter_chain_match").Failf("give each chain a filter_chain_match of its own", "filter_chains[%d] matches the same connections", rival)
		}
		// An unbound listener is told what the one that hands off to it has found.
		if c.match.needsInspector() && len(cfg.GetListenerFilters()) == 0 && !l.addresses[0].unbound && l.settings.quic == nil {
			at.Field("filter_chain_match").Warn("no listener filter finds what this chain matches on; add tls_inspector or http_inspector to listener_filters")
		}
		l.chains = append(l.chains, c)
	}
}

func (l *listener) allChains() []*chain {
	if l.fallback == nil {
		return l.chains
	}
	return append(slices.Clip(l.chains), l.fallback)
}

// chainFor returns nil, and counts that, if no chain takes the connection.
func (l *listener) chainFor(a *message.Arrival) *chain {
	defer l.settings.panics.Recover(nil)
	c := l.choose(a)
	if c == nil {
		l.settings.unmatched.Inc()
		l.settings.logConnection(a.Conn, time.Now(), message.NoRouteFound)
		l.settings.log.Debug("no filter chain matches the connection", "peer", a.Conn.RemoteAddr(), "destination", a.Conn.LocalAddr())
	}
	return c
}
