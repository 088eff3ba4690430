package e2e

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"testing"
)

// echo sends the request's body back as it arrives.
func echo(w http.ResponseWriter, r *http.Request) {
	control := http.NewResponseController(w)
	_ = control.EnableFullDuplex()
	_ = control.Flush()
	chunk := make([]byte, 32<<10)
	for {
		n, err := r.Body.Read(chunk)
		_, _ = w.Write(chunk[:n])
		if _ = control.Flush(); err != nil {
			return
		}
	}
}

func TestRequestAndResponsePassAsEnvoyWouldPassThem(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		u := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header()["Set-Cookie"] = []string{"a=1", "b=2"}
			w.Header().Set("Server", "origin")
			w.WriteHeader(http.StatusTeapot)
			_, _ = io.WriteString(w, "tea")
		})
		p := startProxy(t, gateway(listener{}, u.cluster(up)))
		c := p.client(down)

		got := c.get("/a/../b%2Fc?q=%20", "Host", "api.test", "X-List", "1", "X-List", "2", "Cookie", "a=1; b=2", "X-Envoy-Retry-On", "5xx")
		got.want(t, 418, "tea")
		wantEqual(t, "set-cookie", fmt.Sprint(got.header.Values("Set-Cookie")), "[a=1 b=2]")
		wantEqual(t, "server", got.header.Get("Server"), "envoy")
		wantEqual(t, "has a service time", got.header.Get("X-Envoy-Upstream-Service-Time") != "", true)

		seen := u.last(t)
		wantEqual(t, "upstream protocol", fmt.Sprint("h", seen.ProtoMajor), string(up))
		wantEqual(t, "target", seen.Host+seen.RequestURI, "api.test/a/../b%2Fc?q=%20")
		wantEqual(t, "request id's length", len(seen.Header.Get("X-Request-Id")), 36)
		seen.Header.Del("X-Request-Id")
		seen.Header.Del("User-Agent")
		scheme, _, _ := strings.Cut(c.base, ":")
		wantEqual(t, "other headers", fmt.Sprint(seen.Header),
			"map[Cookie:[a=1; b=2] X-Envoy-Expected-Rq-Timeout-Ms:[15000] X-Forwarded-Proto:["+scheme+"] X-List:[1 2]]")

		head := c.do(c.request(http.MethodHead, "/", nil))
		head.want(t, 418, "")
		wantEqual(t, "content-length after HEAD", head.header.Get("Content-Length"), "3")
		wantEqual(t, "upstream connections", u.connections.Load(), 1)
		p.waitStat("http.in.downstream_rq_4xx", 2)
		wantEqual(t, "downstream connections", p.stat("http.in.downstream_cx_total"), 1)
		wantEqual(t, "upstream_rq_418", p.stat("cluster.up.upstream_rq_418"), 2)
	})
}

func TestLargeBodiesArriveWhole(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		u := startUpstream(t, echo)
		c := startProxy(t, gateway(listener{routes: []string{"{match: {prefix: /}, route: {cluster: up, timeout: 0s}}"}}, u.cluster(up))).client(down)
		for _, size := range []int{0, 1, 16384, 70001, 8 << 20} {
			sent := make([]byte, size)
			_, _ = rand.Read(sent)
			for _, body := range []io.Reader{bytes.NewReader(sent), io.MultiReader(bytes.NewReader(sent))} {
				if got := c.do(c.request(http.MethodPost, "/", body)); got.status != 200 || got.body != string(sent) {
					t.Errorf("%d bytes from a %T came back as %d with %d bytes", size, body, got.status, len(got.body))
				}
			}
		}
	})
}

func TestBodiesFlowBothWaysAtOnce(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		c := startProxy(t, gateway(listener{}, startUpstream(t, echo).cluster(up))).client(down)
		body, sender := io.Pipe()
		resp := must(c.http.Do(c.request(http.MethodPost, "/", body)))(t)
		defer resp.Body.Close()
		lines := bufio.NewReader(resp.Body)
		for i := range 5 {
			must(fmt.Fprintln(sender, i))(t)
			wantEqual(t, "echo", must(lines.ReadString('\n'))(t), fmt.Sprintln(i))
		}
		_ = sender.Close()
		wantEqual(t, "the rest", string(must(io.ReadAll(lines))(t)), "")
	})
}

func TestTrailersPassBothWays(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			echo(w, r)
			w.Header().Set(http.TrailerPrefix+"X-Seen", r.Trailer.Get("X-Checksum"))
		})
		target := u.cluster(up)
		if up == h1 {
			target.protocolOptions = "enable_trailers: true"
		}
		c := startProxy(t, gateway(listener{manager: "http_protocol_options: {enable_trailers: true}"}, target)).client(down)
		req := c.request(http.MethodPost, "/", io.MultiReader(strings.NewReader("data")))
		req.Trailer = http.Header{"X-Checksum": {"42"}}
		got := c.do(req)
		got.want(t, 200, "data")
		wantEqual(t, "trailer", got.trailer.Get("X-Seen"), "42")
	})
}

