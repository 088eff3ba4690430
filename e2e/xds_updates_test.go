package e2e

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// startNamedUpstream answers every request with its name.
func startNamedUpstream(t *testing.T, name string) *upstream {
	return startUpstream(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, name) })
}

func routeAllTo(cluster string) string {
	return "{match: {prefix: /}, route: {cluster: " + cluster + "}}"
}

func routeSaying(text string) string {
	return "{match: {prefix: /}, direct_response: {status: 200, body: " + inline(text) + "}}"
}

const routeWithBadRegex = `{match: {safe_regex: {regex: "("}}, direct_response: {status: 200}}`

// waitBodyChange waits for an update to show. Until then, every reply has to be the old one.
func (c *client) waitBodyChange(before, after string) {
	c.t.Helper()
	eventually(c.t, "the reply is "+after, func() bool {
		got := c.get("/")
		if got.status != http.StatusOK || got.body != before && got.body != after {
			c.t.Fatalf("reply = %d %q, want %q or %q", got.status, got.body, before, after)
		}
		return got.body == after
	})
}

// waitListenerUp waits for a listener that was pushed after readiness, and returns a client of it.
func (p *proxy) waitListenerUp(name string) *client {
	p.t.Helper()
	eventually(p.t, "the listener "+name+" is in service", func() bool { return p.dump().resources[ldsType][name] != nil })
	return newClient(p.t, p.address(name), h1, nil)
}

func TestUpdatesOfEveryTypeApply(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		plane := startControlPlane(t)
		a, b, c, d := startNamedUpstream(t, "a"), startNamedUpstream(t, "b"), startNamedUpstream(t, "c"), startNamedUpstream(t, "d")
		in := listener{}.withRDS("routes", mode.source()).resource()
		routes := routesResource("routes", routeAllTo("up"))
		up, endpoints := cluster{}.withEDS(mode.source()).resource(), endpointsResource("up", a.address())
		other := cluster{name: "other", endpoints: []string{c.address()}}.resource()
		push := func(version string) { plane.set(version, in, routes, up, endpoints, other) }
		push("1")
		p := startProxy(t, plane.bootstrap(mode).String(), "--drain-time-s", "600", "--drain-strategy", "immediate")
		client := p.client(h1)
		client.get("/").want(t, 200, "a")

		endpoints = endpointsResource("up", b.address())
		push("endpoints")
		client.waitBodyChange("a", "b")

		routes = routesResource("routes", routeAllTo("other"))
		push("routes")
		client.waitBodyChange("b", "c")

		other = cluster{name: "other", endpoints: []string{d.address()}}.resource()
		push("cluster")
		client.waitBodyChange("c", "d")

		in = listener{routes: []string{routeSaying("inline")}}.resource()
		push("listener")
		client.waitBodyChange("d", "inline")

		plane.set("removal", other)
		p.waitStat("listener_manager.total_listeners_active", 0)
		p.waitStat("cluster_manager.cluster_removed", 1)
		dump := p.dump()
		wantEqual(t, "listeners left", len(dump.resources[ldsType]), 0)
		wantEqual(t, "clusters left", len(dump.resources[cdsType]), 1)
		wantEqual(t, "rejections", plane.rejections(), "")
	})
}

func TestANackNamesTheErrorAndSparesTheRest(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		plane, first, second := startControlPlane(t), startNamedUpstream(t, "first"), startNamedUpstream(t, "second")
		snapshot := func(u *upstream, text, badRoute, badFields string) []string {
			return []string{
				listener{name: "good", routes: []string{routeSaying(text)}}.resource(),
				listener{name: "bad", routes: []string{badRoute, routeSaying(text)}}.resource(),
				listener{name: "to-good", routes: []string{routeAllTo("good")}}.resource(),
				listener{name: "to-bad", routes: []string{routeAllTo("bad")}}.resource(),
				cluster{name: "good", endpoints: []string{u.address()}}.resource(),
				cluster{name: "bad", endpoints: []string{u.address()}, fields: badFields}.resource(),
			}
		}
		plane.set("1", snapshot(first, "first", "", "")...)
		p := startProxy(t, plane.bootstrap(mode).String())
		// A connection of its own for each request, so that none meets a listener's end.
		body := func(name string) string {
			return newClient(t, p.address(name), h1, nil).get("/", "Connection", "close").body
		}

		plane.set("2", snapshot(second, "second", routeWithBadRegex, "lb_policy: LOAD_BALANCING_POLICY_CONFIG")...)
		wantContains(t, "the listeners' NACK", plane.waitNack(ldsType, "2"), "Error adding/updating listener(s) bad: ", "routes[0].match.safe_regex")
		wantContains(t, "the clusters' NACK", plane.waitNack(cdsType, "2"), "Error adding/updating cluster(s) bad: ", "no policy is given")
		eventually(t, "the good resources apply", func() bool { return body("good") == "second" && body("to-good") == "second" })
		wantEqual(t, "the bad listener's reply", body("bad"), "first")
		wantEqual(t, "the bad cluster's reply", body("to-bad"), "first")
		for _, counter := range []string{"listener_manager.lds.update_rejected", "cluster_manager.cds.update_rejected"} {
			wantEqual(t, counter+" moved", p.stat(counter) > 0, true)
		}

		plane.set("3", snapshot(second, "second", "", "")...)
		plane.waitAck(ldsType, "3")
		plane.waitAck(cdsType, "3")
		eventually(t, "the mended resources apply", func() bool { return body("bad") == "second" && body("to-bad") == "second" })
	})
}

