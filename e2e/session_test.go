package e2e

import (
	"encoding/base64"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"strings"
	"testing"
)

func sessionState(kind string, fields ...string) string {
	return "session_state: " + extension("state", "http.stateful_session."+kind, fields...)
}

func sessionText(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }

func TestSessionsStayWithTheirEndpoint(t *testing.T) {
	t.Parallel()
	a, b, draining, stranger := startBackend(t, "a"), startBackend(t, "b"), startBackend(t, "draining"), startBackend(t, "stranger")
	issuing := func(name string) *backend {
		return &backend{upstream: startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("x-id", "id-of-"+name)
			_, _ = io.WriteString(w, name+":"+r.Header.Get("x-id"))
		})}
	}
	const filterType = "filters.http.stateful_session.v3.StatefulSession"
	byHeader := sessionState("header.v3.HeaderBasedSessionState", "name: x-session")
	route := func(prefix, cluster, override string) string {
		return mapping("match: {prefix: "+prefix+"}", "route: {cluster: "+cluster+"}", "typed_per_filter_config: {session: "+typed(filterType+"PerRoute", override)+"}")
	}
	endpoints := localityOf("", a.entry(), b.entry(), draining.entry("health_status: DRAINING"))
	p := balancingProxy(t, listener{
		filters: []string{extension("session", filterType, byHeader, "stat_prefix: s")},
		routes: []string{
			balancingRoute("up"), balancingRoute("lenient"),
			route("/off", "up", "disabled: true"),
			route("/strict", "up", "stateful_session: "+mapping(byHeader, "strict: true, status_on_strict_destination_not_found: 410")),
			route("/cookie", "up", "stateful_session: "+mapping(sessionState("cookie.v3.CookieBasedSessionState",
				"cookie: {name: host, path: /cookie, ttl: 60s, attributes: [{name: SameSite, value: Lax}]}"))),
			route("/envelope", "issuing", "stateful_session: "+mapping(sessionState("envelope.v3.EnvelopeSessionState", "header: {name: x-id}"))),
		},
	},
		balancingCluster("up", "", endpoints),
		balancingCluster("lenient", "common_lb_config: {override_host_status: {statuses: [DRAINING]}}", endpoints),
		balancingCluster("issuing", "", localityOf("", issuing("x").entry(), issuing("y").entry())))
	client := p.client(h1)
	with := func(b *backend) []string { return []string{"x-session", sessionText(b.address())} }

	first := client.get("/up")
	wantEqual(t, "with the header given", balancingReach(client, "/up", "x-session", first.header.Get("x-session")), first.body)
	wantEqual(t, "the header of a session that stays", client.get("/up", with(a)...).header.Get("x-session"), "")
	wantEqual(t, "for an address outside the cluster", balancingReach(client, "/up", with(stranger)...), "a b")
	wantEqual(t, "for a draining endpoint", balancingReach(client, "/up", with(draining)...), "a b")
	for name, want := range map[string]int{"no_session": 1, "routed": 13, "failed_open": 24} {
		wantEqual(t, name, p.stat("http.in.stateful_session.s."+name), want)
	}
	wantEqual(t, "where draining is allowed", balancingReach(client, "/lenient", with(draining)...), "draining")
	wantEqual(t, "on a route without sessions", balancingReach(client, "/off", with(a)...), "a b")
	wantEqual(t, "strictly", balancingReach(client, "/strict", with(b)...), "b")
	client.get("/strict", with(draining)...).want(t, 503, "no healthy upstream")
	client.get("/strict", with(stranger)...).want(t, 410, "no healthy upstream")

	first = client.get("/cookie")
	if set := first.header.Get("set-cookie"); !strings.HasSuffix(set, `"; Max-Age=60; Path=/cookie; SameSite=Lax; HttpOnly`) {
		t.Errorf("set-cookie = %q", set)
	}
	jar, _ := cookiejar.New(nil)
	site := &url.URL{Scheme: "http", Host: "example.test", Path: "/cookie/a"}
	jar.SetCookies(site, (&http.Response{Header: first.header}).Cookies())
	cookie := jar.Cookies(site)[0].String()
	wantEqual(t, "with the cookie given", balancingReach(client, "/cookie/a", "cookie", "other=1; "+cookie), first.body)
	wantEqual(t, "beyond the cookie's path", balancingReach(client, "/cookies", "cookie", cookie), "a b")
	wantEqual(t, "with a plain address", balancingReach(client, "/cookie", "cookie", "host="+sessionText(b.address())), "b")
	expired := "\x0a" + string(rune(len(b.address()))) + b.address() + "\x10\x01"
	wantEqual(t, "with an expired cookie", balancingReach(client, "/cookie", "cookie", "host="+sessionText(expired)), "a b")

	first = client.get("/envelope")
	wantEqual(t, "with the envelope given", balancingReach(client, "/envelope", "x-id", first.header.Get("x-id")), first.body+"id-of-"+first.body[:1])
	broken := "AA==;UV:" + sessionText("1\r\nx-admin: yes")
	wantEqual(t, "a value with a line break", client.get("/envelope", "x-id", broken).body[2:], broken)
	wantEqual(t, "requests outside the cluster", len(stranger.seen()), 0)
}
