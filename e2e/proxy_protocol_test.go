package e2e

import (
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
)

// proxyProtoHAProxy runs HAProxy on configuration whose "bind fd@3", "bind fd@4" and so on get the addresses returned.
func proxyProtoHAProxy(t *testing.T, config string) (addresses []string) {
	t.Helper()
	program, err := exec.LookPath("haproxy")
	if err != nil && os.Getenv("CI") != "" {
		t.Fatal(err)
	} else if err != nil {
		t.Skip("haproxy is not on PATH")
	}
	var log output
	cmd := exec.Command(program, "-db", "-f", writeFile(t, "haproxy.cfg",
		"global\n nbthread 1\n maxconn 100\ndefaults\n timeout connect 30s\n timeout client 60s\n timeout server 60s\n"+config+"\n"))
	cmd.Stdout, cmd.Stderr = &log, &log
	for range strings.Count(config, "bind fd@") {
		l := must(net.Listen("tcp", "127.0.0.1:0"))(t).(*net.TCPListener)
		file := must(l.File())(t)
		defer file.Close()
		addresses, cmd.ExtraFiles = append(addresses, l.Addr().String()), append(cmd.ExtraFiles, file)
		_ = l.Close()
	}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		if t.Failed() {
			t.Logf("haproxy's output:\n%s", log.String())
		}
	})
	return addresses
}

func proxyProtoFilter(fields ...string) string {
	return "name: proxy, typed_config: " + typed("filters.listener.proxy_protocol.v3.ProxyProtocol", fields...)
}

func proxyProtoSocket(config, inner string) string {
	if inner == "" {
		inner = "transport_socket: " + extension("raw", "transport_sockets.raw_buffer.v3.RawBuffer")
	}
	return "transport_socket: " + extension("proxy", "transport_sockets.proxy_protocol.v3.ProxyProtocolUpstreamTransport", "config: "+mapping(config), inner)
}

// proxyProtoReporter answers with what the listener knows of the connection.
func proxyProtoReporter(name string, filters []string, chainFields ...string) string {
	route := `{match: {prefix: /}, direct_response: {status: 200}, response_headers_to_add: [
		{header: {key: x-ends, value: "%DOWNSTREAM_REMOTE_ADDRESS% %DOWNSTREAM_LOCAL_ADDRESS%"}},
		{header: {key: x-direct, value: "%DOWNSTREAM_DIRECT_REMOTE_ADDRESS%"}},
		{header: {key: x-tlvs, value: "%DYNAMIC_METADATA(envoy.filters.listener.proxy_protocol:id)% %DYNAMIC_METADATA(mine:raw)%"}}]}`
	manager := extension("http", "filters.network.http_connection_manager.v3.HttpConnectionManager", "stat_prefix: "+name,
		`route_config: {virtual_hosts: [{name: all, domains: ["*"], routes: `+list(route)+"}]}",
		"http_filters: "+list(extension("router", "filters.http.router.v3.Router")))
	return chainedListener(name, "127.0.0.1:0", listenerFilters(filters...), filterChains(mapping("filters: "+list(manager), joinNonEmpty(chainFields))))
}

// proxyProtoV2 is the header of a client at 192.0.2.1:1000 that asked for 192.0.2.2:2000. Each TLV is its type and then its value.
func proxyProtoV2(tlvs ...string) string {
	rest := []byte("\xc0\x00\x02\x01\xc0\x00\x02\x02\x03\xe8\x07\xd0")
	for _, tlv := range tlvs {
		rest = append(binary.BigEndian.AppendUint16(append(rest, tlv[0]), uint16(len(tlv)-1)), tlv[1:]...)
	}
	return string(append(binary.BigEndian.AppendUint16([]byte("\r\n\r\n\x00\r\nQUIT\n\x21\x11"), uint16(len(rest))), rest...))
}

const proxyProtoRules = `rules: [{tlv_type: 5, on_tlv_present: {key: id}},
	{tlv_type: 224, on_tlv_present: {metadata_namespace: mine, key: raw, value_string_encoding: BASE64}}]`

