package e2e

import (
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func routeChoiceLog(field, format string) string {
	return field + ": " + list(extension("log", "access_loggers.stream.v3.StdoutAccessLog", "log_format: {text_format_source: "+inline(format+"\n")+"}"))
}

// routeChoiceManager is for the fields of a route configuration or a router, which the listener type leaves out.
func routeChoiceManager(routeConfig string, router ...string) string {
	return extension("http", "filters.network.http_connection_manager.v3.HttpConnectionManager", "stat_prefix: in",
		"route_config: "+mapping(routeConfig), "http_filters: "+list(extension("router", "filters.http.router.v3.Router", router...)))
}

func TestRouteChoices(t *testing.T) {
	t.Parallel()
	var clusters []cluster
	for _, name := range []string{"blue", "green"} {
		u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, name+" "+r.RequestURI) })
		clusters = append(clusters, cluster{name: name, endpoints: []string{u.address()}})
	}
	byHeader := func(header, actions string) string {
		return `{matcher_tree: {input: {name: h, typed_config: {"@type": type.googleapis.com/envoy.type.matcher.v3.HttpRequestHeaderMatchInput,
			header_name: ` + header + `}}, exact_match_map: {map: {` + actions + `}}}}`
	}
	action := func(key, kind, fields string) string {
		return key + `: {action: {name: a, typed_config: {"@type": type.googleapis.com/envoy.` + kind + ", " + fields + "}}}"
	}
	const specifier = "router.cluster_specifiers.matcher.v3."
	plugin := "{extension: " + extension("pick", specifier+"MatcherClusterSpecifier",
		"cluster_matcher: "+byHeader("x-pick", action("g", "extensions."+specifier+"ClusterAction", "cluster: green"))) + "}"
	const split = "weighted_clusters: {use_hash_policy: true, clusters: [{name: blue, weight: 1}, {name: green, weight: 1}]}"
	p := startProxy(t, gateway(listener{network: routeChoiceManager(joinNonEmpty([]string{
		"vhost_header: x-site", "cluster_specifier_plugins: [" + plugin + "]", "virtual_hosts: " + list(
			mapping("name: tree, domains: [tree]", "matcher: "+byHeader("x-pick", joinNonEmpty([]string{
				action("one", "config.route.v3.Route", "match: {prefix: /}, route: {cluster: blue}"),
				action("many", "config.route.v3.RouteList", "routes: [{match: {path: /b}, route: {cluster: blue}}, {match: {path: /g}, route: {cluster: green}}]"),
			}))),
			mapping("name: list, domains: [list]", `virtual_clusters: [{name: videos, headers: [{name: ":path", string_match: {prefix: /videos}}]}]`, "routes: "+list(
				mapping("stat_prefix: video",
					"match: {path_match_policy: "+extension("m", "path.match.uri_template.v3.UriTemplateMatchConfig", `path_template: "/videos/*/{id}/{file=**}.ts"`)+"}",
					"route: {cluster: blue, path_rewrite_policy: "+extension("r", "path.rewrite.uri_template.v3.UriTemplateRewriteConfig", `path_template_rewrite: "/{file}-{id}"`)+"}"),
				"{match: {path: /named}, route: {cluster_specifier_plugin: pick}}",
				"{match: {path: /inline}, route: {inline_cluster_specifier_plugin: "+plugin+"}}",
				"{match: {path: /user}, route: {"+split+", hash_policy: [{header: {header_name: x-user}}]}}",
				"{match: {path: /sticky}, route: {"+split+", hash_policy: [{cookie: {name: id, ttl: 60s, path: /, attributes: [{name: SameSite, value: Lax}, {name: Secure}]}}]}}",
				`{match: {path: /json}, direct_response: {status: 200, body: {inline_string: hi}, body_format: {json_format: {a: "%LOCAL_REPLY_BODY% %REQ(x-pick)%"}}}}`,
				`{match: {path: /bytes}, direct_response: {status: 200, body_format: {text_format_source: {inline_bytes: iVAA/w==}}}}`))),
	}))}, clusters...))
	c := p.client(h1)
	get := func(path string, headers ...string) reply { return c.get(path, append(headers, "X-Site", "list")...) }

	c.get("/x", "X-Site", "tree", "X-Pick", "one").want(t, 200, "blue /x")
	c.get("/g", "X-Site", "tree", "X-Pick", "many").want(t, 200, "green /g")
	c.get("/x", "X-Site", "tree", "X-Pick", "many").want(t, 404, "")
	c.get("/x", "X-Site", "tree").want(t, 404, "")
	c.get("/x", "Host", "tree", "X-Pick", "one").want(t, 404, "")

	get("/videos/hd/7/a/b.ts?q=1").want(t, 200, "blue /a/b-7?q=1")
	get("/videos/7/b.ts").want(t, 404, "")
	get("/named", "X-Pick", "g").want(t, 200, "green /named")
	get("/inline", "X-Pick", "g").want(t, 200, "green /inline")
	get("/inline").want(t, 503, "")
	for name, want := range map[string]int{
		"vcluster.videos.upstream_rq_200": 1, "vcluster.other.upstream_rq_total": 2, "route.video.upstream_rq_2xx": 1, "route.video.upstream_rq_total": 1,
	} {
		wantEqual(t, name, p.stat("vhost.list."+name), want)
	}

	formatted := get("/json", "X-Pick", `"`)
	wantEqual(t, "body", formatted.header.Get("Content-Type")+strings.TrimSpace(formatted.body), `application/json{"a":"hi \""}`)
	get("/bytes").want(t, 200, "\x89P\x00\xff")

	answers := make(map[string]bool)
	for i := range 16 {
		user := fmt.Sprint("user", i)
		first := get("/user", "X-User", user).body
		get("/user", "X-User", user).want(t, 200, first)
		answers[first] = true
	}
	wantEqual(t, "clusters that users reach", len(answers), 2)
	first := get("/sticky")
	cookie := regexp.MustCompile(`^(id="[0-9a-f]{16}"); Max-Age=60; Path=/; SameSite=Lax; Secure; HttpOnly$`).FindStringSubmatch(first.header.Get("Set-Cookie"))
	if cookie == nil {
		t.Fatalf("set-cookie = %q", first.header.Get("Set-Cookie"))
	}
	for range 16 {
		again := p.client(h1).get("/sticky", "X-Site", "list", "Cookie", cookie[1])
		wantEqual(t, "a returning client's answer", again.body+again.header.Get("Set-Cookie"), first.body)
	}
}

