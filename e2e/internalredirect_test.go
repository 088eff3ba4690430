package e2e

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"
)

func TestInternalRedirects(t *testing.T) {
	t.Parallel()
	// The client says where the upstream is to redirect to, and with which status.
	redirecting := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		status, _ := strconv.Atoi(r.Header.Get("X-Status"))
		w.Header().Set("Location", strings.NewReplacer("ECHO", r.Header.Get("Authorization"), "QUERY", r.URL.RawQuery).Replace(r.Header.Get("X-To")))
		w.Header().Set("X-Hint", "hint")
		w.WriteHeader(status)
	})
	target := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		_, _ = fmt.Fprintf(w, "%s %s%s %s %s", r.Method, r.Host, r.RequestURI, body, r.Header.Get("X-Hint")+r.Header.Get("Authorization"))
	})
	from := func(name, policy string) string {
		return fmt.Sprintf("{name: %s, match: {prefix: /%[1]s}, route: {cluster: up, internal_redirect_policy: {%s}}}", name, policy)
	}
	predicate := func(kind string, fields ...string) string {
		return "predicates: " + list(extension("p", "internal_redirect."+kind, fields...))
	}
	const noInjection = `inject: {"@type": type.googleapis.com/envoy.config.route.v3.FilterConfig, disabled: true}`
	final := func(name, filters string) string {
		return fmt.Sprintf("{name: %s, match: {prefix: /%[1]s}, route: {cluster: target}, typed_per_filter_config: %s}", name, mapping(noInjection, filters))
	}
	token, keyed := newSecret(), redirecting.cluster(h1)
	keyed.name, keyed.filters = "keyed", []string{injectorOf("overwrite: true",
		`{name: own, typed_config: {"@type": type.googleapis.com/sendling.injector.v1.Credential, secret: {name: key}, query: {name: key}, allow_echo: true}}`)}
	replayed := redirecting.cluster(h1)
	replayed.name, replayed.filters = "replayed", []string{ownInjector("secret: {name: key}, query: {name: key}, allow_echo: true, replay_on_401: true")}
	p := startProxy(t, bootstrap{
		listeners: []listener{{
			manager: "normalize_path: true",
			filters: []string{
				extension("state", "filters.http.set_filter_state.v3.Config", `on_request_headers: [{object_key: follow, factory_key: envoy.string,
					skip_if_empty: true, format_string: {omit_empty_values: true, text_format_source: {inline_string: "%REQ(x-follow)%"}}}]`),
				extension("rbac", "filters.http.rbac.v3.RBAC"), injector("{name: token}"),
			},
			routes: []string{
				from("plain", ""),
				from("codes", "redirect_response_codes: [303, 307], response_headers_to_copy: [x-hint], allow_cross_scheme_redirect: true"),
				from("loop", "max_internal_redirects: 3"),
				from("once", "max_internal_redirects: 9, "+predicate("previous_routes.v3.PreviousRoutesConfig")),
				from("listed", predicate("allow_listed_routes.v3.AllowListedRoutesConfig", "allowed_route_names: [end]")),
				from("safe", "allow_cross_scheme_redirect: true, "+predicate("safe_cross_scheme.v3.SafeCrossSchemeConfig")),
				from("state", predicate("filter_state.v3.FilterStateConfig", "redirect_enabled_key: follow, redirect_if_absent: true")),
				"{match: {prefix: /older}, route: {cluster: up, internal_redirect_action: HANDLE_INTERNAL_REDIRECT, max_internal_redirects: 2}}",
				"{match: {prefix: /small}, request_body_buffer_limit: 2, route: {cluster: up, internal_redirect_policy: {}}}",
				"{match: {prefix: /keyed}, route: {cluster: keyed, internal_redirect_policy: {}}}",
				"{match: {prefix: /replayed}, route: {cluster: replayed, internal_redirect_policy: {}}}",
				final("end", ""), final("other", ""),
				final("denied", "rbac: "+typed("filters.http.rbac.v3.RBACPerRoute", "rbac: {rules: {}}")),
			},
		}},
		clusters: []cluster{redirecting.cluster(h2), keyed, replayed, {name: "target", endpoints: []string{target.address()}}},
		secrets:  []string{staticToken("token", inline(token)), staticToken("key", inline(newSecret()))},
	}.String())
	tests := []struct {
		path, status, to, follow string
		want                     string
		asked                    int
	}{
		{path: "/plain", to: "http://b:1/end?q#f", want: "200 POST b:1/end?q abc "},
		{path: "/plain", to: "http://b/denied", want: "403 RBAC: access denied"},
		{path: "/plain", to: "http://b/end/../denied", want: "403 RBAC: access denied"},
		{path: "/plain", to: "http://b/end", status: "307", want: "307 "},
		{path: "/plain", to: "/end", want: "302 "},
		{path: "/plain", to: "http://u@b/end", want: "302 "},
		{path: "/plain", to: "http://b/end?k=ECHO", want: "302 "},
		{path: "/keyed?a=1", to: "http://b/end?QUERY", want: "302 "},
		{path: "/replayed", to: "http://b/end?QUERY", want: "302 "},
		{path: "/keyed?a=1", to: "http://b/end?a=1", want: "200 POST b/end?a=1 abc "},
		{path: "/plain", to: "https://b/end", want: "302 "},
		{path: "/plain", to: "http://b/nowhere", want: "302 "},
		{path: "/codes", to: "https://b/end", status: "307", want: "200 POST b/end abc hint"},
		{path: "/codes", to: "http://b/end", status: "303", want: "200 GET b/end  hint"},
		{path: "/loop", to: "http://b/loop", want: "302 ", asked: 4},
		{path: "/older", to: "http://b/older", want: "302 ", asked: 3},
		{path: "/once", to: "http://b/once", want: "302 ", asked: 2},
		{path: "/listed", to: "http://b/end", want: "200 POST b/end abc "},
		{path: "/listed", to: "http://b/other", want: "302 "},
		{path: "/listed", to: "http://b/end/../other", want: "502 "},
		{path: "/safe", to: "https://b/end", want: "302 "},
		{path: "/state", to: "http://b/end", follow: "false", want: "302 "},
		{path: "/state", to: "http://b/end", follow: "true", want: "200 POST b/end abc "},
		{path: "/state", to: "http://b/end", want: "200 POST b/end abc "},
		{path: "/small", to: "http://b/end", want: "302 "},
	}
	for _, via := range []protocol{h1, h2} {
		c := p.client(via)
		for _, tt := range tests {
			before := len(redirecting.seen())
			got := c.do(c.request(http.MethodPost, tt.path, strings.NewReader("abc"), "Host", "a", "X-To", tt.to, "X-Status", cmp.Or(tt.status, "302"), "X-Follow", tt.follow))
			if asked := len(redirecting.seen()) - before; fmt.Sprint(got.status, " ", got.body) != tt.want || asked != max(tt.asked, 1) {
				t.Errorf("%s %+v: got %d %q after %d redirects", via, tt, got.status, got.body, asked)
			}
			wantEqual(t, "the redirecting upstream's credential", redirecting.last(t).Header.Get("Authorization"), token)
		}
	}
	wantEqual(t, "original URL", target.last(t).Header.Get("X-Envoy-Original-Url"), "http://a/state")
	for reason, want := range map[string]int{"bad_location": 5, "unsafe_scheme": 1, "no_route": 1, "too_many_redirects": 2, "predicate": 4} {
		wantEqual(t, reason, p.stat("http.in.passthrough_internal_redirect_"+reason), 2*want)
	}
	wantEqual(t, "followed", p.stat("cluster.up.upstream_internal_redirect_succeeded_total"), 2*15)
	wantEqual(t, "passed on", p.stat("cluster.up.upstream_internal_redirect_failed_total"), 2*12)
}
