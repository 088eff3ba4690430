package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
)

func hang(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

func TestRoutes(t *testing.T) {
	t.Parallel()
	describe := func(name string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.WriteString(w, strings.TrimSpace(name+" "+r.Host+r.RequestURI+" "+r.Header.Get("X-Added")))
		}
	}
	blue, green := startUpstream(t, describe("blue")), startUpstream(t, describe("green"))
	p := startProxy(t, gateway(listener{
		manager: "normalize_path: true, merge_slashes: true, strip_any_host_port: true",
		virtualHosts: []string{
			`{name: wild, domains: ["*.green.test"], routes: [{match: {prefix: /}, route: {cluster: green}}]}`,
			`{name: api, domains: [api.test], response_headers_to_add: [{header: {key: x-host, value: api}}], routes: [
				{match: {prefix: /, headers: [{name: x-canary, string_match: {exact: "1"}}]}, route: {cluster: green}},
				{match: {prefix: /old/}, route: {cluster: blue, prefix_rewrite: /new/, host_rewrite_literal: inner}},
				{match: {safe_regex: {regex: '/user/\d+'}}, route: {cluster: blue,
					regex_rewrite: {pattern: {regex: '/user/(\d+)'}, substitution: '/u\1'}}},
				{match: {path: /edit}, route: {cluster: blue}, request_headers_to_add: [{header: {key: x-added, value: "%REQ(:METHOD)%"}}]},
				{match: {path: /moved}, redirect: {https_redirect: true, path_redirect: /there}},
				{match: {path: /health}, direct_response: {status: 200, body: {inline_string: fine}}},
				{match: {path: /split}, route: {weighted_clusters: {clusters: [{name: blue, weight: 1}, {name: green, weight: 1}]}}}]}`,
		},
	}, cluster{name: "blue", endpoints: []string{blue.address()}}, cluster{name: "green", endpoints: []string{green.address()}}))
	c := p.client(h1)
	api := func(path string, headers ...string) reply {
		return c.get(path, append(headers, "Host", "API.test:8080")...)
	}

	c.get("/x", "Host", "a.green.test").want(t, 200, "green a.green.test/x")
	c.get("/x", "Host", "green.test").want(t, 404, "")
	api("/x", "X-Canary", "1").want(t, 200, "green API.test/x")
	api("//a/%2e%2e/old/x?q=//").want(t, 200, "blue inner/new/x?q=//")
	api("/user/7").want(t, 200, "blue API.test/u7")
	api("/user/7/more").want(t, 404, "")
	api("/edit").want(t, 200, "blue API.test/edit GET")
	wantEqual(t, "location", api("/moved").header.Get("Location"), "https://API.test/there")
	api("/health").want(t, 200, "fine")
	for _, path := range []string{"/health", "/edit"} {
		wantEqual(t, "x-host on "+path, fmt.Sprint(api(path).header.Values("X-Host")), "[api]")
	}
	answers := make(map[string]bool)
	eventually(t, "both weighted clusters have answered", func() bool {
		answers[api("/split").body] = true
		return len(answers) == 2
	})
}

func TestLocalReplies(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		const reset = "upstream connect error or disconnect/reset before headers. reset reason: "
		abort := startUpstream(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
		closed := closedAddress(t)
		registerQUICTwin(t, closed, func() string {
			// A connected socket holds its port, and takes packets from its one peer alone.
			holder := must(net.Dial("udp4", closed))(t)
			t.Cleanup(func() { _ = holder.Close() })
			return holder.LocalAddr().String()
		})
		p := startProxy(t, gateway(
			listener{manager: stdoutLog("%REQ(:PATH)% %RESPONSE_FLAGS% %RESPONSE_CODE_DETAILS%"), routes: []string{
				"{match: {path: /refused}, route: {cluster: refused}}",
				"{match: {path: /empty}, route: {cluster: empty}}",
				"{match: {path: /abort}, route: {cluster: abort}}",
				"{match: {path: /timeout}, route: {cluster: up, timeout: 0.05s}}",
				"{match: {path: /idle}, route: {cluster: up, idle_timeout: 0.05s}}",
				"{match: {path: /long}, route: {cluster: up, max_stream_duration: {max_stream_duration: 0.05s}}}",
			}},
			startUpstream(t, hang).cluster(up),
			cluster{name: "refused", protocol: up, endpoints: []string{closed}},
			cluster{name: "abort", protocol: up, endpoints: []string{abort.address()}},
			cluster{name: "empty"}))
		c := p.client(down)
		for _, tt := range []struct {
			path      string
			status    int
			body, log string
		}{
			{"/nowhere", 404, "", "NR route_not_found"},
			{"/empty", 503, "no healthy upstream", "UH no_healthy_upstream"},
			{"/refused", 503, reset + "remote connection failure, transport failure reason: delayed connect error: Connection refused", "UF upstream_reset_before"},
			{"/abort", 503, reset + map[protocol]string{h1: "connection termination", h2: "remote reset", h3: "remote reset"}[up], "upstream_reset_before"},
			{"/timeout", 504, "upstream request timeout", "UT response_timeout"},
			{"/idle", 504, "stream timeout", "SI stream_idle_timeout"},
			{"/long", 504, "downstream duration timeout", "max_duration_timeout"},
		} {
			c.get(tt.path).want(t, tt.status, tt.body)
			p.stdout.waitLine(t, tt.path+" ", tt.log)
		}
	})
}

