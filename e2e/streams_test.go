package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
)

// startConnectServer refuses the first CONNECT, and hands each later tunnel to serve.
func startConnectServer(t *testing.T, serve func(conn *net.TCPConn, in *bufio.Reader)) *upstream {
	var calls atomic.Int64
	return startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		if calls.Add(1) == 1 {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		conn, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
		serve(conn.(*net.TCPConn), buffered.Reader)
	})
}

// connectThrough opens a tunnel through two proxies, of which the first retries, with early as its first bytes.
func connectThrough(t *testing.T, hop protocol, u *upstream, early string) (*rawConn, []*proxy) {
	connect := func(action string) listener {
		return listener{
			manager: "upgrade_configs: [{upgrade_type: CONNECT}]",
			routes:  []string{"{match: {connect_matcher: {}}, route: " + mapping("cluster: up", action) + "}"},
		}
	}
	inner := startProxy(t, gateway(connect(""), u.cluster(h1)))
	outer := startProxy(t, gateway(connect("retry_policy: {retry_on: 5xx}"), cluster{endpoints: []string{inner.address("in")}, protocol: hop}))
	conn := dialRaw(t, outer.address("in")).send("CONNECT a:1 HTTP/1.1\r\nHost: a:1\r\n\r\n" + early)
	resp := must(http.ReadResponse(conn.reader, &http.Request{Method: http.MethodConnect}))(t)
	wantEqual(t, "status", resp.StatusCode, 200)
	return conn, []*proxy{outer, inner}
}

func TestARetriedCONNECTRelaysHalfCloses(t *testing.T) {
	t.Parallel()
	const size = 3_000_000
	for _, hop := range []protocol{h1, h2} {
		for _, serverFirst := range []bool{false, true} {
			t.Run(fmt.Sprint(hop, "-server-first-", serverFirst), func(t *testing.T) {
				t.Parallel()
				var received atomic.Int64
				u := startConnectServer(t, func(conn *net.TCPConn, in *bufio.Reader) {
					speak := func() {
						_, _ = io.WriteString(conn, "bye")
						_ = conn.CloseWrite()
					}
					if serverFirst {
						speak()
					} else {
						defer speak()
					}
					if n, err := io.Copy(io.Discard, in); err == nil {
						received.Store(n)
					}
				})
				conn, proxies := connectThrough(t, hop, u, "x")
				listen := func() { wantEqual(t, "what the server said", string(must(io.ReadAll(conn.reader))(t)), "bye") }
				if serverFirst {
					listen()
				}
				if err := conn.send(strings.Repeat("x", size-1)).CloseWrite(); err != nil {
					t.Fatal(err)
				}
				if !serverFirst {
					listen()
				}
				eventually(t, "the server has every byte", func() bool { return received.Load() == size })
				for _, p := range proxies {
					p.waitStat("http.in.downstream_rq_active", 0)
					p.waitStat("cluster.up.upstream_rq_active", 0)
				}
			})
		}
	}
}

func TestAnUploadIsRetriedAfterAnEarlyReply(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		retried := make(chan struct{})
		u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("X-Envoy-Attempt-Count") == "1" {
				_ = http.NewResponseController(w).EnableFullDuplex()
				_, _ = r.Body.Read(make([]byte, 1))
				w.WriteHeader(http.StatusServiceUnavailable)
				_ = http.NewResponseController(w).Flush()
				return
			}
			close(retried)
			body, _ := io.ReadAll(r.Body)
			_, _ = w.Write(body)
		})
		p := startProxy(t, gateway(listener{virtualHosts: []string{`{name: all, domains: ["*"], include_request_attempt_count: true,
			routes: [{match: {prefix: /}, route: {cluster: up, retry_policy: {retry_on: 5xx}}}]}`}}, u.cluster(up)))

		body, upload := io.Pipe()
		go func() {
			defer upload.Close()
			_, _ = io.WriteString(upload, "before ")
			select {
			case <-retried:
				_, _ = io.WriteString(upload, "after")
			case <-t.Context().Done():
			}
		}()
		c := p.client(down)
		c.do(c.request(http.MethodPost, "/", body)).want(t, 200, "before after")
		p.waitStat("cluster.up.upstream_rq_active", 0)
	})
}
