package e2e

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
)

func listenerWithin(name string, fields ...string) string {
	return mapping("name: "+name, "internal_listener: {}", joinNonEmpty(fields))
}

// clusterWithin leads to the internal listener of its own name, and passes on any metadata.
func clusterWithin(name, originalDstMetadata string) string {
	const namespace = "envoy.filters.listener.original_dst"
	endpoint, passOn := "endpoint: {address: {envoy_internal_address: {server_listener_name: "+name+"}}}", ""
	if originalDstMetadata != "" {
		endpoint += ", metadata: {filter_metadata: {" + namespace + ": " + mapping(originalDstMetadata) + "}}"
		passOn = "transport_socket: " + extension("internal", "transport_sockets.internal_upstream.v3.InternalUpstreamTransport",
			"passthrough_metadata: [{kind: {host: {}}, name: "+namespace+"}]",
			"transport_socket: "+extension("raw", "transport_sockets.raw_buffer.v3.RawBuffer"))
	}
	return mapping("name: "+name, "load_assignment: {cluster_name: "+name+", endpoints: [{lb_endpoints: "+list(mapping(endpoint))+"}]}", passOn)
}

func frontListener(name, cluster string) string {
	return chainedListener(name, "127.0.0.1:0", filterChains(relayChain(cluster)))
}

func TestTLSEndsAtAnInternalListener(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "ca")
	chain := func(name string) string {
		return namedChain(name, "server_names: ["+name+"]",
			transportSocket("Downstream", "common_tls_context: "+mapping(inlineCertificate(issue(t, ca, name)), "alpn_protocols: [h2, http/1.1]")))
	}
	// A ClientHello does not fit in this buffer.
	buffer := "bootstrap_extensions: " + list(extension("internal", "bootstrap.internal_listener.v3.InternalListener", "buffer_size_kb: 1"))
	config := listenersBootstrap([]string{
		frontListener("in", "inner"), listenerWithin("inner", listenerFilters(tlsInspector), filterChains(chain("a.test"), chain("b.test"))),
	}, clusterWithin("inner", ""))
	p := startProxy(t, strings.Replace(config, "{", "{"+buffer+", ", 1))

	for name, via := range map[string]protocol{"a.test": h1, "b.test": h2} {
		newClient(t, p.address("in"), via, &tls.Config{ServerName: name, RootCAs: ca.Pool()}).get("/").want(t, 200, name)
	}
	if tls.Client(dialRaw(t, p.address("in")), &tls.Config{ServerName: "c.test", InsecureSkipVerify: true}).Handshake() == nil {
		t.Error("a name that no chain has was served")
	}
	wantEqual(t, "handshakes", p.stat("listener.envoy_internal_inner.ssl.handshake"), 2)
	wantEqual(t, "unmatched", p.stat("listener.envoy_internal_inner.no_filter_chain_match"), 1)
	wantEqual(t, "the address", p.address("inner"), "envoy://inner/")
	wantContains(t, "/listeners", p.admin("/listeners?format=json").body, "server_listener_name")
}

func TestAnInternalListenerRestoresAddresses(t *testing.T) {
	t.Parallel()
	const prefix = "envoy.filters.listener.original_dst."
	set := func(key, value string) string {
		return mapping("object_key: "+prefix+key, "format_string: {text_format_source: "+inline(value)+"}", "shared_with_upstream: ONCE")
	}
	setState := extension("state", "filters.network.set_filter_state.v3.Config",
		"on_new_connection: "+list(set("local_ip", "[2001:db8::1]:81"), set("remote_ip", "192.0.2.9:7")))
	restoring := func(name string) string {
		return listenerWithin(name, listenerFilters(originalDstFilter), filterChains(
			namedChain("port 80", "destination_port: 80"), namedChain("by source", "source_prefix_ranges: [{address_prefix: 192.0.2.9, prefix_len: 32}]")))
	}
	p := startProxy(t, listenersBootstrap([]string{
		frontListener("to_metadata", "metadata"), frontListener("to_garbled", "garbled"),
		chainedListener("to_state", "127.0.0.1:0", filterChains(mapping("filters: "+list(setState, relayTo("state"))))),
		restoring("metadata"), restoring("garbled"), restoring("state"),
	}, clusterWithin("metadata", `local: "192.0.2.1:80"`), clusterWithin("garbled", "local: nowhere"), clusterWithin("state", "other: key")))

	for front, want := range map[string]string{
		"to_metadata": "port 80, 192.0.2.1:80, envoy://internal_client_address/",
		"to_state":    "by source, [2001:db8::1]:81, 192.0.2.9:7",
	} {
		got := dialRaw(t, p.address(front)).ask()
		wantEqual(t, front, got.body+", "+got.header.Get("x-local")+", "+got.header.Get("x-remote"), want)
	}
	dialRaw(t, p.address("to_garbled")).wantClosedByPeer()
	p.waitLog("is not an IP address and port", "garbled")
}

