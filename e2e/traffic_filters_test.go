package e2e

import (
	"context"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"
)

func TestFaults(t *testing.T) {
	t.Parallel()
	const filterType, always = "filters.http.fault.v3.HTTPFault", "percentage: {numerator: 100}"
	faulty := func(prefix string, fields ...string) string {
		return routeWith(prefix, "fault", typed(filterType, fields...))
	}
	up := startUpstream(t, echoBody)
	p := startProxy(t, gateway(listener{
		filters: []string{extension("fault", filterType,
			"abort: {header_abort: {}, "+always+"}, delay: {header_delay: {}, "+always+"}, response_rate_limit: {header_limit: {}, "+always+"}",
			"max_active_faults: 1, filter_metadata: {by: test}")},
		manager: "access_log: " + list(extension("log", "access_loggers.stream.v3.StderrAccessLog",
			`log_format: {text_format_source: {inline_string: "%REQ(:path)% %RESPONSE_FLAGS% %DYNAMIC_METADATA(fault:by)%\n"}}`)),
		routes: []string{
			faulty("/picky", "abort: {http_status: 418, response_body: tea, "+always+"}", "upstream_cluster: up, headers: [{name: x-pick}], downstream_nodes: [near]"),
			faulty("/elsewhere", "abort: {http_status: 500, "+always+"}", "upstream_cluster: other"),
			faulty("/runtime", "abort: {http_status: 500}, abort_percent_runtime: share, abort_http_status_runtime: status"),
			faulty("/grpc", "abort: {grpc_status: 9, "+always+"}, delay: {fixed_delay: 0.001s, "+always+"}"),
			faulty("/keyed", "abort: {grpc_status: 9, "+always+"}, delay: {fixed_delay: 3600s}, response_rate_limit: {fixed_limit: {limit_kbps: 20}}",
				"abort_grpc_status_runtime: code, delay_percent_runtime: delayed, delay_duration_runtime: millis",
				"response_rate_limit_percent_runtime: slowed, max_active_faults_runtime: most"),
			faulty("/slow", "response_rate_limit: {fixed_limit: {limit_kbps: 20}, "+always+"}"),
			otherRoutes,
		},
	}, up.cluster(h1)))
	c := p.client(h2)
	const abort, delay, node = "x-envoy-fault-abort-request", "x-envoy-fault-delay-request", "x-envoy-downstream-service-node"
	c.get("/").want(t, 200, "")
	c.get("/both", abort, "503", delay, "1").want(t, 503, "fault filter abort")
	p.waitLog("/both DI,FI test")
	c.get("/", abort, "503", abort+"-percentage", "0").want(t, 200, "")
	c.get("/picky", "x-pick", "1", node, "near").want(t, 418, "tea")
	c.get("/picky", "x-pick", "1", node, "far").want(t, 200, "")
	c.get("/picky", node, "near").want(t, 200, "")
	c.get("/elsewhere").want(t, 200, "")
	c.get("/runtime").want(t, 200, "")
	p.modifyRuntime("share=100&status=507")
	c.get("/runtime").want(t, 507, "fault filter abort")
	wantHeaders(t, c.postText("/grpc", "", "content-type", "application/grpc").header, "grpc-status", "9")
	p.waitStat("http.in.fault.delays_injected", 2)

	// Four KiB at 20 a second, less the first step, cannot take less than this.
	for path, headers := range map[string][]string{"/slow": nil, "/": {"x-envoy-fault-throughput-response", "20"}} {
		start, body := time.Now(), strings.Repeat("x", 4<<10)
		c.postText(path, body, headers...).want(t, 200, body)
		wantEqual(t, "the response was slowed", time.Since(start) >= 140*time.Millisecond, true)
		p.waitStat("http.in.fault.active_faults", 0)
	}

	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	go func() { _, _ = c.try(c.request("GET", "/", nil, delay, "3600000").WithContext(ctx)) }()
	p.waitStat("http.in.fault.active_faults", 1)
	c.get("/", abort, "503").want(t, 200, "")
	p.waitStat("http.in.fault.faults_overflow", 1)
	leave()
	eventually(t, "the delay ends with its client", func() bool { return p.stat("http.in.fault.active_faults") == 0 })

	p.modifyRuntime("code=5&delayed=100&millis=1&slowed=100")
	wantHeaders(t, c.postText("/keyed", "", "content-type", "application/grpc").header, "grpc-status", "5")
	p.waitLog("/keyed DI,FI")
	p.waitStat("http.in.fault.response_rl_injected", 3)
	p.modifyRuntime("most=0")
	c.get("/keyed").want(t, 200, "")
}

