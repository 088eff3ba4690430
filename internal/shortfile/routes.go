package shortfile

import (
	"regexp"
	"slices"
	"strings"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	rbacfilterv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/rbac/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/egress/destination"
)

// tunnelRoute takes a CONNECT for the entry.
func (u *upstream) tunnelRoute() *routev3.Route {
	cluster, gate := u.clusters.plain, &egressv1.GateRoute{Upstream: u.name(), Passthrough: true}
	if u.intercepted() {
		cluster, gate = interceptName, &egressv1.GateRoute{Upstream: u.name(), Intercepts: true}
	}
	route := u.route(cluster, gate)
	route.Match.PathSpecifier = &routev3.RouteMatch_ConnectMatcher_{ConnectMatcher: &routev3.RouteMatch_ConnectMatcher{}}
	route.GetRoute().UpgradeConfigs = []*routev3.RouteAction_UpgradeConfig{
		{UpgradeType: "CONNECT", ConnectConfig: &routev3.RouteAction_UpgradeConfig_ConnectConfig{}},
	}
	return route
}

// requestRoutes take the entry's other requests. One that asks for TLS never goes without it.
func (u *upstream) requestRoutes() (routes []*routev3.Route) {
	if u.clusters.plain != "" {
		plain := u.requestRoute(u.clusters.plain)
		plain.Match.FilterState = append(plain.Match.FilterState, state(destination.SchemeKey, exactly("http")))
		routes = append(routes, plain)
	}
	if u.clusters.secure != "" {
		upgrade := u.requestRoute(u.clusters.upgrade)
		upgrade.Match.Headers = []*routev3.HeaderMatcher{{Name: "upgrade", HeaderMatchSpecifier: &routev3.HeaderMatcher_PresentMatch{PresentMatch: true}}}
		return append(routes, upgrade, u.requestRoute(u.clusters.secure))
	}
	// Else https would slip past this entry's rules to a wider one.
	closed := u.route("", &egressv1.GateRoute{Upstream: u.name(), Closed: true})
	closed.Match.PathSpecifier = &routev3.RouteMatch_Prefix{Prefix: "/"}
	closed.Action = &routev3.Route_DirectResponse{DirectResponse: &routev3.DirectResponseAction{Status: 403}}
	return append(routes, closed)
}

func (u *upstream) requestRoute(cluster string) *routev3.Route {
	route := u.route(cluster, &egressv1.GateRoute{Upstream: u.name(), Credentials: u.secretNames()})
	route.Match.PathSpecifier = &routev3.RouteMatch_Prefix{Prefix: "/"}
	if u.rules != nil {
		route.TypedPerFilterConfig[rbacFilter] = compile.Pack(&rbacfilterv3.RBACPerRoute{Rbac: &rbacfilterv3.RBAC{Rules: u.rules}})
	}
	return route
}

func (u *upstream) route(cluster string, gate *egressv1.GateRoute) *routev3.Route {
	match := &routev3.RouteMatch{FilterState: []*matcherv3.FilterStateMatcher{state(destination.StateKey, u.pattern.matcher())}}
	if callers := slices.Clone(u.admitted); len(callers) > 0 {
		for i, name := range callers {
			callers[i] = regexp.QuoteMeta(name)
		}
		match.FilterState = append(match.FilterState, state(destination.CallerKey, matching(strings.Join(callers, "|"))))
	}
	return &routev3.Route{
		Name: u.name(), Match: match, TypedPerFilterConfig: map[string]*anypb.Any{gateFilter: compile.Pack(gate)},
		Action: &routev3.Route_Route{Route: &routev3.RouteAction{
			ClusterSpecifier: &routev3.RouteAction_Cluster{Cluster: cluster}, Timeout: durationpb.New(0),
		}},
	}
}

func state(key string, value *matcherv3.StringMatcher) *matcherv3.FilterStateMatcher {
	return &matcherv3.FilterStateMatcher{Key: key, Matcher: &matcherv3.FilterStateMatcher_StringMatch{StringMatch: value}}
}

func routeConfiguration(name string, routes []*routev3.Route) *routev3.RouteConfiguration {
	return &routev3.RouteConfiguration{
		Name: name, VirtualHosts: []*routev3.VirtualHost{{Name: name, Domains: []string{wildcard}, Routes: routes}},
	}
}
