package cluster

import (
	"cmp"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"

	"github.com/sendling/sendling/internal/cluster/breaker"
	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/transport"
)

// Compile returns the cluster at ctx, which serves once it is given to [Manager.Add].
// It resolves names from its resource's start, and drains on its release.
func (m *Manager) Compile(ctx extension.Context, cfg *clusterv3.Cluster) *Cluster {
	ctx.Stats = m.root.Sub("cluster").Labelled("envoy_cluster_name", cmp.Or(cfg.GetAltStatName(), cfg.GetName()))
	deps := transport.Deps{Secrets: ctx.Secrets, Stats: ctx.Stats, Log: m.log.With("cluster", cfg.GetName())}
	c := &Cluster{
		name:      cfg.GetName(),
		stats:     newClusterStats(ctx.Stats),
		connector: compileConnector(ctx.Scope, cfg, deps, deps.Log),
	}
	c.http.compile(ctx, cfg, c.connector.tls != nil)
	if ctx.CarriesCredential() && c.unverifiedTLS() {
		ctx.Field("transport_socket").Warn("the cluster sends a credential but accepts any certificate, so " +
			"whoever intercepts the connection gets it; set a validation_context with trusted_ca and a SAN matcher")
	}

	c.pools = &pool.Config{
		Group:          m.group,
		Breakers:       breaker.NewSet(),
		Stats:          pool.NewStats(ctx.Stats),
		NewClient:      c.http.newClient,
		StreamsPerConn: c.http.streamsPerConn(),
	}
	c.pools.Breakers.Apply(breaker.Compile(ctx.Scope.Field("circuit_breakers"), cfg.GetCircuitBreakers()), ctx.Stats)
	if c.connector.tls != nil {
		c.pools.Refusal = c.connector.tls.Refusal
	}
	c.members = c.compileMembership(ctx.Scope, cfg)
	return c
}
