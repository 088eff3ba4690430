package e2e

import (
	"io"
	"testing"
)

const (
	injectorType = "filters.http.credential_injector.v3.CredentialInjector"
	jwtType      = "filters.http.jwt_authn.v3.JwtAuthentication"
	managerType  = "filters.network.http_connection_manager.v3.HttpConnectionManager"
)

// discoveredFilter returns a filter that takes one type from a ConfigSource.
func discoveredFilter(name, source, extensionType string, fields ...string) string {
	return mapping("name: "+name, "config_discovery: "+mapping(
		"config_source: "+source, "type_urls: [type.googleapis.com/envoy.extensions."+extensionType+"]", joinNonEmpty(fields)))
}

func TestHTTPFilterFollowsECDS(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		u, plane, sds := startUpstream(t, nil), startControlPlane(t), startSDS(t)
		first, second := newSecret(), newSecret()
		sds.pushToken("first", first)
		rest := []string{
			listener{filters: []string{discoveredFilter("inject", mode.source("initial_fetch_timeout: 0s"), injectorType)}}.resource(),
			u.cluster(h1).resource(),
		}
		inject := func(secret string) []string {
			return append([]string{xdsResource(ecdsType, injector(fromSDS(secret, "initial_fetch_timeout: 0s")))}, rest...)
		}
		plane.set("1", inject("first")...)
		p := startProxy(t, plane.bootstrap(mode, sds.cluster()).String())
		c := p.client(h1)
		injected := func() string {
			c.get("/").want(t, 200, "ok")
			return u.last(t).Header.Get("Authorization")
		}
		wantEqual(t, "the first credential", injected(), first)

		plane.set("2", inject("second")...)
		plane.waitAck(ecdsType, "2")
		wantEqual(t, "the credential while the next version warms", injected(), first)
		sds.pushToken("second", second)
		eventually(t, "the second version serves", func() bool { return injected() == second })

		plane.set("3", append(rest, xdsResource(ecdsType, extension("inject", jwtType)))...)
		wantContains(t, "the NACK", plane.waitNack(ecdsType, "3"), `filter "inject"`, "type_urls")
		wantEqual(t, "the credential after a refusal", injected(), second)
		wantEqual(t, "reloads", p.stat("extension_config_discovery.http_filter.inject.config_reload"), 2)
		wantEqual(t, "failures were counted", p.stat("extension_config_discovery.http_filter.inject.config_fail") > 0, true)
		wantContains(t, "the dump", p.admin("/config_dump").body, "ecds_filters")
	})
}

func TestMissingFilterFailsClosed(t *testing.T) {
	t.Parallel()
	u, plane := startUpstream(t, nil), startControlPlane(t)
	log := "access_log: " + list(extension("log", "access_loggers.stream.v3.StdoutAccessLog",
		`log_format: {text_format_source: {inline_string: "%RESPONSE_CODE% %RESPONSE_FLAGS%\n"}}`))
	in := listener{manager: log, filters: []string{discoveredFilter("jwt", modeDelta.source("initial_fetch_timeout: 0.01s"), jwtType)}}
	p := startProxy(t, gateway(in, u.cluster(h1), plane.cluster(modeDelta)))
	c := p.client(h1)
	c.get("/").want(t, 500, "")
	p.stdout.waitLine(t, "500 NFCF")
	wantEqual(t, "requests upstream", len(u.seen()), 0)

	plane.set("1", xdsResource(ecdsType, extension("jwt", jwtType)))
	c.awaitReply(200, "ok")
	plane.set("2")
	c.awaitReply(500, "")
}

