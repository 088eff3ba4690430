package e2e

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quic-go/quic-go/http3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
)

// http3Chain answers with its name and what it knows of the connection.
func http3Chain(name, match, socket string) string {
	return http3ChainTo(match, socket, "direct_response: {status: 200, body: "+inline(name)+"}, response_headers_to_add: "+
		`[{header: {key: x-seen, value: "%PROTOCOL% %REQUESTED_SERVER_NAME% %DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT% %DOWNSTREAM_PEER_SUBJECT%"}}]`)
}

func http3ChainTo(match, socket, action string, filters ...string) string {
	return mapping("filter_chain_match: "+mapping(match), "transport_socket: "+socket, "filters: "+list(
		extension("http", "filters.network.http_connection_manager.v3.HttpConnectionManager", "stat_prefix: in, codec_type: HTTP3",
			`route_config: {virtual_hosts: [{name: all, domains: ["*"], routes: [{match: {prefix: /}, `+action+"}]}]}",
			"http_filters: "+list(joinNonEmpty(filters), extension("router", "filters.http.router.v3.Router")))))
}

func http3Listener(name, options string, chains ...string) string {
	return mapping("name: "+name, "stat_prefix: "+name, quicListenerFields(options), "filter_chains: "+list(chains...))
}

// http3Bootstrap is b with listeners that are written out.
func http3Bootstrap(b bootstrap, listeners ...string) string {
	return strings.Replace(b.String(), "listeners: []", "listeners: "+list(listeners...), 1)
}

func (c *client) http3Fails(what string) {
	c.t.Helper()
	if got, err := c.try(c.request(http.MethodGet, "/", nil)); err == nil {
		c.t.Errorf("%s got %d %q", what, got.status, got.body)
	}
}

func TestHTTP3ClientGetsAJWTCheckedAndATokenInjected(t *testing.T) {
	t.Parallel()
	token, u, idp, sds := newSecret(), startUpstream(t, nil), startIssuer(t, "idp"), startSDS(t)
	key := idp.publishKey("a")
	sds.pushToken("token", "Bearer "+token)
	filters := append(jwtFilter(needsIDP, idp.provider("", "")), injector(fromSDS("token")))
	p := startProxy(t, http3Bootstrap(bootstrap{clusters: []cluster{u.cluster(h3), idp.cluster(), sds.cluster()}},
		http3Listener("in", "", http3ChainTo("", quicDownstream(""), "route: {cluster: up}", filters...))))
	c := p.client(h3)

	c.get("/").want(t, 401, "Jwt is missing")
	c.get("/", "Authorization", idp.bearer(newKey(t, "a"), "mallory", time.Hour)).want(t, 401, "Jwt verification fails")
	wantEqual(t, "refused requests forwarded", len(u.seen()), 0)
	c.get("/", "Authorization", idp.bearer(key, "alice", time.Hour)).want(t, 200, "ok")
	seen := u.last(t)
	wantEqual(t, "authorization", fmt.Sprint(seen.Header.Values("Authorization")), "[Bearer "+token+"]")
	wantEqual(t, "upstream protocol", seen.ProtoMajor, 3)
	for name, want := range map[string]int{
		"http.in.downstream_cx_http3_total": 1, "http.in.downstream_cx_http3_active": 1, "http.in.downstream_rq_http3_total": 3,
		"http.in.downstream_rq_http1_total": 0, "listener.in.downstream_cx_total": 1, "listener.in.ssl.handshake": 1,
		"cluster.up.upstream_cx_http3_total": 1, "cluster.up.upstream_cx_http2_total": 0, "cluster.up.ssl.handshake": 1,
	} {
		wantEqual(t, name, p.stat(name), want)
	}
}

