// Package router is the filter that ends every HTTP chain. It answers redirects and direct
// responses, and sends other requests to their route's cluster, with timeouts and retries.
// Where the route says so, it ends a tunnel and sends the cluster only what is inside.
package router

import (
	"context"

	routerv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/router/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Extension registers envoy.filters.http.router.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&routerv3.Router{},
				"suppress_envoy_headers", "start_child_span", "upstream_http_filters", "respect_expected_rq_timeout", "strict_check_headers",
				"upstream_log", "upstream_log_options").
				Harmless("clusters always count responses by status", "dynamic_stats", "suppress_grpc_request_failure_code_stats"),
			support.Honour(&routerv3.Router_UpstreamAccessLogOptions{}, "flush_upstream_log_on_upstream_stream", "upstream_log_flush_interval"),
		},
		Terminal:   true,
		HTTPFilter: extension.NewFactory(newRouter),
	}
}

type router struct {
	clusters               extension.Clusters
	upstreamFilters        message.Handler
	envoyHeaders           bool
	childSpans             bool
	respectExpectedTimeout bool
	strictHeaders          []string
	// serving ends when the router is released, and takes with it the mirrored requests still under way.
	serving context.Context
	// log is nil without an upstream_log.
	log    *upstreamLog
	panics *panics.Reporter

	total, noRoute, noCluster, redirects, directResponses *stats.Counter
	passthroughs                                          map[route.Passthrough]*stats.Counter
}

func newRouter(ctx extension.Context, cfg *routerv3.Router) message.Filter {
	serving, stop := context.WithCancel(context.Background())
	ctx.OnRelease(stop)
	passthroughs := make(map[route.Passthrough]*stats.Counter)
	for _, why := range []route.Passthrough{route.BadLocation, route.UnsafeScheme, route.TooManyRedirects, route.NoTargetRoute, route.PredicateRefused} {
		passthroughs[why] = ctx.Stats.Counter("passthrough_internal_redirect_" + string(why))
	}
	return &router{
		passthroughs:           passthroughs,
		log:                    compileUpstreamLog(ctx, cfg),
		panics:                 ctx.Panics,
		serving:                serving,
		clusters:               ctx.Clusters,
		upstreamFilters:        ctx.Registry.CompileUpstreamChain(ctx.Field("upstream_http_filters"), cfg.GetUpstreamHttpFilters()),
		envoyHeaders:           !cfg.GetSuppressEnvoyHeaders(),
		childSpans:             cfg.GetStartChildSpan(),
		respectExpectedTimeout: cfg.GetRespectExpectedRqTimeout(),
		strictHeaders:          cfg.GetStrictCheckHeaders(),
		total:                  ctx.Stats.Counter("rq_total"),
		noRoute:                ctx.Stats.Counter("no_route"),
		noCluster:              ctx.Stats.Counter("no_cluster"),
		redirects:              ctx.Stats.Counter("rq_redirect"),
		directResponses:        ctx.Stats.Counter("rq_direct_response"),
	}
}

// RoundTrip sends req only where its matched route says, which is the destination that
// any credential in it was injected for.
func (r *router) RoundTrip(req *message.Request, _ message.Handler) (*message.Response, error) {
	r.total.Inc()
	entry, ok := req.Info.Route.(*route.Entry)
	switch {
	case !ok:
		r.noRoute.Inc()
		req.Info.Flags |= message.NoRouteFound
		return message.LocalReply(req, 404, "", "route_not_found"), nil
	case entry.Reply() != nil:
		return r.respond(req, entry.Reply()), nil
	}
	return r.forward(req, entry)
}

func (r *router) respond(req *message.Request, reply *route.Reply) *message.Response {
	resp, ok := reply.Respond(req)
	if !ok {
		return invalidRewrite(req)
	}
	r.directResponses.Inc() // In Envoy this includes redirects.
	if reply.IsRedirect() {
		r.redirects.Inc()
	}
	return resp
}

func (r *router) cluster(name string) (extension.Cluster, bool) {
	cluster, ok := r.clusters.Get(name)
	if ok && r.log != nil {
		cluster = loggedCluster{cluster, r.log}
	}
	return cluster, ok
}

func (r *router) forward(req *message.Request, entry *route.Entry) (*message.Response, error) {
	forwarding := entry.Forwarding()
	cluster, ok := r.cluster(forwarding.Cluster(req))
	if !ok {
		r.noCluster.Inc()
		req.Info.Flags |= message.NoClusterFound
		return message.LocalReply(req, forwarding.ClusterNotFoundStatus, "", "cluster_not_found"), nil
	}
	if refusal := checkStrictly(req, r.strictHeaders); refusal != nil {
		return refusal, nil
	}
	meters := entry.Meters(req)
	if !forwarding.EditRequest(req, r.envoyHeaders) {
		return invalidRewrite(req), nil
	}
	req.Scheme = route.Scheme(req)

	// The plan comes after the edits, so that a route can set control headers too.
	x := exchange{router: r, req: req, entry: entry, forwarding: forwarding, cluster: cluster, plan: r.makePlan(req, forwarding), meters: meters}
	x.selection, x.cookies = forwarding.Selection(req)
	if x.terminates = forwarding.Terminates(req); x.terminates {
		x.plan.timeouts = timeouts{} // The cluster's connect timeout covers all that there is to wait for.
	}
	if len(forwarding.Mirrors) > 0 && !req.IsTunnel() && !x.terminates {
		return x.runMirrored()
	}
	return x.run()
}