func TestProxyProtocolFromHAProxy(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "ca")
	p := startProxy(t, listenersBootstrap([]string{
		proxyProtoReporter("in", []string{proxyProtoFilter(proxyProtoRules)}),
		proxyProtoReporter("tls", []string{proxyProtoFilter(), tlsInspector}, "filter_chain_match: {server_names: [a.test], source_prefix_ranges: [{address_prefix: 192.0.2.9, prefix_len: 32}]}",
			transportSocket("Downstream", "common_tls_context: "+mapping(inlineCertificate(issue(t, ca, "a.test"))))),
	}))
	fronts := proxyProtoHAProxy(t, fmt.Sprintf(`
listen v1
 bind fd@3
 server s %[1]s send-proxy
listen v2
 bind fd@4
 unique-id-format from-haproxy
 server s %[1]s send-proxy-v2 proxy-v2-options unique-id,crc32c
listen v6
 bind fd@5
 tcp-request connection set-src ipv6(2001:db8::1)
 tcp-request connection set-dst ipv6(2001:db8::2)
 server s %[1]s send-proxy-v2
listen tls
 bind fd@6
 tcp-request connection set-src ipv4(192.0.2.9)
 server s %[2]s send-proxy-v2`, p.address("in"), p.address("tls")))

	for i, wantTLVs := range []string{"", "from-haproxy"} {
		conn := dialRaw(t, fronts[i])
		got := conn.ask().header
		wantEqual(t, "addresses", got.Get("x-ends"), conn.LocalAddr().String()+" "+fronts[i])
		wantEqual(t, "TLVs", got.Get("x-tlvs"), wantTLVs)
		if direct := got.Get("x-direct"); direct == conn.LocalAddr().String() || !strings.HasPrefix(direct, "127.0.0.1:") {
			t.Errorf("the direct peer is %q, and not HAProxy", direct)
		}
	}
	wantContains(t, "addresses", dialRaw(t, fronts[2]).ask().header.Get("x-ends"), "[2001:db8::1]:", " [2001:db8::2]:")
	secured := newClient(t, fronts[3], h1, &tls.Config{RootCAs: ca.Pool(), ServerName: "a.test"})
	wantContains(t, "addresses", secured.get("/").header.Get("x-ends"), "192.0.2.9:")
	p.waitStat("proxy_proto.versions.v1.found", 1)
	p.waitStat("proxy_proto.versions.v2.found", 3)
}

func TestProxyProtocolListenerRules(t *testing.T) {
	t.Parallel()
	p := startProxy(t, listenersBootstrap([]string{
		proxyProtoReporter("strict", []string{proxyProtoFilter("stat_prefix: strict", proxyProtoRules, "disallowed_versions: [V1]")}),
		proxyProtoReporter("optional", []string{proxyProtoFilter("stat_prefix: optional", "allow_requests_without_proxy_protocol: true")}),
	}))
	const line = "PROXY TCP4 192.0.2.1 192.0.2.2 1000 2000\r\n"
	got := dialRaw(t, p.address("strict")).send(proxyProtoV2("\x05a\xffb", "\x05second", "\xe0\x00\xff")).ask().header
	wantEqual(t, "addresses", got.Get("x-ends"), "192.0.2.1:1000 192.0.2.2:2000")
	wantEqual(t, "TLVs", got.Get("x-tlvs"), "a!b AP8=")

	for stat, first := range map[string]string{
		"not_found_disallowed": "GET / HTTP/1.1\r\nHost: a\r\n\r\n", "versions.v1.disallowed": line,
		"versions.v2.error": strings.Replace(proxyProtoV2("\x05a"), "\x05\x00\x01", "\x05\x00\x09", 1),
	} {
		dialRaw(t, p.address("strict")).send(first).wantClosedByPeer()
		p.waitStat("proxy_proto.strict."+stat, 1)
	}

	wantEqual(t, "addresses", dialRaw(t, p.address("optional")).send(line).ask().header.Get("x-ends"), "192.0.2.1:1000 192.0.2.2:2000")
	for _, first := range []string{"", "PROXY UNKNOWN\r\n", "\r\n\r\n\x00\r\nQUIT\n\x20\x00\x00\x02ab"} {
		conn := dialRaw(t, p.address("optional")).send(first)
		wantEqual(t, "addresses", conn.ask().header.Get("x-ends"), conn.LocalAddr().String()+" "+p.address("optional"))
	}
	p.waitStat("proxy_proto.optional.not_found_allowed", 1)
}

