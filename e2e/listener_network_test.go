package e2e

import (
	"crypto/tls"
	"io"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"
)

func networkEcho() string { return extension("echo", "filters.network.echo.v3.Echo") }

func networkSaying(text string) string {
	return extension("say", "filters.network.direct_response.v3.Config", "response: "+inline(text))
}

func networkListener(name string, filters ...string) string {
	return chainedListener(name, "127.0.0.1:0", filterChains("{filters: "+list(filters...)+"}"))
}

func networkEchoing(p *proxy, name string) *rawConn {
	p.t.Helper()
	conn := dialRaw(p.t, p.address(name)).send("ping\n")
	wantEqual(p.t, "the echo", must(conn.reader.ReadString('\n'))(p.t), "ping\n")
	return conn
}

func TestNetworkFiltersLimitConnections(t *testing.T) {
	t.Parallel()
	const bucket = "token_bucket: {max_tokens: 2, fill_interval: 3600s}"
	const off = "runtime_enabled: {default_value: false, runtime_key: limits}"
	count := func(fields string) string {
		return extension("count", "filters.network.connection_limit.v3.ConnectionLimit", "max_connections: 1", fields)
	}
	rate := func(fields string) string {
		return extension("rate", "filters.network.local_ratelimit.v3.LocalRateLimit", bucket, fields)
	}
	early := func(fields string) string {
		return listenerFilters("name: rate, typed_config: " + typed("filters.listener.local_ratelimit.v3.LocalRateLimit", bucket, fields))
	}
	p := startProxy(t, listenersBootstrap([]string{
		networkListener("count", count("stat_prefix: count, delay: 0.2s"), networkEcho()),
		networkListener("shared1", rate("stat_prefix: shared, share_key: k"), networkEcho()),
		networkListener("shared2", rate("stat_prefix: shared, share_key: k"), networkEcho()),
		networkListener("own", rate("stat_prefix: own"), networkEcho()),
		chainedListener("early", "127.0.0.1:0", early("stat_prefix: early"), filterChains("{filters: "+list(networkEcho())+"}")),
		chainedListener("idle", "127.0.0.1:0", early("stat_prefix: unused, "+off),
			filterChains("{filters: "+list(count("stat_prefix: unused, "+off), rate("stat_prefix: unused, "+off), networkEcho())+"}")),
	}))
	first, address := networkEchoing(p, "count"), p.address("count")
	start := time.Now()
	dialRaw(t, address).wantClosedByPeer()
	if waited := time.Since(start); waited < 200*time.Millisecond {
		t.Errorf("the connection over the limit was closed after %v, before the delay", waited)
	}
	p.waitStat("connection_limit.count.limited_connections", 1)
	_ = first.Close()
	p.waitStat("connection_limit.count.active_connections", 0)
	networkEchoing(p, "count")

	for _, name := range []string{"shared1", "shared2", "own", "own", "early", "early", "idle", "idle", "idle"} {
		networkEchoing(p, name)
	}
	for name, stat := range map[string]string{"shared1": "local_rate_limit.shared", "own": "local_rate_limit.own", "early": "listener_local_ratelimit.early"} {
		dialRaw(t, p.address(name)).wantClosedByPeer()
		p.waitStat(stat+".rate_limited", 1)
	}
}

func TestNetworkChainsChosenByMatcherAndLogged(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "ca")
	terminate := transportSocket("Downstream", "common_tls_context: "+mapping(inlineCertificate(issue(t, ca, "a.test"))))
	chain := func(name string, filters ...string) string {
		return mapping("name: "+name, "filters: "+list(filters...), terminate)
	}
	named := func(name string) string {
		return `{action: {name: chain, typed_config: {"@type": type.googleapis.com/google.protobuf.StringValue, value: ` + name + "}}}"
	}
	formatted := `{action: {name: f, typed_config: {"@type": type.googleapis.com/envoy.config.core.v3.SubstitutionFormatString,
		text_format_source: {inline_string: "for-%REQUESTED_SERVER_NAME%"}}}}`
	greeter := startGreeter(t)
	greeter.name = "greeter.test"
	p := startProxy(t, listenersBootstrap([]string{chainedListener("in", "127.0.0.1:0",
		listenerFilters("name: tls, typed_config: "+typed("filters.listener.tls_inspector.v3.TlsInspector", "enable_ja3_fingerprinting: true, enable_ja4_fingerprinting: true")),
		"filter_chain_matcher: {matcher_tree: "+mapping("input: "+extension("sni", "matching.common_inputs.network.v3.ServerNameInput"),
			"exact_match_map: {map: "+mapping("a.test: "+named("first"), "b.test: "+formatted, "c.test: "+formatted,
				"greeter.test: "+named("relay"), "unknown.test: "+named("relay"))+"}")+"}",
		filterChains(chain("first", networkSaying("one")), chain("for-b.test", networkSaying("two")),
			chain("relay", extension("sni", "filters.network.sni_cluster.v3.SniCluster"), relayTo("dead"))),
		"default_filter_chain: "+chain("rest", networkSaying("default")),
		udpLog("access_log", "%REQUESTED_SERVER_NAME% %RESPONSE_FLAGS% %CONNECTION_TERMINATION_DETAILS% %UPSTREAM_CLUSTER% %BYTES_SENT% %TLS_JA3_FINGERPRINT% %TLS_JA4_FINGERPRINT%"),
	)}, greeter.String(), cluster{name: "dead"}.String()))

	for name, want := range map[string]string{"a.test": "one", "b.test": "two", "c.test": "", "d.test": "default", "GREETER.test": "welcome\n", "unknown.test": ""} {
		conn := tls.Client(dialRaw(t, p.address("in")).TCPConn, &tls.Config{ServerName: name, InsecureSkipVerify: true, NextProtos: []string{"h2"}})
		if conn.Handshake() == nil {
			_ = conn.CloseWrite()
		}
		got, _ := io.ReadAll(conn)
		wantEqual(t, "the answer for "+name, string(got), want)
	}
	p.stdout.waitLine(t, "c.test NR ")
	p.stdout.waitLine(t, "unknown.test NC ")
	p.stdout.waitLine(t, " greeter.test 8 ")
	line := p.stdout.waitLine(t, "a.test - direct_response ")
	if !regexp.MustCompile(` [0-9a-f]{32} t13d\d{4}h2_[0-9a-f]{12}_[0-9a-f]{12}$`).MatchString(strings.TrimSpace(line)) {
		t.Errorf("the line %q lacks the fingerprints", line)
	}
}

func TestNetworkListenerLogOutlivesItsVersion(t *testing.T) {
	t.Parallel()
	path := writeFile(t, "connections.log", "")
	version := func(other string) string {
		return xdsResource(ldsType, chainedListener("in", "127.0.0.1:0", "default_filter_chain: {filters: "+list(networkEcho())+"}",
			filterChains("{filter_chain_match: {destination_port: 1}, filters: "+list(networkSaying(other))+"}"),
			"access_log: "+list(extension("log", "access_loggers.file.v3.FileAccessLog", "path: "+path, `log_format: {text_format_source: {inline_string: "%DOWNSTREAM_REMOTE_ADDRESS%\n"}}`))))
	}
	plane := startControlPlane(t)
	plane.set("1", version("a"))
	p := startProxy(t, plane.bootstrap(modeADS).String())
	conn := networkEchoing(p, "in")
	plane.set("2", version("b"))
	p.waitStat("listener_manager.listener_in_place_updated", 1)
	_ = conn.Close()
	eventually(t, "the connection is logged", func() bool { return strings.Contains(string(must(os.ReadFile(path))(t)), conn.LocalAddr().String()) })
}
