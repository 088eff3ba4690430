package e2e

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

const peersHTTPFilter = "io.istio.http.peer_metadata.Config"

func peersRoutes(clusters ...string) (routes []string) {
	for _, name := range clusters {
		routes = append(routes, "{match: {prefix: /"+name+"}, route: {cluster: "+name+"}}")
	}
	return routes
}

func peersMarked(c cluster, name, istioMetadata string) string {
	c.name, c.fields = name, "metadata: {filter_metadata: {istio: "+mapping(istioMetadata)+"}}"
	return c.String()
}

func peersPadded(value string, size int) string { return value + strings.Repeat("=", size-len(value)) }

func TestPeersExchangeHeaders(t *testing.T) {
	t.Parallel()
	server := peersHeaderOf(t, "server")
	u := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set(peersHeader, server)
		w.Header().Set(peersIDHeader, "server")
	})
	const headers = "[{istio_headers: {}}]"
	routes := peersRoutes("mesh", "external", "PassthroughCluster", "silent")
	in := listener{routes: routes, filters: []string{peersExtension(peersHTTPFilter, "additional_labels: [role]",
		"downstream_discovery: "+headers, "upstream_discovery: "+headers, "downstream_propagation: "+headers,
		"upstream_propagation: [{istio_headers: {skip_external_clusters: true}}]")}}
	in.manager = peersLog("%REQ(:path)% " + peersNames + "\ntext%REQ(:path)% %FILTER_STATE(downstream_peer:PLAIN)%\n" +
		"cel%REQ(:path)% %CEL(filter_state.upstream_peer.namespace)% %CEL(filter_state.downstream_peer.labels['role'])%")
	// A gateway takes no client at its word.
	gate := listener{name: "gate", routes: routes, manager: peersLog("%REQ(:path)% " + peersNames), filters: []string{
		peersExtension(peersHTTPFilter, "additional_labels: [role]", "upstream_discovery: "+headers, "upstream_propagation: "+headers)}}
	p := startProxy(t, peersBootstrap([]string{in.String(), gate.String()}, []string{
		peersMarked(u.cluster(h2), "mesh", ""), peersMarked(u.cluster(h1), "external", "external: true"),
		peersMarked(u.cluster(h1), "PassthroughCluster", ""), peersMarked(u.cluster(h1), "silent", "disable_mx: true"),
	}))
	c, claim := p.client(h1), []string{peersHeader, peersHeaderOf(t, "client"), peersIDHeader, "client"}
	wantOurs := func(header http.Header) {
		t.Helper()
		peersWantOurHeader(t, header.Values(peersHeader))
		wantEqual(t, "the id", strings.Join(header.Values(peersIDHeader), ","), peersNodeID)
	}
	wantNone := func(what string, header http.Header) {
		t.Helper()
		wantEqual(t, what, header.Get(peersHeader)+header.Get(peersIDHeader), "")
	}

	wantOurs(c.get("/mesh/both", claim...).header)
	wantOurs(u.last(t).Header)
	peersWantLog(t, p, "/mesh/both", "client>server")
	peersWantLog(t, p, "text/mesh/both", "type=job,workload=client,name=client-0,cluster=two,namespace=shop,service=s,app=a,version=v2,labels[]role=buyer")
	peersWantLog(t, p, "cel/mesh/both", "shop buyer")

	wantNone("the answer to a client outside the mesh", c.get("/mesh/stranger").header)
	peersWantLog(t, p, "/mesh/stranger", "->server")
	for _, path := range []string{"/external", "/PassthroughCluster", "/silent"} {
		c.get(path, claim...).want(t, 200, "")
		wantNone("the request for "+path, u.last(t).Header)
	}

	for name, test := range map[string]struct{ value, want string }{
		"same-id":   {peersHeaderOf(t, "other"), "other"},
		"unpadded":  {strings.TrimRight(peersHeaderOf(t, "bare"), "="), "bare"},
		"garbled":   {"!!", "-"},
		"no-struct": {"/////w==", "-"},
		"two-lines": {peersHeaderOf(t, "a\nb"), "-"},
		"two-pairs": {peersHeaderOf(t, "a,workload=b"), "-"},
		"at-limit":  {peersPadded(peersHeaderOf(t, "full"), 8<<10), "full"},
		"oversized": {peersPadded(peersHeaderOf(t, "over"), 8<<10+1), "-"},
		"long":      {peersHeaderOf(t, strings.Repeat("a", 400)), "-"},
	} {
		c.get("/mesh/"+name, peersHeader, test.value, peersIDHeader, "client").want(t, 200, "")
		peersWantLog(t, p, "/mesh/"+name, test.want+">server")
	}

	c = newClient(t, p.address("gate"), h2, nil)
	wantNone("a gateway's answer", c.get("/external/gate", claim...).header)
	wantOurs(u.last(t).Header)
	peersWantLog(t, p, "/external/gate", "->server")
	c.get("/silent/gate", claim...).want(t, 200, "")
	wantNone("a gateway's request", u.last(t).Header)
}