func TestProxyProtocolToHAProxy(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "ca")
	secured := startTLSUpstream(t, serverTLS(issue(t, ca, "a.test"), nil), nil)
	backs := proxyProtoHAProxy(t, `
listen http
 mode http
 bind fd@3 accept-proxy
 http-request return status 200 content-type text/plain lf-string "%ci:%cp %[dst]:%[dst_port] %[fc_pp_authority] %[fc_pp_unique_id]"
listen tls
 bind fd@4 accept-proxy
 server s `+secured.address())
	checked := "health_checks: [{timeout: 30s, interval: 1s, unhealthy_threshold: 1, healthy_threshold: 1, http_health_check: {path: /}}]"
	const added = `version: V2, added_tlvs: [{type: 2, value: YWRkZWQ=}, {type: 5, format_string: {text_format_source: {inline_string: "id-%DOWNSTREAM_REMOTE_PORT%"}}}]`
	perHost := strings.Replace(cluster{name: "host", endpoints: backs[:1], fields: proxyProtoSocket(added, "")}.String(), "{endpoint:",
		`{metadata: {typed_filter_metadata: {envoy.transport_sockets.proxy_protocol: {"@type": type.googleapis.com/envoy.config.core.v3.PerHostConfig,
		added_tlvs: [{type: 2, value: aG9zdA==}]}}}, endpoint:`, 1)
	var routes []string
	for _, name := range []string{"v1", "v2", "host", "tls"} {
		routes = append(routes, "{match: {path: /"+name+"}, route: {cluster: "+name+"}}")
	}
	p := startProxy(t, listenersBootstrap([]string{
		listener{routes: routes}.String(),
		chainedListener("relay", "127.0.0.1:0", listenerFilters(proxyProtoFilter("pass_through_tlvs: {}")), filterChains(relayChain("passing"))),
		chainedListener("choosy", "127.0.0.1:0", listenerFilters(proxyProtoFilter("pass_through_tlvs: {match_type: INCLUDE, tlv_type: [2]}")), filterChains(relayChain("passing"))),
	},
		cluster{name: "v1", endpoints: backs[:1], fields: joinNonEmpty([]string{proxyProtoSocket("", ""), checked})}.String(),
		cluster{name: "v2", endpoints: backs[:1], protocol: h2, fields: proxyProtoSocket(added, "")}.String(),
		perHost,
		cluster{name: "tls", endpoints: backs[1:], fields: proxyProtoSocket("version: V2", transportSocket("Upstream", "sni: a.test"))}.String(),
		cluster{name: "passing", endpoints: backs[:1], fields: joinNonEmpty([]string{checked,
			proxyProtoSocket("version: V2, pass_through_tlvs: {}, added_tlvs: [{type: 2, value: YWRkZWQ=}]", "")})}.String(),
	))

	// Each client's later requests use the connection that names it, and no other's.
	clients := []*rawConn{dialRaw(t, p.address("in")), dialRaw(t, p.address("in"))}
	for _, conn := range append(clients, clients...) {
		ends := conn.LocalAddr().String() + " " + p.address("in")
		id := fmt.Sprint("id-", conn.LocalAddr().(*net.TCPAddr).Port)
		for path, want := range map[string]string{"v1": ends, "v2": ends + " added " + id, "host": ends + " host " + id, "tls": "ok"} {
			got := conn.send("GET /" + path + " HTTP/1.1\r\nHost: a\r\n\r\n").reply()
			wantEqual(t, path, strings.TrimRight(got.body, " -"), want)
		}
	}
	wantEqual(t, "connections", p.stat("cluster.v2.upstream_cx_total"), 2)
	wantEqual(t, "failed checks", p.stat("cluster.v1.health_check.failure")+p.stat("cluster.passing.health_check.failure"), 0)

	header := proxyProtoV2("\x02theirs", "\x05passed")
	dialRaw(t, p.address("relay")).send(header).ask().want(t, http.StatusOK, "192.0.2.1:1000 192.0.2.2:2000 added passed")
	wantEqual(t, "with one type passed", strings.TrimRight(dialRaw(t, p.address("choosy")).send(header).ask().body, " -"), "192.0.2.1:1000 192.0.2.2:2000 added")
}

func TestProxyProtocolGoesAheadOfAServerThatSpeaksFirst(t *testing.T) {
	t.Parallel()
	greeter := startGreeter(t)
	greeter.fields = proxyProtoSocket("version: V1", "")
	p := startProxy(t, listenersBootstrap([]string{chainedListener("in", "127.0.0.1:0", filterChains(relayChain("greeter")))}, greeter.String()))
	conn := dialRaw(t, p.address("in"))
	want := fmt.Sprintf("welcome\nPROXY TCP4 127.0.0.1 127.0.0.1 %d %d\r\n", conn.LocalAddr().(*net.TCPAddr).Port, conn.RemoteAddr().(*net.TCPAddr).Port)
	got := make([]byte, len(want))
	must(io.ReadFull(conn.reader, got))(t)
	wantEqual(t, "what the server said and echoed", string(got), want)
}