func TestTheLastConfigurationServesThroughAnOutage(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		plane := startControlPlaneWith(t, controlPlaneOptions{loopback: true})
		push := func(version string) {
			plane.set(version, listener{}.withRDS("routes", mode.source()).resource(), routesResource("routes", routeAllTo("up")),
				cluster{}.withEDS(mode.source()).resource(), endpointsResource("up", startNamedUpstream(t, version).address()))
		}
		push("before")
		p := startProxy(t, plane.bootstrap(mode).String())
		c := p.client(h1)
		traffic := startLoad(t, []*client{p.client(h2)}, []string{"/"})

		plane.stop()
		eventually(t, "the proxy has failed to reconnect", func() bool { return p.stat("cluster.xds.upstream_cx_connect_fail") > 0 })
		traffic.await(t, 20)
		traffic.stop()
		c.get("/").want(t, 200, "before")
		p.admin("/ready").want(t, 200, "LIVE\n")

		push("during")
		plane.start()
		c.waitBodyChange("before", "during")
		push("after")
		c.waitBodyChange("during", "after")
		wantEqual(t, "rejections", plane.rejections(), "")
		wantEqual(t, "listeners replaced", p.stat("listener_manager.listener_modified"), 0)
		wantEqual(t, "clusters replaced", p.stat("cluster_manager.cluster_modified"), 0)
	})
}

func TestListenersAndClustersFromFiles(t *testing.T) {
	t.Parallel()
	folder := t.TempDir()
	publish := func(name, content string) {
		if err := os.Rename(writeFile(t, name, content), filepath.Join(folder, name)); err != nil {
			t.Fatal(err)
		}
	}
	response := func(version string, resources ...string) string {
		return mapping("version_info: "+version, "resources: "+list(resources...))
	}
	source := func(name string) string {
		return "{path_config_source: {path: " + filepath.Join(folder, name) + "}}"
	}
	publish("lds.yaml", response("v1", listener{}.resource()))
	publish("cds.yaml", response("v1", startNamedUpstream(t, "first").cluster(h1).resource()))
	p := startProxy(t, bootstrap{fields: "dynamic_resources: " + mapping("lds_config: "+source("lds.yaml"), "cds_config: "+source("cds.yaml"))}.String(),
		"--drain-time-s", "600", "--drain-strategy", "immediate")
	c := p.client(h1)
	c.get("/").want(t, 200, "first")

	publish("cds.yaml", response("v2", startNamedUpstream(t, "second").cluster(h1).resource()))
	c.waitBodyChange("first", "second")

	publish("lds.yaml", response("v2", listener{routes: []string{routeWithBadRegex}}.resource()))
	p.waitLog("update rejected", "safe_regex")
	publish("cds.yaml", "resources: [")
	eventually(t, "the broken file was read", func() bool {
		return p.stat("cluster_manager.cds.update_failure")+p.stat("cluster_manager.cds.update_rejected") > 0
	})
	c.get("/").want(t, 200, "second")

	publish("lds.yaml", response("v3", listener{routes: []string{routeSaying("inline")}}.resource(), listener{name: "added"}.resource()))
	c.waitBodyChange("second", "inline")
	p.waitListenerUp("added").get("/").want(t, 200, "second")
	dump := p.dump()
	wantEqual(t, "versions", dump.versions[ldsType]+" "+dump.versions[cdsType], "v3 v2")

	publish("lds.yaml", response("v4", listener{name: "added"}.resource()))
	eventually(t, "the listener is gone", func() bool { return !strings.Contains(p.admin("/listeners").body, "in::") })
}