func TestHTTP3ChainsHaveTheirOwnCertificatesAndClients(t *testing.T) {
	t.Parallel()
	ca, clients, stranger, sds := newCA(t, "CA"), newCA(t, "clients"), newCA(t, "stranger"), startSDS(t)
	sds.pushCertificate("certificate", issue(t, ca, "mutual.test"))
	sds.pushBundle("clients", clients)
	open := "common_tls_context: " + mapping(inlineCertificate(issue(t, ca, "*.open.test")))
	p := startProxy(t, http3Bootstrap(bootstrap{clusters: []cluster{sds.cluster()}}, http3Listener("in", "",
		http3Chain("open", `server_names: ["*.open.test"], transport_protocol: quic, application_protocols: [h3]`, quicDownstream(open)),
		http3Chain("ticketless", "server_names: [ticketless.open.test]", quicDownstream(open, "enable_resumption: false")),
		http3Chain("mutual", "server_names: [mutual.test]", quicDownstream("require_client_certificate: true, common_tls_context: "+mapping(
			"tls_certificate_sds_secret_configs: "+list(fromSDS("certificate")), "validation_context_sds_secret_config: "+fromSDS("clients")))))))
	dial := func(name string, certificates ...tls.Certificate) *client {
		return newClient(t, p.address("in"), h3, &tls.Config{
			ServerName: name, RootCAs: ca.Pool(),
			GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
				return &append(certificates, tls.Certificate{})[0], nil
			},
		})
	}
	alice, mallory := issue(t, clients, "alice").TLS, issue(t, stranger, "mallory").TLS

	dial("a.open.test").get("/").want(t, 200, "open")
	got := dial("mutual.test", alice).get("/")
	got.want(t, 200, "mutual")
	wantEqual(t, "what the proxy saw", got.header.Get("X-Seen"), "HTTP/3 mutual.test 127.0.0.1 CN=alice")
	dial("other.test").http3Fails("a name without a chain")
	wantEqual(t, "no_filter_chain_match", p.stat("listener.in.no_filter_chain_match") > 0, true)
	dial("mutual.test").http3Fails("a client without a certificate")
	dial("mutual.test", mallory).http3Fails("a stranger")
	eventually(t, "both refusals are counted", func() bool {
		return p.stat("listener.in.ssl.fail_verify_no_cert") > 0 && p.stat("listener.in.ssl.fail_verify_error") > 0
	})
	p.waitLog("TLS handshake failed", "CN=mallory", "is not signed by this bundle")

	sds.pushBundle("clients", stranger)
	p.waitStat("sds.clients.update_success", 2)
	dial("mutual.test", mallory).get("/").want(t, 200, "mutual")
	dial("mutual.test", alice).http3Fails("a client of the former CA")
	sds.pushCertificate("certificate", issue(t, stranger, "mutual.test"))
	p.waitStat("sds.certificate.update_success", 2)
	dial("mutual.test", mallory).http3Fails("a client that does not trust the new certificate")

	for name, wantResumed := range map[string]bool{"a.open.test": true, "ticketless.open.test": false} {
		config := &tls.Config{ServerName: name, RootCAs: ca.Pool(), NextProtos: []string{"h3"}, ClientSessionCache: tls.NewLRUClientSessionCache(1)}
		for _, again := range []bool{false, true} {
			conn := must(dialQUIC(t.Context(), p.address("in"), config, nil))(t)
			resp := must(new(http3.Transport).NewClientConn(conn).RoundTrip(must(http.NewRequest(http3.MethodGet0RTT, "https://"+name, nil))(t)))(t)
			_ = resp.Body.Close()
			wantEqual(t, name+" resumed", conn.ConnectionState().TLS.DidResume, again && wantResumed)
			wantEqual(t, "early data was accepted", conn.ConnectionState().Used0RTT, false)
			_ = conn.CloseWithError(0, "")
		}
	}
}

func TestHTTP3ListenerOptions(t *testing.T) {
	t.Parallel()
	chain := http3Chain("ok", "", quicDownstream(""))
	p := startProxy(t, http3Bootstrap(bootstrap{fields: "layered_runtime: {layers: [{name: admin, admin_layer: {}}]}"},
		http3Listener("in", "enabled: {default_value: false, runtime_key: quic.on}", chain),
		http3Listener("rejecting", "reject_new_connections: true", chain),
		http3Listener("narrow", "quic_protocol_options: {max_concurrent_streams: 2}", chain),
		http3Listener("impatient", "idle_timeout: 2s", chain)))

	newClient(t, p.address("rejecting"), h3, nil).http3Fails("a client of a listener that rejects all")
	p.client(h3).http3Fails("a client of a disabled listener")
	admin := newClient(t, strings.TrimPrefix(p.adminURL, "http://"), h1, nil)
	wantEqual(t, "status", admin.do(admin.request(http.MethodPost, "/runtime_modify?quic.on=true", nil)).status, 200)
	p.client(h3).get("/").want(t, 200, "ok")

	config := &tls.Config{ServerName: quicName, RootCAs: quicIdentity().ca.Pool(), NextProtos: []string{"h3"}}
	narrow := must(dialQUIC(t.Context(), p.address("narrow"), config, nil))(t)
	for i := range 3 {
		_, err := narrow.OpenStream()
		wantEqual(t, fmt.Sprint("stream ", i, " opened"), err == nil, i < 2)
	}
	silent := must(dialQUIC(t.Context(), p.address("impatient"), config, nil))(t)
	p.waitStat("listener.impatient.downstream_cx_destroy", 1)
	_, _ = silent.CloseWithError(0, ""), narrow.CloseWithError(0, "")
}

