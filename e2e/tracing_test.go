package e2e

import (
	"cmp"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/openzipkin/zipkin-go/model"
	"github.com/openzipkin/zipkin-go/proto/zipkin_proto3"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
)

const (
	tracingID     = "0af7651916cd43dd8448eb211c80319c"
	tracingCaller = "b7ad6b7169203331"
	tracingAtOnce = `layered_runtime: {layers: [{name: base, static_layer: {
		tracing.opentelemetry.flush_interval_ms: 10, tracing.zipkin.flush_interval_ms: 10}}, {name: admin, admin_layer: {}}]}`
	tracingOverGRPC = "grpc_service: {envoy_grpc: {cluster_name: collector}}"
)

// tracedSpan is what either kind of collector was sent.
type tracedSpan struct {
	trace, id, parent, name, kind, scope string
	shared, failed                       bool
	tags, resource                       map[string]string
	events                               []string
}

// tracingCollector takes OTLP from grpc-go's server, and OTLP and Zipkin from net/http's.
type tracingCollector struct {
	t        *testing.T
	web      *upstream
	clusters []cluster

	mu    sync.Mutex
	spans []tracedSpan
}

func startTracingCollector(t *testing.T) *tracingCollector {
	c := &tracingCollector{t: t}
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		var data tracepb.TracesData
		if err := stream.RecvMsg(&data); err != nil {
			return err
		}
		if method, _ := grpc.MethodFromServerStream(stream); method == "/opentelemetry.proto.collector.trace.v1.TraceService/Export" {
			c.addOTLP(&data)
		}
		return stream.SendMsg(&emptypb.Empty{})
	}))
	l := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	serveGRPC(server, l)
	t.Cleanup(server.Stop)
	c.web = startUpstream(t, c.serveHTTP)
	c.clusters = []cluster{{name: "collector", protocol: h2, endpoints: []string{l.Addr().String()}}, {name: "web", endpoints: []string{c.web.address()}}}
	return c
}

func (c *tracingCollector) serveHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return
	}
	var spans []*model.SpanModel
	switch {
	case r.URL.Path == "/v1/traces":
		var data tracepb.TracesData
		err = proto.Unmarshal(body, &data)
		c.addOTLP(&data)
	case r.Header.Get("Content-Type") == "application/json":
		err = json.Unmarshal(body, &spans)
	default:
		spans, err = zipkin_proto3.ParseSpans(body, false)
	}
	if err != nil {
		c.t.Errorf("the collector cannot read what it was sent: %v", err)
	}
	for _, span := range spans {
		got := tracedSpan{
			trace: span.TraceID.String(), id: span.ID.String(), name: span.Name, kind: string(span.Kind), shared: span.Shared, tags: span.Tags,
			resource: map[string]string{"service.name": cmp.Or(span.LocalEndpoint, &model.Endpoint{}).ServiceName},
		}
		if span.ParentID != nil {
			got.parent = span.ParentID.String()
		}
		c.add(got)
	}
	w.WriteHeader(http.StatusAccepted)
}

func (c *tracingCollector) addOTLP(data *tracepb.TracesData) {
	asMap := func(attributes []*commonpb.KeyValue) map[string]string {
		texts := make(map[string]string)
		for _, attribute := range attributes {
			texts[attribute.GetKey()] = attribute.GetValue().GetStringValue()
		}
		return texts
	}
	for _, resource := range data.GetResourceSpans() {
		for _, scope := range resource.GetScopeSpans() {
			for _, span := range scope.GetSpans() {
				got := tracedSpan{
					trace: hex.EncodeToString(span.GetTraceId()), id: hex.EncodeToString(span.GetSpanId()), parent: hex.EncodeToString(span.GetParentSpanId()),
					name: span.GetName(), kind: strings.TrimPrefix(span.GetKind().String(), "SPAN_KIND_"), scope: scope.GetScope().GetName(),
					failed: span.GetStatus().GetCode() == tracepb.Status_STATUS_CODE_ERROR,
					tags:   asMap(span.GetAttributes()), resource: asMap(resource.GetResource().GetAttributes()),
				}
				for _, event := range span.GetEvents() {
					got.events = append(got.events, event.GetName())
				}
				c.add(got)
			}
		}
	}
}

