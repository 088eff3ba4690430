package cluster

import (
	"cmp"
	"slices"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	providedv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/cluster_provided/v3"

	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/cluster/breaker"
	"github.com/sendling/sendling/internal/cluster/health"
	"github.com/sendling/sendling/internal/cluster/outlier"
	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/transport"
)

// Compile returns the cluster at ctx, which serves once it is given to [Manager.Add].
// It finds and checks its endpoints from its resource's start, and drains on its release.
func (m *Manager) Compile(ctx extension.Context, cfg *clusterv3.Cluster) *Cluster {
	statName := cmp.Or(cfg.GetAltStatName(), cfg.GetName())
	ctx.Stats = ctx.HoldStats(m.root.Sub("cluster").Labelled("envoy_cluster_name", statName))
	deps := transport.Deps{Secrets: ctx.Secrets, Stats: ctx.Stats, Log: m.log.With("cluster", cfg.GetName())}
	c := &Cluster{
		manager:   m,
		name:      cfg.GetName(),
		statName:  statName,
		metadata:  cfg.GetMetadata().GetFilterMetadata(),
		stats:     newClusterStats(ctx.Stats),
		connector: compileConnector(ctx, cfg, deps.Log, m.binding),
		ledger:    m.compileLedger(ctx.Scope.Field("lrs_report_endpoint_metrics"), cfg.GetLrsReportEndpointMetrics()),
		limits:    breaker.Compile(ctx.Scope.Field("circuit_breakers"), cfg.GetCircuitBreakers()),
	}
	c.sockets = c.compileSockets(ctx.Scope, cfg, deps)
	c.http.compile(ctx, cfg, c.sockets.haveTLS())
	c.filters = ctx.Registry.CompileUpstreamNetworkChain(ctx.Field("filters"), cfg.GetFilters())
	c.matchQUIC()
	c.sockets.sharePools(pool.Config{
		Group:           m.group,
		Stats:           pool.NewStats(ctx.Stats),
		NewClient:       c.http.newClient,
		StreamsPerConn:  c.http.streamsPerConn(),
		PreconnectRatio: cfg.GetPreconnectPolicy().GetPerUpstreamPreconnectRatio().GetValue(),
		Severable:       cfg.GetCloseConnectionsOnHostHealthFailure(),
	})

	c.compileMembership(ctx.Scope, cfg, ctx.LogSinks)
	c.joinZones(compileLocality(ctx.Node.GetLocality()))
	checkOriginalDstFields(ctx.Scope, cfg)
	switch {
	case isAggregate(cfg):
		c.compileAggregate(ctx.Scope, cfg)
	case isDynamic(cfg):
		c.compileDynamic(ctx.Scope, cfg)
	case cfg.GetType() == clusterv3.Cluster_EDS:
		c.compileEDS(ctx, cfg)
	case isOriginalDst(cfg):
		c.compileOriginalDst(ctx.Scope, cfg)
	default:
		c.compileInline(ctx.Scope, cfg)
	}
	if ctx.CarriesCredential() {
		c.warnOfExposedCredential(ctx.Scope)
	}
	return c
}

func (c *Cluster) warnOfExposedCredential(s compile.Scope) {
	for _, socket := range c.sockets {
		if socket.unverified() {
			socket.scope.Warn("the cluster sends a credential but accepts any certificate, so " +
				"whoever intercepts the connection gets it; set a validation_context with trusted_ca and a SAN matcher")
		} else if !socket.secured() && c.sockets.areMixed() {
			socket.scope.Warn("the cluster sends a credential, and endpoints that get this socket get it in plaintext, " +
				"though others have TLS; give this one TLS too")
		}
	}
	if c.goesAnywhere() {
		field := "type"
		if _, ok := c.onDemand.(*dynamic); ok {
			field = "cluster_type"
		}
		s.Field(field).Warn("the cluster sends a credential to whichever address a client asks for; " +
			"add a TLS transport_socket with trusted_ca and a SAN matcher")
	}
}

