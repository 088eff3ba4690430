package e2e

import (
	"io"
	"net/http"
	"testing"
	"time"
)

func TestConnectTerminationWithAnHTTP2Client(t *testing.T) {
	t.Parallel()
	for method, route := range map[string]string{http.MethodConnect: terminatingRoute, http.MethodPost: postRoute} {
		t.Run(method, func(t *testing.T) {
			t.Parallel()
			backend := startTunnelBackend(t)
			up := backend.cluster()
			up.filters = []string{injector("{name: token}")}
			p := startProxy(t, bootstrap{
				listeners: []listener{{
					routes: []string{route}, filters: up.filters,
					manager: stdoutLog("%REQ(:METHOD)% %RESPONSE_CODE% %RESPONSE_FLAGS% %BYTES_RECEIVED% %BYTES_SENT% %UPSTREAM_HOST%"),
				}},
				clusters: []cluster{up},
				secrets:  []string{staticToken("token", inline(newSecret()))},
			}.String())

			resp, writer := p.client(h2).openTunnel(method, "db.test:5432", "Cookie", "a=b")
			wantEqual(t, "status", resp.StatusCode, 200)
			server := backend.next()
			wantCarried(t, writer, writer.Close, server, tunnelPayload())
			wantCarried(t, server, server.CloseWrite, resp.Body, "done")
			p.stdout.waitLine(t, method+" 200 - 3000000 4 "+backend.Addr().String())
			p.waitStat("cluster.up.upstream_cx_active", 0)
			p.waitStat("cluster.up.upstream_rq_200", 1)
			p.waitStat("cluster.up.upstream_rq_total", 1)

			resp, _ = p.client(h2).openTunnel(method, "db.test:5432")
			server = backend.next()
			_ = server.SetLinger(0)
			_ = server.Close()
			if _, err := io.ReadAll(resp.Body); err == nil {
				t.Error("the backend's reset looked like an orderly end")
			}
			p.waitStat("http.in.downstream_rq_active", 0)
		})
	}
}

func TestConnectTerminationRetriesAndOutlivesRouteTimeouts(t *testing.T) {
	t.Parallel()
	backend, dead := startTunnelBackend(t), startTunnelBackend(t)
	route := `{match: {connect_matcher: {}}, route: {cluster: up, timeout: 0.002s, upgrade_configs: [{upgrade_type: CONNECT, connect_config: {}}],
		retry_policy: {retry_on: connect-failure, per_try_timeout: 0.001s, per_try_idle_timeout: 0.001s}}}`
	p := startProxy(t, gateway(listener{routes: []string{route}}, cluster{endpoints: []string{dead.Addr().String(), backend.Addr().String()}}))
	_ = dead.Close()
	for range 2 {
		conn := dialRaw(t, p.address("in")).send("CONNECT db.test:1 HTTP/1.1\r\nHost: db.test:1\r\n\r\nearly")
		wantEqual(t, "status", must(http.ReadResponse(conn.reader, &http.Request{Method: http.MethodConnect}))(t).StatusCode, 200)
		server := backend.next()
		_ = conn.CloseWrite()
		wantEqual(t, "what the backend read", string(must(io.ReadAll(server))(t)), "early")
		time.Sleep(50 * time.Millisecond) // Only time can show that no timeout is running.
		wantCarried(t, server, server.CloseWrite, conn.reader, "late")
	}
	if p.stat("cluster.up.upstream_rq_retry_success") < 1 {
		t.Error("no dial was retried")
	}
}

func TestConnectIsAnsweredOnlyAfterTheDial(t *testing.T) {
	t.Parallel()
	backend := startTunnelBackend(t)
	up := backend.cluster()
	up.fields = "circuit_breakers: {thresholds: [{max_connections: 1}]}"
	p := startProxy(t, gateway(listener{routes: []string{terminatingRoute}, manager: stdoutLog("%RESPONSE_CODE% %RESPONSE_FLAGS%")}, up))
	c := p.client(h2)
	first, _ := c.openTunnel(http.MethodConnect, "db.test:1")
	second, _ := c.openTunnel(http.MethodConnect, "db.test:1")
	wantEqual(t, "statuses", [2]int{first.StatusCode, second.StatusCode}, [2]int{200, 503})
	p.stdout.waitLine(t, "503 UO")

	_ = first.Body.Close()
	p.waitStat("cluster.up.upstream_cx_active", 0)
	_ = backend.Close()
	third, _ := c.openTunnel(http.MethodConnect, "db.test:1")
	wantEqual(t, "status without a backend", third.StatusCode, 503)
	p.stdout.waitLine(t, "503 UF")
}

func TestConnectThatNeedsAToken(t *testing.T) {
	t.Parallel()
	backend, idp, sds := startTunnelBackend(t), startIssuer(t, "idp"), startSDS(t)
	key := idp.publishKey("a")
	jwt := extension("jwt", "filters.http.jwt_authn.v3.JwtAuthentication", "providers: "+mapping(idp.provider("", "forward: true")),
		"rules: [{match: {connect_matcher: {}}, requires: "+needsIDP+"}]")
	far := startProxy(t, gateway(listener{
		routes: []string{terminatingRoute}, filters: []string{jwt},
	}, backend.cluster(), idp.cluster()))
	for _, headers := range [][]string{nil, {"Authorization", idp.bearer(key, "alice", -time.Hour)}} {
		resp, _ := far.client(h2).openTunnel(http.MethodConnect, "db.test:1", headers...)
		wantEqual(t, "status", resp.StatusCode, 401)
	}
	wantEqual(t, "dials for refused tunnels", far.stat("cluster.up.upstream_cx_total"), 0)

	sds.pushToken("token", idp.bearer(key, "alice", time.Hour))
	near := startProxy(t, gateway(listener{network: tunnelingProxy("hostname: 'db.test:1'")},
		cluster{endpoints: []string{far.address("in")}, protocol: h2, filters: []string{injector(fromSDS("token"))}}, sds.cluster()))
	conn, server := dialRaw(t, near.address("in")), backend.next()
	wantTunnelOpen(t, conn, server)

	// A bad successor shows when the rotation has taken effect.
	sds.pushToken("token", idp.bearer(newKey(t, "a"), "alice", time.Hour))
	eventually(t, "a tunnel to be refused", func() bool {
		_ = dialRaw(t, near.address("in")).Close()
		return near.stat("cluster.up.upstream_rq_401") > 0
	})
	wantCarried(t, conn, conn.CloseWrite, server, "still open")
}

func TestConnectToTheAddressThatItNames(t *testing.T) {
	t.Parallel()
	backend := startTunnelBackend(t)
	original := `{name: up, type: ORIGINAL_DST, lb_policy: CLUSTER_PROVIDED,
		original_dst_lb_config: {use_http_header: true, http_header_name: ":authority"}}`
	p := startProxy(t, mapping("admin: {address: "+socketAddress("127.0.0.1:0")+"}",
		"static_resources: "+mapping("listeners: "+list(listener{routes: []string{terminatingRoute}}.String()), "clusters: "+list(original))))
	_, writer := p.client(h2).openTunnel(http.MethodConnect, backend.Addr().String())
	wantCarried(t, writer, writer.Close, backend.next(), "hello")
}