func TestInterimResponses(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			if r.ProtoMajor == 3 && r.Header.Get("Expect") != "" {
				w.WriteHeader(http.StatusContinue) // Unlike net/http, quic-go leaves this to the handler.
			}
			body, _ := io.ReadAll(r.Body)
			w.Header().Set("Link", "</style.css>")
			w.WriteHeader(http.StatusEarlyHints)
			_, _ = w.Write(body)
		})
		for _, proxied := range []bool{false, true} {
			c := startProxy(t, gateway(listener{manager: fmt.Sprint("proxy_100_continue: ", proxied)}, u.cluster(up))).client(down)
			if overTCP, ok := c.http.Transport.(*http.Transport); ok {
				overTCP.ExpectContinueTimeout = patience
			}
			interim := make(chan string, 8)
			req := c.request(http.MethodPost, "/", strings.NewReader("data"), "Expect", "100-continue")
			c.do(req.WithContext(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{
				Got1xxResponse: func(status int, header textproto.MIMEHeader) error {
					interim <- fmt.Sprint(status, header.Get("Link"))
					return nil
				},
			}))).want(t, 200, "data")
			wantEqual(t, "first", receive(t, "100", interim), "100")
			wantEqual(t, "second", receive(t, "103", interim), "103</style.css>")
		}
	})
}

func TestABrokenResponseDoesNotLookComplete(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		headersSeen := make(chan struct{})
		u := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, "half")
			_ = http.NewResponseController(w).Flush()
			<-headersSeen
			panic(http.ErrAbortHandler)
		})
		p := startProxy(t, gateway(listener{manager: stdoutLog("%RESPONSE_CODE% %RESPONSE_CODE_DETAILS%")}, u.cluster(up)))
		c := p.client(down)
		resp, err := c.http.Do(c.request(http.MethodGet, "/", nil))
		close(headersSeen)
		defer must(resp, err)(t).Body.Close()
		if body, err := io.ReadAll(resp.Body); err == nil {
			t.Errorf("the body ended cleanly as %q", body)
		}
		p.stdout.waitLine(t, "200 upstream_reset_after_response_started")
	})
}

func TestAClientThatLeavesCancelsTheUpstreamRequest(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		arrived, cancelled := make(chan struct{}), make(chan struct{})
		u := startUpstream(t, func(_ http.ResponseWriter, r *http.Request) {
			close(arrived)
			<-r.Context().Done()
			close(cancelled)
		})
		p := startProxy(t, gateway(listener{routes: []string{"{match: {prefix: /}, route: {cluster: up, timeout: 0s}}"}}, u.cluster(up)))
		c := p.client(down)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go func() { _, _ = c.try(c.request(http.MethodGet, "/", nil).WithContext(ctx)) }()
		receive(t, "the request", arrived)
		cancel()
		receive(t, "its cancellation", cancelled)
		p.waitStat("cluster.up.upstream_rq_active", 0)
		p.waitStat("http.in.downstream_rq_active", 0)
	})
}

func TestAnIdleConnectionThatTheUpstreamClosedFailsNoRequest(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		u := startUpstream(t, nil)
		p := startProxy(t, gateway(listener{}, u.cluster(up)))
		c := p.client(down)
		for range 3 {
			c.do(c.request(http.MethodPost, "/", strings.NewReader("data"))).want(t, 200, "ok")
			u.CloseClientConnections()
			p.waitStat("cluster.up.upstream_cx_active", 0)
		}
	})
}

func TestAmbiguousRequestsAreRefusedBeforeAnythingIsForwarded(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	address := startProxy(t, gateway(listener{}, u.cluster(h1))).address("in")
	const post, smuggled = "POST / HTTP/1.1\r\nHost: a\r\n", "\r\n0\r\n\r\nGET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n"
	for _, tt := range []struct {
		name, head string
		want       int
	}{
		{"length and chunks", post + "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n", 400},
		{"two lengths", post + "Content-Length: 5\r\nContent-Length: 6\r\n", 400},
		{"signed length", post + "Content-Length: +5\r\n", 400},
		{"space before the colon", post + "Transfer-Encoding : chunked\r\n", 400},
		{"folded line", post + "Transfer-Encoding:\r\n chunked\r\n", 400},
		{"bare line feed", post + "X: y\nTransfer-Encoding: chunked\r\n", 400},
		{"another coding", post + "Transfer-Encoding: gzip, chunked\r\n", 501},
		{"two hosts", post + "Host: b\r\nContent-Length: 5\r\n", 400},
		{"too many headers", post + strings.Repeat("X: y\r\n", 101), 431},
		{"headers too large", post + "X: " + strings.Repeat("y", 61<<10) + "\r\n", 431},
		{"HTTP/1.0", "GET / HTTP/1.0\r\nHost: a\r\n", 426},
	} {
		conn := dialRaw(t, address).send(tt.head + smuggled)
		wantEqual(t, tt.name, conn.reply().status, tt.want)
		wantEqual(t, tt.name+": what followed", string(must(io.ReadAll(conn.reader))(t)), "")
	}
	dialRaw(t, address).send("GET / HTTP/1.1\r\n\r\n").reply().want(t, 400, "")
	wantEqual(t, "connections to the upstream", u.connections.Load(), 0)
}

func TestUnixSocketListener(t *testing.T) {
	t.Parallel()
	socket := socketPath(t)
	// A killed process leaves its socket behind.
	stale := must(net.ListenUnix("unix", &net.UnixAddr{Name: socket}))(t)
	stale.SetUnlinkOnClose(false)
	_ = stale.Close()

	startProxy(t, gateway(listener{address: socket}, startUpstream(t, nil).cluster(h1)))
	for _, via := range []protocol{h1, h2} {
		c := newClient(t, "a", via, nil)
		c.http.Transport.(*http.Transport).DialContext = func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", socket) }
		c.get("/").want(t, 200, "ok")
	}
}
