package e2e

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/sendling/sendling/internal/devca"
)

const (
	hboneSocketPeerID   = "spiffe://example.org/ns/shop/sa/api"
	hboneSocketClientID = "spiffe://example.org/ns/shop/sa/web"
)

// hboneSocketRig is net/http as an HBONE peer, and an SDS server with what its client needs.
// The two sides have different CAs.
type hboneSocketRig struct {
	t                  *testing.T
	peer               *upstream
	sds                *sdsServer
	clientCA, serverCA *devca.CA
	// withToken has the client send the secret "token".
	withToken bool
}

// startHBONESocketRig relays to target each CONNECT that admit, if it is not nil, lets in.
func startHBONESocketRig(t *testing.T, target string, admit func(*http.Request) bool) *hboneSocketRig {
	r := &hboneSocketRig{t: t, sds: startSDS(t), clientCA: newCA(t, "client CA"), serverCA: newCA(t, "server CA")}
	r.sds.pushCertificate("workload", issue(t, r.clientCA, "web", hboneSocketClientID))
	r.sds.pushBundle("peer-ca", r.serverCA)
	r.peer = startTLSUpstream(t, serverTLS(issue(t, r.serverCA, "api", hboneSocketPeerID), r.clientCA), func(w http.ResponseWriter, req *http.Request) {
		if req.Method != http.MethodConnect || admit != nil && !admit(req) {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		relayHBONESocket(w, req, target)
	})
	return r
}

func relayHBONESocket(w http.ResponseWriter, req *http.Request, target string) {
	conn, err := net.Dial("tcp", target)
	if err != nil {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	var sending sync.WaitGroup
	defer sending.Wait()
	defer req.Body.Close()
	defer conn.Close()
	sending.Go(func() {
		if _, err := io.Copy(conn, req.Body); err != nil {
			_ = conn.Close()
		}
		_ = conn.(*net.TCPConn).CloseWrite()
	})
	for buf := make([]byte, 32<<10); err == nil; {
		w.(http.Flusher).Flush()
		var n int
		n, err = conn.Read(buf)
		_, _ = w.Write(buf[:n])
	}
}

// socket returns a cluster's field. The peer is on the endpoint's own IP address.
func (r *hboneSocketRig) socket(identity string, fields ...string) string {
	if r.withToken {
		fields = append(fields, "bearer_token: "+fromSDS("token"))
	}
	return "transport_socket: " + mapping("name: hbone", "typed_config: "+mapping(
		`"@type": type.googleapis.com/sendling.hbone.v1.Upstream`,
		"peer_port: "+portOfUpstream(r.t, r.peer), "peer_identities: "+list(strconv.Quote(identity)),
		"certificate: "+fromSDS("workload"), "ca_bundle: "+fromSDS("peer-ca"), joinNonEmpty(fields)))
}

func (r *hboneSocketRig) start(l listener, c cluster) *proxy {
	return startProxy(r.t, gateway(l, c, r.sds.cluster()))
}

func (r *hboneSocketRig) startTCP(endpoint string) *proxy {
	tcpProxy := extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: in, cluster: up")
	return r.start(listener{network: tcpProxy}, cluster{endpoints: []string{endpoint}, fields: r.socket(hboneSocketPeerID)})
}

// startHBONESocketEcho returns the address of a server that echoes, and says "bye" after the end of its input.
func startHBONESocketEcho(t *testing.T) string {
	server := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = server.Close() })
	go func() {
		for conn, err := server.Accept(); err == nil; conn, err = server.Accept() {
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
				_, _ = io.WriteString(conn, "bye")
			}()
		}
	}()
	return server.Addr().String()
}

func hboneSocketEchoes(conn *rawConn) bool {
	got := make([]byte, 4)
	if _, err := io.WriteString(conn, "ping"); err != nil {
		return false
	}
	_, err := io.ReadFull(conn, got)
	return err == nil && string(got) == "ping"
}

func TestHTTPClusterBehindHBONE(t *testing.T) {
	forEachTCPPairing(t, func(t *testing.T, down, up protocol) {
		u := startUpstream(t, nil)
		r := startHBONESocketRig(t, u.address(), nil)
		c := u.cluster(up)
		c.fields = r.socket(hboneSocketPeerID)
		p := r.start(listener{}, c)
		for c, i := p.client(down), 0; i < 3; i++ {
			c.get("/").want(t, 200, "ok")
		}
		connect := r.peer.last(t)
		wantEqual(t, "tunnels", len(r.peer.seen()), 1)
		wantEqual(t, "authority", connect.Host, u.address())
		wantEqual(t, "client", connect.TLS.PeerCertificates[0].URIs[0].String(), hboneSocketClientID)
		wantEqual(t, "TLS version", connect.TLS.Version, tls.VersionTLS13)
		wantEqual(t, "SNI", connect.TLS.ServerName, "")
	})
}

