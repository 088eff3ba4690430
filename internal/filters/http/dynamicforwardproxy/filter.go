// Package dynamicforwardproxy is the HTTP filter that goes before a dynamic forward proxy
// cluster. It rewrites the host as the route says, and resolves it ahead of the router.
package dynamicforwardproxy

import (
	"errors"

	dfpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/dynamic_forward_proxy/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/cluster/dns"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/support"
)

// Extension registers envoy.filters.http.dynamic_forward_proxy.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&dfpv3.FilterConfig{}, "dns_cache_config", "sub_cluster_config", "allow_dynamic_host_from_filter_state").
				Refused("remove it, and refuse addresses with the cache's resolved_address_filter", "save_upstream_address"),
			support.Honour(&dfpv3.SubClusterConfig{}).Harmless("a look-up has 5 seconds", "cluster_init_timeout"),
			support.Honour(&dfpv3.PerRouteConfig{}, "host_rewrite_literal", "host_rewrite_header"),
		},
		HTTPFilter:  extension.NewFactory(newFilter),
		RouteConfig: extension.NewFactory(newRewrite),
	}
}

type filter struct {
	name      string
	cache     extension.DNSCache
	demand    dns.Demand
	usesState bool
}

func newFilter(ctx extension.Context, cfg *dfpv3.FilterConfig) message.Filter {
	at := ctx.Scope.Field("dns_cache_config")
	if cfg.GetImplementationSpecifier() == nil {
		at.Fail("there is no DNS cache", "repeat the cluster's dns_cache_config here")
	}
	return &filter{
		name:      ctx.FilterName,
		cache:     ctx.Clusters.DNSCache(at, cfg.GetDnsCacheConfig()),
		demand:    dns.NewDemand(cfg.GetDnsCacheConfig().GetResolvedAddressFilter()),
		usesState: cfg.GetAllowDynamicHostFromFilterState(),
	}
}

// RoundTrip leaves alone a request for any other kind of cluster.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	// A later filter may yet choose another route.
	req.Info.State = f.demand.AddTo(req.Info.State)
	entry, ok := req.Info.Route.(*route.Entry)
	if !ok || entry.Reply() != nil {
		return next.RoundTrip(req)
	}
	destination, ok := f.cache.For(entry.Forwarding().Cluster(req))
	if !ok {
		return next.RoundTrip(req)
	}
	if r, ok := entry.FilterConfig(f.name).(*rewrite); ok && !r.apply(req) {
		return (&message.DestinationError{Fault: message.HostInvalid}).Reply(req), nil
	}
	var state message.State
	if f.usesState {
		state = req.Info.State
	}
	if err := destination.Check(req, state); err != nil {
		if unreachable, ok := errors.AsType[*message.DestinationError](err); ok {
			return unreachable.Reply(req), nil
		}
		return nil, err
	}
	return next.RoundTrip(req)
}

// rewrite is a route's PerRouteConfig. At most one field is set.
type rewrite struct{ literal, header string }

func (*rewrite) IsFilterConfig() {}

func newRewrite(ctx extension.Context, cfg *dfpv3.PerRouteConfig) message.FilterConfig {
	r := &rewrite{literal: cfg.GetHostRewriteLiteral()}
	if !httpguts.ValidHostHeader(r.literal) {
		ctx.Field("host_rewrite_literal").Failf("write a host, with or without a port", "%q is not a host", r.literal)
	}
	if name := cfg.GetHostRewriteHeader(); name != "" {
		r.header = compile.HeaderName(ctx.Scope.Field("host_rewrite_header"), name)
	}
	return r
}

// apply reports false if the header's value cannot be a host. The request keeps its route.
func (r *rewrite) apply(req *message.Request) bool {
	host := r.literal
	if r.header != "" {
		host = req.Header.Get(r.header)
	}
	if !httpguts.ValidHostHeader(host) {
		return false
	}
	if host != "" {
		req.Authority = host
	}
	return true
}