func TestPeersAreDiscoveredByAddress(t *testing.T) {
	t.Parallel()
	u, plane := startUpstream(t, nil), startMeshPlane(t, meshPlaneOptions{})
	in := listener{
		routes:  peersRoutes("up", "down"),
		manager: peersLog("%REQ(:path)% " + peersNames + "\ntext%REQ(:path)% %FILTER_STATE(downstream_peer:PLAIN)%"),
		filters: []string{peersExtension(peersHTTPFilter, "downstream_discovery: [{workload_discovery: {}}, {baggage: {}}]",
			"upstream_discovery: [{workload_discovery: {}}]", "downstream_propagation: [{baggage: {}}]", "upstream_propagation: [{baggage: {}}]")},
	}
	plane.stop()
	// It becomes ready although istiod is away.
	p := startProxy(t, peersBootstrap([]string{in.String()}, []string{
		u.cluster(h1).String(), cluster{name: "down", endpoints: []string{closedAddress(t)}}.String(), peersIstiod(plane.address),
	}, peersDiscovery("DELTA_GRPC")))
	c, asked := p.client(h1), 0
	const baggage = "other=1, k8s.pod.name=claimed;p=1,service.name=s,service.version=v3,k8s.namespace.name=n"
	wantNames := func(path, want string, headers ...string) (got reply, mark string) {
		t.Helper()
		asked++
		mark = fmt.Sprint(path, "/", asked)
		got = c.get(mark, append(headers, "baggage", baggage)...)
		peersWantLog(t, p, mark, want)
		return got, "text" + mark
	}
	got, text := wantNames("/up", "claimed>-")
	peersWantLog(t, p, text, "type=pod,workload=claimed,namespace=n,service=s,revision=v3,app=s,version=v3")
	wantEqual(t, "the answer's baggage", got.header.Get("baggage"), peersOwnBaggage)
	wantEqual(t, "the request's baggage", u.last(t).Header.Get("baggage"), peersOwnBaggage)

	put := func(name, network string, mode workloadpb.Workload_NetworkMode, updates int) {
		w := meshWorkload(name, "127.0.0.1")
		w.Network, w.NetworkMode = network, mode
		peersPutWorkload(plane, w)
		if updates == 1 {
			plane.start()
		}
		p.waitStat("workload_discovery.update_success", updates)
	}
	put("first", "near", workloadpb.Workload_STANDARD, 1)
	wantEqual(t, "addresses", p.stat("workload_discovery.total"), 1)
	_, text = wantNames("/up", "first>first")
	peersWantLog(t, p, text, "type=deployment,workload=first,name=first,namespace=shop,service=first,revision=v1,app=first,version=v1,identity="+meshIdentity("first"))
	wantNames("/down", "first>first")
	wantNames("/up", "first>first", "x-forwarded-network", "near")
	wantNames("/up", "claimed>first", "x-forwarded-network", "far")

	put("abroad", "far", workloadpb.Workload_STANDARD, 2)
	put("daemon", "near", workloadpb.Workload_HOST_NETWORK, 3)
	wantNames("/up", "first>first")
	// The address is given to a new pod before the old one is withdrawn.
	put("second", "near", workloadpb.Workload_STANDARD, 4)
	wantNames("/up", "second>second")
	for i, step := range []struct{ gone, want string }{{"first", "second>second"}, {"second", "abroad>abroad"}, {"abroad", "claimed>-"}} {
		plane.remove(meshWorkload(step.gone, "127.0.0.1").GetUid())
		p.waitStat("workload_discovery.update_success", 5+i)
		wantNames("/up", step.want)
	}
	wantEqual(t, "addresses at the end", p.stat("workload_discovery.total"), 0)
	wantEqual(t, "rejections", len(plane.rejections()), 0)
}