func TestHBONESocketReplacesATunnelThatTheUpstreamClosed(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	r := startHBONESocketRig(t, u.address(), nil)
	p := r.start(listener{}, cluster{endpoints: []string{u.address()}, fields: r.socket(hboneSocketPeerID)})
	c := p.client(h1)
	for range 5 {
		c.get("/").want(t, 200, "ok")
		u.CloseClientConnections()
	}
	wantEqual(t, "connections to the peer", r.peer.connections.Load(), 1)
}

func TestHBONESocketWithTLSInsideAndAHostName(t *testing.T) {
	t.Parallel()
	ca, token := newCA(t, "inner CA"), newSecret()
	u := startTLSUpstream(t, serverTLS(issue(t, ca, "localhost"), nil), nil)
	r := startHBONESocketRig(t, u.address(), nil)
	r.sds.pushToken("api-key", token)
	named := "localhost:" + portOfUpstream(t, u)
	inner := transportSocket("Upstream", "auto_host_sni: true, auto_sni_san_validation: true, common_tls_context: {validation_context: {trusted_ca: "+inline(ca.PEM())+"}}")
	p := r.start(listener{}, cluster{
		endpoints: []string{named}, filters: []string{injector(fromSDS("api-key"))},
		fields: "type: LOGICAL_DNS, dns_lookup_family: V4_ONLY, " + r.socket(hboneSocketPeerID, "use_hostname: true, sni: peer.example.org", inner),
	})
	p.client(h1).get("/").want(t, 200, "ok")
	wantEqual(t, "authority", r.peer.last(t).Host, named)
	wantEqual(t, "outer SNI", r.peer.last(t).TLS.ServerName, "peer.example.org")
	wantEqual(t, "inner SNI", u.last(t).TLS.ServerName, "localhost")
	wantEqual(t, "credential at the peer", r.peer.last(t).Header.Get("Authorization"), "")
	wantEqual(t, "credential at the upstream", u.last(t).Header.Get("Authorization"), token)
}

func TestTCPClusterBehindHBONE(t *testing.T) {
	t.Parallel()
	echo := startHBONESocketEcho(t)
	r := startHBONESocketRig(t, echo, nil)
	p := r.startTCP(echo)
	first, second := dialRaw(t, p.address("in")), dialRaw(t, p.address("in"))
	wantEqual(t, "both tunnels echo", hboneSocketEchoes(first) && hboneSocketEchoes(second), true)
	wantEqual(t, "connections to the peer", r.peer.connections.Load(), 1)

	payload := strings.Repeat("0123456789", 300_000)
	go func() {
		_, _ = io.WriteString(first, payload)
		_ = first.CloseWrite()
	}()
	wantEqual(t, "the payload and the words after a half-close came back", string(must(io.ReadAll(first))(t)) == payload+"bye", true)
	_ = second.Close()
	p.waitStat("cluster.up.upstream_cx_active", 0)
}

func TestHBONESocketHandshakeFailures(t *testing.T) {
	t.Parallel()
	for name, tt := range map[string]struct {
		identity string
		spoil    func(*hboneSocketRig)
		log      []string
	}{
		"wrong identity": {hboneSocketPeerID + "2", func(*hboneSocketRig) {}, []string{"refused_by=sendling", "is not for " + hboneSocketPeerID + "2"}},
		"server of another CA": {hboneSocketPeerID, func(r *hboneSocketRig) { r.sds.pushBundle("peer-ca", r.clientCA) },
			[]string{"refused_by=sendling", "is not signed by this bundle"}},
		"client of another CA": {hboneSocketPeerID, func(r *hboneSocketRig) { r.sds.pushCertificate("workload", issue(r.t, r.serverCA, "web")) },
			[]string{"refused_by=upstream", "client_certificate=workload"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			u := startUpstream(t, nil)
			r := startHBONESocketRig(t, u.address(), nil)
			r.withToken = true
			r.sds.pushToken("token", newSecret())
			tt.spoil(r)
			p := r.start(listener{}, cluster{endpoints: []string{u.address()}, fields: r.socket(tt.identity)})
			wantEqual(t, "status", p.client(h1).get("/").status, 503)
			p.waitLog(append(tt.log, "TLS handshake failed", "cluster=up")...)
			wantEqual(t, "requests that the peer and the upstream saw", len(r.peer.seen())+len(u.seen()), 0)
		})
	}
}

