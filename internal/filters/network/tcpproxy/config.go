// Package tcpproxy is the tcp_proxy network filter: it relays a connection's bytes to
// and from one endpoint of a cluster, directly or inside an HTTP tunnel.
package tcpproxy

import (
	"time"

	tcpproxyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/tcp_proxy/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/hashpolicy"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/support"
)

const defaultIdleTimeout = time.Hour

// Extension registers the filter.
func Extension() extension.Extension {
	return extension.Extension{
		Terminal:      true,
		NetworkFilter: extension.NewFactory(build),
		Tables: []support.Table{
			support.Honour(&tcpproxyv3.TcpProxy{}, "stat_prefix", "cluster", "weighted_clusters", "idle_timeout",
				"max_downstream_connection_duration", "max_connect_attempts", "access_log", "tunneling_config",
				"hash_policy", "metadata_match", "backoff_options", "max_downstream_connection_duration_jitter_percentage",
				"access_log_options", "access_log_flush_interval", "flush_access_log_on_connected"),
			support.Honour(&tcpproxyv3.TcpProxy_TcpAccessLogOptions{}, "access_log_flush_interval", "flush_access_log_on_connected", "flush_access_log_on_start"),
			support.Honour(&tcpproxyv3.TcpProxy_TunnelingConfig{}, "hostname", "use_post", "post_path", "headers_to_add", "propagate_response_headers"),
			support.Honour(&tcpproxyv3.TcpProxy_WeightedCluster{}, "clusters"),
			support.Honour(&tcpproxyv3.TcpProxy_WeightedCluster_ClusterWeight{}, "name", "weight", "metadata_match"),
		},
	}
}

func build(ctx extension.Context, cfg *tcpproxyv3.TcpProxy) message.NetworkFilter {
	scope := ctx.RootStats.Sub("tcp").Labelled("envoy_tcp_prefix", cfg.GetStatPrefix())
	f := &filter{
		clusters:    ctx.Clusters,
		idleTimeout: compile.Duration(cfg.GetIdleTimeout(), defaultIdleTimeout),
		maxDuration: compile.Duration(cfg.GetMaxDownstreamConnectionDuration(), 0),
		maxAttempts: compile.Uint32(cfg.GetMaxConnectAttempts(), 1),
		loggers:     ctx.LogSinks.Compile(ctx.Scope.Field("access_log"), cfg.GetAccessLog()),
		tunneling:   compileTunneling(ctx.Scope.Field("tunneling_config"), cfg.GetTunnelingConfig()),
		hash:        hashpolicy.CompileTCP(cfg.GetHashPolicy()),
		progress:    compileProgress(ctx.Scope, cfg),
		stats: filterStats{
			connections: scope.Counter("downstream_cx_total"),
			noRoute:     scope.Counter("downstream_cx_no_route"),
			received:    scope.Counter("downstream_cx_rx_bytes_total"),
			sent:        scope.Counter("downstream_cx_tx_bytes_total"),
			idled:       scope.Counter("idle_timeout"),
			expired:     scope.Counter("max_downstream_connection_duration"),
		},
	}
	f.jitter = time.Duration(float64(f.maxDuration) * cfg.GetMaxDownstreamConnectionDurationJitterPercentage().GetValue() / 100)
	if options := cfg.GetBackoffOptions(); options != nil {
		base := options.GetBaseInterval().AsDuration()
		if f.backOff = (backoff.Policy{Base: base, Max: compile.Duration(options.GetMaxInterval(), 10*base)}); f.backOff.Max < base {
			ctx.Field("backoff_options").Field("max_interval").Fail("it is shorter than base_interval", "raise it, or remove it to get ten times base_interval")
		}
	}
	if f.idleTimeout < 0 {
		ctx.Field("idle_timeout").Fail("the timeout is negative", "write 0s to turn it off")
	}

	subset := route.Subset(nil, cfg.GetMetadataMatch())
	addChoice := func(s compile.Scope, cluster string, weight uint32, subset *structpb.Struct) {
		ctx.Clusters.Expect(s, cluster)
		f.choices = append(f.choices, choice{cluster, uint64(weight), subset})
		f.totalWeight += uint64(weight)
	}
	if cfg.GetWeightedClusters() == nil {
		addChoice(ctx.Scope.Field("cluster"), cfg.GetCluster(), 1, subset)
	}
	for i, weighted := range cfg.GetWeightedClusters().GetClusters() {
		addChoice(ctx.Scope.Field("weighted_clusters").Field("clusters").Index(i).Field("name"), weighted.GetName(), weighted.GetWeight(),
			route.Subset(subset, weighted.GetMetadataMatch()))
	}
	return f
}
