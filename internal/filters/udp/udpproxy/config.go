// Package udpproxy is the UDP listener filter that passes datagrams to the endpoints of
// clusters, and their replies back. Each client has a session, with a socket of its own.
package udpproxy

import (
	"context"
	"net"
	"time"

	"github.com/cespare/xxhash/v2"
	udpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/udp/udp_proxy/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/support"
)

const defaultIdleTimeout = time.Minute

// Extension registers envoy.filters.udp_listener.udp_proxy.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&udpv3.UdpProxyConfig{}, "stat_prefix", "cluster", "matcher", "idle_timeout", "hash_policies",
				"upstream_socket_config", "use_per_packet_load_balancing", "access_log", "proxy_access_log", "access_log_options"),
			support.Honour(&udpv3.Route{}, "cluster"),
			support.Honour(&udpv3.UdpProxyConfig_HashPolicy{}, "source_ip", "key"),
			support.Honour(&udpv3.UdpProxyConfig_UdpAccessLogOptions{}, "access_log_flush_interval").
				Harmless("there are no tunnels to log", "flush_access_log_on_tunnel_connected"),
		},
		DatagramFilter: extension.NewFactory(build),
	}
}

func build(ctx extension.Context, cfg *udpv3.UdpProxyConfig) extension.DatagramFilter {
	p := &proxy{
		clusters:    ctx.Clusters,
		panics:      ctx.Panics,
		route:       compileRoute(ctx, cfg),
		selection:   compileHashing(cfg.GetHashPolicies()),
		perPacket:   cfg.GetUsePerPacketLoadBalancing(),
		idleTimeout: compile.Duration(cfg.GetIdleTimeout(), defaultIdleTimeout),
		maxReply:    socket.DatagramLimit(cfg.GetUpstreamSocketConfig().GetMaxRxDatagramSize().GetValue()),
		sessionLogs: ctx.LogSinks.Compile(ctx.Scope.Field("access_log"), cfg.GetAccessLog()),
		proxyLogs:   ctx.LogSinks.Compile(ctx.Scope.Field("proxy_access_log"), cfg.GetProxyAccessLog()),
		logInterval: cfg.GetAccessLogOptions().GetAccessLogFlushInterval().AsDuration(),
		stats:       newProxyStats(ctx.HoldStats(ctx.RootStats.Sub("udp").Labelled("envoy_udp_prefix", cfg.GetStatPrefix()))),
		log:         ctx.Log().With("component", "udp"),
		sessions:    make(map[sessionKey]*session),
	}
	if p.idleTimeout <= 0 {
		ctx.Field("idle_timeout").Fail("a session would end before any reply came", "give a time above zero, such as 60s")
	}
	p.life, p.end = context.WithCancel(context.Background())
	ctx.OnStart(func() error {
		p.started = time.Now()
		return nil
	})
	ctx.OnRelease(p.close)
	return p
}

// compileRoute returns what names a flow's cluster, or reports that it has none.
func compileRoute(ctx extension.Context, cfg *udpv3.UdpProxyConfig) func(extension.Flow) (string, bool) {
	if cfg.GetMatcher() == nil {
		ctx.Clusters.Expect(ctx.Scope.Field("cluster"), cfg.GetCluster())
		return func(extension.Flow) (string, bool) { return cfg.GetCluster(), true }
	}
	routes := unified.Compile(ctx.Scope.Field("matcher"), cfg.GetMatcher(), unified.Place[string]{
		Inputs: unified.Addresses, Stats: ctx.RootStats,
		Action: func(s compile.Scope, packed *anypb.Any) string {
			route := new(udpv3.Route)
			if compile.Unpack(s, packed, route) {
				ctx.Clusters.Expect(s.Field("cluster"), route.GetCluster())
			}
			return route.GetCluster()
		},
	})
	return func(flow extension.Flow) (string, bool) {
		return routes.Match(unified.Data{Local: net.UDPAddrFromAddrPort(flow.Local), Remote: net.UDPAddrFromAddrPort(flow.Peer)})
	}
}

// compileHashing takes at most one policy.
func compileHashing(policies []*udpv3.UdpProxyConfig_HashPolicy) func(extension.Flow) extension.Selection {
	var fixed extension.Selection
	for _, policy := range policies {
		if policy.GetSourceIp() {
			return func(flow extension.Flow) extension.Selection {
				return extension.Selection{Hash: xxhash.Sum64String(flow.Peer.Addr().String()), Hashed: true}
			}
		}
		fixed = extension.Selection{Hash: xxhash.Sum64String(policy.GetKey()), Hashed: true}
	}
	return func(extension.Flow) extension.Selection { return fixed }
}