func (c *tracingCollector) add(span tracedSpan) {
	wantNoSecret(c.t, "a span", fmt.Sprint(span))
	c.mu.Lock()
	defer c.mu.Unlock()
	c.spans = append(c.spans, span)
}

func (c *tracingCollector) matching(wanted func(tracedSpan) bool) []tracedSpan {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(c.spans), func(s tracedSpan) bool { return !wanted(s) })
}

func (c *tracingCollector) wait(what string, n int, wanted func(tracedSpan) bool) (found []tracedSpan) {
	c.t.Helper()
	eventually(c.t, "the collector has "+what, func() bool {
		found = c.matching(wanted)
		return len(found) >= n
	})
	return found
}

func tracingOfPath(path string) func(tracedSpan) bool {
	return func(s tracedSpan) bool { return strings.HasSuffix(s.tags["http.url"], path) }
}

func (c *tracingCollector) request(path string) tracedSpan {
	c.t.Helper()
	return c.wait("the span of "+path, 1, tracingOfPath(path))[0]
}

func (c *tracingCollector) children(parent tracedSpan, n int) []tracedSpan {
	c.t.Helper()
	return c.wait("the attempts' spans", n, func(s tracedSpan) bool { return s.trace == parent.trace && s.parent == parent.id })
}

func (s tracedSpan) wantTags(t *testing.T, pairs ...string) {
	t.Helper()
	for pair := range slices.Chunk(pairs, 2) {
		wantEqual(t, "tag "+pair[0]+" of "+s.name, s.tags[pair[0]], pair[1])
	}
}

func tracingProvider(kind string, fields ...string) string {
	return mapping("name: tracer", "typed_config: "+mapping(`"@type": type.googleapis.com/envoy.config.trace.v3.`+kind+"Config", joinNonEmpty(fields)))
}

func tracingListener(name string, fields ...string) listener {
	return listener{name: name, manager: "tracing: " + mapping(fields...)}
}