func TestRouteChoiceAttemptsAreHedgedAndLogged(t *testing.T) {
	t.Parallel()
	var arrivals, failures atomic.Int64
	second, finish := make(chan struct{}, 2), make(chan struct{})
	u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Echo", "<"+r.Header.Get("Authorization")+">")
		switch r.URL.Path {
		case "/flaky":
			if failures.Add(1) == 1 {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
			_, _ = io.WriteString(w, "12345")
		case "/stream":
			w.(http.Flusher).Flush()
			select {
			case <-finish:
			case <-r.Context().Done():
			}
		case "/hedged", "/asked":
			// The first attempt is answered only once there is a second, which never is.
			body, _ := io.ReadAll(r.Body)
			if arrivals.Add(1)%2 == 0 {
				second <- struct{}{}
				<-r.Context().Done()
				return
			}
			select {
			case <-second:
			case <-r.Context().Done():
			}
			_, _ = w.Write(body)
		}
	})
	keyed := u.cluster(h1)
	keyed.name, keyed.filters = "keyed", []string{injector("{name: token}")}
	replayed := u.cluster(h1)
	replayed.name, replayed.filters = "replayed", []string{ownInjector("secret: {name: token}, allow_echo: true, replay_on_401: true")}
	p := startProxy(t, bootstrap{
		listeners: []listener{
			{network: routeChoiceManager(`virtual_hosts: [{name: all, domains: ["*"], routes: [
				{match: {path: /keyed}, route: {cluster: keyed}},
				{match: {path: /replayed}, route: {cluster: replayed}},
				{match: {path: /asked}, route: {cluster: up, timeout: 0s, retry_policy: {retry_on: 5xx, per_try_timeout: 0.01s}},
					request_headers_to_add: [{header: {key: x-envoy-hedge-on-per-try-timeout, value: "true"}}]},
				{match: {path: /hedged}, route: {cluster: up, timeout: 0s, hedge_policy: {hedge_on_per_try_timeout: true}, retry_policy: {retry_on: 5xx, per_try_timeout: 0.01s}}},
				{match: {prefix: /}, stat_prefix: rest, route: {cluster: up, timeout: 0s, retry_policy: {retry_on: 5xx}}}]}]`,
				routeChoiceLog("upstream_log", "%ACCESS_LOG_TYPE% %REQ(:PATH)% %RESPONSE_CODE% %BYTES_RECEIVED% %RESP(x-echo)% %UPSTREAM_HOST%"),
				"upstream_log_options: {flush_upstream_log_on_upstream_stream: true, upstream_log_flush_interval: 0.05s}")},
			{name: "tcp", network: extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: tcp, cluster: up",
				routeChoiceLog("access_log", "%ACCESS_LOG_TYPE% %BYTES_RECEIVED% %UPSTREAM_HOST%"),
				"access_log_options: {flush_access_log_on_start: true, flush_access_log_on_connected: true, access_log_flush_interval: 0.05s}")},
		},
		clusters: []cluster{u.cluster(h1), keyed, replayed},
		secrets:  []string{staticToken("token", inline(newSecret()))},
	}.String())
	c := p.client(h1)

	c.get("/flaky").want(t, 200, "12345")
	p.stdout.waitLine(t, "UpstreamPoolReady /flaky ", u.address())
	p.stdout.waitLine(t, "UpstreamEnd /flaky 503 ")
	p.stdout.waitLine(t, "UpstreamEnd /flaky 200 5 <> "+u.address())
	wantEqual(t, "retries", p.stat("vhost.all.route.rest.upstream_rq_retry"), 1)
	wantEqual(t, "good retries", p.stat("vhost.all.route.rest.upstream_rq_retry_success"), 1)
	for _, path := range []string{"/keyed", "/replayed"} {
		c.get(path).want(t, 200, "")
		p.stdout.waitLine(t, "UpstreamEnd "+path+" 200 0 - ")
	}

	for _, path := range []string{"/hedged", "/asked"} {
		c.do(c.request(http.MethodPost, path, strings.NewReader("abc"))).want(t, 200, "abc")
	}
	wantEqual(t, "hedged attempts", arrivals.Load(), 4)

	stream := dialRaw(t, p.address("in")).send("GET /stream HTTP/1.1\r\nHost: a\r\n\r\n")
	p.stdout.waitLine(t, "UpstreamPeriodic /stream 200 ")
	close(finish)
	stream.reply().want(t, 200, "")

	dialRaw(t, p.address("tcp")).send("GET")
	p.stdout.waitLine(t, "TcpConnectionStart 0 -")
	p.stdout.waitLine(t, "TcpUpstreamConnected 0 "+u.address())
	p.stdout.waitLine(t, "TcpPeriodic 3 "+u.address())
}

