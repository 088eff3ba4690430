package e2e

import (
	"net/http"
	"strings"
	"testing"
)

func healthFilter(path, fields string) string {
	return extension("health"+path, "filters.http.health_check.v3.HealthCheck", `headers: [{name: ":path", string_match: {exact: `+path+"}}]", fields)
}

func TestHealthFilter(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Envoy-Degraded", "yes")
		w.WriteHeader(http.StatusAccepted)
	})
	needing := func(path, percentages string) string {
		return healthFilter(path, "pass_through_mode: false, cluster_min_healthy_percentages: "+percentages)
	}
	endpoint := func(address, health string) string {
		return "{endpoint: {address: " + socketAddress(address) + "}, health_status: " + health + "}"
	}
	halfWell := "{name: half, load_assignment: {cluster_name: half, endpoints: [{lb_endpoints: " +
		list(endpoint(u.address(), "DEGRADED"), endpoint(closedAddress(t), "UNHEALTHY")) + "}]}}"
	p := startProxy(t, gateway(listener{
		manager: "access_log: " + list(accessLogNamed("traffic", "{not_health_check_filter: {}}", "%REQ(:path)%"),
			accessLogNamed("all", "", "%REQ(:path)% %RESPONSE_FLAGS% %RESPONSE_CODE_DETAILS%")),
		filters: []string{
			healthFilter("/own", "pass_through_mode: false"),
			healthFilter("/passed", "pass_through_mode: true"),
			healthFilter("/cached", "pass_through_mode: true, cache_time: 3600s"),
			needing("/enough", "{half: {value: 50}, empty: {value: 0}}"),
			needing("/few", "{half: {value: 51}}"),
			needing("/empty", "{empty: {value: 1}}"),
			needing("/unknown", "{unknown: {value: 0}}"),
		},
	}, u.cluster(h1), cluster{name: "empty"}), "--config-yaml", "static_resources: {clusters: ["+halfWell+"]}")
	c := p.client(h1)

	for _, tt := range []struct {
		path              string
		status, forwarded int
		logged            string
	}{
		{"/own", 200, 0, "- health_check_ok"},
		{"/enough", 200, 0, "- health_check_ok_cluster_healthy"},
		{"/few", 503, 0, "LH health_check_failed_cluster_unhealthy"},
		{"/empty", 503, 0, "LH health_check_failed_cluster_empty"},
		{"/unknown", 503, 0, "LH health_check_failed_no_cluster_found"},
		{"/passed", 202, 1, "- via_upstream"},
		{"/passed", 202, 2, "- via_upstream"},
		{"/cached", 202, 3, "- via_upstream"},
		{"/cached", 202, 3, "- health_check_cached"},
	} {
		got := c.get(tt.path)
		got.want(t, tt.status, "")
		wantEqual(t, tt.path+": requests forwarded", len(u.seen()), tt.forwarded)
		wantEqual(t, tt.path+": the cluster checked", got.header.Get("X-Envoy-Upstream-Healthchecked-Cluster"), "test")
		wantEqual(t, tt.path+": degraded", got.header["X-Envoy-Degraded"] != nil, tt.status == 202)
		p.stdout.waitLine(t, tt.path+" "+tt.logged)
	}
	for name, want := range map[string]int{
		"request_total": 6, "ok": 3, "failed": 3, "cached_response": 1, "degraded": 1,
		"failed_cluster_unhealthy": 1, "failed_cluster_empty": 1, "failed_cluster_not_found": 1,
	} {
		wantEqual(t, name, p.stat("http.in.health_check."+name), want)
	}
	wantEqual(t, "health checks among the requests completed", p.stat("http.in.downstream_rq_completed"), 0)

	command := func(path string) {
		resp := must(http.Post(p.adminURL+path, "", nil))(t)
		_ = resp.Body.Close()
		wantEqual(t, path, resp.StatusCode, 200)
	}
	const failNow = "X-Envoy-Immediate-Health-Check-Fail"
	command("/healthcheck/fail")
	for path, status := range map[string]int{"/own": 503, "/passed": 503, "/cached": 503, "/other": 202} {
		got := c.get(path)
		got.want(t, status, "")
		wantEqual(t, path+": "+failNow, got.header.Get(failNow), "true")
	}
	command("/healthcheck/ok")
	c.get("/own").want(t, 200, "")
	wantEqual(t, failNow, c.get("/last").header.Get(failNow), "")
	p.stdout.waitLine(t, "traffic /last")
	wantEqual(t, "entries that are no health checks", strings.Count(p.stdout.String(), "traffic /"), 2)
}
