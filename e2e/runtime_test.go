package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
)

func (p *proxy) modifyRuntime(query string) {
	p.t.Helper()
	c := &client{t: p.t, base: p.adminURL, http: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}}
	c.do(c.request("POST", "/runtime_modify?"+query, nil)).want(p.t, 200, "OK\n")
}

func runtimeLayers(mode xdsMode) string {
	return "layered_runtime: {layers: " + list(
		"{name: pushed, rtds_layer: {name: shares, rtds_config: "+mode.source("initial_fetch_timeout: 0s")+"}}",
		"{name: operator, admin_layer: {}}") + "}"
}

func runtimeResource(layer string) string {
	return xdsResource(rtdsType, "{name: shares, layer: "+layer+"}")
}

func TestRouteShareFollowsTheRuntime(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		plane := startControlPlane(t)
		canary := "{match: {prefix: /, runtime_fraction: {runtime_key: routing.canary, default_value: {numerator: 0}}}, " +
			"direct_response: {status: 200, body: " + inline("canary") + "}}"
		p := launchProxy(t, bootstrap{
			listeners: []listener{{routes: []string{canary, routeSaying("stable")}}},
			clusters:  []cluster{plane.cluster(mode)},
			fields:    runtimeLayers(mode),
		}.String())
		if status := p.admin("/ready").status; status != 503 {
			t.Errorf("/ready = %d before the layer came, want 503", status)
		}
		plane.set("1", runtimeResource("{routing: {canary: 100}}"))
		p.waitReady()

		// Of a half share, all of these requests go one way once in 2^63 runs.
		const requests = 64
		c := p.client(h1)
		wantCanaries := func(least, most int) {
			t.Helper()
			canaries := 0
			for range requests {
				if c.get("/").body == "canary" {
					canaries++
				}
			}
			if canaries < least || canaries > most {
				t.Errorf("%d of %d requests took the canary, want %d to %d", canaries, requests, least, most)
			}
		}
		wantCanaries(requests, requests)

		plane.set("2", runtimeResource("{routing.canary: {numerator: 5000, denominator: TEN_THOUSAND}}"))
		plane.waitAck(rtdsType, "2")
		wantCanaries(1, requests-1)

		p.modifyRuntime("routing.canary=0")
		wantCanaries(0, 0)
		if page := strings.Join(strings.Fields(p.admin("/runtime").body), ""); !strings.Contains(page, `"final_value":"0"`) {
			t.Errorf("/runtime = %s", page)
		}

		plane.set("3", runtimeResource("{routing.canary: [1]}"))
		if nack := plane.waitNack(rtdsType, "3"); !strings.Contains(nack, `layer["routing.canary"]: the value is empty or a list`) {
			t.Errorf("NACK = %s", nack)
		}
		p.modifyRuntime("routing.canary=")
		wantCanaries(1, requests-1)

		if mode == modeDelta {
			plane.set("4")
			p.waitStat("runtime.num_keys", 0)
			wantCanaries(0, 0)
		}
	}, modeXDS, modeDelta, modeREST)
}

func TestWeightsAndLogFiltersFollowTheRuntime(t *testing.T) {
	t.Parallel()
	var clusters []cluster
	for _, name := range []string{"blue", "green"} {
		c := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, name) }).cluster(h1)
		c.name = name
		clusters = append(clusters, c)
	}
	log := mapping("filter: {status_code_filter: {comparison: {op: GE, value: {default_value: 500, runtime_key: log.from}}}}",
		"typed_config: "+typed("access_loggers.stream.v3.StderrAccessLog", `log_format: {text_format: "logged %REQ(:path)%\n"}`))
	p := startProxy(t, gateway(listener{manager: "access_log: " + list(log), routes: []string{
		"{match: {prefix: /}, route: {weighted_clusters: {runtime_key_prefix: split, clusters: [{name: blue, weight: 1}, {name: green, weight: 0}]}}}",
	}}, clusters...))
	c := p.client(h1)
	c.get("/").want(t, 200, "blue")

	p.modifyRuntime("split.blue=0&split.green=5&log.from=200")
	c.get("/second").want(t, 200, "green")
	p.waitLog("logged /second")

	p.modifyRuntime("split.green=0&overload.premature_reset_total_stream_count=1")
	c.get("/").want(t, 404, "")
	p.waitLog("overload.premature_reset_total_stream_count", "no effect")
}
