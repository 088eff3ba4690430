package e2e

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
	"testing"
)

// crossOriginGrants returns a reply's access-control-* headers on one line.
func crossOriginGrants(r reply) string {
	var grants []string
	for name, values := range r.header {
		if name, ok := strings.CutPrefix(strings.ToLower(name), "access-control-"); ok {
			grants = append(grants, name+"="+strings.Join(values, "|"))
		}
	}
	slices.Sort(grants)
	return strings.Join(grants, " ")
}

func TestCrossOriginSharing(t *testing.T) {
	t.Parallel()
	policy := func(fields string) string {
		return "typed_per_filter_config: {cors: " + typed("filters.http.cors.v3.CorsPolicy", fields) + "}"
	}
	to := func(path string, fields ...string) string {
		return mapping("match: {prefix: "+path+"}, route: {cluster: up}", joinNonEmpty(fields))
	}
	const off = "filter_enabled: {default_value: {numerator: 0}}"
	u := startUpstream(t, nil)
	p := startProxy(t, gateway(listener{
		filters: []string{extension("cors", "filters.http.cors.v3.Cors")},
		virtualHosts: []string{
			mapping(`name: typed, domains: [typed]`,
				policy(`allow_origin_string_match: [{suffix: .good.test}], allow_methods: "GET,PUT", allow_headers: x-a,
					expose_headers: x-b, max_age: "60", allow_credentials: true`),
				"routes: "+list(
					to("/any", policy(`allow_origin_string_match: [{exact: "*"}], allow_methods: "*", allow_headers: "*",
						allow_credentials: false, allow_private_network_access: true`)),
					to("/closed", policy("forward_not_matching_preflights: false")),
					to("/off", policy(off)),
					to("/shadow", policy(off+", shadow_enabled: {default_value: {numerator: 100}}")),
					`{match: {prefix: /outranked}, route: {cluster: up, cors: {allow_origin_string_match: [{exact: "*"}]}}}`,
					to("/"))),
			mapping(`name: older, domains: [older], cors: {allow_origin_string_match: [{prefix: "https://a."}], allow_methods: GET}`,
				"routes: "+list(`{match: {prefix: /own}, route: {cluster: up, cors: {allow_methods: POST}}}`, to("/"))),
			mapping(`name: none, domains: [none]`, "routes: "+list(to("/"))),
		},
	}, u.cluster(h1)))
	const good, bad = "https://a.good.test", "https://bad.test"
	c := p.client(h1)
	tests := []struct{ method, host, path, origin, body, grants string }{
		{"GET", "typed", "/", good, "ok", "allow-credentials=true allow-origin=" + good + " expose-headers=x-b"},
		{"GET", "typed", "/", bad, "ok", ""},
		{"GET", "typed", "/", "", "ok", ""},
		{"OPTIONS", "typed", "/", good, "", "allow-credentials=true allow-headers=x-a allow-methods=GET,PUT allow-origin=" + good + " max-age=60"},
		{"OPTIONS", "typed", "/", bad, "ok", ""},
		{"OPTIONS", "typed", "/closed", bad, "", "allow-credentials=true allow-headers=x-a allow-methods=GET,PUT max-age=60"},
		{"OPTIONS", "typed", "/any", bad, "", "allow-headers=x-asked allow-methods=PATCH allow-origin=" + bad + " allow-private-network=true max-age=60"},
		{"OPTIONS", "typed", "/off", good, "ok", ""},
		{"OPTIONS", "typed", "/shadow", good, "ok", ""},
		{"GET", "typed", "/outranked", bad, "ok", ""},
		{"OPTIONS", "older", "/", good, "", "allow-methods=GET allow-origin=" + good},
		{"OPTIONS", "older", "/own", good, "", "allow-methods=POST allow-origin=" + good},
		{"OPTIONS", "none", "/", good, "ok", ""},
	}
	for _, tt := range tests {
		got := c.do(c.request(tt.method, tt.path, nil, "Host", tt.host, "Origin", tt.origin, "Access-Control-Request-Method", "PATCH",
			"Access-Control-Request-Headers", "x-asked", "Access-Control-Request-Private-Network", "true"))
		if grants := crossOriginGrants(got); got.status != 200 || got.body != tt.body || grants != tt.grants {
			t.Errorf("%+v: got %d %q with %q", tt, got.status, got.body, grants)
		}
	}
	c.do(c.request(http.MethodOptions, "/", nil, "Host", "typed", "Origin", good)).want(t, 200, "ok")
	wantEqual(t, "valid", p.stat("http.in.cors.origin_valid"), 7)
	wantEqual(t, "invalid", p.stat("http.in.cors.origin_invalid"), 4)
}

func TestCrossOriginForgery(t *testing.T) {
	t.Parallel()
	const kind, on, off = "filters.http.csrf.v3.CsrfPolicy", "{default_value: {numerator: 100}}", "{default_value: {numerator: 0}}"
	to := func(path, policy string) string {
		return mapping("match: {prefix: "+path+"}, route: {cluster: up}", "typed_per_filter_config: {csrf: "+typed(kind, policy)+"}")
	}
	p := startProxy(t, gateway(listener{
		filters: []string{extension("csrf", kind, "filter_enabled: "+on, "additional_origins: [{suffix: .friend.test}]")},
		routes: []string{
			to("/off", "filter_enabled: "+off),
			to("/shadow", "filter_enabled: "+off+", shadow_enabled: "+on),
			to("/own", "filter_enabled: "+on),
			"{match: {prefix: /}, route: {cluster: up}}",
		},
	}, startUpstream(t, nil).cluster(h1)))
	c := p.client(h2)
	tests := []struct {
		method, path, origin, referer string
		allowed                       bool
	}{
		{"GET", "", "https://other.test", "", true},
		{"POST", "", "https://site.test:8443", "", true},
		{"POST", "", "", "https://site.test:8443/page?q", true},
		{"POST", "", "https://a.friend.test", "", true},
		{"POST", "", "https://site.test", "", false},
		{"PUT", "", "https://other.test", "https://site.test:8443/", false},
		{"PATCH", "", "", "https://other.test/a.friend.test", false},
		{"DELETE", "", "null", "https://site.test:8443/", false},
		{"POST", "", "", "", false},
		{"POST", "/off", "https://other.test", "", true},
		{"POST", "/shadow", "https://other.test", "", true},
		{"POST", "/own", "https://a.friend.test", "", false},
	}
	for _, tt := range tests {
		got := c.do(c.request(tt.method, cmp.Or(tt.path, "/"), nil, "Host", "site.test:8443", "Origin", tt.origin, "Referer", tt.referer))
		if allowed := got.status == 200; allowed != tt.allowed || !allowed && (got.status != 403 || got.body != "Invalid origin") {
			t.Errorf("%+v: got %d %q", tt, got.status, got.body)
		}
	}
	for name, want := range map[string]int{"request_valid": 3, "request_invalid": 5, "missing_source_origin": 2} {
		wantEqual(t, name, p.stat("http.in.csrf."+name), want)
	}
}
