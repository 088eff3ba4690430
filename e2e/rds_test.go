package e2e

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
)

// saying is a route that answers every request with text.
func saying(text string) string {
	return "{match: {prefix: /}, direct_response: {status: 200, body: " + inline(text) + "}}"
}

// awaitReply waits until a GET of / has this status and body.
func (c *client) awaitReply(status int, body string, headers ...string) {
	c.t.Helper()
	eventually(c.t, fmt.Sprintf("the reply to %q is %d %q", headers, status, body), func() bool {
		got := c.get("/", headers...)
		return got.status == status && got.body == body
	})
}

// withFilters returns the listener with a connection manager of these fields and HTTP filters.
func (l listener) withFilters(routing string, filters ...string) listener {
	l.network = managerFilter(routing, filters...)
	return l
}

func managerFilter(routing string, filters ...string) string {
	return mapping("name: http", "typed_config: "+managerConfig(routing, filters...))
}

func managerConfig(routing string, filters ...string) string {
	return typed("filters.network.http_connection_manager.v3.HttpConnectionManager", "stat_prefix: in", routing,
		"http_filters: "+list(joinNonEmpty(filters), extension("router", "filters.http.router.v3.Router")))
}

func TestRoutesFollowRDS(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		plane := startControlPlane(t)
		in := listener{}.withRDS("r", mode.source("initial_fetch_timeout: 0s")).resource()
		plane.set("1", in, routesResource("r", saying("one")))
		p := startProxy(t, plane.bootstrap(mode).String())
		c := p.client(h1)
		c.get("/").want(t, 200, "one")

		traffic := startLoad(t, []*client{c, p.client(h2)}, []string{"/"})
		defer traffic.stop()
		plane.set("2", in, routesResource("r", "{match: {prefix: /later}, route: {cluster: later}}", saying("two")))
		c.awaitReply(200, "two")
		wantEqual(t, "status of a route whose cluster has yet to come", c.get("/later").status, 503)

		plane.set("3", in, routesResource("r", `{match: {safe_regex: {regex: "("}}, route: {cluster: up}}`))
		wantContains(t, "the NACK", plane.waitNack(rdsType, "3"), `route configuration "r"`, "virtual_hosts[0].routes[0].match.safe_regex")
		c.get("/").want(t, 200, "two")

		plane.set("4", in, routesResource("r", "{match: {prefix: /later}, route: {cluster: later}}", saying("two")))
		plane.waitAck(rdsType, "4")
		wantEqual(t, "reloads", p.stat("http.in.rds.r.config_reload"), 2)
		wantContains(t, "the dump", p.admin("/config_dump").body, "dynamic_route_configs", "/later")
	})
}

func TestReplacedListenerKeepsItsRoutes(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		plane := startControlPlane(t)
		plane.set("1", listener{}.withRDS("r", mode.source("initial_fetch_timeout: 600s")).resource(), routesResource("r", saying("held")))
		p := startProxy(t, plane.bootstrap(mode).String())

		// The control plane no longer has the routes, so only those already held can warm the new listener.
		plane.set("2", listener{manager: "server_name: second"}.withRDS("r", mode.source("initial_fetch_timeout: 0s")).resource())
		eventually(t, "the second listener serves", func() bool {
			got := p.client(h1).get("/")
			got.want(t, 200, "held")
			return got.header.Get("Server") == "second"
		})
	}, modeADS, modeDelta)
}

func TestListenerWarmsUntilItsRoutesCome(t *testing.T) {
	t.Parallel()
	plane := startControlPlane(t)
	in := listener{}.withRDS("r", modeADS.source("initial_fetch_timeout: 0s")).resource()
	plane.set("1", in)
	p := launchProxy(t, plane.bootstrap(modeADS).String())
	plane.waitAck(ldsType, "1")
	wantEqual(t, "/ready", p.admin("/ready").status, http.StatusServiceUnavailable)

	plane.set("2", in, routesResource("r", saying("here")))
	p.waitReady()
	p.client(h1).get("/").want(t, 200, "here")

	plane.set("3")
	p.waitStat("http.in.rds.r.config_reload", -1)
	p.waitStat("http.in.downstream_rq_total", -1)
}

