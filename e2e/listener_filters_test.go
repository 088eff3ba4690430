package e2e

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"testing"
)

const (
	listenerFilterType = `typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.listener.`
	originalDstFilter  = "name: original_dst, " + listenerFilterType + "original_dst.v3.OriginalDst}"
	tlsInspector       = "name: tls_inspector, " + listenerFilterType + "tls_inspector.v3.TlsInspector}"
	httpInspector      = "name: http_inspector, " + listenerFilterType + "http_inspector.v3.HttpInspector}"
)

func listenerFilters(filters ...string) string {
	return "listener_filters: [{" + strings.Join(filters, "}, {") + "}]"
}

func filterChains(chains ...string) string { return "filter_chains: " + list(chains...) }

func chainedListener(name, address string, fields ...string) string {
	return mapping("name: "+name, "address: "+socketAddress(address), joinNonEmpty(fields))
}

// namedChain answers every request with its name, and with the connection's addresses in headers.
func namedChain(name, match string, fields ...string) string {
	route := mapping("match: {prefix: /}", "direct_response: {status: 200, body: "+inline(name)+"}", `response_headers_to_add: [
		{header: {key: x-local, value: "%DOWNSTREAM_LOCAL_ADDRESS%"}}, {header: {key: x-remote, value: "%DOWNSTREAM_REMOTE_ADDRESS%"}}]`)
	manager := extension("http", "filters.network.http_connection_manager.v3.HttpConnectionManager", "stat_prefix: named",
		`route_config: {virtual_hosts: [{name: all, domains: ["*"], routes: `+list(route)+"}]}",
		"http_filters: "+list(extension("router", "filters.http.router.v3.Router")))
	return mapping("filter_chain_match: "+mapping(match), "filters: "+list(manager), joinNonEmpty(fields))
}

func relayChain(cluster string, fields ...string) string {
	return mapping("filters: "+list(relayTo(cluster)), joinNonEmpty(fields))
}

func listenersBootstrap(listeners []string, clusters ...string) string {
	return mapping("admin: {address: "+socketAddress("127.0.0.1:0")+"}",
		"static_resources: "+mapping("listeners: "+list(listeners...), "clusters: "+list(clusters...)))
}

// startGreeter speaks first, and then echoes.
func startGreeter(t *testing.T) cluster {
	l := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = l.Close() })
	go func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.WriteString(conn, "welcome\n")
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
	return cluster{name: "greeter", endpoints: []string{l.Addr().String()}}
}

func (c *rawConn) finishAndReadAll() string {
	c.t.Helper()
	if err := c.CloseWrite(); err != nil {
		c.t.Fatal(err)
	}
	return string(must(io.ReadAll(c.reader))(c.t))
}

func TestInspectorsChooseTheFilterChain(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "ca")
	terminate := transportSocket("Downstream", "common_tls_context: "+mapping(inlineCertificate(issue(t, ca, "api.example.test"))))
	passed := startTLSUpstream(t, serverTLS(issue(t, ca, "passed.test"), nil), nil)
	p := startProxy(t, listenersBootstrap([]string{chainedListener("in", "127.0.0.1:0",
		listenerFilters(tlsInspector, httpInspector),
		filterChains(
			namedChain("exact", "server_names: [API.example.test]", terminate),
			namedChain("wildcard", `server_names: ["*.example.test"]`, terminate),
			namedChain("longer wildcard", `server_names: ["*.eu.example.test"]`, terminate),
			namedChain("any TLS", "transport_protocol: tls", terminate),
			namedChain("first offer", "transport_protocol: tls, application_protocols: [one]", terminate),
			namedChain("second offer", "transport_protocol: tls, application_protocols: [two]", terminate),
			relayChain("up", "filter_chain_match: {server_names: [passed.test]}"),
			namedChain("HTTP/1.1", "application_protocols: [http/1.1]"),
			namedChain("HTTP/2", "application_protocols: [h2c]")),
		"default_filter_chain: "+relayChain("greeter"),
	)}, passed.cluster(h1).String(), startGreeter(t).String()))

	for _, tt := range []struct{ name, offers, want string }{
		{"api.EXAMPLE.test", "one", "exact"}, {"a.b.example.test", "", "wildcard"}, {"a.eu.example.test", "", "longer wildcard"},
		{"example.test", "", "any TLS"}, {"", "other", "any TLS"}, {"", "other one two", "first offer"}, {"", "two one", "second offer"},
	} {
		conn := tls.Client(dialRaw(t, p.address("in")), &tls.Config{ServerName: tt.name, NextProtos: strings.Fields(tt.offers), InsecureSkipVerify: true})
		must(io.WriteString(conn, "GET / HTTP/1.1\r\nHost: test\r\n\r\n"))(t)
		wantEqual(t, "the chain for "+tt.name+" with "+tt.offers, (&rawConn{t: t, reader: bufio.NewReader(conn)}).reply().body, tt.want)
	}
	newClient(t, p.address("in"), h1, &tls.Config{ServerName: "passed.test", RootCAs: ca.Pool()}).get("/").want(t, 200, "ok")
	p.client(h1).get("/").want(t, 200, "HTTP/1.1")
	p.client(h2).get("/").want(t, 200, "HTTP/2")
	for _, sent := range []string{"word", "\x16 is not TLS\n", strings.Repeat("\x00\x01", 20_000)} {
		if got := dialRaw(t, p.address("in")).send(sent).finishAndReadAll(); got != "welcome\n"+sent {
			t.Errorf("%.20q came back as %.40q", sent, got)
		}
	}
	wantEqual(t, "TLS found", p.stat("tls_inspector.tls_found"), 8)
	wantEqual(t, "SNI found", p.stat("tls_inspector.sni_found"), 5)
	wantEqual(t, "HTTP not found", p.stat("http_inspector.http_not_found"), 3)
}