// compileMembership comes before the source of the endpoints, and so is released after it.
func (c *Cluster) compileMembership(s compile.Scope, cfg *clusterv3.Cluster, sinks *accesslog.Sinks) {
	if isDynamic(cfg) || isOriginalDst(cfg) || isAggregate(cfg) {
		checkProvidedBalancing(s, cfg)
		cfg = compile.Without(cfg, "lb_policy", "load_balancing_policy", "lb_subset_config")
	} else if cfg.GetLbPolicy() == clusterv3.Cluster_CLUSTER_PROVIDED && cfg.GetLoadBalancingPolicy() == nil {
		s.Field("lb_policy").Fail("only an ORIGINAL_DST, aggregate or dynamic forward proxy cluster chooses its own endpoint", "write a policy such as ROUND_ROBIN")
	}
	c.members = &membership{
		cluster:        c,
		options:        balancer.Compile(s, cfg, c.stats.scope),
		renews:         cfg.GetCommonLbConfig().GetCloseConnectionsOnHostSetChange(),
		preferable:     []corev3.HealthStatus{corev3.HealthStatus_HEALTHY, corev3.HealthStatus_DEGRADED},
		dropHealthy:    cfg.GetIgnoreHealthOnHostRemoval(),
		excludePending: cfg.GetCommonLbConfig().GetIgnoreNewHostsUntilFirstHc(),
	}
	if statuses := cfg.GetCommonLbConfig().GetOverrideHostStatus(); statuses != nil {
		c.members.preferable = statuses.GetStatuses()
	}
	if options := &c.members.options; options.HashPolicies == nil && options.Hashes() {
		options.HashPolicies = c.http.hashPolicies
	}
	c.weighing = c.members.compileWeighing(s)
	s.OnRelease(func() {
		c.members.leaveService()
		c.members.forEach(func(e *endpoint) { e.pool.Drain() })
	})
	c.outliers = outlier.Compile(s.Field("outlier_detection"), cfg.GetOutlierDetection(), c.stats.scope, c.connector.log)
	c.outliers.LogEvents(c.manager.outlierEvents, c.name)
	if checks := cfg.GetHealthChecks(); len(checks) > 0 && checks[0].GetTransportSocketMatchCriteria() != nil {
		c.checkSocket = c.sockets.match(checks[0].GetTransportSocketMatchCriteria(), nil)
	}
	c.checker = health.Compile(s.Field("health_checks"), cfg.GetHealthChecks(), health.Cluster{
		Name:      c.name,
		Scheme:    c.sockets.scheme(),
		HTTP2:     c.http.protocol != pool.HTTP1 || c.http.followClient,
		HTTP3:     c.http.http3,
		Stats:     c.stats.scope,
		Log:       c.connector.log,
		Sinks:     sinks,
		NewClient: c.http.newClient,
	})
}

// checkProvidedBalancing is for the kinds of cluster that choose their own endpoints.
func checkProvidedBalancing(s compile.Scope, cfg *clusterv3.Cluster) {
	const cause = "a cluster of this type has nothing to balance"
	provided := func(policy *clusterv3.LoadBalancingPolicy_Policy) bool {
		return policy.GetTypedExtensionConfig().GetTypedConfig().MessageIs(&providedv3.ClusterProvided{})
	}
	// ROUND_ROBIN is also "unset", which Envoy lets pass for some types.
	switch policy := cfg.GetLbPolicy(); {
	case cfg.GetLoadBalancingPolicy() != nil:
		if !slices.ContainsFunc(cfg.GetLoadBalancingPolicy().GetPolicies(), provided) {
			s.Field("load_balancing_policy").Fail(cause, "list the cluster_provided policy")
		}
	case policy != clusterv3.Cluster_CLUSTER_PROVIDED && (policy != clusterv3.Cluster_ROUND_ROBIN || isOriginalDst(cfg)):
		s.Field("lb_policy").Fail(cause, "write CLUSTER_PROVIDED")
	}
	if cfg.GetLbSubsetConfig() != nil {
		s.Field("lb_subset_config").Fail(cause, "remove it")
	}
	if cfg.GetCommonLbConfig().GetCloseConnectionsOnHostSetChange() {
		s.Field("common_lb_config").Field("close_connections_on_host_set_change").Fail("a cluster of this type lists no endpoints that could change", "remove it")
	}
}

// joinZones has the local cluster say where the proxy's replicas run, and the others route by that.
func (c *Cluster) joinZones(home balancer.Locality) {
	switch c.manager.localCluster {
	case "":
	case c.name:
		c.members.home = &home
	default:
		c.members.options.RouteByZone(&c.manager.fleet, c.stats.scope)
	}
}
