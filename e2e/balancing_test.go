package e2e

import (
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	orcav3 "github.com/cncf/xds/go/xds/data/orca/v3"
	orcaservicev3 "github.com/cncf/xds/go/xds/service/orca/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

func TestRequestNamesItsEndpoints(t *testing.T) {
	t.Parallel()
	a, b, c, stranger := startBackend(t, "a"), startBackend(t, "b"), startBackend(t, "c"), startBackend(t, "stranger")
	policy := balancingPolicy("override_host.v3.OverrideHost",
		"override_host_sources: [{header: x-first}, {header: x-second}, {metadata: {key: m, path: [{key: host}]}}]",
		"selected_host_key: {key: picked, path: [{key: host}, {key: address}]}",
		"fallback_policy: "+balancingPolicy("round_robin.v3.RoundRobin"))
	route := mapping("match: {prefix: /}", "route: {cluster: up, retry_policy: {retry_on: 5xx, num_retries: 1}}",
		`response_headers_to_add: [{header: {key: x-picked, value: "%DYNAMIC_METADATA(picked:host:address)%"}}]`)
	noting := extension("note", "filters.http.header_to_metadata.v3.Config", "request_rules: [{header: x-noted, on_header_present: {metadata_namespace: m, key: host}}]")
	client := balancingProxy(t, listener{filters: []string{noting}, routes: []string{route}},
		balancingCluster("up", "load_balancing_policy: "+policy, localityOf("", a.entry(), b.entry(), c.entry()))).client(h1)

	wantEqual(t, "with no header", balancingReach(client, "/"), "a b c")
	wantEqual(t, "with a header", balancingReach(client, "/", "x-second", b.address()), "b")
	wantEqual(t, "with metadata", balancingReach(client, "/", "x-noted", c.address()), "c")
	wantEqual(t, "with both", balancingReach(client, "/", "x-second", b.address(), "x-first", c.address()), "c")
	wantEqual(t, "for an address outside the cluster", balancingReach(client, "/", "x-first", stranger.address()), "a b c")
	a.sick.Store(true)
	named := []string{"x-first", stranger.address() + ", " + a.address() + " ," + c.address()}
	wantEqual(t, "on a retry", balancingReach(client, "/", named...), "c")
	wantEqual(t, "the noted host", client.get("/", named...).header.Get("x-picked"), c.address())
}

func TestNewEndpointStartsSlowly(t *testing.T) {
	t.Parallel()
	for _, policyType := range []string{"round_robin.v3.RoundRobin", "least_request.v3.LeastRequest"} {
		t.Run(policyType, func(t *testing.T) {
			t.Parallel()
			balancingWantSlowStart(t, policyType)
		})
	}
}

func balancingWantSlowStart(t *testing.T, policyType string) {
	old, young := startBackend(t, "old"), startBackend(t, "young")
	policy := balancingPolicy(policyType,
		"slow_start_config: {slow_start_window: 1s, min_weight_percent: {value: 0}, aggression: {default_value: 0.02, runtime_key: a}}")
	f := startWithEndpointsFile(t, "load_balancing_policy: "+policy, localityOf("", old.entry()))
	client, began := f.client(h1), time.Now()
	eventually(t, "the first endpoint's window has passed", func() bool { return client.get("/").body == "old" && time.Since(began) > time.Second })

	added := time.Now()
	f.assign(localityOf("", old.entry(), young.entry()))
	eventually(t, "the new endpoint gets a request", func() bool { return client.get("/").body == "young" })
	if age := time.Since(added); age < 600*time.Millisecond {
		t.Errorf("the new endpoint got a request after %v, when its weight was next to nothing", age)
	}
}

// balancingReporter streams one report, and notes how it was asked.
type balancingReporter struct {
	rate  float64
	asked atomic.Value
}

func (r *balancingReporter) StreamCoreMetrics(req *orcaservicev3.OrcaLoadReportRequest, stream orcaservicev3.OpenRcaService_StreamCoreMetricsServer) error {
	r.asked.Store(metadata.ValueFromIncomingContext(stream.Context(), ":authority")[0] + " " + req.GetReportInterval().AsDuration().String())
	if err := stream.Send(&orcav3.OrcaLoadReport{RpsFractional: r.rate, CpuUtilization: 1}); err != nil {
		return err
	}
	<-stream.Context().Done()
	return nil
}

func TestLoadReportsSetWeights(t *testing.T) {
	t.Parallel()
	reporting := func(name, field, report string) *backend {
		return &backend{upstream: startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set(field, report)
			_, _ = io.WriteString(w, name)
		})}
	}
	strong := reporting("strong", "endpoint-load-metrics", "TEXT rps_fractional=3, named_metrics.busy=1")
	weak := reporting("weak", http.TrailerPrefix+"endpoint-load-metrics", `JSON {"rps_fractional": 1, "cpu_utilization": 1}`)

	// This one serves requests on its own port, and reports on another.
	sidecar, server := &balancingReporter{rate: 7}, grpc.NewServer()
	port, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	orcaservicev3.RegisterOpenRcaServiceServer(server, sidecar)
	go func() { _ = server.Serve(port) }()
	t.Cleanup(server.Stop)
	_, sidecarPort, _ := net.SplitHostPort(port.Addr().String())

	weighted := func(fields ...string) string {
		return balancingPolicy("client_side_weighted_round_robin.v3.ClientSideWeightedRoundRobin", "blackout_period: 0s, weight_update_period: 0.1s", joinNonEmpty(fields))
	}
	inZones := balancingPolicy("wrr_locality.v3.WrrLocality", "endpoint_picking_policy: "+weighted("metric_names_for_computing_utilization: [named_metrics.busy]"))
	p := balancingProxy(t, listener{routes: []string{balancingRoute("inline"), balancingRoute("streamed")}},
		balancingCluster("inline", "http2_protocol_options: {}, load_balancing_policy: "+inZones, localityOf("locality: {zone: a}, load_balancing_weight: 1", strong.entry(), weak.entry())),
		balancingCluster("streamed", "load_balancing_policy: "+weighted("enable_oob_load_report: true, oob_reporting_period: 2s",
			"oob_reporting_config: {authority: orca.example.test, port_value: "+sidecarPort+"}"), localityOf("", strong.entry())))
	client := p.client(h1)
	eventually(t, "requests follow the reports", func() bool { return balancingTally(client, 8, "/inline")["strong"] == 6 })

	p.waitStat("cluster.streamed.max_host_weight", 7)
	wantEqual(t, "the request for reports", sidecar.asked.Load().(string), "orca.example.test 2s")
}