func TestBufferFilter(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		const filterType = "filters.http.buffer.v3.Buffer"
		u := startUpstream(t, echoBody)
		c := startProxy(t, gateway(listener{
			filters: []string{extension("buffer", filterType, "max_request_bytes: 5")},
			routes: []string{
				routeWith("/off", "buffer", typed(filterType+"PerRoute", "disabled: true")),
				routeWith("/large", "buffer", typed(filterType+"PerRoute", "buffer: {max_request_bytes: 6}")),
				otherRoutes,
			},
		}, u.cluster(up))).client(down)
		c.postText("/", "123456").want(t, 413, "Payload Too Large")
		c.postUnsized("/", "123456", nil).want(t, 413, "Payload Too Large")
		wantEqual(t, "requests that reached the upstream", len(u.seen()), 0)
		c.postUnsized("/large", "123456", nil).want(t, 200, "123456")
		wantHeaders(t, u.last(t).Header, "content-length", "6")
		c.postUnsized("/off", "1234567", nil).want(t, 200, "1234567")
	})
}

func TestHeaderMutationFilter(t *testing.T) {
	t.Parallel()
	const filterType = "filters.http.header_mutation.v3.HeaderMutation"
	add := func(where, name, value string) string {
		return where + "_mutations: [{append: {header: {key: " + name + ", value: '" + value + "'}}}]"
	}
	parameter := func(name, value, action string) string {
		return "{append: {record: {key: " + name + ", value: '" + value + "'}, action: " + action + "}}"
	}
	level := func(name string) string {
		config := typed(filterType+"PerRoute", "mutations: {"+add("response", "x-order", name)+"}")
		return "typed_per_filter_config: {first: " + config + ", last: " + config + "}"
	}
	u := startUpstream(t, echoBody)
	up := u.cluster(h2)
	up.filters = []string{extension("upstream", filterType, "mutations: {"+add("request", "x-upstream", "%REQ(:method)%")+"}")}
	l := listener{
		filters: []string{
			injector("{name: token}"),
			extension("last", filterType, "most_specific_header_mutations_wins: true"),
			extension("first", filterType, "mutations: "+mapping(
				"request_mutations: [{remove: x-drop}]", add("response", "x-order", "filter"),
				add("request_trailers", "x-sum", "sent %REQ(:method)%"), add("response_trailers", "x-sum", "got %RESPONSE_CODE%"),
				"query_parameter_mutations: "+list("{remove: drop}", parameter("add", "%REQ(x-text)%", "APPEND_IF_EXISTS_OR_ADD"),
					parameter("keep", "new", "ADD_IF_ABSENT"), parameter("set", "new", "OVERWRITE_IF_EXISTS_OR_ADD"), parameter("none", "new", "OVERWRITE_IF_EXISTS"),
					parameter("key", "%REQ(authorization)%", "OVERWRITE_IF_EXISTS_OR_ADD")))),
		},
		virtualHosts: []string{mapping(`name: all, domains: ["*"]`, level("host"), "routes: [{match: {prefix: /}, route: {cluster: up}, "+level("route")+"}]")},
	}
	c := startProxy(t, bootstrap{listeners: []listener{l}, clusters: []cluster{up}, secrets: []string{staticToken("token", inline(newSecret()))}}.String()).client(h2)
	got := c.get("/?drop=1&key=mine&add=old&keep=old&set=old", "x-drop", "1", "x-text", "a b&admin=1")
	wantHeaders(t, got.header, "x-order", "filter|route|host|host|route")
	wantHeaders(t, u.last(t).Header, "x-drop", "", "x-upstream", "GET")
	wantEqual(t, "path", u.last(t).RequestURI, "/?add=old&keep=old&add=a%20b%26admin%3D1&set=new")
	wantHeaders(t, c.postUnsized("/", "body", http.Header{"X-Sum": {"own"}}).trailer, "x-sum", "own|sent POST|got 200")
}