func TestRouteChoiceOfEndpoints(t *testing.T) {
	t.Parallel()
	a, b, c := startBackend(t, "a"), startBackend(t, "b"), startBackend(t, "c")
	const newer, byKey = "{filter_metadata: {envoy.lb: {v: newer}}}", "{header: {header_name: x-key}}"
	hashed := func(path, policies string) string {
		return "{match: {path: " + path + "}, route: {cluster: up, hash_policy: [" + policies + "]}}"
	}
	state := func(text string) string {
		return "[{object_key: key, factory_key: envoy.string, format_string: {text_format_source: " + inline(text) + "}}]"
	}
	tcp := func(name string, fields ...string) string {
		return extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: "+name, joinNonEmpty(fields))
	}
	older, current := startUpstream(t, nil), &backend{upstream: startUpstream(t, nil)}
	config := bootstrap{listeners: []listener{
		{
			filters: []string{extension("state", "filters.http.set_filter_state.v3.Config", "on_request_headers: "+state("%REQ(x-state)%"))},
			routes: []string{
				hashed("/header", byKey), hashed("/query", "{query_parameter: {name: k}}"), hashed("/state", "{filter_state: {key: key}}"),
				hashed("/source", "{connection_properties: {source_ip: true}}"),
				hashed("/terminal", "{header: {header_name: x-key}, terminal: true}, {header: {header_name: x-other}}"),
				hashed("/rewritten", `{header: {header_name: x-key, regex_rewrite: {pattern: {regex: "^user-"}, substitution: ""}}}`),
			},
		},
		{name: "mirrored", network: routeChoiceManager(`request_mirror_policies: [{cluster: versions}], virtual_hosts: [{name: all, domains: ["*"],
			routes: [{match: {prefix: /}, route: {cluster: up, metadata_match: ` + newer + `}}]}]`)},
		{name: "state", network: extension("state", "filters.network.set_filter_state.v3.Config", "on_new_connection: "+state("tenant")) + ", " +
			tcp("state", "cluster: up, hash_policy: [{filter_state: {key: key}}]")},
		{name: "patient", network: tcp("patient", "cluster: closed, max_connect_attempts: 3, idle_timeout: 0.2s, backoff_options: {base_interval: 10000000s}",
			routeChoiceLog("access_log", "gave up after %UPSTREAM_REQUEST_ATTEMPT_COUNT%"))},
		{name: "brief", network: tcp("brief", "cluster: up, max_downstream_connection_duration: 0.2s, max_downstream_connection_duration_jitter_percentage: {value: 100}")},
		{name: "flushed", network: tcp("flushed", "cluster: up, flush_access_log_on_connected: true, access_log_flush_interval: 0.05s",
			routeChoiceLog("access_log", "%ACCESS_LOG_TYPE%"))},
	}}.String()
	p := startProxy(t, strings.Replace(config, "clusters: []", "clusters: "+list(
		balancingCluster("up", "lb_policy: MAGLEV", localityOf("", a.entry(), b.entry(), c.entry())),
		balancingCluster("versions", "lb_subset_config: {subset_selectors: [{keys: [v]}], fallback_policy: ANY_ENDPOINT}",
			localityOf("", (&backend{upstream: older}).entry(), current.entry("metadata: "+newer))),
		cluster{name: "closed", endpoints: []string{closedAddress(t)}}.String()), 1))

	client := p.client(h1)
	for i := range 16 {
		key := fmt.Sprint("192.0.2.", i)
		want := client.get("/header", "X-Key", key).body
		for policy, got := range map[string]reply{
			"query":         client.get("/query?k=" + key),
			"filter state":  client.get("/state", "X-State", key),
			"source":        client.get("/source", "X-Forwarded-For", key),
			"terminal":      client.get("/terminal", "X-Key", key, "X-Other", "1"),
			"not terminal":  client.get("/terminal", "X-Other", key),
			"regex_rewrite": client.get("/rewritten", "X-Key", "user-"+key),
		} {
			wantEqual(t, "the endpoint of "+key+" by "+policy, got.body, want)
		}
	}

	mirrored := newClient(t, p.address("mirrored"), h1, nil)
	balancingTally(mirrored, 4, "/")
	eventually(t, "the subset has every copy", func() bool { return len(current.seen()) == 4 })

	want, address := client.get("/header", "X-Key", "tenant").body, p.address("state")
	for range 12 {
		newClient(t, address, h1, nil).get("/").want(t, 200, want)
	}

	dialRaw(t, p.address("patient"))
	wantEqual(t, "a connection that backs off", p.stdout.waitLine(t, "gave up"), "gave up after 1\n")

	dialRaw(t, p.address("flushed"))
	p.stdout.waitLine(t, "TcpUpstreamConnected")
	p.stdout.waitLine(t, "TcpPeriodic")

	// A slow machine only makes a connection seem to last longer.
	address, start := p.address("brief"), time.Now()
	var conns []*rawConn
	for range 24 {
		conns = append(conns, dialRaw(t, address))
	}
	for _, conn := range conns {
		_, _ = io.ReadAll(conn)
	}
	if took := time.Since(start); took < 300*time.Millisecond {
		t.Errorf("every connection ended within %v, as if there were no jitter", took)
	}
	p.waitStat("tcp.brief.max_downstream_connection_duration", len(conns))
}