func TestAggregateClusterFailsOver(t *testing.T) {
	t.Parallel()
	a, b, c := startBackend(t, "a"), startBackend(t, "b"), startBackend(t, "c")
	sick := startBackend(t, "sick")
	sick.sick.Store(true)
	const down, checks = "health_status: UNHEALTHY", "health_checks: [{http_health_check: {path: /}, timeout: 5s, interval: 0.02s, no_traffic_interval: 0.02s, healthy_threshold: 1, unhealthy_threshold: 1}]"
	of := func(name, kind, clusters string) string {
		return mapping("name: "+name, "lb_policy: CLUSTER_PROVIDED", "cluster_type: "+extension(kind, "clusters."+kind+".v3.ClusterConfig", "clusters: "+clusters))
	}
	retrying := func(name, times string) string {
		return mapping("match: {prefix: /"+times+"}", "route: {cluster: "+name+", retry_policy: {retry_on: 5xx, num_retries: "+times+"}}")
	}
	p := balancingProxy(t, listener{routes: []string{balancingRoute("both"), balancingRoute("spill"), retrying("turns", "0"), retrying("turns", "1"), retrying("short", "2")}},
		of("both", "aggregate", "[primary, secondary]"),
		of("spill", "aggregate", "[half, secondary]"),
		of("turns", "composite", "[{name: sick}, {name: empty}, {name: secondary}]"),
		of("short", "composite", "[{name: sick}]"),
		balancingCluster("primary", checks, localityOf("", a.entry())),
		balancingCluster("half", "", localityOf("", a.entry(), sick.entry(down))),
		balancingCluster("secondary", "http2_protocol_options: {}", localityOf("", b.entry(), c.entry())),
		balancingCluster("sick", "", localityOf("", sick.entry())),
		balancingCluster("empty", ""))
	client := p.client(h1)

	if got := balancingTally(client, 200, "/spill"); got["a"] < 105 || got["a"] > 175 || got["sick"] != 0 {
		t.Errorf("answers = %v, want 70%% from a and the rest from the second cluster", got)
	}
	wantEqual(t, "the first attempt", balancingReach(client, "/0"), "sick")
	wantEqual(t, "the second attempt", balancingReach(client, "/1"), "b c")
	client.get("/2").want(t, 503, "no healthy upstream")

	wantEqual(t, "while the first is healthy", balancingReach(client, "/both"), "a")
	a.sick.Store(true)
	p.waitStat("cluster.primary.membership_healthy", 0)
	wantEqual(t, "once it is not", balancingReach(client, "/both"), "b c")
	wantEqual(t, "the second cluster's HTTP/2 connections", p.stat("cluster.secondary.upstream_cx_http2_total"), 2)
	a.sick.Store(false)
	p.waitStat("cluster.primary.membership_healthy", 1)
	wantEqual(t, "once it is back", balancingReach(client, "/both"), "a")
}

