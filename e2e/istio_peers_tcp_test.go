package e2e

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"
	// A program that tests with Istio's own types must be able to link ours too.
	_ "istio.io/api/envoy/config/filter/network/metadata_exchange"

	_ "github.com/sendling/sendling/internal/istio/istiopb"
)

const peersExchange = "envoy.tcp.metadataexchange.config.MetadataExchange"

// peersAccept takes the proxy's next connection through its handshake.
func peersAccept(t *testing.T, l net.Listener, config *tls.Config, alpn ...string) *tls.Conn {
	t.Helper()
	_ = l.(*net.TCPListener).SetDeadline(time.Now().Add(patience))
	raw := must(l.Accept())(t)
	t.Cleanup(func() { _ = raw.Close() })
	_ = raw.SetDeadline(time.Now().Add(patience))
	config = config.Clone()
	config.NextProtos = alpn
	conn := tls.Server(raw, config)
	if err := conn.Handshake(); err != nil {
		t.Fatal(err)
	}
	return conn
}

// peersSendAll puts each byte in a record of its own, and then ends its half.
func peersSendAll(t *testing.T, conn *tls.Conn, text string) {
	t.Helper()
	for i := range len(text) {
		must(io.WriteString(conn, text[i:i+1]))(t)
	}
	if err := conn.CloseWrite(); err != nil {
		t.Fatal(err)
	}
}

