package e2e

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	metricspb "go.opentelemetry.io/proto/otlp/metrics/v1"
)

const otelViaGRPC = "grpc_service: {envoy_grpc: {cluster_name: otlp}}"

func otelViaHTTP(signal string) string {
	return `http_service: {http_uri: {uri: "http://collector.test/v1/` + signal + `", cluster: otlp_http, timeout: 60s},
		request_headers_to_add: [{header: {key: x-tenant, value: blue}}]}`
}

func otelLog(fields ...string) string {
	return extension("otel", "access_loggers.open_telemetry.v3.OpenTelemetryAccessLogConfig", fields...)
}

func otelSink(fields ...string) string {
	return extension("otel", "stat_sinks.open_telemetry.v3.SinkConfig", fields...)
}

func otelStaticResource(attributes string) string {
	return "resource_detectors: " + list(extension("static",
		"tracers.opentelemetry.resource_detectors.v3.StaticConfigResourceDetectorConfig", "attributes: "+attributes))
}

func TestOtelAccessLogs(t *testing.T) {
	t.Parallel()
	c, u := startOtelCollector(t), startUpstream(t, nil)
	logs := list(
		otelLog("common_config: {log_name: old, buffer_size_bytes: 0, buffer_flush_interval: 3600s, "+otelViaGRPC+"}",
			`body: {string_value: "%REQ(:PATH)% %RESPONSE_CODE% %REQ(authorization)%"}`,
			`attributes: {values: [{key: agent, value: {string_value: "%REQ(x-agent)%"}}, {key: none, value: {string_value: "%REQ(nope)%"}},
				{key: nested, value: {kvlist_value: {values: [{key: list, value: {array_value: {values: [{string_value: "%PROTOCOL%"}]}}}]}}}]}`,
			otelStaticResource("{team: detected, tier: detected}"), "resource_attributes: {values: [{key: team, value: {string_value: stated}}]}"),
		otelLog(otelViaHTTP("logs"), "disable_builtin_labels: true", "stat_prefix: web", "buffer_flush_interval: 0.01s", otelStaticResource("{via: http}"),
			`custom_tags: [{tag: who, request_header: {name: X-Agent}}, {tag: spare, request_header: {name: nope, default_value: d}},
				{tag: key, request_header: {name: authorization}}, {tag: absent, environment: {name: NOT_SET_ANYWHERE}}]`),
		otelLog(otelViaGRPC, "log_name: late", "buffer_flush_interval: 3600s", `body: {string_value: last}`))
	p := startProxy(t, bootstrap{
		listeners: []listener{{filters: []string{injector("{name: token}")}, manager: "access_log: " + logs}},
		clusters:  append(c.clusters(), u.cluster(h1)), secrets: []string{staticToken("token", inline(newSecret()))},
	}.String())
	before := time.Now()
	p.client(h1).get("/a?access_token="+newSecret(), "x-agent", "caf\xe9").want(t, 200, "ok")

	resource, record := c.waitRecord("log_name", "old")
	wantEqual(t, "the resource", fmt.Sprint(resource), "map[cluster_name:test log_name:old node_name:test team:stated tier:detected zone_name:]")
	wantEqual(t, "the body", record.GetBody().GetStringValue(), "/a?access_token=[redacted] 200 [redacted]")
	wantEqual(t, "the attributes", fmt.Sprint(otelTexts(record.GetAttributes())), "map[agent:caf! nested: none:-]")
	nested := record.GetAttributes()[2].GetValue().GetKvlistValue().GetValues()[0].GetValue().GetArrayValue().GetValues()[0]
	wantEqual(t, "a nested value", nested.GetStringValue(), "HTTP/1.1")
	wantEqual(t, "the record has the request's time", record.GetTimeUnixNano() >= uint64(before.UnixNano()), true)

	resource, record = c.waitRecord("via", "http")
	wantEqual(t, "the resource", fmt.Sprint(resource), "map[via:http]")
	wantEqual(t, "the tags", fmt.Sprint(otelTexts(record.GetAttributes())), "map[key:[redacted] spare:d who:caf!]")
	sent := c.web.last(t)
	wantEqual(t, "the request", fmt.Sprint(sent.Host, " ", sent.Header.Get("content-type"), " ", sent.Header.Get("x-tenant")),
		"collector.test application/x-protobuf blue")
	p.waitStat("access_logs.open_telemetry_access_log.web.logs_written", 1)
	p.waitStat("access_logs.open_telemetry_access_log.logs_written", 1)

	_ = p.cmd.Process.Signal(syscall.SIGTERM)
	receive(t, "the exit", p.exited)
	_, record = c.waitRecord("log_name", "late")
	wantEqual(t, "what waited at shutdown", record.GetBody().GetStringValue(), "last")
}