func TestSlowClientsAreTimedOut(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) })
	const unfinishedBody = "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 5\r\n\r\nab"
	for _, tt := range []struct{ setting, sent, want string }{
		{"request_headers_timeout: 0.05s", "GET / HTTP/1.1\r\nHo", "request header timeout"},
		{"request_timeout: 0.05s", unfinishedBody, "request timeout"},
		{"stream_idle_timeout: 0.05s", unfinishedBody, "stream timeout"},
	} {
		address := startProxy(t, gateway(listener{manager: tt.setting}, u.cluster(h1))).address("in")
		dialRaw(t, address).send(tt.sent).reply().want(t, 408, tt.want)
	}

	address := startProxy(t, gateway(listener{manager: "common_http_protocol_options: {idle_timeout: 0.05s}"}, u.cluster(h1))).address("in")
	wantEqual(t, "what a silent client got", string(must(io.ReadAll(dialRaw(t, address)))(t)), "")
}

func TestRetriesReplayTheBodyWithAFreshCredential(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		var attempts atomic.Int64
		u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			switch attempts.Add(1) {
			case 1:
				w.WriteHeader(http.StatusServiceUnavailable)
			case 2:
				panic(http.ErrAbortHandler)
			default:
				_, _ = w.Write(body)
			}
		})
		token, target := newSecret(), u.cluster(up)
		target.filters = []string{injectorOf("", generic("{name: token}"))}
		p := startProxy(t, bootstrap{
			listeners: []listener{{routes: []string{"{match: {prefix: /}, route: {cluster: up, retry_policy: {retry_on: 5xx, num_retries: 2}}}"}}},
			clusters:  []cluster{target},
			secrets:   []string{staticToken("token", inline(token))},
		}.String())
		c, body := p.client(down), strings.Repeat("data", 50_000)
		got := c.do(c.request(http.MethodPost, "/", strings.NewReader(body)))
		wantEqual(t, "the body came back", got.body == body, true)
		wantEqual(t, "retries", p.stat("cluster.up.upstream_rq_retry"), 2)
		wantEqual(t, "injections", p.stat("cluster.up.credential_injector.injected"), 3)
		wantEqual(t, "authorization", fmt.Sprint(u.last(t).Header.Values("Authorization")), "["+token+"]")
	})
}

func TestRoundRobin(t *testing.T) {
	t.Parallel()
	a, b := startUpstream(t, nil), startUpstream(t, nil)
	c := startProxy(t, gateway(listener{}, cluster{endpoints: []string{a.address(), b.address()}})).client(h1)
	for range 10 {
		c.get("/").want(t, 200, "ok")
	}
	wantEqual(t, "shares", fmt.Sprint(len(a.seen()), len(b.seen())), "5 5")
}

func TestLeastRequestAvoidsABusyEndpoint(t *testing.T) {
	t.Parallel()
	handler := func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/hang" {
			hang(w, r)
		}
	}
	a, b := startUpstream(t, handler), startUpstream(t, handler)
	p := startProxy(t, gateway(listener{routes: []string{"{match: {prefix: /}, route: {cluster: up, timeout: 0s}}"}}, cluster{
		endpoints: []string{a.address(), b.address()}, fields: "lb_policy: LEAST_REQUEST, least_request_lb_config: {choice_count: 50}",
	}))
	dialRaw(t, p.address("in")).send("GET /hang HTTP/1.1\r\nHost: a\r\n\r\n")
	eventually(t, "one endpoint is busy", func() bool { return len(a.seen())+len(b.seen()) == 1 })
	c := p.client(h1)
	for range 10 {
		c.get("/").want(t, 200, "")
	}
	wantEqual(t, "requests at the busy endpoint", min(len(a.seen()), len(b.seen())), 1)
}

func TestDNSClusters(t *testing.T) {
	t.Parallel()
	_, port, _ := net.SplitHostPort(startUpstream(t, nil).address())
	for _, kind := range []string{"strict_dns", "LOGICAL_DNS"} {
		target := cluster{endpoints: []string{"localhost:" + port}, fields: "dns_lookup_family: V4_ONLY, type: " + kind}
		startProxy(t, gateway(listener{}, target)).client(h1).get("/").want(t, 200, "ok")
	}
}

func TestCircuitBreaker(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		u := startUpstream(t, hang)
		target := u.cluster(up)
		target.fields = "circuit_breakers: {thresholds: [{max_requests: 1}]}"
		p := startProxy(t, gateway(listener{routes: []string{"{match: {prefix: /}, route: {cluster: up, timeout: 0s}}"}}, target))
		dialRaw(t, p.address("in")).send("GET / HTTP/1.1\r\nHost: a\r\n\r\n")
		eventually(t, "the first request has arrived", func() bool { return len(u.seen()) == 1 })

		got := p.client(down).get("/")
		got.want(t, 503, "upstream connect error or disconnect/reset before headers. reset reason: overflow")
		wantEqual(t, "x-envoy-overloaded", got.header.Get("X-Envoy-Overloaded"), "true")
	})
}