func TestHTTP3HandshakesHaveTheirListenersTimeout(t *testing.T) {
	t.Parallel()
	chain := http3Chain("ok", "", quicDownstream(""))
	p := startProxy(t, http3Bootstrap(bootstrap{},
		http3Listener("patient", "crypto_handshake_timeout: 600s", chain), http3Listener("hasty", "crypto_handshake_timeout: 5s", chain)))
	var clients sync.WaitGroup
	t.Cleanup(clients.Wait)
	stalling, resume := context.WithCancel(t.Context())
	defer resume()
	// The patient listener's client stalls first, and so for longer.
	for _, name := range []string{"patient", "hasty"} {
		stalled, report := context.WithTimeout(t.Context(), patience)
		c := newClient(t, p.address(name), h3, &tls.Config{ServerName: quicName, RootCAs: quicIdentity().ca.Pool(), VerifyConnection: func(tls.ConnectionState) error {
			report()
			<-stalling.Done()
			return nil
		}})
		clients.Go(func() { _, _ = c.try(c.request(http.MethodGet, "/", nil).WithContext(t.Context())) })
		<-stalled.Done()
	}
	p.waitLog("TLS handshake failed", "hasty", "did not finish the handshake in time")
	resume()
	p.waitStat("listener.patient.ssl.handshake", 1)
}

func TestHTTP3ListenersHeedOverload(t *testing.T) {
	t.Parallel()
	const action = "envoy.overload_actions.stop_accepting_connections"
	pressure := writeFile(t, "pressure", "0")
	p := startProxy(t, http3Bootstrap(bootstrap{fields: "layered_runtime: {layers: [{name: admin, admin_layer: {}}]}, overload_manager: " + mapping(
		"refresh_interval: 0.05s", "actions: [{name: "+action+", triggers: [{name: file, threshold: {value: 0.5}}]}]",
		"resource_monitors: "+list(extension("file", "resource_monitors.injected_resource.v3.InjectedResourceConfig", "filename: "+pressure)))},
		http3Listener("in", "", http3Chain("ok", "", quicDownstream("")))))
	press := func(value string, percent int) {
		if err := os.WriteFile(pressure, []byte(value), 0o600); err != nil {
			t.Fatal(err)
		}
		p.waitStat("overload."+action+".scale_percent", percent)
	}
	kept := p.client(h3)
	kept.get("/").want(t, 200, "ok")

	press("0.9", 100)
	p.client(h3).http3Fails("a new client under pressure")
	kept.get("/").want(t, 200, "ok")
	press("0.1", 0)
	p.client(h3).get("/").want(t, 200, "ok")

	for limit, counter := range map[string]string{
		"envoy.resource_limits.listener.in.connection_limit": "downstream_cx_overflow",
		"overload.global_downstream_max_connections":         "downstream_global_cx_overflow",
	} {
		overloadSetRuntime(p, limit+"=2")
		p.client(h3).http3Fails("a client beyond " + limit)
		eventually(t, counter+" is counted", func() bool { return p.stat("listener.in."+counter) > 0 })
		overloadSetRuntime(p, limit+"=100")
	}
	p.client(h3).get("/").want(t, 200, "ok")
}