func TestMetadataFilters(t *testing.T) {
	t.Parallel()
	const filterType = "filters.http.header_to_metadata.v3.Config"
	up := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("x-cost", "7") })
	p := startProxy(t, bootstrap{
		secrets: []string{staticToken("token", inline(newSecret()))},
		listeners: []listener{{
			filters: []string{
				injector("{name: token}"),
				extension("copy", filterType, "response_rules: [{header: x-cost, remove: true, on_header_present: {metadata_namespace: m, key: cost, type: NUMBER}}]",
					"request_rules: "+list(
						`{header: ":path", on_header_present: {metadata_namespace: m, key: id, regex_value_rewrite: {pattern: {regex: '^/(\d+).*'}, substitution: '\1'}}}`,
						"{cookie: c, on_header_present: {metadata_namespace: m, key: cookie, encode: BASE64}}",
						"{header: x-value, on_header_present: {metadata_namespace: m, key: flag, encode: BASE64, type: PROTOBUF_VALUE}}",
						"{header: authorization, on_header_present: {metadata_namespace: m, key: auth}, on_header_missing: {metadata_namespace: m, key: auth, value: none}}")),
				extension("set", "filters.http.set_metadata.v3.Config", "metadata_namespace: s, value: {list: [1], deep: {a: 1}}", "metadata: "+list(
					"{metadata_namespace: s, allow_overwrite: true, value: {list: [2], deep: {b: 2}}}", "{metadata_namespace: s, value: {denied: true}}")),
			},
			manager: "access_log: " + list(extension("log", "access_loggers.stream.v3.StderrAccessLog",
				`log_format: {json_format: {m: "%DYNAMIC_METADATA(m)%", s: "%DYNAMIC_METADATA(s)%"}}`)),
			routes: []string{
				routeWith("/own", "copy", typed(filterType, "request_rules: [{header: ':method', on_header_present: {metadata_namespace: m, key: own, value: fixed}}]")),
				otherRoutes,
			},
		}},
		clusters: []cluster{up.cluster(h1)},
	}.String())
	c := p.client(h1)
	wantHeaders(t, c.get("/12/x", "cookie", "c=dGV4dA==", "x-value", "IAE=").header, "x-cost", "")
	p.waitLog(`{"m":{"auth":"none","cookie":"text","cost":7,"flag":true,"id":"12"},"s":{"deep":{"a":1,"b":2},"list":[1,2]}}`)
	c.get("/own")
	p.waitLog(`{"m":{"own":"fixed"},"s":{"deep":{"a":1,"b":2},"list":[1,2]}}`)
}

func TestBandwidthLimit(t *testing.T) {
	t.Parallel()
	const filterType = "filters.http.bandwidth_limit.v3.BandwidthLimit"
	up := startUpstream(t, echoBody)
	p := startProxy(t, gateway(listener{
		filters: []string{extension("limit", filterType, "stat_prefix: none")},
		routes: []string{
			routeWith("/slow", "limit", typed(filterType, "stat_prefix: slow, enable_mode: REQUEST_AND_RESPONSE, limit_kbps: 20, fill_interval: 0.02s",
				"enable_response_trailers: true, response_trailer_prefix: x, runtime_enabled: {runtime_key: slow, default_value: true}")),
			otherRoutes,
		},
	}, up.cluster(h1)))
	c, body := p.client(h2), strings.Repeat("x", 3<<10)
	c.postText("/", body).want(t, 200, body)
	got := c.postText("/slow", body)
	got.want(t, 200, body)
	for _, side := range []string{"request", "response"} {
		wantEqual(t, side+" was slowed", must(strconv.Atoi(got.trailer.Get("x-bandwidth-"+side+"-delay-ms")))(t) >= 100, true)
		p.waitStat("slow.http_bandwidth_limit."+side+"_allowed_total_size", len(body))
	}
	p.modifyRuntime("slow=false")
	wantEqual(t, "trailers once it is off", len(c.postText("/slow", body).trailer), 0)
}

func TestAdmissionControl(t *testing.T) {
	t.Parallel()
	up := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if status := r.Header.Get("x-grpc"); status != "" {
			w.Header().Set("grpc-status", status)
		}
		status, _ := strconv.Atoi(r.URL.Path[1:])
		w.WriteHeader(status)
	})
	p := startProxy(t, gateway(listener{filters: []string{extension("admit", "filters.http.admission_control.v3.AdmissionControl",
		"success_criteria: {http_criteria: {http_success_status: [{start: 200, end: 300}]}, grpc_criteria: {grpc_success_status: [13]}}",
		"sampling_window: 3600s, aggression: {default_value: 1000000000, runtime_key: aggression}, rps_threshold: {default_value: 1, runtime_key: rps}",
		"sr_threshold: {default_value: {value: 100}, runtime_key: sr}, max_rejection_probability: {default_value: {value: 100}, runtime_key: most}",
		"enabled: {default_value: true, runtime_key: admit}")}}, up.cluster(h1)))
	c := p.client(h1)
	c.get("/200")
	c.get("/200", "x-grpc", "13")
	c.get("/200", "x-grpc", "0")
	c.get("/404").want(t, 404, "")
	p.waitStat("http.in.admission_control.rq_success", 2)
	p.waitStat("http.in.admission_control.rq_failure", 2)
	// So great an aggression refuses all but a billionth.
	p.modifyRuntime("rps=0")
	c.get("/200").want(t, 503, "")
	for _, relief := range []string{"most=0", "most=&admit=false", "admit=&sr=10"} {
		p.modifyRuntime(relief)
		c.get("/200").want(t, 200, "")
	}
	p.waitStat("http.in.admission_control.rq_rejected", 1)
}