func TestNoRoutesMeans404(t *testing.T) {
	t.Parallel()
	plane := startControlPlane(t)
	in := listener{}.withRDS("r", modeXDS.source("initial_fetch_timeout: 0.01s"))
	c := startProxy(t, gateway(in, plane.cluster(modeXDS))).client(h1)
	c.get("/").want(t, 404, "")
	plane.set("1", routesResource("r", saying("late")))
	c.awaitReply(200, "late")
}

func TestRoutesFromAFile(t *testing.T) {
	t.Parallel()
	response := func(text string) string { return "resources: " + list(routesResource("r", saying(text))) }
	path := writeFile(t, "rds.yaml", response("one"))
	c := startProxy(t, gateway(listener{}.withRDS("r", fmt.Sprintf("{path_config_source: {path: %q}}", path)))).client(h1)
	c.get("/").want(t, 200, "one")
	if err := os.Rename(writeFile(t, "next.yaml", response("two")), path); err != nil {
		t.Fatal(err)
	}
	c.awaitReply(200, "two")
}

func hostResource(name, domain, route string) string {
	return xdsResource(vhdsType, fmt.Sprintf("{name: %q, domains: [%q], routes: [%s]}", name, domain, route))
}

func TestVirtualHostsFollowVHDS(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		source := mode.source("initial_fetch_timeout: 0s")
		table := func(mark string) string {
			return xdsResource(rdsType, mapping("name: r", "vhds: {config_source: "+source+"}",
				"response_headers_to_add: [{header: {key: x-table, value: "+mark+"}}]",
				"virtual_hosts: [{name: own, domains: [own.test], routes: "+list(saying("own"))+"}]"))
		}
		in := listener{}.withRDS("r", source).resource()
		a, b := hostResource("r/a.test", "a.test", saying("a")), hostResource("r/b.test", "b.test", saying("b"))
		plane := startControlPlane(t)
		plane.set("1", in, table("first"), a, hostResource("r/other/c.test", "*", saying("another table's")))
		p := startProxy(t, plane.bootstrap(mode).String())
		c := p.client(h1)
		c.get("/", "Host", "a.test").want(t, 200, "a")
		c.get("/", "Host", "own.test").want(t, 200, "own")
		c.get("/", "Host", "c.test").want(t, 404, "")
		wantContains(t, "the dump", p.admin("/config_dump").body, "r/a.test")

		plane.set("2", in, table("second"), a)
		eventually(t, "the host inherits from the new table", func() bool {
			got := c.get("/", "Host", "a.test")
			got.want(t, 200, "a")
			return got.header.Get("X-Table") == "second"
		})

		plane.set("3", in, table("second"), a, hostResource("r/thief", "own.test", saying("stolen")))
		wantContains(t, "the NACK", plane.waitNack(vhdsType, "3"), `"r/thief"`, `domain "own.test"`)
		c.get("/", "Host", "own.test").want(t, 200, "own")

		plane.set("4", in, table("second"), b)
		c.awaitReply(200, "b", "Host", "b.test")
		c.get("/", "Host", "a.test").want(t, 404, "")
	}, modeDelta, modeDeltaADS)
}

func TestVHDSNeedsDelta(t *testing.T) {
	t.Parallel()
	plane := startControlPlane(t)
	plane.set("1", listener{}.withRDS("r", modeADS.source()).resource(),
		xdsResource(rdsType, "{name: r, vhds: {config_source: "+modeADS.source()+"}}"))
	startProxy(t, plane.bootstrap(modeADS).String())
	wantContains(t, "the NACK", strings.ToLower(plane.waitNack(rdsType, "1")), "vhds.config_source", "delta")
}
