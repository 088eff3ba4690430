package e2e

import (
	"testing"
	"time"

	samples "github.com/envoyproxy/go-control-plane/pkg/test/resource/v3"
)

func tenantScopes(fields ...string) string {
	return "scoped_routes: " + mapping("name: tenants",
		"scope_key_builder: {fragments: [{header_value_extractor: {name: X-Tenant, index: 0}}]}", joinNonEmpty(fields))
}

func tenantScope(name, key, routes string) string {
	return mapping("name: "+name, "key: {fragments: [{string_key: "+key+"}]}", routes)
}

func scopeRoutesSaying(text string) string {
	return `route_configuration: {virtual_hosts: [{name: all, domains: ["*"], routes: ` + list(saying(text)) + "}]}"
}

func TestScopesFollowSRDS(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		source := mode.source("initial_fetch_timeout: 0s")
		in := listener{}.withFilters(tenantScopes("rds_config_source: "+source, "scoped_rds: {scoped_rds_config_source: "+source+"}")).resource()
		a := func(routes string) string {
			return xdsResource(srdsType, tenantScope("a", "a", "route_configuration_name: "+routes))
		}
		b := xdsResource(srdsType, tenantScope("b", "b", scopeRoutesSaying("inline")))
		plane := startControlPlane(t)
		plane.set("1", in, a("first"), b, routesResource("first", saying("first")))
		p := startProxy(t, plane.bootstrap(mode).String())
		c := p.client(h1)
		c.get("/", "X-Tenant", "a").want(t, 200, "first")
		c.get("/", "X-Tenant", "b").want(t, 200, "inline")
		c.get("/", "X-Tenant", "c").want(t, 404, "")
		c.get("/").want(t, 404, "")
		wantContains(t, "the dump", p.admin("/config_dump").body, "dynamic_scoped_route_configs")

		// A scope keeps its old routes until those that it now names have come.
		plane.set("2", in, a("second"), b)
		plane.waitAck(srdsType, "2")
		c.get("/", "X-Tenant", "a").want(t, 200, "first")
		second := routesResource("second", saying("second"))
		plane.set("3", in, a("second"), b, second)
		c.awaitReply(200, "second", "X-Tenant", "a")

		plane.set("4", in, a("second"), b, second, xdsResource(srdsType, tenantScope("rival", "b", scopeRoutesSaying("rival"))))
		wantContains(t, "the NACK", plane.waitNack(srdsType, "4"), `scopes "b" and "rival" have the same key`)
		c.get("/", "X-Tenant", "b").want(t, 200, "inline")

		plane.set("5", in, a("second"), second, xdsResource(srdsType, tenantScope("lazy", "c", "on_demand: true, route_configuration_name: second")))
		wantContains(t, "the NACK", plane.waitNack(srdsType, "5"), `scope "lazy": on_demand`)
		c.get("/", "X-Tenant", "b").want(t, 404, "")
		wantEqual(t, "scopes", p.stat("http.in.scoped_rds.tenants.all_scopes"), 1)
	})
}

func TestClaimPicksTheScope(t *testing.T) {
	t.Parallel()
	plane, idp := startControlPlane(t), startIssuer(t, "idp")
	key := idp.publishKey("a")
	plane.set("1", routesResource("r", saying("alice's")))
	scopes := tenantScopes("rds_config_source: "+modeXDS.source(), "scoped_route_configurations_list: {scoped_route_configurations: "+
		list(tenantScope("alice", "alice", "route_configuration_name: r"), tenantScope("bob", "bob", scopeRoutesSaying("bob's")))+"}")
	jwt := jwtFilter(needsIDP, idp.provider("", "clear_route_cache: true, claim_to_headers: [{header_name: x-tenant, claim_name: sub}]"))
	c := startProxy(t, gateway(listener{}.withFilters(scopes, jwt...), plane.cluster(modeXDS), idp.cluster())).client(h1)

	c.get("/", "Authorization", idp.bearer(key, "bob", time.Hour)).want(t, 200, "bob's")
	c.get("/", "Authorization", idp.bearer(key, "alice", time.Hour), "X-Tenant", "bob").want(t, 200, "alice's")
	c.get("/public", "X-Tenant", "bob").want(t, 404, "")
}

func TestGoControlPlanesScopesAndHostsServe(t *testing.T) {
	t.Parallel()
	u, plane := startUpstream(t, nil), startControlPlane(t)
	xds, logs := plane.cluster(modeDelta), plane.cluster(modeDelta)
	xds.name, logs.name = samples.XdsCluster, samples.AlsCluster
	plane.setMessages("1",
		samples.MakeScopedRouteHTTPListener(samples.Delta, "scoped", 0),
		samples.MakeScopedRouteConfig("scope", "plain", []string{"a.test:9002"}),
		samples.MakeRouteConfig("plain", "up"),
		samples.MakeRouteHTTPListener(samples.Delta, "hosted", 0, "hosted"),
		samples.MakeVHDSRouteConfig(samples.Delta, "hosted"),
		samples.MakeVirtualHost("hosted/a.test:9006", "up"),
		samples.MakeVirtualHost("other/a.test:9007", "missing"))
	p := startProxy(t, plane.bootstrap(modeDelta, xds, logs, u.cluster(h1)).String())
	newClient(t, p.address("scoped"), h1, nil).get("/", "Host", "a.test:9002").want(t, 200, "ok")
	newClient(t, p.address("hosted"), h1, nil).get("/").want(t, 200, "ok")
	wantEqual(t, "rejections", plane.rejections(), "")
}
