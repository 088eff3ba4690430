package e2e

import (
	"context"
	"crypto/tls"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
)

const (
	istioStatsGatewayID = "spiffe://cluster.local/ns/egress/sa/gateway"
	istioStatsServerID  = "spiffe://cluster.local/ns/shop/sa/reviews"
	istioStatsClientID  = "spiffe://cluster.local/ns/front/sa/web"
	istioStatsService   = `metadata: {filter_metadata: {istio: {services: [{host: reviews.shop.svc.cluster.local, name: reviews, namespace: shop}]}}}`
)

func istioStatsFilter(fields ...string) string {
	return mapping("name: istio.stats", "typed_config: "+mapping(`"@type": type.googleapis.com/stats.PluginConfig`, joinNonEmpty(fields)))
}

// istioStatsProxy gives the node and every endpoint Istio's metadata. A listener named "inbound" has that direction.
func istioStatsProxy(t *testing.T, b bootstrap) *proxy {
	t.Helper()
	return startProxy(t, strings.NewReplacer(
		"node: {id: test, cluster: test}", `node: {id: test, cluster: test, metadata: {WORKLOAD_NAME: gateway, NAMESPACE: egress, CLUSTER_ID: east,
			ISTIO_VERSION: 1.32.0, LABELS: {app: gw, version: v7, service.istio.io/canonical-name: way-out, service.istio.io/canonical-revision: r7}}}`,
		"{endpoint: ", `{metadata: {filter_metadata: {istio: {workload: "reviews-v1;shop;reviews;v1;west"}}}, endpoint: `,
		"{name: inbound,", "{name: inbound, traffic_direction: INBOUND,",
	).Replace(b.String()))
}

// istioStatsPage is /stats/prometheus as Prometheus reads it.
type istioStatsPage map[string]*dto.MetricFamily

func istioStatsScrape(p *proxy) istioStatsPage {
	p.t.Helper()
	parser := expfmt.NewTextParser(model.LegacyValidation)
	return must(parser.TextToMetricFamilies(strings.NewReader(p.admin("/stats/prometheus").body)))(p.t)
}

func istioStatsLabels(m *dto.Metric) map[string]string {
	labels := make(map[string]string)
	for _, pair := range m.GetLabel() {
		labels[pair.GetName()] = pair.GetValue()
	}
	return labels
}

// find takes labels as name=value. An empty value stands for none.
func (page istioStatsPage) find(family string, labels ...string) []*dto.Metric {
	return slices.DeleteFunc(slices.Clone(page[family].GetMetric()), func(m *dto.Metric) bool {
		return slices.ContainsFunc(labels, func(pair string) bool {
			name, value, _ := strings.Cut(pair, "=")
			return istioStatsLabels(m)[name] != value
		})
	})
}

// istioStatsAwait returns the one series with these labels, once it has the value, or as many observations.
func istioStatsAwait(p *proxy, want int, family string, labels ...string) (found *dto.Metric) {
	p.t.Helper()
	var page istioStatsPage
	defer func() {
		if found == nil {
			for _, m := range page[family].GetMetric() {
				p.t.Logf("there is %v %v", m.GetCounter(), strings.ReplaceAll(fmt.Sprint(istioStatsLabels(m)), "destination", "d"))
			}
		}
	}()
	eventually(p.t, fmt.Sprintf("%s%q is %d", family, labels, want), func() bool {
		page = istioStatsScrape(p)
		if all := page.find(family, labels...); len(all) == 1 {
			if m := all[0]; int(m.GetCounter().GetValue()+m.GetGauge().GetValue())+int(m.GetHistogram().GetSampleCount()) == want {
				found = m
			}
		}
		return found != nil
	})
	return found
}

// istioStatsWantExactly takes every label, as name=value with spaces between them.
func istioStatsWantExactly(t *testing.T, m *dto.Metric, pairs ...string) {
	t.Helper()
	want := make(map[string]string)
	for _, pair := range strings.Fields(strings.Join(pairs, " ")) {
		name, value, _ := strings.Cut(pair, "=")
		want[name] = value
	}
	if got := istioStatsLabels(m); !maps.Equal(got, want) {
		maps.DeleteFunc(got, func(name, value string) bool {
			if want[name] != value {
				return false
			}
			delete(want, name)
			return true
		})
		t.Errorf("the labels have %v in place of %v", got, want)
	}
}

