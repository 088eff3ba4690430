package e2e

import (
	"io"
	"net/http"
	"testing"
)

func echoTunnel(w http.ResponseWriter, r *http.Request) {
	control := http.NewResponseController(w)
	if r.ProtoMajor == 1 && r.Method == http.MethodConnect {
		if conn, buffered, err := control.Hijack(); err == nil {
			_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
			_, _ = io.Copy(conn, buffered.Reader)
			_ = conn.Close()
		}
		return
	}
	_ = control.EnableFullDuplex()
	_ = control.Flush()
	_, _ = io.Copy(w, r.Body)
}

func TestTunnelingToNetHTTP(t *testing.T) {
	t.Parallel()
	for request, fields := range map[string]string{"CONNECT": "", "POST": "use_post: true, post_path: /tcp,"} {
		for _, via := range []protocol{h1, h2} {
			t.Run(request+"-"+string(via), func(t *testing.T) {
				t.Parallel()
				u, token := startUpstream(t, echoTunnel), newSecret()
				up := u.cluster(via)
				up.filters = []string{injector("{name: token}")}
				tunneling := fields + `hostname: "%DOWNSTREAM_LOCAL_ADDRESS%",
					headers_to_add: [{header: {key: x-client, value: "%DOWNSTREAM_REMOTE_ADDRESS%"}}]`
				p := startProxy(t, bootstrap{
					listeners: []listener{{network: tunnelingProxy(tunneling, stdoutLog("%RESPONSE_FLAGS% %BYTES_RECEIVED% %BYTES_SENT%"))}},
					clusters:  []cluster{up},
					secrets:   []string{staticToken("token", inline(token))},
				}.String())

				conn := dialRaw(t, p.address("in"))
				wantCarried(t, conn, conn.CloseWrite, conn, tunnelPayload())
				seen, target := u.last(t), map[string]string{"CONNECT": p.address("in"), "POST": "/tcp"}[request]
				wantEqual(t, "request", seen.Method+" "+seen.RequestURI+" "+seen.Host, request+" "+target+" "+p.address("in"))
				wantEqual(t, "x-client", seen.Header.Get("X-Client"), conn.LocalAddr().String())
				wantEqual(t, "the token arrived", seen.Header.Get("Authorization") == token, true)
				p.stdout.waitLine(t, "- 3000000 3000000")
				p.waitStat("cluster.up.upstream_rq_active", 0)
			})
		}
	}
}

func TestRefusedTunnelClosesTheClient(t *testing.T) {
	t.Parallel()
	for _, via := range []protocol{h1, h2} {
		t.Run(string(via), func(t *testing.T) {
			t.Parallel()
			u := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "no", http.StatusForbidden) })
			p := startProxy(t, gateway(listener{network: tunnelingProxy("hostname: 'db.test:1'",
				"max_connect_attempts: 2", stdoutLog("%RESPONSE_FLAGS% %UPSTREAM_TRANSPORT_FAILURE_REASON%"))}, u.cluster(via)))
			wantEqual(t, "what the client read", string(must(io.ReadAll(dialRaw(t, p.address("in"))))(t)), "")
			p.stdout.waitLine(t, "UF,URX tunnel_response:403")
			wantEqual(t, "attempts", len(u.seen()), 2)
		})
	}
}

func TestTunnelBetweenTwoProxies(t *testing.T) {
	t.Parallel()
	for _, via := range []protocol{h1, h2} {
		t.Run(string(via), func(t *testing.T) {
			t.Parallel()
			backend := startTunnelBackend(t)
			far := startProxy(t, gateway(listener{routes: []string{terminatingRoute}}, backend.cluster()))
			near := startProxy(t, gateway(listener{network: tunnelingProxy("hostname: 'db.test:1'")},
				cluster{endpoints: []string{far.address("in")}, protocol: via}))
			for _, serverFirst := range []bool{false, true} {
				for _, abort := range []bool{false, true} {
					a, b := dialRaw(t, near.address("in")).TCPConn, backend.next()
					if serverFirst {
						a, b = b, a
					}
					wantTunnelOpen(t, a, b)
					if abort {
						wantAbortPassedOn(t, a, b)
						continue
					}
					wantCarried(t, a, a.CloseWrite, b, "first")
					wantCarried(t, b, b.CloseWrite, a, tunnelPayload())
				}
			}
			near.waitStat("cluster.up.upstream_rq_active", 0)
			far.waitStat("cluster.up.upstream_cx_active", 0)
			far.waitStat("http.in.downstream_rq_active", 0)
		})
	}
}

func TestNoTunnelWithoutItsCredential(t *testing.T) {
	t.Parallel()
	u, sds := startUpstream(t, echoTunnel), startSDS(t)
	up := u.cluster(h2)
	up.filters = []string{injector(fromSDS("token", "initial_fetch_timeout: 0.05s"))}
	log := stdoutLog("%UPSTREAM_TRANSPORT_FAILURE_REASON% %CONNECTION_TERMINATION_DETAILS%")
	p := startProxy(t, gateway(listener{network: tunnelingProxy("hostname: 'db.test:1'", log)}, up, sds.cluster()))
	wantEqual(t, "what the client read", string(must(io.ReadAll(dialRaw(t, p.address("in"))))(t)), "")
	p.stdout.waitLine(t, "tunnel_response:401 failed_to_inject_credential")
	wantEqual(t, "requests sent", len(u.seen()), 0)
}