func TestPeersExchangePrefixes(t *testing.T) {
	t.Parallel()
	ca, plane := newCA(t, "ca"), startMeshPlane(t, meshPlaneOptions{})
	leaf := issue(t, ca, "peer.test")
	server := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = server.Close() })
	exchange := func(discovers bool) string {
		return peersExtension(peersExchange, "protocol: "+peersALPN, "additional_labels: [role]", fmt.Sprint("enable_discovery: ", discovers))
	}
	front := func(name, to string, discovers bool) string {
		return listener{
			name: name, tls: "common_tls_context: " + mapping(inlineCertificate(leaf), "alpn_protocols: ["+peersALPN+", other]"),
			network: exchange(discovers) + ", " + extension("relay", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: relay, cluster: "+to,
				peersLog("%DOWNSTREAM_REMOTE_ADDRESS% "+peersNames+" %BYTES_RECEIVED% %BYTES_SENT%")),
		}.String()
	}
	back := func(name string, discovers bool) string {
		return cluster{
			name: name, endpoints: []string{server.Addr().String()}, fields: "filters: " + list(exchange(discovers)),
			tls: "common_tls_context: {alpn_protocols: [" + peersALPN + ", other], validation_context: {trusted_ca: " + inline(ca.PEM()) + "}}",
		}.String()
	}
	web := listener{name: "web", manager: peersLog("%REQ(:path)% " + peersNames), filters: []string{
		peersExtension(peersHTTPFilter, "upstream_discovery: [{upstream_filter_state: {peer_metadata_key: upstream_peer}}]")}}
	web2 := web
	web2.name, web2.routes = "web2", peersRoutes("two")
	two := strings.Replace(back("two", false), "{http_protocol_options", "{http2_protocol_options", 1)
	peersPutWorkload(plane, meshWorkload("known", "127.0.0.1"))
	p := startProxy(t, peersBootstrap(
		[]string{front("in", "up", false), front("listener-looks", "up", true), front("cluster-looks", "looks", false), web.String(), web2.String()},
		[]string{back("up", false), back("looks", true), two, peersIstiod(plane.address)}, peersDiscovery("DELTA_GRPC")))
	p.waitStat("workload_discovery.total", 1)
	dial := func(listener, alpn string) *tls.Conn {
		conn := tls.Client(dialRaw(t, p.address(listener)).TCPConn, &tls.Config{ServerName: "peer.test", RootCAs: ca.Pool(), NextProtos: []string{alpn}})
		if err := conn.Handshake(); err != nil {
			t.Fatal(err)
		}
		return conn
	}

	ofClient, ofServer := peersPrefixOf(t, "client"), peersPrefixOf(t, "server")
	garbled := peersFrame(3, []byte{0xff, 0xff, 0xff})
	for _, test := range []struct{ name, listener, alpn, fromClient, fromServer, payload, want string }{
		{"both name themselves", "in", peersALPN, ofClient, ofServer, "hello", "client>server"},
		{"not negotiated", "in", "other", "", "", ofClient, "->-"},
		{"peers without the filter", "in", peersALPN, "", "", "x", "->-"},
		{"an end within the magic", "in", peersALPN, "", "", ofClient[:3], "->-"},
		{"prefixes that cannot be read", "in", peersALPN, garbled, garbled, "hello", "->-"},
		{"the listener's discovery", "listener-looks", "other", "", "", "hello", "known>known"},
		{"the cluster's discovery", "cluster-looks", "other", "", "", "hello", "->known"},
		{"a prefix before the cluster's discovery", "cluster-looks", peersALPN, ofClient, ofServer, "hello", "client>server"},
		{"a prefix before the listener's discovery", "listener-looks", peersALPN, ofClient, ofServer, "hello", "client>server"},
	} {
		t.Run(test.name, func(t *testing.T) {
			client := dial(test.listener, test.alpn)
			if test.alpn == peersALPN {
				peersWantOurPrefix(t, client)
			}
			peersSendAll(t, client, test.fromClient+test.payload)
			upstream := peersAccept(t, server, serverTLS(leaf, nil), test.alpn)
			if test.alpn == peersALPN {
				peersWantOurPrefix(t, upstream)
			}
			// The upstream answers only when the client has ended its half.
			wantEqual(t, "the upstream's input", string(must(io.ReadAll(upstream))(t)), test.payload)
			peersSendAll(t, upstream, test.fromServer+test.payload)
			wantEqual(t, "the client's input", string(must(io.ReadAll(client))(t)), test.payload)
			peersWantLog(t, p, client.LocalAddr().String(), fmt.Sprint(test.want, " ", len(test.payload), " ", len(test.payload)))
		})
	}
	for name, want := range map[string]int{"alpn_protocol_found": 12, "alpn_protocol_not_found": 6, "initial_header_not_found": 4, "header_not_found": 2, "metadata_added": 14} {
		wantEqual(t, name, p.stat("metadata_exchange."+name), want)
	}

	t.Run("a server that speaks first", func(t *testing.T) {
		client := dial("in", peersALPN)
		peersWantOurPrefix(t, client)
		must(io.WriteString(client, ofClient))(t)
		must(io.WriteString(peersAccept(t, server, serverTLS(leaf, nil), peersALPN), ofServer+"welcome\n"))(t)
		wantEqual(t, "the greeting", must(bufio.NewReader(client).ReadString('\n'))(t), "welcome\n")
	})
	wantResetAfter := func(t *testing.T, misbehave func(from *tls.Conn)) {
		for _, culprit := range []string{"client", "upstream"} {
			client := dial("in", peersALPN)
			peersWantOurPrefix(t, client)
			from := client
			if culprit == "upstream" {
				must(io.WriteString(client, ofClient))(t)
				from = peersAccept(t, server, serverTLS(leaf, nil), peersALPN)
			}
			misbehave(from)
			if got, err := io.ReadAll(client); len(got) > 0 || err == nil || strings.Contains(err.Error(), "timeout") {
				t.Errorf("after the %s's, the client read %q and %v, want a reset", culprit, got, err)
			}
		}
	}
	t.Run("too long a prefix", func(t *testing.T) {
		wantResetAfter(t, func(from *tls.Conn) { must(io.WriteString(from, peersFrame(1<<20, []byte("more"))))(t) })
	})
	t.Run("a prefix that is cut short", func(t *testing.T) {
		wantResetAfter(t, func(from *tls.Conn) { peersSendAll(t, from, ofClient[:12]) })
	})
	t.Run("HTTP/2 behind the prefixes", func(t *testing.T) {
		dialRaw(t, p.address("web2")).send("GET /two HTTP/1.1\r\nHost: test\r\n\r\n")
		upstream := peersAccept(t, server, serverTLS(leaf, nil), peersALPN)
		peersWantOurPrefix(t, upstream)
		must(io.WriteString(upstream, ofServer))(t)
		go new(http2.Server).ServeConn(struct{ net.Conn }{upstream}, &http2.ServeConnOpts{Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})}) //nolint:staticcheck // net/http serves only a listener.
		peersWantLog(t, p, "/two", "->server")
	})
	t.Run("a pooled connection", func(t *testing.T) {
		client := dialRaw(t, p.address("web"))
		var upstream *tls.Conn
		var requests *bufio.Reader
		for i, prefix := range []string{ofServer, ""} {
			path := fmt.Sprint("/pooled", i)
			client.send("GET " + path + " HTTP/1.1\r\nHost: test\r\n\r\n")
			if upstream == nil {
				upstream = peersAccept(t, server, serverTLS(leaf, nil), peersALPN)
				peersWantOurPrefix(t, upstream)
				requests = bufio.NewReader(upstream)
			}
			wantEqual(t, "the path", must(http.ReadRequest(requests))(t).URL.Path, path)
			must(io.WriteString(upstream, prefix+"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"))(t)
			client.reply().want(t, 200, "ok")
			peersWantLog(t, p, path, "->server")
		}
	})
}

func TestPeersConfigurationIsRefused(t *testing.T) {
	t.Parallel()
	up := cluster{endpoints: []string{closedAddress(t)}, fields: "filters: " + list(
		extension("echo", "filters.network.echo.v3.Echo"), peersExtension(peersExchange))}
	aggregate := mapping("name: both, lb_policy: CLUSTER_PROVIDED", "filters: "+list(peersExtension(peersExchange, "protocol: "+peersALPN)),
		"cluster_type: "+extension("aggregate", "clusters.aggregate.v3.ClusterConfig", "clusters: [up]"))
	in := listener{filters: []string{peersExtension("istio.envoy.config.filter.http.alpn.v2alpha1.FilterConfig", `alpn_override: [{alpn_override: ["a,b"]}]`)}}
	output, err := sendling(t, "--mode", "validate", "-c", writeFile(t, "envoy.yaml", peersBootstrap([]string{in.String()}, []string{up.String(), aggregate}))).CombinedOutput()
	if err == nil {
		t.Error("the configuration is valid")
	}
	wantContains(t, "the errors", string(output), "envoy.extensions.filters.network.echo.v3.Echo is not supported as a cluster's network filter",
		"no protocol is given", "this is not the name of one protocol", "filters: each of the listed clusters has its own")
}