func TestPeersALPNIsOverridden(t *testing.T) {
	t.Parallel()
	ca, offers := newCA(t, "ca"), make(chan string, 16)
	config := serverTLS(issue(t, ca, "up.test"), nil)
	config.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		offers <- strings.Join(hello.SupportedProtos, " ")
		return nil, nil
	}
	u := startTLSUpstream(t, config, nil)
	secured := func(via protocol) cluster {
		c := u.cluster(via)
		c.tls = "common_tls_context: {alpn_protocols: [own, http/1.1], validation_context: {trusted_ca: " + inline(ca.PEM()) + "}}"
		return c
	}
	routes := peersRoutes("one", "two", "user", "auto")
	auto := strings.Replace(peersMarked(secured(h2), "auto", ""), "explicit_http_config", "auto_config", 1)
	in := listener{routes: routes, filters: []string{`{name: istio.alpn, typed_config: {
		"@type": type.googleapis.com/istio.envoy.config.filter.http.alpn.v2alpha1.FilterConfig, alpn_override: [
		{alpn_override: [istio-http/1.0]}, {upstream_protocol: HTTP11, alpn_override: [istio-http/1.1, istio, http/1.1]},
		{upstream_protocol: HTTP2, alpn_override: [istio-h2, istio, h2]}]}}`}}
	p := startProxy(t, peersBootstrap([]string{in.String(), listener{name: "plain", routes: routes}.String()}, []string{
		peersMarked(secured(h1), "one", ""), peersMarked(secured(h2), "two", ""), peersMarked(secured(h1), "user", `alpn_override: "false"`),
		auto, peersIstiod(closedAddress(t)),
	}, peersDiscovery("GRPC")))
	p.waitLog("no peer is named by its address", "DELTA_GRPC")

	overriding, plain := p.client(h2), newClient(t, p.address("plain"), h1, nil)
	for _, step := range []struct {
		c           *client
		path, offer string
	}{
		{overriding, "/one", "istio-http/1.1 istio http/1.1"},
		{plain, "/one", "own http/1.1"}, // It cannot have the connection that is idle.
		{overriding, "/two", "istio-h2 istio h2"},
		{overriding, "/user", "own http/1.1"},
		{overriding, "/auto", "istio-h2 istio h2"},
	} {
		step.c.get(step.path).want(t, 200, "ok")
		wantEqual(t, "the offer for "+step.path, receive(t, "a handshake", offers), step.offer)
	}
	wantEqual(t, "the version that auto_config agreed on", u.last(t).ProtoMajor, 2)
	overriding.get("/two").want(t, 200, "ok")
	wantEqual(t, "connections", u.connections.Load(), 5)
}