func TestHTTP3ProtocolOptions(t *testing.T) {
	t.Parallel()
	const obsolete = "caf\xe9"
	stalled := make(chan struct{})
	u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Text", r.Header.Get("X-Text"))
		if r.URL.Path != "/endless" {
			_, _ = io.WriteString(w, "ok")
			return
		}
		for chunk, err := make([]byte, 8<<10), error(nil); err == nil; _, err = w.Write(chunk) {
			_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(time.Second))
		}
		close(stalled)
		<-r.Context().Done()
	})
	strict, lax := u.cluster(h3), u.cluster(h3)
	strict.name, lax.protocolOptions = "strict", `disallow_obs_text: false, disable_connection_flow_control_for_streams: true,
		quic_protocol_options: {initial_stream_window_size: 65536, initial_connection_window_size: 16384}`
	chainTo := func(cluster, options string) string {
		return strings.Replace(http3ChainTo("", quicDownstream(""), "route: {cluster: "+cluster+", timeout: 0s}"),
			"codec_type: HTTP3", "codec_type: HTTP3, http3_protocol_options: "+mapping(options), 1)
	}
	p := startProxy(t, http3Bootstrap(bootstrap{clusters: []cluster{strict, lax}}, http3Listener("in", "", chainTo("up", "disallow_obs_text: false")),
		http3Listener("strict", "", chainTo("up", "")), http3Listener("strict_cluster", "", chainTo("strict", "disallow_obs_text: false"))))

	c, refused := p.client(h3), newClient(t, p.address("strict"), h3, nil)
	wantEqual(t, "the echo", c.get("/", "X-Text", obsolete).header.Get("X-Text"), obsolete)
	refused.get("/").want(t, 200, "ok")
	_, err := refused.try(refused.request(http.MethodGet, "/", nil, "X-Text", obsolete))
	wantEqual(t, "a listener refuses obs-text by default", err != nil, true)
	wantEqual(t, "the status when a cluster does", newClient(t, p.address("strict_cluster"), h3, nil).get("/", "X-Text", obsolete).status, 502)

	// A response that nobody reads would use up the connection's window, which is smaller than its own.
	unread := must(c.http.Do(c.request(http.MethodGet, "/endless", nil)))(t)
	defer unread.Body.Close()
	<-stalled
	filler := strings.Repeat("a", 32<<10)
	beside := p.client(h3)
	beside.http.Timeout = patience / 2 // Or it would outlast the stalled request.
	wantEqual(t, "a response beside a stalled one", beside.get("/", "X-Text", filler).header.Get("X-Text") == filler, true)
	wantEqual(t, "upstream connections", p.stat("cluster.up.upstream_cx_total"), 1)
}

func TestHTTP3ListenerUpdateDrainsWithoutAFailure(t *testing.T) {
	t.Parallel()
	release := make(chan struct{})
	u := startUpstream(t, finishOn(release))
	resources := func(chain string) string {
		return `{resources: [{"@type": type.googleapis.com/envoy.config.listener.v3.Listener, ` + http3Listener("in", "", chain)[1:] + "]}"
	}
	file := writeFile(t, "lds.yaml", resources(http3ChainTo("", quicDownstream(""), "route: {cluster: up, timeout: 0s}")))
	p := startProxy(t, bootstrap{
		clusters: []cluster{u.cluster(h1)},
		fields:   fmt.Sprintf("dynamic_resources: {lds_config: {path_config_source: {path: %q}}}", file),
	}.String(), "--drain-time-s", "600", "--drain-strategy", "immediate")
	c := p.client(h3)
	resp := must(c.http.Do(c.request(http.MethodGet, "/", nil)))(t)
	defer resp.Body.Close()

	if err := os.Rename(writeFile(t, "lds.yaml", resources(http3Chain("second", "", quicDownstream("")))), file); err != nil {
		t.Fatal(err)
	}
	p.waitStat("listener_manager.lds.update_success", 2)
	p.client(h3).get("/").want(t, 200, "second")
	close(release)
	wantEqual(t, "the response under way", string(must(io.ReadAll(resp.Body))(t)), "finished")
	eventually(t, "the first client has moved to the new chain", func() bool { return c.get("/").body == "second" })
	p.waitStat("listener.in.downstream_cx_destroy", 1)
}

func TestHTTP3Clusters(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "CA")
	u := startTLSUpstream(t, serverTLS(issue(t, ca, "up.test"), nil), nil)
	// Over QUIC the server name is checked without auto_sni_san_validation.
	verifying := func(name string) string {
		return "sni: " + name + ", common_tls_context: {validation_context: {trusted_ca: " + inline(ca.PEM()) + "}}"
	}
	p := startProxy(t, gateway(
		listener{routes: []string{"{match: {path: /misnamed}, route: {cluster: misnamed}}", "{match: {prefix: /}, route: {cluster: up}}"}},
		cluster{name: "misnamed", endpoints: []string{u.address()}, protocol: h3, tls: verifying("other.test")},
		cluster{endpoints: []string{u.address()}, protocol: h3, tls: verifying("up.test"), fields: `health_checks: [{timeout: 30s, interval: 600s,
			healthy_threshold: 1, unhealthy_threshold: 1, http_health_check: {path: /health, codec_client_type: HTTP3}}]`}))
	wantEqual(t, "the health check", fmt.Sprint(u.last(t).RequestURI, u.last(t).ProtoMajor), "/health3")
	wantEqual(t, "healthy endpoints", p.stat("cluster.up.membership_healthy"), 1)
	c := p.client(h2)
	c.get("/").want(t, 200, "ok")
	wantEqual(t, "SNI", u.last(t).TLS.ServerName, "up.test")
	got := c.get("/misnamed")
	wantEqual(t, "status", got.status, 503)
	wantContains(t, "the reply", got.body, "CERTIFICATE_VERIFY_FAILED")
	wantEqual(t, "fail_verify_san", p.stat("cluster.misnamed.ssl.fail_verify_san"), 1)
	wantEqual(t, "requests upstream", len(u.seen()), 2)
}

