package e2e

import (
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/devca"
)

// chainSide is one end of a tunnel as Istio configures it, with the internal listener "inner".
func chainSide(listeners, clusters []string) string {
	toInner := `{name: inner, load_assignment: {cluster_name: inner, endpoints: [{lb_endpoints: [
		{endpoint: {address: {envoy_internal_address: {server_listener_name: inner}}}}]}]}, transport_socket: ` +
		extension("internal", "transport_sockets.internal_upstream.v3.InternalUpstreamTransport",
			"transport_socket: "+extension("raw", "transport_sockets.raw_buffer.v3.RawBuffer")) + "}"
	return mapping(
		"admin: {address: "+socketAddress("127.0.0.1:0")+"}",
		"bootstrap_extensions: "+list(extension("internal", "bootstrap.internal_listener.v3.InternalListener")),
		"static_resources: "+mapping("listeners: "+list(listeners...), "clusters: "+list(append(clusters, toInner)...)))
}

func chainInnerListener(filter string) string {
	return mapping("name: inner, internal_listener: {}",
		"listener_filters: "+list(extension("dst", "filters.listener.original_dst.v3.OriginalDst")),
		"filter_chains: [{filters: "+list(filter)+"}]")
}

func sharedState(key, factory, template string) string {
	return fmt.Sprintf("{object_key: %s, factory_key: %q, format_string: {text_format_source: %s}, shared_with_upstream: ONCE}",
		key, factory, inline(template))
}

func chainTLS(leaf *devca.Leaf, ca *devca.CA, peer string) string {
	return "common_tls_context: " + mapping(inlineCertificate(leaf), "alpn_protocols: [h2]", "validation_context: "+mapping(
		"trusted_ca: "+inline(ca.PEM()), fmt.Sprintf("match_typed_subject_alt_names: [{san_type: URI, matcher: {exact: %q}}]", peer)))
}

func TestIstioShapedChain(t *testing.T) {
	t.Parallel()
	const localIP, clientID, serverID = "envoy.filters.listener.original_dst.local_ip", "spiffe://test/client", "spiffe://test/server"
	backend, ca := startTunnelBackend(t), newCA(t, "mesh")
	tcpProxy := func(fields ...string) string {
		return extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: tcp", joinNonEmpty(fields))
	}

	far := startProxy(t, chainSide([]string{
		listener{
			tls:    "require_client_certificate: true, " + chainTLS(issue(t, ca, "server", serverID), ca, clientID),
			routes: []string{strings.Replace(terminatingRoute, "cluster: up", "cluster: inner", 1)},
			filters: []string{extension("connect_authority", "filters.http.set_filter_state.v3.Config", "on_request_headers: "+list(
				sharedState(localIP, "", "%REQ(:AUTHORITY)%"),
				sharedState("envoy.filters.listener.original_dst.remote_ip", "", "%DOWNSTREAM_REMOTE_ADDRESS%"),
				sharedState("io.istio.peer_principal", "istio.hashable_string", "%DOWNSTREAM_PEER_URI_SAN%"),
				sharedState("io.istio.local_principal", "istio.hashable_string", "%DOWNSTREAM_LOCAL_URI_SAN%")))},
		}.String(),
		chainInnerListener(tcpProxy("cluster: original", stdoutLog("%FILTER_STATE(io.istio.peer_principal:PLAIN)% "+
			"%FILTER_STATE(io.istio.local_principal:PLAIN)% %DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT% %DOWNSTREAM_LOCAL_ADDRESS%"))),
	}, []string{"{name: original, type: ORIGINAL_DST, lb_policy: CLUSTER_PROVIDED}"}))

	startNear := func(leaf *devca.Leaf, peer string) *proxy {
		destination := extension("destination", "filters.network.set_filter_state.v3.Config",
			"on_new_connection: "+list(sharedState(localIP, "", backend.Addr().String())))
		return startProxy(t, chainSide([]string{
			listener{network: destination + ", " + tcpProxy("cluster: inner")}.String(),
			chainInnerListener(tunnelingProxy(`hostname: "%DOWNSTREAM_LOCAL_ADDRESS%"`)),
		}, []string{cluster{endpoints: []string{far.address("in")}, protocol: h2, tls: chainTLS(leaf, ca, peer)}.String()}))
	}
	near := startNear(issue(t, ca, "client", clientID), serverID)
	conn, server := dialRaw(t, near.address("in")), backend.next()
	wantCarried(t, server, server.CloseWrite, conn, "greeting")
	wantCarried(t, conn, conn.CloseWrite, server, tunnelPayload())
	far.stdout.waitLine(t, clientID+" "+serverID+" 127.0.0.1 "+backend.Addr().String())

	conn, server = dialRaw(t, near.address("in")), backend.next()
	wantAbortPassedOn(t, conn.TCPConn, server)
	conn, server = dialRaw(t, near.address("in")), backend.next()
	wantTunnelOpen(t, conn, server)
	wantAbortPassedOn(t, server, conn.TCPConn)
	wantEqual(t, "connections that carried the tunnels", near.stat("cluster.up.upstream_cx_total"), 1)

	for _, refused := range []*proxy{
		startNear(issue(t, newCA(t, "other"), "client", clientID), serverID),
		startNear(issue(t, ca, "client", clientID), "spiffe://test/another"),
	} {
		_, _ = io.ReadAll(dialRaw(t, refused.address("in")))
		refused.waitStat("cluster.up.upstream_cx_connect_attempts_exceeded", 1)
	}
	wantEqual(t, "tunnels that reached the backend", far.stat("cluster.original.upstream_cx_total"), 3)
}