func TestTracingWithOpenTelemetry(t *testing.T) {
	t.Parallel()
	collector, token := startTracingCollector(t), newSecret()
	u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Envoy-Decorator-Operation", r.Header.Get("X-Rename"))
		switch r.URL.Path {
		case "/retried":
			w.WriteHeader(http.StatusServiceUnavailable)
		case "/pkg.Service/Call":
			w.Header().Set(http.TrailerPrefix+"Grpc-Status", "13")
			w.Header().Set(http.TrailerPrefix+"Grpc-Message", r.Header.Get("Authorization"))
		}
		_, _ = io.WriteString(w, "ok")
	})
	routes := []string{
		"{match: {prefix: /retried}, route: {cluster: up, retry_policy: {retry_on: 5xx, num_retries: 1}}}",
		"{match: {prefix: /down}, route: {cluster: down}}",
		"{match: {prefix: /decorated}, route: {cluster: up}, decorator: {operation: checkout}}",
		"{match: {prefix: /quiet}, route: {cluster: up}, decorator: {operation: quiet, propagate: false}}",
		`{match: {prefix: /named}, route: {cluster: up}, decorator: {operation: unused}, tracing: {operation: "%REQ(:method)% by route",
			upstream_operation: "to %UPSTREAM_CLUSTER%", custom_tags: [{tag: team, literal: {value: route}}]}}`,
		"{match: {prefix: /}, route: {cluster: up}, metadata: {filter_metadata: {own: {tier: gold}}}}",
	}
	full := tracingListener("in", "spawn_upstream_span: true, verbose: true, max_path_tag_length: 40",
		`custom_tags: [{tag: team, literal: {value: manager}}, {tag: user, request_header: {name: x-user, default_value: nobody}},
			{tag: token, request_header: {name: authorization}}, {tag: summary, value: "%REQ(:method)% %REQ(authorization)%"},
			{tag: tier, metadata: {kind: {route: {}}, metadata_key: {key: own, path: [{key: tier}]}, default_value: none}}]`,
		"provider: "+tracingProvider("OpenTelemetry", tracingOverGRPC, "service_name: front", "resource_detectors: "+
			list(extension("static", "tracers.opentelemetry.resource_detectors.v3.StaticConfigResourceDetectorConfig", "attributes: {stage: test}"))))
	full.routes, full.filters = routes, []string{healthFilter("/health", "pass_through_mode: true"), injector("{name: token}")}
	full.manager += ", " + managerLog("%REQ(:path)% in trace %TRACE_ID%")
	outbound := tracingListener("outbound")
	outbound.routes = routes
	config := bootstrap{
		listeners: []listener{full, outbound, tracingListener("child"),
			tracingListener("sealed", `no_context_propagation: true, spawn_upstream_span: true, operation: "%REQ(:method)%", upstream_operation: onward`)},
		clusters: append(collector.clusters, u.cluster(h2), cluster{name: "down", endpoints: []string{closedAddress(t)}}),
		secrets:  []string{staticToken("token", inline(token))},
		fields: tracingAtOnce + ", tracing: {http: " + tracingProvider("OpenTelemetry",
			"http_service: {http_uri: {uri: 'http://otlp.test/v1/traces', cluster: web, timeout: 5s}}",
			"set_telemetry_sdk_resource_attributes: false, set_service_name_resource_attribute: false, set_instrumentation_scope: false") + "}",
	}.String()
	config = strings.Replace(config, "{name: outbound,", "{name: outbound, traffic_direction: OUTBOUND,", 1)
	before, after, _ := strings.Cut(config, "{name: child,")
	p := startProxy(t, before+"{name: child,"+strings.Replace(after, "v3.Router", "v3.Router, start_child_span: true", 1))
	c := p.client(h1)
	sent := func(name string) string { return u.last(t).Header.Get(name) }

	c.get("/health", "Host", "a").want(t, 200, "ok")
	wantEqual(t, "a health check is passed on as unsampled", strings.HasSuffix(sent("Traceparent"), "-00"), true)
	c.get("/unsampled", "Traceparent", "00-"+tracingID+"-"+tracingCaller+"-00")
	wantEqual(t, "the caller's decision is passed on", strings.HasSuffix(sent("Traceparent"), "-00"), true)

	c.get("/joined?access_token="+newSecret(), "Host", "a", "Traceparent", "00-"+tracingID+"-"+tracingCaller+"-01", "Tracestate", "v=1", "X-User", "alice")
	span := collector.request("/joined?access_token=[redacted]")
	child := collector.children(span, 1)[0]
	wantEqual(t, "the request's span", fmt.Sprint(span.trace, " ", span.parent, " ", span.name, " ", span.kind, " ", span.scope, " ", span.failed),
		tracingID+" "+tracingCaller+" ingress SERVER envoy false")
	wantEqual(t, "the attempt's span", child.name+" "+child.kind, "router up egress CLIENT")
	wantEqual(t, "the context passed on", sent("Traceparent")+" "+sent("Tracestate"), "00-"+tracingID+"-"+child.id+"-01 v=1")
	wantEqual(t, "the resource", span.resource["service.name"]+" "+span.resource["stage"]+" "+span.resource["telemetry.sdk.name"], "front test sendling")
	wantContains(t, "events", strings.Join(span.events, " "), "first_upstream_rx_byte_received", "last_downstream_tx_byte_sent")
	span.wantTags(t, "http.url", "http://a/joined?access_token=[redacted]", "http.method", "GET", "http.status_code", "200", "http.protocol", "HTTP/1.1",
		"upstream_cluster", "up", "response_size", "2", "response_flags", "-", "peer.address", "127.0.0.1", "node_id", "test",
		"guid:x-request-id", sent("X-Request-Id"), "team", "manager", "user", "alice", "token", "[redacted]",
		"summary", "GET [redacted]", "tier", "gold")
	child.wantTags(t, "upstream_address", u.address(), "http.protocol", "HTTP/2", "user", "alice")
	p.stdout.waitLine(t, "/joined", "in trace "+tracingID)
	wantEqual(t, "spans of the health check", len(collector.matching(tracingOfPath("/health"))), 0)
	wantEqual(t, "spans of the unsampled request", len(collector.matching(tracingOfPath("/unsampled"))), 0)
	wantEqual(t, "health checks counted", p.stat("http.in.tracing.health_check"), 1)

	c.get("/"+strings.Repeat("a", 38)+"z/cut", "Traceparent", "nonsense", "Tracestate", "v=1")
	wantEqual(t, "the parent after a malformed context", collector.request("az").parent+sent("Tracestate"), "")

	c.get("/retried").want(t, 503, "ok")
	span = collector.request("/retried")
	wantEqual(t, "failed", span.failed, true)
	collector.children(span, 2)[1].wantTags(t, "retry.count", "1", "error", "true")
	c.get("/down")
	collector.children(collector.request("/down"), 1)[0].wantTags(t, "error.reason", "remote connection failure", "http.status_code", "0")

	grpcClient := p.client(h2)
	grpcClient.do(grpcClient.request("POST", "/pkg.Service/Call", nil, "Content-Type", "application/grpc", "Te", "trailers"))
	span = collector.request("/pkg.Service/Call")
	span.wantTags(t, "grpc.path", "/pkg.Service/Call", "grpc.status_code", "13", "error", "true")
	collector.children(span, 1)[0].wantTags(t, "grpc.status_code", "13")

	c.get("/named")
	span = collector.request("/named")
	wantEqual(t, "names by route", span.name+", "+collector.children(span, 1)[0].name, "GET by route, to up")
	span.wantTags(t, "team", "route", "user", "nobody", "tier", "none")

	const operation = "X-Envoy-Decorator-Operation"
	out := newClient(t, p.address("outbound"), h1, nil)
	for _, tt := range []struct {
		client                           *client
		path, header                     string
		name, toldUpstream, toldToClient string
	}{
		{c, "/decorated/1", "X-None", "checkout", "", "checkout"},
		{c, "/decorated/2", operation, "theirs", "", ""},
		{c, "/quiet", "X-None", "quiet", "", ""},
		{out, "/decorated/3", "X-None", "checkout", "checkout", ""},
		{out, "/decorated/4", "X-Rename", "theirs", "checkout", ""},
		{out, "/plain", "X-None", "egress a", "", ""},
	} {
		got := tt.client.get(tt.path, "Host", "a", tt.header, "theirs")
		wantEqual(t, tt.path, [3]string{collector.request(tt.path).name, sent(operation), got.header.Get(operation)}, [3]string{tt.name, tt.toldUpstream, tt.toldToClient})
	}
	span = collector.request("/plain")
	wantEqual(t, "the bootstrap's tracer", fmt.Sprint(span.kind, len(span.resource), span.scope, " ", collector.web.last(t).Host), "CLIENT0 otlp.test")
	wantEqual(t, "the context without an attempt's span", sent("Traceparent"), "00-"+span.trace+"-"+span.id+"-01")

	newClient(t, p.address("child"), h1, nil).get("/child")
	wantContains(t, "the context with start_child_span", sent("Traceparent"), collector.children(collector.request("/child"), 1)[0].id)
	newClient(t, p.address("sealed"), h1, nil).get("/sealed")
	span = collector.request("/sealed")
	wantEqual(t, "without propagation", span.name+" "+collector.children(span, 1)[0].name+sent("Traceparent"), "GET onward")
}

