package e2e

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"
)

// backend answers with its name, and with a 503 while it is sick.
type backend struct {
	*upstream
	sick atomic.Bool
}

func startBackend(t *testing.T, name string) *backend {
	b := new(backend)
	b.upstream = startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		if b.sick.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_, _ = io.WriteString(w, name)
	})
	return b
}

// entry returns an LbEndpoint.
func (b *backend) entry(fields ...string) string {
	return mapping("endpoint: {address: "+socketAddress(b.address())+"}", joinNonEmpty(fields))
}

func localityOf(fields string, entries ...string) string {
	return mapping(fields, "lb_endpoints: "+list(entries...))
}

// endpointsFile is the EDS source of the cluster "up".
type endpointsFile struct {
	*proxy
	path string
}

func assignmentFile(localities []string) string {
	return mapping("resources: " + list(xdsResource(edsType, mapping("cluster_name: up", "endpoints: "+list(localities...)))))
}

func startWithEndpointsFile(t *testing.T, clusterFields string, localities ...string) endpointsFile {
	path := writeFile(t, "eds.yaml", assignmentFile(localities))
	up := cluster{fields: clusterFields}.withEDS(fmt.Sprintf("{path_config_source: {path: %q}}", path))
	return endpointsFile{startProxy(t, gateway(listener{}, up)), path}
}

// replace waits until the counter has risen.
func (f endpointsFile) replace(counter string, localities ...string) {
	f.t.Helper()
	counter = "cluster.up." + counter
	before := f.stat(counter)
	if err := os.WriteFile(f.path+".new", []byte(assignmentFile(localities)), 0o600); err != nil {
		f.t.Fatal(err)
	}
	if err := os.Rename(f.path+".new", f.path); err != nil {
		f.t.Fatal(err)
	}
	eventually(f.t, counter+" rises", func() bool { return f.stat(counter) > before })
}

func (f endpointsFile) assign(localities ...string) {
	f.t.Helper()
	f.replace("update_success", localities...)
}

func tallyAnswers(c *client, requests int) map[string]int {
	answers := make(map[string]int)
	for range requests {
		answers[c.get("/").body]++
	}
	return answers
}

// wantAnswers sends as many requests as it wants answers.
func wantAnswers(t *testing.T, c *client, want map[string]int) {
	t.Helper()
	requests := 0
	for _, n := range want {
		requests += n
	}
	if got := tallyAnswers(c, requests); !maps.Equal(got, want) {
		t.Errorf("answers = %v, want %v", got, want)
	}
}

func TestEndpointUpdates(t *testing.T) {
	t.Parallel()
	a, b, c := startBackend(t, "a"), startBackend(t, "b"), startBackend(t, "c")
	p := startWithEndpointsFile(t, "", localityOf("", a.entry(), b.entry()))
	client := p.client(h1)
	wantAnswers(t, client, map[string]int{"a": 2, "b": 2})

	connection := b.last(t).RemoteAddr
	p.assign(localityOf("", b.entry("load_balancing_weight: 3"), c.entry()))
	wantAnswers(t, client, map[string]int{"b": 3, "c": 1})
	wantEqual(t, "the connection of the endpoint that stayed", b.last(t).RemoteAddr, connection)
	p.waitStat("cluster.up.upstream_cx_destroy", 1)

	p.replace("update_rejected", localityOf("", "{endpoint: {address: "+socketAddress("up.example.test:80")+"}}"))
	p.waitLog("up.example.test", "is not an IP address")
	wantAnswers(t, client, map[string]int{"b": 3, "c": 1})

	p.assign()
	client.get("/").want(t, 503, "no healthy upstream")
}

func TestEndpointPriorities(t *testing.T) {
	t.Parallel()
	a, b, spare := startBackend(t, "a"), startBackend(t, "b"), startBackend(t, "spare")
	const healthy, degraded, down = "health_status: HEALTHY", "health_status: DEGRADED", "health_status: UNHEALTHY"
	levels := func(first, second, third string) []string {
		return []string{localityOf("", a.entry(first), b.entry(second)), localityOf("priority: 1", spare.entry(third))}
	}
	p := startWithEndpointsFile(t, "", levels(healthy, healthy, healthy)...)
	client := p.client(h1)
	wantAnswers(t, client, map[string]int{"a": 10, "b": 10})

	// The split is drawn at random, as 70 to 30.
	p.assign(levels(healthy, down, healthy)...)
	if got := tallyAnswers(client, 300); got["b"] > 0 || got["spare"] < 40 || got["spare"] > 145 {
		t.Errorf("with half of the first priority down, answers = %v", got)
	}
	p.assign(levels(degraded, down, healthy)...)
	wantAnswers(t, client, map[string]int{"spare": 10})
	p.assign(levels(degraded, down, down)...)
	wantAnswers(t, client, map[string]int{"a": 10})

	p.assign(localityOf("", a.entry(down), b.entry(down)))
	wantAnswers(t, client, map[string]int{"a": 5, "b": 5})
	wantEqual(t, "panics", p.stat("cluster.up.lb_healthy_panic"), 10)
}