const (
	istioStatsFromGateway = `reporter=source source_workload=gateway source_workload_namespace=egress source_app=gw source_version=v7
		source_canonical_service=way-out source_canonical_revision=r7 source_cluster=east`
	istioStatsToReviews = `destination_workload=reviews-v1 destination_workload_namespace=shop destination_app=unknown destination_version=unknown
		destination_canonical_service=reviews destination_canonical_revision=v1 destination_cluster=west
		destination_service=reviews.shop.svc.cluster.local destination_service_name=reviews destination_service_namespace=shop`
	istioStatsAnonymous = "source_principal=unknown destination_principal=unknown"
)

func TestIstioStatsOfAGateway(t *testing.T) {
	t.Parallel()
	ca, arrived := newCA(t, "mesh"), make(chan struct{})
	u := startTLSUpstream(t, serverTLS(issue(t, ca, "reviews", istioStatsServerID), ca), func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/hang" {
			close(arrived)
			<-r.Context().Done()
			return
		}
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = io.WriteString(w, strings.Repeat("r", 20000))
	})
	up, bare := u.cluster(h1), startUpstream(t, nil).address()
	up.fields = istioStatsService
	up.tls = "common_tls_context: " + mapping(inlineCertificate(issue(t, ca, "gateway", istioStatsGatewayID)),
		"validation_context: {trusted_ca: "+inline(ca.PEM())+"}")
	deny := extension("rbac", "filters.http.rbac.v3.RBAC",
		"rules: {action: DENY, policies: {p: {permissions: [{url_path: {path: {exact: /denied}}}], principals: [{any: true}]}}}")
	routes := []string{
		"{match: {prefix: /bare}, route: {cluster: bare}}", "{match: {prefix: /down}, route: {cluster: down}}",
		"{name: block_all, match: {prefix: /blocked}, direct_response: {status: 502}}",
		"{name: allow_any, match: {prefix: /any}, route: {cluster: bare}}",
		routeWith("/quiet", "istio.stats", filterOff), otherRoutes,
	}
	p := istioStatsProxy(t, bootstrap{
		listeners: []listener{
			{filters: []string{deny, istioStatsFilter("disable_host_header_fallback: true")}, routes: routes},
			{name: "fallback", routes: routes, filters: []string{`{name: istio.stats, typed_config: {"@type": type.googleapis.com/udpa.type.v1.TypedStruct,
				type_url: type.googleapis.com/stats.PluginConfig, value: {}}}`}},
		},
		clusters: []cluster{up, {name: "bare", endpoints: []string{bare}}, {name: "down", endpoints: []string{closedAddress(t)}}},
	})
	istioStatsWantExactly(t, istioStatsAwait(p, 1, "istio_build"), "component=proxy tag=1.32.0")

	c, fallback := p.client(h1), newClient(t, p.address("fallback"), h2, nil)
	wantEqual(t, "status", c.get("/quiet").status, 200)
	// Both listeners count in one series.
	for _, c := range []*client{c, fallback} {
		wantEqual(t, "status", c.do(c.request("POST", "/", strings.NewReader(strings.Repeat("q", 6000)))).status, 200)
	}
	for _, family := range []string{"istio_requests_total", "istio_request_duration_milliseconds", "istio_request_bytes", "istio_response_bytes"} {
		istioStatsWantExactly(t, istioStatsAwait(p, 2, family), istioStatsFromGateway, istioStatsToReviews,
			"source_principal="+istioStatsGatewayID, "destination_principal="+istioStatsServerID,
			"request_protocol=http response_code=200 response_flags=- connection_security_policy=unknown")
	}
	for family, body := range map[string]float64{"istio_request_bytes": 6000, "istio_response_bytes": 20000} {
		if each := istioStatsAwait(p, 2, family).GetHistogram().GetSampleSum() / 2; each <= body || each > body+500 {
			t.Errorf("%s has %v for a body of %v and its headers", family, each, body)
		}
	}
	if taken := istioStatsAwait(p, 2, "istio_request_duration_milliseconds").GetHistogram().GetSampleSum(); taken <= 0 || taken > 2*float64(patience.Milliseconds()) {
		t.Errorf("the requests took %v ms", taken)
	}

	counted := func(labels ...string) {
		t.Helper()
		istioStatsAwait(p, 1, "istio_requests_total", labels...)
	}
	c.get("/denied")
	counted("response_code=403", "destination_service_name=reviews", "destination_workload=unknown", "destination_canonical_revision=latest")
	c.get("/down")
	counted("response_code=503", "response_flags=UF")
	dialRaw(t, p.address("in")).send("GET / HTTP/1.1\r\nhost: a\r\ncontent-length: x\r\n\r\n").reply()
	counted("response_code=400", "response_flags=DPE")
	c.get("/blocked")
	counted("response_code=502", "destination_service_name=BlackHoleCluster")
	fallback.get("/any", "host", "out.example")
	counted("destination_service=out.example", "destination_service_name=PassthroughCluster")
	c.get("/bare", "host", "hidden.example")
	counted("response_code=200", "destination_service=unknown", "destination_service_name=unknown", "destination_service_namespace=shop")
	fallback.get("/bare", "host", "shown.example:81")
	counted("destination_service=shown.example:81", "destination_service_name=shown.example:81")

	gone := dialRaw(t, p.address("in")).send("GET /hang HTTP/1.1\r\nhost: a\r\n\r\n")
	receive(t, "the request", arrived)
	_ = gone.SetLinger(0)
	_ = gone.Close()
	counted("response_code=0", "response_flags=DC")
	istioStatsAwait(p, 2, "istio_requests_total", "response_code=200", "destination_service_name=reviews")
}