func TestUpstreamFilterFallsBackToItsDefault(t *testing.T) {
	t.Parallel()
	u, plane := startUpstream(t, nil), startControlPlane(t)
	usual, pushed := newSecret(), newSecret()
	up := u.cluster(h1)
	up.filters = []string{discoveredFilter("inject", modeDelta.source("initial_fetch_timeout: 0s"), injectorType,
		"apply_default_config_without_warming: true", "default_config: "+typed(injectorType, "credential: "+generic("{name: usual}")))}
	p := startProxy(t, bootstrap{
		listeners: []listener{{}}, clusters: []cluster{up, plane.cluster(modeDelta)},
		secrets: []string{staticToken("usual", inline(usual)), staticToken("pushed", inline(pushed))},
	}.String())
	c := p.client(h1)
	injects := func(token string) func() bool {
		return func() bool {
			c.get("/").want(t, 200, "ok")
			return u.last(t).Header.Get("Authorization") == token
		}
	}
	wantEqual(t, "the default serves at once", injects(usual)(), true)
	plane.set("1", xdsResource(ecdsType, injector("{name: pushed}")))
	eventually(t, "the pushed filter serves", injects(pushed))
	plane.set("2")
	eventually(t, "the default serves again", injects(usual))
	wantEqual(t, "reloads", p.stat("extension_config_discovery.upstream_http_filter.inject.config_reload"), 2)
}

func TestDiscoveredFilterStripsClaimsWhereItIsDisabled(t *testing.T) {
	t.Parallel()
	u, plane, idp := startUpstream(t, nil), startControlPlane(t), startIssuer(t, "idp")
	idp.publishKey("a")
	plane.set("1", xdsResource(ecdsType, jwtFilter(needsIDP, idp.provider("", "claim_to_headers: [{header_name: x-user, claim_name: sub}]"))[0]))
	in := listener{filters: []string{discoveredFilter("jwt", modeXDS.source("initial_fetch_timeout: 0s"), jwtType)}, routes: []string{
		`{match: {prefix: /open}, route: {cluster: up},
		  typed_per_filter_config: {jwt: {"@type": type.googleapis.com/envoy.config.route.v3.FilterConfig, disabled: true}}}`,
		"{match: {prefix: /}, route: {cluster: up}}",
	}}
	c := startProxy(t, gateway(in, u.cluster(h1), plane.cluster(modeXDS), idp.cluster())).client(h1)
	c.get("/").want(t, 401, "Jwt is missing")
	c.get("/open", "X-User", "root").want(t, 200, "ok")
	wantEqual(t, "the client's claim header", u.last(t).Header.Get("X-User"), "")
}

func TestNetworkFilterFollowsECDS(t *testing.T) {
	t.Parallel()
	plane := startControlPlane(t)
	in := listener{network: discoveredFilter("http", modeDelta.source("initial_fetch_timeout: 0.01s"), managerType)}
	p := startProxy(t, gateway(in, plane.cluster(modeDelta)))
	wantEqual(t, "bytes before the close", len(must(io.ReadAll(dialRaw(t, p.address("in"))))(t)), 0)
	wantContains(t, "statistics", p.admin("/stats").body, ".network_extension_config_missing: 1")

	const reloads, request = "extension_config_discovery.network_filter.http.config_reload", "GET / HTTP/1.1\r\nHost: a\r\n\r\n"
	manager := func(routes string) string {
		return xdsResource(ecdsType, managerFilter("rds: "+mapping("route_config_name: "+routes, "config_source: "+modeDelta.source("initial_fetch_timeout: 0s"))))
	}
	plane.set("1", manager("old"), routesResource("old", saying("old")))
	p.waitStat(reloads, 1)
	early := dialRaw(t, p.address("in"))
	early.send(request).reply().want(t, 200, "old")

	plane.set("2", manager("new"), routesResource("old", saying("old")), routesResource("new", saying("new")))
	p.waitStat(reloads, 2)
	dialRaw(t, p.address("in")).send(request).reply().want(t, 200, "new")

	// The replaced version follows its routes for as long as a connection uses it.
	plane.set("3", manager("new"), routesResource("old", saying("older")), routesResource("new", saying("new")))
	eventually(t, "the early connection has new routes", func() bool { return early.send(request).reply().body == "older" })
	_ = early.Close()
	p.waitStat("http.in.rds.old.config_reload", -1)
}