func TestAssignmentShedsLoad(t *testing.T) {
	t.Parallel()
	up := startBackend(t, "up")
	dropping := func(name, drops string) string {
		return mapping("name: "+name, "load_assignment: "+mapping("cluster_name: "+name, "endpoints: "+list(localityOf("", up.entry())), "policy: {drop_overloads: ["+drops+"]}"))
	}
	const half = "{category: c, drop_percentage: {numerator: 50}}"
	l := listener{routes: []string{balancingRoute("some"), balancingRoute("all", "retry_policy: {retry_on: 5xx}")}}
	p := balancingProxyWith(t, bootstrap{listeners: []listener{l}, fields: "layered_runtime: {layers: [{name: admin, admin_layer: {}}]}"},
		dropping("some", half+", "+half), dropping("all", "{category: c, drop_percentage: {numerator: 100}}"))
	client := p.client(h1)

	got := balancingTally(client, 200, "/some")
	if got["up"] < 20 || got["up"] > 80 || got["up"]+got["drop overload"] != 200 {
		t.Errorf("answers = %v, want a quarter served", got)
	}
	wantEqual(t, "requests that arrived", len(up.seen()), got["up"])
	r := client.get("/all")
	r.want(t, 503, "unconditional drop overload")
	wantEqual(t, "the header", r.header.Get("x-envoy-unconditional-drop-overload"), "true")
	wantEqual(t, "drops", p.stat("cluster.all.upstream_rq_drop_overload"), 1)
	p.modifyRuntime("load_balancing_policy.drop_overload_limit=0")
	wantEqual(t, "with a limit of nothing", balancingReach(client, "/all"), "up")
}

func TestChangeOfEndpointsRenewsConnections(t *testing.T) {
	t.Parallel()
	a, b := startBackend(t, "a"), startBackend(t, "b")
	f := startWithEndpointsFile(t, "common_lb_config: {close_connections_on_host_set_change: true}", localityOf("", a.entry()))
	client := f.client(h1)
	client.get("/").want(t, 200, "a")
	f.assign(localityOf("", a.entry()), localityOf("priority: 1", b.entry()))
	client.get("/").want(t, 200, "a")
	wantEqual(t, "connections to the endpoint that stayed", f.stat("cluster.up.upstream_cx_total"), 2)
}