func TestIstioStatsOfServers(t *testing.T) {
	t.Parallel()
	ca, up := newCA(t, "mesh"), startUpstream(t, nil).cluster(h1)
	up.fields = istioStatsService
	exchange := `{name: exchange, typed_config: {"@type": type.googleapis.com/udpa.type.v1.TypedStruct,
		type_url: type.googleapis.com/io.istio.http.peer_metadata.Config, value: {downstream_discovery: [{istio_headers: {}}]}}}`
	principal := func(key, id string) string {
		return mapping("object_key: io.istio."+key, "factory_key: envoy.string", "format_string: {text_format_source: "+inline(id)+"}")
	}
	tunnel := extension("tunnel", "filters.http.set_filter_state.v3.Config",
		"on_request_headers: "+list(principal("peer_principal", istioStatsClientID), principal("local_principal", istioStatsGatewayID)))
	p := istioStatsProxy(t, bootstrap{clusters: []cluster{up}, listeners: []listener{
		{filters: []string{tunnel, exchange, istioStatsFilter("reporter: SERVER_GATEWAY")}},
		{name: "plain", filters: []string{exchange, istioStatsFilter("reporter: SERVER_GATEWAY",
			`metrics: [{dimensions: {pod: filter_state.downstream_peer.name}}]`)}},
		{name: "inbound", filters: []string{exchange, istioStatsFilter()}, tls: "require_client_certificate: true, common_tls_context: " +
			mapping(inlineCertificate(issue(t, ca, "gateway", istioStatsGatewayID)), "validation_context: {trusted_ca: "+inline(ca.PEM())+"}")},
	}})
	// The namespace that a client claims yields to its certificate's.
	claim := must(structpb.NewStruct(map[string]any{
		"WORKLOAD_NAME": "web-v2", "NAME": "web-v2-abc", "NAMESPACE": "claimed", "CLUSTER_ID": "north",
		"LABELS": map[string]any{"app": "web", "version": "v2", "service.istio.io/canonical-name": "site", "service.istio.io/canonical-revision": "r2"},
	}))(t)
	headers := []string{"x-envoy-peer-metadata-id", "web", "x-envoy-peer-metadata", base64.StdEncoding.EncodeToString(must(proto.Marshal(claim))(t))}
	const fromWeb = `source_workload=web-v2 source_workload_namespace=front source_app=web source_version=v2 source_canonical_service=site
		source_canonical_revision=r2 source_cluster=north source_principal=` + istioStatsClientID + `
		request_protocol=http response_code=200 response_flags=- connection_security_policy=mutual_tls`

	p.client(h1).get("/", headers...).want(t, 200, "ok")
	istioStatsWantExactly(t, istioStatsAwait(p, 1, "istio_requests_total"), "reporter=waypoint destination_principal=unknown", fromWeb, istioStatsToReviews)

	newClient(t, p.address("plain"), h1, nil).get("/", headers...).want(t, 200, "ok")
	istioStatsAwait(p, 1, "istio_requests_total",
		"connection_security_policy=none", "source_workload_namespace=claimed", "source_principal=unknown", "pod=web-v2-abc")

	secure := &tls.Config{RootCAs: ca.Pool(), ServerName: "gateway", Certificates: []tls.Certificate{issue(t, ca, "web", istioStatsClientID).TLS}}
	newClient(t, p.address("inbound"), h1, secure).get("/", headers...).want(t, 200, "ok")
	istioStatsWantExactly(t, istioStatsAwait(p, 1, "istio_requests_total", "reporter=destination"), "reporter=destination", fromWeb,
		`destination_workload=gateway destination_workload_namespace=egress destination_app=gw destination_version=v7
		destination_canonical_service=way-out destination_canonical_revision=r7 destination_cluster=east destination_service_namespace=egress
		destination_service=reviews.shop.svc.cluster.local destination_service_name=reviews destination_principal=`+istioStatsGatewayID)
}