func TestHTTP3ClientsAreFollowedUpstream(t *testing.T) {
	t.Parallel()
	t.Run("h3", func(t *testing.T) {
		u := startUpstream(t, nil)
		withHTTP3, without := u.cluster(h3), u.cluster(h2)
		without.name = "without"
		config := gateway(listener{routes: []string{"{match: {path: /without}, route: {cluster: without}}", "{match: {prefix: /}, route: {cluster: up}}"}}, withHTTP3, without)
		c := startProxy(t, strings.ReplaceAll(config, "explicit_http_config", "use_downstream_protocol_config")).client(h3)
		for path, want := range map[string]int{"/": 3, "/without": 2} {
			c.get(path).want(t, 200, "ok")
			wantEqual(t, "the version for "+path, u.last(t).ProtoMajor, want)
		}
	})
}

func TestHTTP3CarriesGRPCBetweenProxies(t *testing.T) {
	t.Parallel()
	t.Run("h3", func(t *testing.T) {
		socket, server, checks := must(net.Listen("tcp", "127.0.0.1:0"))(t), grpc.NewServer(), health.NewServer()
		healthv1.RegisterHealthServer(server, checks)
		serveGRPC(server, socket)
		defer server.Stop()
		inner := startProxy(t, gateway(listener{}, cluster{endpoints: []string{socket.Addr().String()}, protocol: h2}))
		outer := startProxy(t, gateway(listener{}, cluster{endpoints: []string{inner.address("in")}, protocol: h3}))
		conn := must(grpc.NewClient(outer.address("in"), grpc.WithTransportCredentials(insecure.NewCredentials())))(t)
		defer conn.Close()
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		c := healthv1.NewHealthClient(conn)

		wantEqual(t, "a call", must(c.Check(ctx, &healthv1.HealthCheckRequest{}))(t).GetStatus(), healthv1.HealthCheckResponse_SERVING)
		_, err := c.Check(ctx, &healthv1.HealthCheckRequest{Service: "unknown"})
		wantEqual(t, "a status in the headers", status.Code(err), codes.NotFound)
		watch := must(c.Watch(ctx, &healthv1.HealthCheckRequest{}))(t)
		wantEqual(t, "a stream's first message", must(watch.Recv())(t).GetStatus(), healthv1.HealthCheckResponse_SERVING)
		checks.Shutdown()
		wantEqual(t, "its second", must(watch.Recv())(t).GetStatus(), healthv1.HealthCheckResponse_NOT_SERVING)
		cancel()
		inner.waitStat("cluster.up.upstream_rq_active", 0)
	})
}

func TestHTTP3MisconfigurationsAreExplained(t *testing.T) {
	t.Parallel()
	chain := http3Chain("ok", "", quicDownstream(""))
	certificate := inlineCertificate(quicIdentity().leaf)
	config := http3Bootstrap(bootstrap{clusters: []cluster{{endpoints: []string{"127.0.0.1:1"}, protocol: h2}}},
		listener{manager: "codec_type: HTTP3"}.String(),
		http3Listener("auto", "", strings.Replace(chain, "HTTP3", "AUTO", 1)),
		http3Listener("plain", "", http3Chain("ok", "", extension("raw", "transport_sockets.raw_buffer.v3.RawBuffer"))),
		http3Listener("old", "", http3Chain("ok", "", quicDownstream("common_tls_context: "+
			mapping(certificate, "tls_params: {tls_maximum_protocol_version: TLSv1_2}, alpn_protocols: [h2]")))),
		http3Listener("tcp", "", mapping("transport_socket: "+quicDownstream(""),
			"filters: "+list(extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: tcp, cluster: up")))))
	config = strings.Replace(config, "http2_protocol_options", "http3_protocol_options", 1)
	output, err := sendling(t, "--mode", "validate", "-c", writeFile(t, "envoy.yaml", config)).CombinedOutput()
	wantEqual(t, "it was refused", err != nil, true)
	wantContains(t, "the output", string(output), "HTTP/3 needs a QUIC listener", "carries only HTTP/3; write HTTP3", "needs a QuicDownstreamTransport",
		"QUIC needs TLS 1.3", "only h3 is spoken", "end the chain with an HttpConnectionManager", "HTTP/3 needs a QuicUpstreamTransport")
}