func TestOtelCollectorsThatFailCostOnlyEntries(t *testing.T) {
	t.Parallel()
	u, silent := startUpstream(t, nil), must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = silent.Close() })
	const stalled = "grpc_service: {envoy_grpc: {cluster_name: otlp}, timeout: 3600s}"
	p := startProxy(t, bootstrap{
		listeners: []listener{{manager: "access_log: " + list(
			otelLog(stalled, "stat_prefix: stalled", `body: {string_value: "`+strings.Repeat("%REQ(x-fill)%", 4)+`"}`),
			otelLog(otelViaHTTP("logs"), "stat_prefix: absent", "buffer_size_bytes: 0"))}},
		clusters: []cluster{
			u.cluster(h1), {name: "otlp", endpoints: []string{silent.Addr().String()}, protocol: h2}, {name: "otlp_http", endpoints: []string{closedAddress(t)}},
		},
		fields: "stats_flush_interval: 0.05s, stats_sinks: " + list(otelSink(stalled), otelSink(otelViaHTTP("metrics"))),
	}.String())
	const requests = 40
	c := p.client(h1)
	for range requests {
		c.get("/", "x-fill", strings.Repeat("x", 50_000)).want(t, 200, "ok")
	}
	p.waitStat("access_logs.open_telemetry_access_log.absent.logs_dropped", requests)
	eventually(t, "the stalled log drops what it cannot hold", func() bool { return p.stat("access_logs.open_telemetry_access_log.stalled.logs_dropped") > 0 })
	p.waitLog("cannot export access logs", "otlp_http")
	p.waitLog("cannot flush statistics", "stats_sinks[1]")
}

// otelTotal adds up the points with an attribute, or takes the last report's if they are cumulative.
func otelTotal(reports []*metricspb.Metric, key, value string) (total int64) {
	for _, metric := range reports {
		for _, point := range metric.GetSum().GetDataPoints() {
			if otelTexts(point.GetAttributes())[key] != value {
				continue
			}
			if metric.GetSum().GetAggregationTemporality() == metricspb.AggregationTemporality_AGGREGATION_TEMPORALITY_CUMULATIVE {
				total = 0
			}
			total += point.GetAsInt()
		}
	}
	return total
}

func TestOtelMetrics(t *testing.T) {
	t.Parallel()
	whole, deltas, u := startOtelCollector(t), startOtelCollector(t), startUpstream(t, nil)
	p := startProxy(t, bootstrap{
		listeners: []listener{{}}, clusters: []cluster{u.cluster(h1), whole.clusters()[0], deltas.clusters()[1]},
		fields: `stats_flush_interval: 0.05s, stats_config: {stats_matcher: {inclusion_list: {patterns: [{prefix: cluster.up.upstream_rq}, {exact: server.live}]}},
			histogram_bucket_settings: [{match: {suffix: rq_time}, buckets: [3600000, 7]}]}, stats_sinks: ` + list(
			otelSink(otelViaGRPC, otelStaticResource("{service.name: edge}")),
			otelSink(otelViaHTTP("metrics"), "prefix: pre", "report_counters_as_deltas: true", "report_histograms_as_deltas: true",
				"use_tag_extracted_name: false", "emit_tags_as_attributes: false", "max_data_points_per_request: 3")),
	}.String())
	for n := range int64(3) {
		p.client(h1).get("/").want(t, 200, "ok")
		eventually(t, "both collectors have the request", func() bool {
			return otelTotal(whole.reports("cluster.upstream_rq_total"), "envoy.cluster_name", "up") == n+1 &&
				otelTotal(deltas.reports("pre.cluster.up.upstream_rq_total"), "envoy.cluster_name", "") == n+1
		})
	}
	_ = p.cmd.Process.Signal(syscall.SIGTERM)
	receive(t, "the exit", p.exited)

	wantEqual(t, "the resource", otelTexts(whole.exports()[0].GetResource().GetAttributes())["service.name"], "edge")
	wantEqual(t, "responses by code", otelTotal(whole.reports("cluster.upstream_rq"), "envoy.response_code", "200"), 3)
	wantEqual(t, "reports of a hidden statistic", len(whole.reports("server.uptime")), 0)
	wantEqual(t, "a gauge was sent", slices.ContainsFunc(whole.reports("server.live"), func(m *metricspb.Metric) bool {
		return m.GetGauge().GetDataPoints()[0].GetAsInt() == 1
	}), true)
	times := whole.reports("cluster.upstream_rq_time")
	last := times[len(times)-1].GetHistogram().GetDataPoints()[0]
	counts := last.GetBucketCounts()
	wantEqual(t, "the histogram", fmt.Sprint(last.GetCount(), last.GetExplicitBounds(), counts[0]+counts[1], counts[2]), "3 [7 3.6e+06] 3 0")
	var observed uint64
	for _, metric := range deltas.reports("pre.cluster.up.upstream_rq_time") {
		observed += metric.GetHistogram().GetDataPoints()[0].GetCount()
	}
	wantEqual(t, "observations in all deltas", observed, 3)
	for _, export := range deltas.exports() {
		wantEqual(t, "a request has at most three points", len(export.GetScopeMetrics()[0].GetMetrics()) <= 3, true)
	}
}