func TestClientsThatSendNothing(t *testing.T) {
	t.Parallel()
	inspecting := func(name, filter string, fields ...string) string {
		return chainedListener(name, "127.0.0.1:0", "stat_prefix: "+name, listenerFilters(filter), joinNonEmpty(fields), filterChains(relayChain("greeter")))
	}
	const soon, never = "listener_filters_timeout: 0.05s", "listener_filters_timeout: 0s"
	p := startProxy(t, listenersBootstrap([]string{
		inspecting("closes", tlsInspector, soon),
		inspecting("continues", httpInspector, soon, "continue_on_listener_filters_timeout: true"),
		inspecting("disabled", tlsInspector+", filter_disabled: {not_match: {destination_port_range: {start: 1, end: 2}}}", never),
		inspecting("waits", tlsInspector+", filter_disabled: {destination_port_range: {start: 1, end: 2}}", never),
	}, startGreeter(t).String()))

	dialRaw(t, p.address("closes")).wantClosedByPeer()
	wantEqual(t, "timeouts", p.stat("listener.closes.downstream_pre_cx_timeout"), 1)
	for _, name := range []string{"continues", "disabled"} {
		conn := dialRaw(t, p.address(name)).send("GET")
		wantEqual(t, "the greeting", must(conn.reader.ReadString('\n'))(t), "welcome\n")
		wantEqual(t, "the echo", conn.send(" more").finishAndReadAll(), "GET more")
	}
	_ = dialRaw(t, p.address("waits")).Close()
	p.waitStat("listener.waits.downstream_listener_filter_remote_close", 1)

	silent := dialRaw(t, p.address("waits"))
	p.waitStat("listener.waits.downstream_pre_cx_active", 1)
	p.stopAndInspect()
	silent.wantClosedByPeer()
}

func TestAConnectionUnderInspectionFollowsAnUpdate(t *testing.T) {
	t.Parallel()
	version := func(filter, chain, match string) string {
		return xdsResource(ldsType, chainedListener("in", "127.0.0.1:0", "stat_prefix: in, listener_filters_timeout: 0s",
			listenerFilters(filter), filterChains(namedChain(chain, match))))
	}
	plane := startControlPlane(t)
	plane.set("1", version(tlsInspector, "first", ""))
	p := startProxy(t, plane.bootstrap(modeADS).String())
	for i, next := range []struct{ filter, chain, match string }{
		{tlsInspector, "in place", ""}, {httpInspector, "other filters", "application_protocols: [http/1.1]"},
	} {
		conn := dialRaw(t, p.address("in"))
		p.waitStat("listener.in.downstream_pre_cx_active", 1)
		plane.set(strconv.Itoa(i+2), version(next.filter, next.chain, next.match))
		plane.waitAck(ldsType, strconv.Itoa(i+2))
		conn.ask().want(t, 200, next.chain)
	}
	conn := dialRaw(t, p.address("in"))
	p.waitStat("listener.in.downstream_pre_cx_active", 1)
	plane.set("4")
	conn.wantClosedByPeer()
}

func TestListenerMistakesAreNamed(t *testing.T) {
	t.Parallel()
	plain := filterChains(namedChain("a", ""))
	var listeners, wants []string
	for i, tt := range []struct{ fields, want string }{
		{"internal_listener: {}, " + plain, "an internal listener has no socket"},
		{filterChains(namedChain("a", `server_names: ["a*.test"]`)), "neither a name nor a wildcard"},
		{filterChains(namedChain("a", "server_names: [a.test, b.test]"), namedChain("b", "server_names: [B.test]")), "matches the same connections"},
		{listenerFilters("name: envoy.filters.listener.tls_inspector") + ", " + plain, "no type is given"},
	} {
		listeners, wants = append(listeners, chainedListener(fmt.Sprint("l", i), "127.0.0.1:0", tt.fields)), append(wants, tt.want)
	}
	listeners = append(listeners, mapping("name: addressed, address: {envoy_internal_address: {server_listener_name: x}}", plain))
	output, code := validate(t, "envoy.yaml", listenersBootstrap(listeners))
	wantEqual(t, "exit code", code, 1)
	wantContains(t, "the errors", output, append(wants, "has internal_listener: {} and no address")...)
}