func TestPeersAreNamedByATunnelsBaggage(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "ca")
	// This peer answers one request within each tunnel.
	u := startTLSUpstream(t, serverTLS(issue(t, ca, "up.test", meshIdentity("far")), nil), func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("baggage", "k8s.deployment.name=far,k8s.namespace.name=shop")
		_ = http.NewResponseController(w).Flush()
		if _, err := http.ReadRequest(bufio.NewReader(r.Body)); err == nil {
			_, _ = io.WriteString(w, "HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\nok")
		}
	})
	hbone := u.cluster(h2)
	hbone.name, hbone.tls = "hbone", "common_tls_context: {validation_context: {trusted_ca: "+inline(ca.PEM())+"}}"
	originate := func(name, propagate string) string {
		return mapping("name: "+name, "internal_listener: {}", "filter_chains: [{filters: "+list(
			peersExtension("envoy.extensions.network_filters.peer_metadata.Config", "baggage_key: io.istio.baggage"),
			extension("tunnel", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: tunnel, cluster: hbone", "tunneling_config: "+mapping(
				`hostname: "far.test:80"`, "propagate_response_headers: "+propagate, `headers_to_add: [
				{header: {key: baggage, value: "%FILTER_STATE(io.istio.baggage:PLAIN)%"}},
				{header: {key: x-client, value: "%FILTER_STATE(downstream_peer:FIELD:workload)%"}}]`)))+"}]")
	}
	within := func(name, listener, hostMetadata string, fields ...string) string {
		return mapping("name: "+name, "load_assignment: {cluster_name: "+name+", endpoints: [{lb_endpoints: ["+mapping(
			"endpoint: {address: {envoy_internal_address: {server_listener_name: "+listener+"}}}", "metadata: {filter_metadata: "+mapping(hostMetadata)+"}")+"]}]}",
			"transport_socket: "+extension("internal", "transport_sockets.internal_upstream.v3.InternalUpstreamTransport",
				"transport_socket: "+extension("raw", "transport_sockets.raw_buffer.v3.RawBuffer")), joinNonEmpty(fields))
	}
	const (
		disabled = "istio.peer_metadata: {disable_baggage_discovery: true}"
		listed   = `envoy.filters.listener.original_dst: {local: "192.0.2.1:80"}`
	)
	filters := "filters: " + list(peersExtension("envoy.extensions.network_filters.peer_metadata.UpstreamConfig"))
	in := listener{
		routes:  peersRoutes("told", "unfiltered", "unpropagated", "host-off", "cluster-off", "listed", "abroad"),
		manager: peersLog("%REQ(:path)% " + peersNames + " %FILTER_STATE(upstream_peer:PLAIN)%"),
		filters: []string{peersExtension(peersHTTPFilter, "shared_with_upstream: true", "downstream_discovery: [{baggage: {}}]",
			"upstream_discovery: [{workload_discovery: {}}, {upstream_filter_state: {peer_metadata_key: upstream_peer}}]")},
	}
	unshared := listener{name: "unshared", routes: in.routes, filters: []string{peersExtension(peersHTTPFilter, "downstream_discovery: [{baggage: {}}]")}}
	plane := startMeshPlane(t, meshPlaneOptions{})
	peersPutWorkload(plane, meshWorkload("known", "192.0.2.1"))
	p := startProxy(t, peersBootstrap([]string{in.String(), unshared.String(), originate("originate", "true"), originate("deaf", "false")}, []string{
		hbone.String(), peersIstiod(plane.address), within("told", "originate", "", filters), within("unfiltered", "originate", ""),
		within("unpropagated", "deaf", "", filters), within("host-off", "originate", disabled, filters),
		within("cluster-off", "originate", "", filters, "metadata: {filter_metadata: {"+disabled+"}}"),
		within("listed", "originate", listed, filters), within("abroad", "originate", listed+", istio: {double_hbone: {}}", filters),
	}, peersDiscovery("DELTA_GRPC")))
	p.waitStat("workload_discovery.total", 1)

	far := "far type=deployment,workload=far,namespace=shop,identity=" + meshIdentity("far")
	for path, want := range map[string]string{
		"/told": far, "/abroad": far, "/unfiltered": "- -", "/unpropagated": "- -", "/host-off": "- -", "/cluster-off": "- -",
		"/listed": "known type=deployment,workload=known,name=known,namespace=shop,service=known,revision=v1,app=known,version=v1,identity=" + meshIdentity("known"),
	} {
		p.client(h1).get(path, "baggage", "k8s.pod.name=near").want(t, 200, "ok")
		peersWantLog(t, p, path, "near>"+want)
		wantEqual(t, "the tunnel's baggage", u.last(t).Header.Get("baggage"), peersOwnBaggage)
		wantEqual(t, "the client that the internal listener knows", u.last(t).Header.Get("x-client"), "near")
	}
	newClient(t, p.address("unshared"), h1, nil).get("/told", "baggage", "k8s.pod.name=near").want(t, 200, "ok")
	wantEqual(t, "the client, unshared", strings.Trim(u.last(t).Header.Get("x-client"), "-"), "")
}