func TestHBONESocketRotatesItsCertificate(t *testing.T) {
	t.Parallel()
	echo := startHBONESocketEcho(t)
	r := startHBONESocketRig(t, echo, nil)
	p := r.startTCP(echo)
	old := dialRaw(t, p.address("in"))
	wantEqual(t, "the first tunnel echoes", hboneSocketEchoes(old), true)

	r.sds.pushCertificate("workload", issue(t, r.clientCA, "renewed", hboneSocketClientID))
	p.waitStat("sds.workload.update_success", 2)
	wantEqual(t, "a new tunnel echoes", hboneSocketEchoes(dialRaw(t, p.address("in"))), true)
	wantEqual(t, "its certificate", clientName(r.peer.last(t).TLS), "renewed")

	r.sds.pushBundle("peer-ca", r.clientCA)
	p.waitStat("sds.peer-ca.update_success", 2)
	wantEqual(t, "a tunnel to a peer that is no longer trusted echoes", hboneSocketEchoes(dialRaw(t, p.address("in"))), false)
	wantEqual(t, "the first tunnel still echoes", hboneSocketEchoes(old), true)
}

func TestHBONESocketBearsAJWT(t *testing.T) {
	t.Parallel()
	echo, idp, key := startHBONESocketEcho(t), &issuer{t: t, name: "idp"}, newKey(t, "k")
	subjects := make(chan string, 8)
	r := startHBONESocketRig(t, echo, func(req *http.Request) bool {
		var claims jwt.Claims
		token, err := jwt.ParseSigned(strings.TrimPrefix(req.Header.Get("Authorization"), "Bearer "), []jose.SignatureAlgorithm{jose.ES256})
		if err != nil || token.Claims(key.Public(), &claims) != nil {
			return false
		}
		subjects <- claims.Subject
		return true
	})
	without := r.startTCP(echo)
	wantEqual(t, "a tunnel without a token echoes", hboneSocketEchoes(dialRaw(t, without.address("in"))), false)
	without.waitLog("the HBONE peer refused a tunnel", "status=401")

	r.withToken = true
	r.sds.pushToken("token", strings.TrimPrefix(idp.bearer(key, "first", time.Hour), "Bearer "))
	p := r.startTCP(echo)
	old := dialRaw(t, p.address("in"))
	wantEqual(t, "a tunnel with a token echoes", hboneSocketEchoes(old), true)
	wantEqual(t, "subject", receive(t, "a CONNECT", subjects), "first")

	r.sds.pushToken("token", idp.bearer(key, "second", time.Hour))
	p.waitStat("sds.token.update_success", 2)
	wantEqual(t, "a tunnel with the next token echoes", hboneSocketEchoes(dialRaw(t, p.address("in"))), true)
	wantEqual(t, "subject", receive(t, "a CONNECT", subjects), "second")
	wantEqual(t, "connections to the peer", p.stat("cluster.up.hbone.connections"), 1)

	r.sds.pushToken("token", "")
	p.waitStat("sds.token.update_success", 3)
	connects := len(r.peer.seen())
	wantEqual(t, "a tunnel echoes while the token is missing", hboneSocketEchoes(dialRaw(t, p.address("in"))), false)
	wantEqual(t, "CONNECTs", len(r.peer.seen()), connects)
	wantEqual(t, "token_missing", p.stat("cluster.up.hbone.token_missing"), 1)
	wantEqual(t, "the first tunnel still echoes", hboneSocketEchoes(old), true)
}