func TestTracingSampling(t *testing.T) {
	t.Parallel()
	collector, u := startTracingCollector(t), startUpstream(t, nil)
	sampler := func(kind, fields string) string {
		return extension("sampler", "tracers.opentelemetry.samplers.v3."+kind+"SamplerConfig", fields)
	}
	sampling := func(name, sampler string) listener {
		return tracingListener(name, "random_sampling: {value: 0}", "provider: "+tracingProvider("OpenTelemetry", tracingOverGRPC, "sampler: "+sampler))
	}
	with := func(l listener, manager string) listener {
		l.manager += ", " + manager
		return l
	}
	const half = "random_sampling: {value: 50}"
	byID := func(fields string) string {
		return "request_id_extension: {typed_config: " + typed("request_id.uuid.v3.UuidRequestIdConfig", fields) + "}"
	}
	shares := with(tracingListener("in", half, "overall_sampling: {value: 75}"),
		"internal_address_config: {cidr_ranges: [{address_prefix: 192.0.2.0, prefix_len: 24}]}")
	shares.routes = []string{
		"{match: {prefix: /never}, route: {cluster: up}, tracing: {random_sampling: {numerator: 0}, client_sampling: {numerator: 0}}}",
		"{match: {prefix: /capped}, route: {cluster: up}, tracing: {overall_sampling: {numerator: 0}}}",
		"{match: {prefix: /}, route: {cluster: up}}",
	}
	never := sampler("TraceIdRatioBased", "sampling_percentage: {numerator: 0}")
	p := startProxy(t, bootstrap{
		listeners: []listener{
			shares, tracingListener("deaf", half, "client_sampling: {value: 0}"),
			with(tracingListener("edge", half), "use_remote_address: true, preserve_external_request_id: true"),
			with(tracingListener("unpacked", half), byID("pack_trace_reason: false")),
			with(tracingListener("every", half), byID("use_request_id_for_trace_sampling: false")),
			sampling("always", sampler("AlwaysOn", "")), sampling("none", never),
			sampling("all", sampler("TraceIdRatioBased", "sampling_percentage: {numerator: 100}")),
			sampling("parent", sampler("ParentBased", "wrapped_sampler: "+never)),
			sampling("cel", sampler("CEL", `expression: {cel_expr_string: "request.path == '/yes'"}`)),
		},
		clusters: append(collector.clusters, u.cluster(h1)),
		fields:   tracingAtOnce + ", tracing: {http: " + tracingProvider("OpenTelemetry", tracingOverGRPC) + "}",
	}.String())

	// An ID's lot is its first eight digits, modulo 10,000.
	id := func(lot int, reason string) string {
		return fmt.Sprintf("%08x-0000-%s000-8000-000000000000", lot, reason)
	}
	check := func(listener, path string, lot int, reason string, sampled bool, passedOn string, headers ...string) {
		t.Helper()
		newClient(t, p.address(listener), h1, nil).get(path, append(headers, "X-Request-Id", id(lot, reason))...).want(t, 200, "ok")
		what, got := fmt.Sprint(listener, path, " with lot ", lot, headers), u.last(t).Header
		wantEqual(t, what+": sampled", strings.HasSuffix(got.Get("Traceparent"), "-01"), sampled)
		wantEqual(t, what+": ID", got.Get("X-Request-Id"), id(lot, passedOn))
	}
	const clientID, force, parent = "X-Client-Trace-Id", "X-Envoy-Force-Trace", "00-" + tracingID + "-" + tracingCaller + "-01"
	check("in", "/", 4999, "4", true, "9")
	check("in", "/", 5000, "4", false, "4")
	check("in", "/", 5000, "9", true, "9")
	check("in", "/", 5000, "4", true, "b", clientID, "mine")
	check("in", "/", 7500, "4", false, "4", clientID, "mine")
	check("in", "/", 5000, "4", false, "4", force, "true")
	check("in", "/", 5000, "4", true, "a", force, "true", "X-Forwarded-For", "192.0.2.1")
	check("in", "/never", 0, "4", false, "4", clientID, "mine")
	check("in", "/capped", 0, "9", false, "4")
	for name, want := range map[string]int{"random_sampling": 2, "client_enabled": 1, "service_forced": 1, "not_traceable": 5} {
		p.waitStat("http.in.tracing."+name, want)
	}
	check("deaf", "/", 5000, "4", false, "4", clientID, "mine")
	check("edge", "/", 5000, "a", false, "4")
	check("unpacked", "/", 0, "4", true, "4")
	check("unpacked", "/", 5000, "9", false, "9")
	check("every", "/", 5000, "4", true, "4")
	check("always", "/", 0, "4", true, "4")
	check("all", "/", 0, "4", true, "4")
	check("none", "/", 0, "4", false, "4", "Traceparent", parent)
	check("parent", "/", 0, "4", true, "4", "Traceparent", parent)
	check("parent", "/", 0, "9", false, "9")
	check("cel", "/yes", 0, "4", true, "4")
	check("cel", "/no", 0, "4", false, "4")
	collector.request("/yes")

	set := func(key string) {
		_ = must(http.Post(p.adminURL+"/runtime_modify?tracing."+key, "", nil))(t).Body.Close()
	}
	set("client_enabled=0")
	check("in", "/", 5000, "4", false, "4", clientID, "mine")
	set("random_sampling=100")
	check("in", "/", 5000, "4", true, "9")
	set("global_enabled=0")
	check("in", "/", 5000, "4", false, "4")
}