func TestIstioStatsOfGRPCCalls(t *testing.T) {
	t.Parallel()
	server, states := grpc.NewServer(), health.NewServer()
	healthpb.RegisterHealthServer(server, states)
	up := startUpstream(t, server.ServeHTTP).cluster(h2)
	up.fields = istioStatsService
	p := istioStatsProxy(t, bootstrap{clusters: []cluster{up}, listeners: []listener{{
		filters: []string{istioStatsFilter()}, routes: []string{"{match: {prefix: /}, route: {cluster: up, timeout: 0s}}"},
	}}})
	conn := must(grpc.NewClient("passthrough:///"+p.address("in"), grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials())))(t)
	defer conn.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 3*patience)
	defer cancel()
	checker := healthpb.NewHealthClient(conn)

	watch := must(checker.Watch(ctx, &healthpb.HealthCheckRequest{}))(t)
	must(watch.Recv())(t)
	states.SetServingStatus("", healthpb.HealthCheckResponse_NOT_SERVING)
	must(watch.Recv())(t)
	istioStatsAwait(p, 1, "istio_request_messages_total")
	istioStatsWantExactly(t, istioStatsAwait(p, 2, "istio_response_messages_total"), istioStatsFromGateway, istioStatsToReviews, istioStatsAnonymous)
	wantEqual(t, "calls that have ended", len(istioStatsScrape(p).find("istio_requests_total")), 0)

	must(checker.Check(ctx, &healthpb.HealthCheckRequest{}))(t)
	if _, err := checker.Check(ctx, &healthpb.HealthCheckRequest{Service: "absent"}); err == nil {
		t.Error("the server knows a service that it was never told of")
	}
	istioStatsAwait(p, 1, "istio_requests_total", "request_protocol=grpc", "response_code=200", "grpc_response_status=0")
	istioStatsAwait(p, 1, "istio_requests_total", "request_protocol=grpc", "response_code=200", "grpc_response_status=5")
	istioStatsAwait(p, 3, "istio_request_messages_total")
	istioStatsAwait(p, 3, "istio_response_messages_total")
}

func TestIstioStatsOfConnections(t *testing.T) {
	t.Parallel()
	const request, response = "GET / HTTP/1.1\r\nhost: a\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
	up := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Date"], w.Header()["Content-Type"] = nil, nil
		_, _ = io.WriteString(w, "ok")
	}).cluster(h1)
	up.fields = istioStatsService
	tcp := func(name, to string, filters ...string) listener {
		relay := extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: tcp", "cluster: "+to)
		return listener{name: name, network: joinNonEmpty(append(filters, relay))}
	}
	p := istioStatsProxy(t, bootstrap{
		clusters: []cluster{up, {name: "down", endpoints: []string{closedAddress(t)}}},
		listeners: []listener{
			tcp("in", "up", istioStatsFilter("tcp_reporting_duration: 0.01s")),
			tcp("late", "up", istioStatsFilter("reporter: SERVER_GATEWAY", "tcp_reporting_duration: 0s",
				`definitions: [{name: last_sent, type: GAUGE, value: response.size}]`, `metrics: [{dimensions: {to: xds.cluster_name, response_code: "1"}}]`)),
			tcp("down", "down", istioStatsFilter()),
			tcp("inbound", "up", extension("rbac", "filters.network.rbac.v3.RBAC", "stat_prefix: rbac", "rules: {}"), istioStatsFilter()),
		},
	})
	late := dialRaw(t, p.address("late"))
	late.send(request).reply().want(t, 200, "ok")
	long := dialRaw(t, p.address("in"))
	for n := 1; n <= 2; n++ {
		long.send(request).reply().want(t, 200, "ok")
		istioStatsAwait(p, n*len(request), "istio_tcp_received_bytes_total")
		istioStatsAwait(p, n*len(response), "istio_tcp_sent_bytes_total")
	}
	istioStatsAwait(p, 0, "istio_tcp_connections_closed_total")
	_ = long.Close()
	istioStatsAwait(p, 1, "istio_tcp_connections_closed_total")
	istioStatsAwait(p, 2*len(response), "istio_tcp_sent_bytes_total")
	// There is one series, so the older connection has not been reported.
	istioStatsWantExactly(t, istioStatsAwait(p, 1, "istio_tcp_connections_opened_total"), istioStatsFromGateway, istioStatsToReviews,
		istioStatsAnonymous, "request_protocol=tcp response_flags=- connection_security_policy=unknown")

	_ = late.Close()
	istioStatsAwait(p, len(request), "istio_tcp_received_bytes_total", "reporter=waypoint", "to=up", "response_code=")
	istioStatsWantExactly(t, istioStatsAwait(p, len(response), "istio_last_sent"), "to=up response_code=1")
	dialRaw(t, p.address("down"))
	dialRaw(t, p.address("inbound")).send(request)
	for _, family := range []string{"istio_tcp_connections_opened_total", "istio_tcp_connections_closed_total"} {
		istioStatsAwait(p, 1, family, "response_flags=UF,URX")
		istioStatsAwait(p, 1, family, "reporter=destination")
	}
}