func TestARingOfInternalListenersEnds(t *testing.T) {
	t.Parallel()
	p := startProxy(t, listenersBootstrap([]string{frontListener("in", "ring"), listenerWithin("ring", filterChains(relayChain("ring")))}, clusterWithin("ring", "")))
	wantEqual(t, "the answer", dialRaw(t, p.address("in")).finishAndReadAll(), "")
	p.waitLog("too many internal listeners", "ring")
	wantEqual(t, "turns", p.stat("listener.envoy_internal_ring.downstream_cx_total"), 8)
	p.waitStat("listener.envoy_internal_ring.downstream_cx_active", 0)
}

func TestADiscoveredInternalListener(t *testing.T) {
	t.Parallel()
	plane := startControlPlane(t)
	push := func(version string, inner ...string) {
		resources := []string{xdsResource(ldsType, frontListener("in", "inner")), xdsResource(cdsType, clusterWithin("inner", ""))}
		if len(inner) > 0 {
			resources = append(resources, xdsResource(ldsType, listenerWithin("inner", inner...)))
		}
		plane.set(version, resources...)
		plane.waitAck(ldsType, version)
	}
	p := launchProxy(t, plane.bootstrap(modeADS).String(), "--drain-time-s", "600", "--drain-strategy", "immediate")
	push("1", filterChains(namedChain("first", "")))
	p.waitReady()
	kept := dialRaw(t, p.address("in"))
	kept.ask().want(t, 200, "first")
	wantContains(t, "/config_dump", p.admin("/config_dump?resource=dynamic_listeners").body, "internal_listener")

	push("2", filterChains(namedChain("first", ""), namedChain("unused", "destination_port: 1")))
	wantEqual(t, "updates in place", p.stat("listener_manager.listener_in_place_updated"), 1)
	wantEqual(t, "listeners draining", p.stat("listener_manager.total_listeners_draining"), 0)
	kept.ask().want(t, 200, "first")

	// The old version serves while the new one waits for a certificate that never comes.
	awaited := "common_tls_context: {tls_certificate_sds_secret_configs: [{name: absent, sds_config: " + modeADS.source("initial_fetch_timeout: 0s") + "}]}"
	push("3", filterChains(namedChain("warming", "", transportSocket("Downstream", awaited))))
	wantEqual(t, "listeners warming", p.stat("listener_manager.total_listeners_warming"), 1)
	wantEqual(t, "the answer meanwhile", dialRaw(t, p.address("in")).send("GET / HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").reply().body, "first")

	push("4", filterChains(namedChain("second", "")))
	dialRaw(t, p.address("in")).ask().want(t, 200, "second")
	kept.ask().want(t, 200, "first")
	kept.wantClosedByPeer()

	push("5")
	dialRaw(t, p.address("in")).wantClosedByPeer()
}

func TestInternalListenersServeUntilTheLastClientHasGone(t *testing.T) {
	t.Parallel()
	// The first attempt is held until the proxy is shutting down, and its retry needs a new connection.
	first := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = first.Close() })
	front := listener{routes: []string{"{match: {prefix: /}, route: {cluster: inner, timeout: 0s, retry_policy: {retry_on: reset}}}"}}
	p := startProxy(t, listenersBootstrap([]string{front.String(), listenerWithin("inner", filterChains(relayChain("up")))},
		clusterWithin("inner", ""), cluster{endpoints: []string{first.Addr().String()}}.String()), "--drain-time-s", "5")
	address := p.address("in")
	conn := dialRaw(t, address).send("GET / HTTP/1.1\r\nHost: test\r\n\r\n")
	held := must(first.Accept())(t)

	p.inspectAdminPages()
	_ = p.cmd.Process.Signal(syscall.SIGTERM)
	eventually(t, "the socket is closed", func() bool {
		probe, err := net.Dial("tcp", address)
		return err != nil || probe.Close() != nil
	})
	_ = held.Close()
	go func() {
		if retried, err := first.Accept(); err == nil {
			defer retried.Close()
			_, _ = retried.Read(make([]byte, 1))
			_, _ = fmt.Fprint(retried, "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nlate")
			_, _ = io.Copy(io.Discard, retried)
		}
	}()
	conn.reply().want(t, 200, "late")
	_ = conn.Close()
	receive(t, "the proxy to exit", p.exited)
}