func TestTracingWithZipkin(t *testing.T) {
	t.Parallel()
	collector, u := startTracingCollector(t), startUpstream(t, nil)
	zipkin := func(name, tracing string, fields ...string) listener {
		return tracingListener(name, tracing, "provider: "+tracingProvider("Zipkin", fields...))
	}
	const legacy = "collector_cluster: web, collector_endpoint: /api/v2/spans, collector_endpoint_version: HTTP_JSON"
	config := bootstrap{
		listeners: []listener{
			zipkin("in", "", legacy, "collector_hostname: zipkin.test"),
			zipkin("split", "", legacy, "split_spans_for_request: true"),
			zipkin("wide", "spawn_upstream_span: true",
				"collector_service: {http_uri: {uri: /spans, cluster: web, timeout: 5s}, request_headers_to_add: "+
					"[{header: {key: x-tenant, value: one}}, {header: {key: authorization, value: "+newSecret()+"}}]}",
				"collector_endpoint_version: HTTP_PROTO, trace_id_128bit: true, timestamp_trace_ids: true, shared_span_context: false",
				"trace_context_option: USE_B3_WITH_W3C_PROPAGATION"),
		},
		clusters: append(collector.clusters, u.cluster(h1)), fields: tracingAtOnce,
	}.String()
	p := startProxy(t, strings.Replace(config, "{name: split,", "{name: split, traffic_direction: OUTBOUND,", 1))
	sent := func() string {
		h := u.last(t).Header
		return strings.Join([]string{h.Get("X-B3-Traceid"), h.Get("X-B3-Spanid"), h.Get("X-B3-Sampled"), h.Get("X-B3-Parentspanid")}, "-")
	}
	c := p.client(h1)

	c.get("/denied", "B3", "0")
	wantContains(t, "a decision without IDs", sent(), "-0-")
	c.get("/root", "Host", "shop")
	span := collector.request("/root")
	wantEqual(t, "a new trace", fmt.Sprint(len(span.trace), span.name, span.kind, span.shared, span.resource["service.name"]), "16shopSERVERfalsetest")
	wantEqual(t, "its context", sent()+u.last(t).Header.Get("Traceparent"), span.trace+"-"+span.id+"-1-")
	wantEqual(t, "the collector's URL", collector.web.last(t).Host+collector.web.last(t).RequestURI, "zipkin.test/api/v2/spans")
	wantEqual(t, "spans of the unsampled request", len(collector.matching(tracingOfPath("/denied"))), 0)

	const grandparent = "00000000000000aa"
	c.get("/shared", "X-B3-Traceid", tracingID, "X-B3-Spanid", tracingCaller, "X-B3-Parentspanid", grandparent)
	span = collector.request("/shared")
	wantEqual(t, "a shared span", fmt.Sprint(span.trace, span.id, span.parent, span.shared), tracingID+tracingCaller+grandparent+"true")
	wantEqual(t, "its context", sent(), tracingID+"-"+tracingCaller+"-1-"+grandparent)
	c.get("/malformed", "B3", tracingID+"0").want(t, 200, "ok")
	wantEqual(t, "the parent after a malformed context", collector.request("/malformed").parent, "")
	newClient(t, p.address("split"), h1, nil).get("/split")
	wantEqual(t, "an outbound span that is split", collector.request("/split").kind, "SERVER")

	wide := newClient(t, p.address("wide"), h1, nil)
	for path, context := range map[string][]string{
		"/single": {"B3", tracingID + "-" + tracingCaller + "-1"},
		"/w3c":    {"Traceparent", "00-" + tracingID + "-" + tracingCaller + "-01"},
	} {
		wide.get(path, context...)
		span = collector.request(path)
		child := collector.children(span, 1)[0]
		wantEqual(t, path, fmt.Sprint(span.trace, span.parent, span.shared, child.kind), tracingID+tracingCaller+"falseCLIENT")
		wantEqual(t, path+": B3", sent(), tracingID+"-"+child.id+"-1-"+span.id)
		wantEqual(t, path+": W3C", u.last(t).Header.Get("Traceparent"), "00-"+tracingID+"-"+child.id+"-01")
		wantEqual(t, path+": the single header is rewritten", u.last(t).Header.Get("B3") == sent(), path == "/single")
	}
	earliest := fmt.Sprintf("%08x", time.Now().Unix())
	wide.get("/timed")
	if id := collector.request("/timed").trace; len(id) != 32 || id[:8] < earliest || id[:8] > fmt.Sprintf("%08x", time.Now().Unix()) {
		t.Errorf("trace ID %s is not 128 bits that start with the time, %s", id, earliest)
	}
	last := collector.web.last(t)
	wantEqual(t, "the collector's request", last.Host+last.RequestURI+" "+last.Header.Get("X-Tenant")+" "+last.Header.Get("Content-Type"), "web/spans one application/x-protobuf")
}