func TestEndpointLocalityWeights(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]string{
		"common_lb_config": "common_lb_config: {locality_weighted_lb_config: {}}",
		"typed policy": "load_balancing_policy: {policies: [{typed_extension_config: " +
			extension("lb", "load_balancing_policies.round_robin.v3.RoundRobin", "locality_lb_config: {locality_weighted_lb_config: {}}") + "}]}",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b, far := startBackend(t, "a"), startBackend(t, "b"), startBackend(t, "far")
			zones := func(nearWeight, farWeight int, bFields string) []string {
				return []string{
					localityOf(fmt.Sprint("locality: {zone: near}, load_balancing_weight: ", nearWeight), a.entry(), b.entry(bFields)),
					localityOf(fmt.Sprint("locality: {zone: far}, load_balancing_weight: ", farWeight), far.entry()),
				}
			}
			p := startWithEndpointsFile(t, config, zones(1, 3, "")...)
			client := p.client(h1)
			wantAnswers(t, client, map[string]int{"a": 1, "b": 1, "far": 6})

			p.assign(zones(4, 1, "")...)
			wantAnswers(t, client, map[string]int{"a": 2, "b": 2, "far": 1})

			// Half of a locality, overprovisioned by 1.4, keeps 70% of its weight.
			p.assign(zones(1, 1, "health_status: UNHEALTHY")...)
			wantAnswers(t, client, map[string]int{"a": 7, "far": 10})
		})
	}
}

func TestEndpointsAreCheckedBeforeTheyServe(t *testing.T) {
	t.Parallel()
	a, b := startBackend(t, "a"), startBackend(t, "b")
	b.sick.Store(true)
	p := startWithEndpointsFile(t, "health_checks: [{http_health_check: {path: /health}, timeout: 60s, interval: 0.02s, "+
		"no_traffic_interval: 0.02s, healthy_threshold: 1, unhealthy_threshold: 1}]", localityOf("", a.entry(), b.entry()))
	client := p.client(h1)
	wantAnswers(t, client, map[string]int{"a": 6})
	wantContains(t, "/clusters", p.admin("/clusters").body, "up::"+b.address()+"::health_flags::/failed_active_hc", "up::"+a.address()+"::rq_success::6")

	b.sick.Store(false)
	p.waitStat("cluster.up.membership_healthy", 2)
	wantAnswers(t, client, map[string]int{"a": 3, "b": 3})
}

func TestEndpointsOfANewClusterVersionStayEjected(t *testing.T) {
	t.Parallel()
	a, b, plane := startBackend(t, "a"), startBackend(t, "b"), startControlPlane(t)
	b.sick.Store(true)
	push := func(version, connectTimeout string) {
		up := cluster{fields: "outlier_detection: {consecutive_5xx: 2, max_ejection_percent: 50, base_ejection_time: 300s}, connect_timeout: " + connectTimeout}
		plane.set(version, listener{}.resource(), up.withEDS(modeADS.source()).resource(), endpointsResource("up", a.address(), b.address()))
	}
	push("1", "60s")
	p := startProxy(t, plane.bootstrap(modeADS).String())
	client := p.client(h1)
	wantAnswers(t, client, map[string]int{"a": 8, "b": 2})

	push("2", "61s")
	eventually(t, "the new version serves", func() bool {
		return p.stat("cluster_manager.cluster_modified") == 1 && p.stat("cluster_manager.warming_clusters") == 0
	})
	wantAnswers(t, client, map[string]int{"a": 10})
	if dump := p.admin("/config_dump?include_eds").body; !strings.Contains(dump, `"UNHEALTHY"`) {
		t.Errorf("the dump does not show the ejected endpoint:\n%s", dump)
	}
}

func TestEndpointsThatNeverComeEndWarming(t *testing.T) {
	t.Parallel()
	plane := startControlPlane(t)
	up := cluster{}.withEDS(modeXDS.source("initial_fetch_timeout: 0.1s"))
	p := startProxy(t, gateway(listener{}, plane.cluster(modeXDS), up))
	wantEqual(t, "fetch timeouts", p.stat("cluster.up.init_fetch_timeout"), 1)
	p.client(h1).get("/").want(t, 503, "no healthy upstream")

	plane.set("1", endpointsResource("up", startBackend(t, "a").address()))
	p.waitStat("cluster.up.membership_total", 1)
	p.client(h1).get("/").want(t, 200, "a")
}
