package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/coder/websocket"
)

const allowWebSocket = "upgrade_configs: [{upgrade_type: websocket}], http2_protocol_options: {allow_connect: true}, http3_protocol_options: {allow_extended_connect: true}"

func echoWebSocket(w http.ResponseWriter, r *http.Request) {
	conn, err := websocket.Accept(w, r, nil)
	if err != nil {
		return
	}
	defer func() { _ = conn.CloseNow() }()
	conn.SetReadLimit(-1)
	for {
		kind, data, err := conn.Read(r.Context())
		if err != nil || conn.Write(r.Context(), kind, data) != nil {
			return
		}
	}
}

// The hop between two proxies carries the upgrade over each protocol.
func TestWebSocket(t *testing.T) {
	t.Parallel()
	for _, hop := range []protocol{h1, h2, h3} {
		t.Run(string(hop), func(t *testing.T) {
			t.Parallel()
			inner := startProxy(t, gateway(listener{manager: allowWebSocket}, startUpstream(t, echoWebSocket).cluster(h1)))
			outer := startProxy(t, gateway(listener{manager: allowWebSocket}, cluster{endpoints: []string{inner.address("in")}, protocol: hop}))
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			conn, _, err := websocket.Dial(ctx, "ws://"+outer.address("in"), nil)
			must(conn, err)(t).SetReadLimit(-1)
			for _, sent := range []string{"hello", strings.Repeat("x", 1<<20)} {
				if err := conn.Write(ctx, websocket.MessageText, []byte(sent)); err != nil {
					t.Fatal(err)
				}
				if _, got, err := conn.Read(ctx); err != nil || string(got) != sent {
					t.Fatalf("%d bytes came back as %d, %v", len(sent), len(got), err)
				}
			}
			if err := conn.Close(websocket.StatusNormalClosure, ""); err != nil {
				t.Error(err)
			}
			outer.waitStat("http.in.downstream_rq_active", 0)
			inner.waitStat("http.in.downstream_rq_active", 0)
		})
	}
}

func TestUpgradesAreRefusedUnlessEnabled(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	p := startProxy(t, gateway(listener{}, u.cluster(h1)))
	p.client(h1).get("/", "Connection", "Upgrade", "Upgrade", "websocket").want(t, 403, "")
	wantEqual(t, "requests forwarded", len(u.seen()), 0)

	p.client(h1).get("/", "Connection", "Upgrade, HTTP2-Settings", "Upgrade", "h2c", "HTTP2-Settings", "AAMAAABk").want(t, 200, "ok")
	wantEqual(t, "what the upstream saw of h2c", u.last(t).Header.Get("Upgrade")+u.last(t).Header.Get("HTTP2-Settings"), "")
}

func TestTCPProxyRelaysAHalfClose(t *testing.T) {
	t.Parallel()
	server := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = server.Close() })
	go func() {
		if conn, err := server.Accept(); err == nil {
			n, _ := io.Copy(io.Discard, conn)
			_, _ = fmt.Fprint(conn, "got ", n)
			_ = conn.Close()
		}
	}()
	tcpProxy := extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: in, cluster: up", stdoutLog("%BYTES_RECEIVED% %BYTES_SENT%"))
	p := startProxy(t, gateway(listener{network: tcpProxy}, cluster{endpoints: []string{server.Addr().String()}}))

	conn := dialRaw(t, p.address("in")).send(strings.Repeat("x", 3_000_000))
	if err := conn.CloseWrite(); err != nil {
		t.Fatal(err)
	}
	wantEqual(t, "reply", string(must(io.ReadAll(conn))(t)), "got 3000000")
	p.stdout.waitLine(t, "3000000 11")
	p.waitStat("cluster.up.upstream_cx_active", 0)
}