func TestTracingNeverWaitsForACollector(t *testing.T) {
	t.Parallel()
	u, release := startUpstream(t, nil), make(chan struct{})
	stuck := startUpstream(t, func(http.ResponseWriter, *http.Request) { <-release })
	defer close(release)
	p := startProxy(t, bootstrap{
		listeners: []listener{
			tracingListener("in", "provider: "+tracingProvider("OpenTelemetry",
				"max_cache_size: 2, http_service: {http_uri: {uri: 'http://a/', cluster: stuck, timeout: 3600s}}")),
			tracingListener("absent", "provider: "+tracingProvider("Zipkin", "collector_cluster: absent, collector_endpoint: /")),
			tracingListener("lightstep", "provider: "+tracingProvider("Lightstep", "collector_cluster: stuck, access_token: "+inline(newSecret()))),
			tracingListener("vendor", "provider: "+tracingProvider("Datadog", "collector_cluster: stuck, service_name: shop")),
		},
		clusters: []cluster{u.cluster(h1), {name: "stuck", endpoints: []string{stuck.address()}}, {name: "absent", endpoints: []string{closedAddress(t)}}},
		fields:   tracingAtOnce,
	}.String())
	c := p.client(h1)
	c.get("/").want(t, 200, "ok")
	eventually(t, "the collector holds the first span", func() bool { return len(stuck.seen()) == 1 })
	for range 10 {
		c.get("/").want(t, 200, "ok")
	}
	p.waitStat("tracing.opentelemetry.spans_dropped", 8)

	newClient(t, p.address("absent"), h1, nil).get("/").want(t, 200, "ok")
	p.waitStat("tracing.zipkin.spans_dropped", 1)
	p.waitLog("spans are dropped")

	newClient(t, p.address("vendor"), h1, nil).get("/", "X-Datadog-Trace-Id", "7").want(t, 200, "ok")
	wantEqual(t, "a vendor's header", u.last(t).Header.Get("X-Datadog-Trace-Id"), "7")
	p.waitLog("this tracer exports nothing, and its headers pass through")
}

