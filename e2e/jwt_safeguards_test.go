package e2e

import (
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
)

func TestJWTExample(t *testing.T) {
	t.Parallel()
	u, idp := startUpstream(t, nil), startIssuer(t, "https://idp.example.com")
	key := idp.publishKey("a")
	p := startProxy(t, localExample(t, "jwt.yaml", "8080", portOfUpstream(t, u), "9000", portOfUpstream(t, idp.upstream)))
	c := newClient(t, p.address("gateway"), h1, nil)

	c.get("/healthz").want(t, 200, "ok")
	c.get("/").want(t, 401, "Jwt is missing")
	c.get("/", "Authorization", idp.bearer(key, "alice", time.Hour)).want(t, 403, "Audiences in Jwt are not allowed")
	c.get("/", "Authorization", "Bearer "+signClaims(t, key, `{"iss": "https://idp.example.com", "aud": "api", "sub": "alice"}`)).want(t, 200, "ok")
	wantEqual(t, "x-user", u.last(t).Header.Get("X-User"), "alice")
}

func signClaims(t *testing.T, key jose.JSONWebKey, claims string) string {
	signer := must(jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, nil))(t)
	return must(must(signer.Sign([]byte(claims)))(t).CompactSerialize())(t)
}

func TestKeysGoStaleAtTheConfiguredLimit(t *testing.T) {
	t.Parallel()
	u, idp := startUpstream(t, nil), startIssuer(t, "idp")
	token := idp.bearer(idp.publishKey("a"), "alice", time.Hour)
	c := startProxy(t, bootstrap{
		listeners: []listener{{filters: jwtFilter(needsIDP, idp.provider("", "jwt_cache_config: {}"))}},
		clusters:  []cluster{u.cluster(h1), idp.cluster()},
		fields: `bootstrap_extensions: [{name: credentials, typed_config:
			{"@type": type.googleapis.com/sendling.bootstrap.v1.Credentials, key_staleness_limit: 2s}}]`,
	}.String()).client(h1)
	answers := func(body string) func() bool {
		return func() bool { return c.get("/", "Authorization", token).body == body }
	}

	eventually(t, "the token is admitted", answers("ok"))
	idp.failures.Store(1 << 30)
	eventually(t, "the keys are stale", answers("Jwks remote fetch is failed"))
	idp.failures.Store(0)
	eventually(t, "fresh keys admit the token", answers("ok"))
}

func TestTokensInCustomLocationsReachNoAccessLog(t *testing.T) {
	t.Parallel()
	u, idp := startUpstream(t, nil), startIssuer(t, "idp")
	good := signClaims(t, idp.publishKey("a"), `{"iss": "idp"}`)
	filters := jwtFilter(needsIDP, idp.provider("", "forward: true, from_params: [jwt], from_headers: [{name: X-Jwt}], from_cookies: [id]"))
	p := startProxy(t, bootstrap{
		listeners: []listener{
			{
				filters: filters,
				manager: "access_log: " + list(extension("log", "access_loggers.stream.v3.StdoutAccessLog")),
				routes:  []string{"{match: {prefix: /}, route: {cluster: up, prefix_rewrite: /v2/}}"},
			},
			{name: "custom", filters: filters, manager: stdoutLog("custom %REQ(x-jwt)% %REQ(cookie)% %QUERY_PARAM(jwt)% %QUERY_PARAM(page)%")},
		},
		clusters: []cluster{u.cluster(h1), idp.cluster()},
	}.String())
	c := p.client(h1)

	wantEqual(t, "admitted", c.get("/admitted?jwt="+good+"&page=2").status, 200)
	wantEqual(t, "refused", c.get("/refused?j%77t="+newSecret()+"&page=2").status, 401)
	wantEqual(t, "unprotected", c.get("/public?jwt="+good+"&page=2").status, 200)
	// This one is answered before any filter runs.
	wantEqual(t, "upgrade", c.get("/upgrade?jwt="+good+"&page=2", "Connection", "upgrade", "Upgrade", "websocket").status, 403)
	newClient(t, p.address("custom"), h1, nil).get("/?jwt="+good+"&page=2", "X-Jwt", good, "Cookie", "id="+good).want(t, 200, "ok")

	for _, path := range []string{"/admitted?", "/refused?", "/public?", "/upgrade?"} {
		wantContains(t, "the entry", p.stdout.waitLine(t, path), "t=[redacted]&page=2")
	}
	wantEqual(t, "the custom entry", p.stdout.waitLine(t, "custom"), "custom [redacted] [redacted] [redacted] 2\n")
}

func TestRouteChosenByAClaimHasItsRequirementChecked(t *testing.T) {
	t.Parallel()
	u, idp := startUpstream(t, nil), startIssuer(t, "idp")
	key := idp.publishKey("a")
	route := func(match, requirement string) string {
		return mapping("match: "+mapping("prefix: /", match), "route: {cluster: up, prefix_rewrite: /"+requirement+"/}",
			"typed_per_filter_config: {jwt: "+typed("filters.http.jwt_authn.v3.PerRouteConfig", "requirement_name: "+requirement)+"}")
	}
	c := startProxy(t, gateway(listener{
		filters: []string{extension("jwt", "filters.http.jwt_authn.v3.JwtAuthentication",
			"providers: "+mapping(idp.provider("", "clear_route_cache: true, claim_to_headers: [{header_name: x-team, claim_name: team}]")),
			"requirement_map: {anyone: "+needsIDP+", admin: {provider_and_audiences: {provider_name: idp, audiences: [admin]}}}")},
		routes: []string{route("headers: [{name: x-team, string_match: {exact: ops}}]", "admin"), route("", "anyone")},
	}, u.cluster(h1), idp.cluster())).client(h1)
	get := func(claims string) reply { return c.get("/", "Authorization", "Bearer "+signClaims(t, key, claims)) }

	get(`{"iss": "idp", "team": "ops"}`).want(t, 403, "Audiences in Jwt are not allowed")
	get(`{"iss": "idp", "team": "ops", "aud": "admin"}`).want(t, 200, "ok")
	wantEqual(t, "path", u.last(t).RequestURI, "/admin/")
	wantEqual(t, "the token was forwarded", u.last(t).Header.Get("Authorization"), "")
	get(`{"iss": "idp", "team": "sales"}`).want(t, 200, "ok")
	wantEqual(t, "path", u.last(t).RequestURI, "/anyone/")
}

func TestInjectedTokenDoesNotAuthenticateTheClient(t *testing.T) {
	t.Parallel()
	u, idp := startUpstream(t, nil), startIssuer(t, "idp")
	ours := idp.bearer(idp.publishKey("a"), "gateway", time.Hour)
	startProxy(t, bootstrap{
		listeners: []listener{{filters: append([]string{injector("{name: token}")}, jwtFilter(needsIDP, idp.provider("", ""))...)}},
		clusters:  []cluster{u.cluster(h1), idp.cluster()},
		secrets:   []string{staticToken("token", inline(ours))},
	}.String()).client(h1).get("/").want(t, 401, "Jwt is missing")
}