func TestOtelRecordJoinsItsTrace(t *testing.T) {
	t.Parallel()
	c, u := startOtelCollector(t), startUpstream(t, nil)
	sampled := mapping("name: otel", "filter: {traceable_filter: {}}", "typed_config: "+typed("access_loggers.open_telemetry.v3.OpenTelemetryAccessLogConfig",
		otelViaGRPC, "log_name: traced", "buffer_size_bytes: 0", `body: {string_value: "%TRACE_ID%-%SPAN_ID%"}`))
	tracer := `{name: otel, typed_config: {"@type": type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig, ` + otelViaGRPC + "}}"
	p := startProxy(t, gateway(listener{manager: "tracing: {provider: " + tracer + "}, access_log: " + list(sampled)}, c.clusters()[0], u.cluster(h1)))
	const traceID = "0af7651916cd43dd8448eb211c80319c"
	p.client(h1).get("/", "traceparent", "00-11111111111111111111111111111111-b7ad6b7169203331-00").want(t, 200, "ok")
	p.client(h1).get("/", "traceparent", "00-"+traceID+"-b7ad6b7169203331-01").want(t, 200, "ok")

	_, record := c.waitRecord("log_name", "traced")
	ids := fmt.Sprintf("%x-%x", record.GetTraceId(), record.GetSpanId())
	wantEqual(t, "the body", record.GetBody().GetStringValue(), ids)
	wantEqual(t, "what the upstream was told", u.last(t).Header.Get("traceparent"), "00-"+ids+"-01")
	wantContains(t, "the IDs", ids, traceID)
}

// It is not parallel, since it sets the environment.
func TestOtelVariablesReachOnlyTheDetector(t *testing.T) {
	for name, value := range map[string]string{
		"RESOURCE_ATTRIBUTES": "pod=a%20b", "SERVICE_NAME": "theirs", "SDK_DISABLED": "true", "TRACES_SAMPLER": "always_off",
		"ATTRIBUTE_COUNT_LIMIT": "1", "ATTRIBUTE_VALUE_LENGTH_LIMIT": "1", "LOGRECORD_ATTRIBUTE_VALUE_LENGTH_LIMIT": "1",
		"BSP_SCHEDULE_DELAY": "3600000", "BSP_EXPORT_TIMEOUT": "1", "BLRP_SCHEDULE_DELAY": "3600000", "METRIC_EXPORT_INTERVAL": "3600000",
	} {
		t.Setenv("OTEL_"+name, value)
	}
	spans, c := startTracingCollector(t), startOtelCollector(t)
	detector := "resource_detectors: " + list(extension("env", "tracers.opentelemetry.resource_detectors.v3.EnvironmentResourceDetectorConfig"))
	l := tracingListener("in", "provider: "+tracingProvider("OpenTelemetry", tracingOverGRPC, "service_name: ours", detector))
	l.manager += ", access_log: " + list(otelLog(otelViaGRPC, "log_name: plain", "buffer_flush_interval: 0.01s", "filter_state_objects_to_log: [tenant, absent]"))
	l.filters = []string{extension("state", "filters.http.set_filter_state.v3.Config",
		"on_request_headers: [{object_key: tenant, factory_key: envoy.string, format_string: {text_format_source: "+inline("%REQ(x-tenant)%")+"}}]")}
	p := startProxy(t, bootstrap{
		listeners: []listener{l}, clusters: append(spans.clusters, c.clusters()[0], startUpstream(t, nil).cluster(h1)),
		fields: tracingAtOnce + ", stats_flush_interval: 0.05s, stats_config: {stats_matcher: {inclusion_list: {patterns: [{exact: server.live}]}}}, " +
			"stats_sinks: " + list(otelSink(otelViaGRPC)),
	}.String())
	p.client(h1).get("/seen", "x-tenant", "blue").want(t, 200, "ok")

	span := spans.request("/seen")
	wantEqual(t, "the span's resource", span.resource["service.name"]+", "+span.resource["pod"], "ours, a b")
	resource, record := c.waitRecord("log_name", "plain")
	wantEqual(t, "the resource without a detector", resource["pod"]+resource["service.name"], "")
	wantEqual(t, "the filter state", fmt.Sprint(otelTexts(record.GetAttributes())), "map[tenant:blue]")
	eventually(t, "metrics arrive", func() bool { return len(c.reports("server.live")) > 0 })
}