func TestTracingSendsTheLastSpansOnExit(t *testing.T) {
	t.Parallel()
	collector := startTracingCollector(t)
	t.Run("until the proxy exits", func(t *testing.T) {
		p := startProxy(t, bootstrap{
			listeners: []listener{tracingListener("in", "provider: "+tracingProvider("OpenTelemetry", tracingOverGRPC))},
			clusters:  append(collector.clusters, startUpstream(t, nil).cluster(h1)),
			fields:    "layered_runtime: {layers: [{name: base, static_layer: {tracing.opentelemetry.flush_interval_ms: 3600000}}]}",
		}.String())
		p.client(h1).get("/last").want(t, 200, "ok")
		p.waitStat("http.in.tracing.random_sampling", 1)
	})
	collector.request("/last")
}

func TestTracingAndSinksThatCannotWorkOnlyWarn(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	in := tracingListener("in", "provider: "+tracingProvider("OpenTelemetry", tracingOverGRPC))
	in.routes = []string{`{match: {prefix: /}, route: {cluster: up}, tracing: {operation: "%NOPE%"}}`}
	p := startProxy(t, bootstrap{
		listeners: []listener{in,
			tracingListener("grpc", "provider: "+tracingProvider("Zipkin", "collector_cluster: up, collector_endpoint: /, collector_endpoint_version: GRPC")),
			tracingListener("vendor", `provider: {name: v, typed_config: {"@type": type.googleapis.com/example.vendor.Tracer}}`),
			tracingListener("fallback")},
		clusters: []cluster{u.cluster(h1)},
		fields: "tracing: {http: " + tracingProvider("Zipkin", "collector_cluster: lost, collector_endpoint: /") + "}, " +
			"stats_config: {stats_tags: [{tag_name: bad, regex: '('}]}, stats_flush_on_admin: true, stats_flush_interval: 1s, stats_sinks: " +
			list(statsSink("StatsdSink", "tcp_cluster_name: gone"), otelSink()),
	}.String())
	const parent = "00-" + tracingID + "-" + tracingCaller + "-01"
	for _, name := range []string{"in", "grpc", "vendor", "fallback"} {
		newClient(t, p.address(name), h1, nil).get("/", "Traceparent", parent).want(t, 200, "ok")
		wantEqual(t, name+": the context", u.last(t).Header.Get("Traceparent")+u.last(t).Header.Get("X-B3-Traceid"), parent)
	}
	for _, cause := range []string{`"collector"`, "GRPC is not supported", "example.vendor.Tracer", `"lost"`, `"gone"`, "set grpc_service or http_service"} {
		p.waitLog("nothing is exported", cause)
	}
	p.waitLog("stats_config is left out")
	p.waitLog("tracing and decorator are left out", "NOPE")

	output, code := validate(t, "envoy.yaml", bootstrap{
		clusters: []cluster{u.cluster(h1)}, fields: "tracing: {http: " + tracingProvider("Zipkin", "collector_cluster: up, collector_endpoint: /") + "}",
	}.String())
	wantEqual(t, "exit code with an unused tracer", code, 0)
	wantContains(t, "the warning", output, "nothing is exported", "no connection manager uses it")
}

func TestTracingDoesNotHinderExplain(t *testing.T) {
	t.Parallel()
	config := gateway(tracingListener("in", "provider: "+tracingProvider("Zipkin", "collector_cluster: up, collector_endpoint: /")),
		cluster{endpoints: []string{closedAddress(t)}})
	output, code := explained(t, writeFile(t, "envoy.yaml", config), "GET", "http://a/")
	wantEqual(t, "exit code", code, 0)
	wantContains(t, "the explanation", output, "allowed: GET http://a/")
}