func TestIstioStatsOverrides(t *testing.T) {
	t.Parallel()
	p := istioStatsProxy(t, bootstrap{
		clusters: []cluster{startUpstream(t, nil).cluster(h1)},
		secrets:  []string{staticToken("key", inline(newSecret()))},
		listeners: []listener{{filters: []string{injector("{name: key}", "header: x-key"), istioStatsFilter(
			`definitions: [{name: items, value: "request.headers['x-items']"}, {name: last_code, type: GAUGE, value: response.code},
				{name: path_length, type: HISTOGRAM, value: size(request.url_path)}, {name: requests_total, value: "9"}, {name: broken, value: "1 +"}]`,
			`metrics: [{tags_to_remove: [source_app]}, {name: request_bytes, drop: true}, {name: nonesuch, drop: true},
				{name: response_bytes, tags_to_remove: [response_code]}, {name: items, dimensions: {method: request.method}},
				{name: requests_total, dimensions: {source_version: "'v' + string(response.code)", team: "request.headers['x-team']", bad: "((",
					key: "request.headers['x-key']", token: "request.headers['authorization']", path: request.path, node: xds.node.id}}]`)}}},
	})
	p.waitLog("definitions[3].name", "already a metric")
	p.waitLog("definitions[4].value", "this metric is left out", "not a CEL expression")
	p.waitLog("metrics[2].name", `no metric`, "nonesuch")
	p.waitLog("metrics[5].dimensions", "bad", "not a CEL expression")

	c := p.client(h1)
	const awkward = `a",b="c\n} 1 # é`
	c.get("/one?access_token="+newSecret(), "x-items", "7", "x-team", awkward+"\xff", "authorization", newSecret()).want(t, 200, "ok")
	c.get("/three", "x-items", "many").want(t, 200, "ok")
	c.get("/long", "x-items", "4", "x-team", strings.Repeat("t", 5000)).want(t, 200, "ok")

	istioStatsAwait(p, 1, "istio_requests_total", "team="+awkward+"\ufffd", "source_version=v200", "source_app=", "bad=unknown", "node=test",
		"key=[redacted]", "token=[redacted]", "path=/one?access_token=[redacted]", "response_code=200")
	istioStatsAwait(p, 1, "istio_requests_total", "team=unknown", "path=/three")
	istioStatsAwait(p, 1, "istio_requests_total", "team="+strings.Repeat("t", 320))
	istioStatsAwait(p, 3, "istio_request_duration_milliseconds", "source_version=v7", "source_app=", "team=", "response_code=200")
	istioStatsAwait(p, 3, "istio_response_bytes", "response_code=", "response_flags=-")
	istioStatsWantExactly(t, istioStatsAwait(p, 11, "istio_items"), "method=GET")
	istioStatsWantExactly(t, istioStatsAwait(p, 200, "istio_last_code"))
	wantEqual(t, "the paths' lengths", istioStatsAwait(p, 3, "istio_path_length").GetHistogram().GetSampleSum(), 15)
	page := istioStatsScrape(p)
	wantEqual(t, "series that were left out", len(page.find("istio_request_bytes"))+len(page.find("istio_broken")), 0)
}