func TestHBONEExamples(t *testing.T) {
	t.Parallel()
	ca, idp, key := newCA(t, "mesh CA"), &issuer{t: t, name: "https://idp.example.org"}, newKey(t, "k")
	release := make(chan struct{})
	u := startUpstream(t, func(w http.ResponseWriter, req *http.Request) {
		// Each request then needs a tunnel of its own.
		w.Header().Set("Connection", "close")
		if req.URL.Path == "/held" {
			w.(http.Flusher).Flush()
			select {
			case <-release:
			case <-req.Context().Done():
			}
		}
		_, _ = io.WriteString(w, "ok")
	})
	pair := func(identity string) string {
		leaf := issue(t, ca, "workload", identity)
		return writeFile(t, "pair.pem", fmt.Sprintf("%s%s", leaf.CertPEM, leaf.KeyPEM))
	}
	bundle := writeFile(t, "ca.pem", string(ca.PEM()))
	keys := must(json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{key.Public()}}))(t)
	server := startProxy(t, localExample(t, "hbone-server.yaml", "9902", "0", "15008", "0", "8080", portOfUpstream(t, u),
		"server.pem", pair(hboneSocketPeerID), "ca.pem", bundle, "keys.json", writeFile(t, "keys.json", string(keys))))
	startClient := func(pairs ...string) (*proxy, *client) {
		p := startProxy(t, localExample(t, "hbone.yaml", append(pairs, "127.0.0.1:15008", server.address("hbone"), "8080", portOfUpstream(t, u),
			"client.pem", pair(hboneSocketClientID), "ca.pem", bundle)...))
		return p, newClient(t, p.address("gateway"), h1, nil)
	}

	token := writeFile(t, "token.txt", idp.bearer(key, "web", time.Hour))
	_, without := startClient("token.txt", token, "bearer_token: {name: peer-token}", "")
	wantContains(t, "reply without a token", without.get("/").body, "the peer answered 401")

	p, c := startClient("token.txt", token)
	c.get("/").want(t, 200, "ok")
	wantEqual(t, "token at the upstream", u.last(t).Header.Get("Authorization"), "")

	held := must(c.http.Do(c.request("GET", "/held", nil)))(t)
	defer held.Body.Close()
	rotate := func(bearer string, status int) {
		if err := os.Rename(writeFile(t, "next.txt", bearer), token); err != nil {
			t.Fatal(err)
		}
		eventually(t, fmt.Sprint("new tunnels get ", status), func() bool { return c.get("/").status == status })
	}
	rotate(idp.bearer(newKey(t, "k"), "forger", time.Hour), 503)
	rotate(idp.bearer(key, "web", 2*time.Hour), 200)
	close(release)
	wantEqual(t, "the reply that was held meanwhile", string(must(io.ReadAll(held.Body))(t)), "ok")
	wantEqual(t, "connections to the peer", p.stat("cluster.api.hbone.connections"), 1)
}

// Istio's shape: a match sends an endpoint to an internal listener, which tunnels to an ORIGINAL_DST cluster.
func TestHBONESocketMatchLeadsThroughAnInternalListener(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	r := startHBONESocketRig(t, u.address(), nil)
	internalUpstream := extension("internal", "transport_sockets.internal_upstream.v3.InternalUpstreamTransport",
		"passthrough_metadata: [{kind: {host: {}}, name: envoy.filters.listener.original_dst}]",
		"transport_socket: "+extension("raw", "transport_sockets.raw_buffer.v3.RawBuffer"))
	up := fmt.Sprintf(`{name: up, transport_socket_matches: [{name: hbone, match: {tunnel: http}, transport_socket: %s}],
		load_assignment: {cluster_name: up, endpoints: [{lb_endpoints: [{
			endpoint: {address: {envoy_internal_address: {server_listener_name: originate, endpoint_id: %q}}},
			metadata: {filter_metadata: {envoy.transport_socket_match: {tunnel: http}, envoy.filters.listener.original_dst: {local: %[2]q}}}}]}]}}`,
		internalUpstream, u.address())
	originate := mapping("name: originate, type: ORIGINAL_DST, lb_policy: CLUSTER_PROVIDED, http2_protocol_options: {allow_connect: true}",
		"original_dst_lb_config: {upstream_port_override: "+portOfUpstream(t, r.peer)+"}",
		transportSocket("Upstream", "common_tls_context: "+mapping(
			"tls_certificate_sds_secret_configs: "+list(fromSDS("workload")), "validation_context_sds_secret_config: "+fromSDS("peer-ca"))))
	inner := mapping("name: originate, internal_listener: {}",
		"listener_filters: "+list(extension("original_dst", "filters.listener.original_dst.v3.OriginalDst")),
		"filter_chains: "+list("{filters: "+list(extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy",
			`stat_prefix: originate, cluster: originate, tunneling_config: {hostname: "%DOWNSTREAM_LOCAL_ADDRESS%"}`))+"}"))
	p := startProxy(t, mapping("node: {id: test, cluster: test}", "admin: {address: "+socketAddress("127.0.0.1:0")+"}",
		"bootstrap_extensions: "+list(extension("internal", "bootstrap.internal_listener.v3.InternalListener")),
		"static_resources: "+mapping("listeners: "+list(listener{}.String(), inner), "clusters: "+list(up, originate, r.sds.cluster().String()))))

	p.client(h1).get("/").want(t, 200, "ok")
	wantEqual(t, "authority", r.peer.last(t).Host, u.address())
	wantContains(t, "/clusters", p.admin("/clusters").body, "up::envoy://originate/"+u.address()+"::rq_total::1", "originate::"+r.peer.address()+"::rq_total::1")
}