func TestIstioStatsAreBoundedAndExpire(t *testing.T) {
	t.Parallel()
	only := func(name string) string {
		return fmt.Sprintf(`definitions: [{name: %s, value: "1"}], metrics: [{name: requests_total, drop: true},
			{name: request_duration_milliseconds, drop: true}, {name: request_bytes, drop: true}, {name: response_bytes, drop: true}]`, name)
	}
	p := istioStatsProxy(t, bootstrap{
		clusters: []cluster{startUpstream(t, nil).cluster(h1)},
		listeners: []listener{
			{filters: []string{istioStatsFilter("rotation_interval: 3600s")}},
			{name: "evicted", filters: []string{istioStatsFilter(only("evicted"))}},
			{name: "rotated", filters: []string{istioStatsFilter(only("rotated"), "rotation_interval: 0.1s", "graceful_deletion_interval: 1s")}},
			{name: "graced", filters: []string{istioStatsFilter(only("graced"), "rotation_interval: 0.1s")}},
		},
		fields: "stats_eviction_interval: 1s, stats_flush_interval: 1s, layered_runtime: {layers: [{name: base, static_layer: {sendling.istio_stats.max_label_sets: 4}}]}",
	})
	for _, name := range []string{"graced", "evicted", "rotated"} {
		eventually(t, name+" has counted", func() bool {
			newClient(t, p.address(name), h1, nil).get("/").want(t, 200, "ok")
			return len(istioStatsScrape(p).find("istio_"+name)) == 1
		})
	}
	eventually(t, "the idle series have gone", func() bool {
		page := istioStatsScrape(p)
		return len(page.find("istio_evicted"))+len(page.find("istio_rotated")) == 0
	})
	wantEqual(t, "series with five minutes of grace", len(istioStatsScrape(p).find("istio_graced")), 1)

	c := p.client(h1)
	for i := range 10 {
		c.get("/", "host", fmt.Sprint("host", i)).want(t, 200, "ok")
	}
	c.get("/", "host", "host0").want(t, 200, "ok")
	istioStatsAwait(p, 2, "istio_requests_total", "destination_service=host0")
	istioStatsAwait(p, 7, "istio_requests_total", "destination_service=overflow", "reporter=source", "response_code=200")
	istioStatsAwait(p, 7, "envoy_istio_stats_series_overflow")
	wantEqual(t, "series", len(istioStatsScrape(p).find("istio_requests_total")), 4)
}

func TestIstioStatsUnderTheAgentsStatsConfig(t *testing.T) {
	t.Parallel()
	data, err := os.ReadFile("../../shared/istio/captures/gateway/agent-bootstrap.json")
	if err != nil && os.Getenv("CI") == "" {
		t.Skipf("Istio's captures are absent: %v", err)
	}
	var agent struct {
		Stats map[string]json.RawMessage `json:"stats_config"`
	}
	if err := json.Unmarshal(must(data, err)(t), &agent); err != nil {
		t.Fatal(err)
	}
	// The agent adds this for the annotation sidecar.istio.io/statsHistogramBuckets.
	agent.Stats["histogram_bucket_settings"] = json.RawMessage(`[{"match": {"prefix": "istiocustom"}, "buckets": [1, 1000000]}]`)
	p := istioStatsProxy(t, bootstrap{
		clusters: []cluster{startUpstream(t, nil).cluster(h1)}, listeners: []listener{{filters: []string{istioStatsFilter()}}},
		fields: "stats_config: " + string(must(json.Marshal(agent.Stats))(t)),
	})
	// The agent's tags would be found in this name.
	const host = "cache.a.component.b.rbac.allowed"
	p.client(h1).get("/", "host", host).want(t, 200, "ok")
	istioStatsWantExactly(t, istioStatsAwait(p, 1, "istio_build"), "component=proxy tag=1.32.0")
	istioStatsWantExactly(t, istioStatsAwait(p, 1, "istio_requests_total"), istioStatsFromGateway, istioStatsToReviews, istioStatsAnonymous,
		"destination_service="+host, "destination_service_name="+host,
		"request_protocol=http response_code=200 response_flags=- connection_security_policy=unknown")
	var buckets []string
	for _, bucket := range istioStatsAwait(p, 1, "istio_response_bytes").GetHistogram().GetBucket() {
		buckets = append(buckets, fmt.Sprint(bucket.GetUpperBound(), ":", bucket.GetCumulativeCount()))
	}
	wantEqual(t, "buckets", strings.Join(buckets, " "), "1:0 1e+06:1 +Inf:1")
	wantEqual(t, "series that the agent hides", len(istioStatsScrape(p).find("envoy_http_downstream_rq_total")), 0)
}
