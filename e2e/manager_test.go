package e2e

import (
	"io"
	"net/http"
	"strings"
	"testing"
)

func TestExpectIsAnsweredOnARequestWithoutABody(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	p := startProxy(t, gateway(listener{}, u.cluster(h1)))
	conn := dialRaw(t, p.address("in")).send("PUT / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 0\r\n\r\n")
	if first := conn.reply(); first.status != http.StatusContinue {
		t.Fatalf("the first reply is %d", first.status)
	}
	conn.reply().want(t, 200, "ok")
	wantEqual(t, "the upstream's Expect", u.last(t).Header.Get("Expect"), "")
}

func TestOnlyAnEdgeRefusesHTTPSInPlaintext(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	p := startProxy(t, bootstrap{
		listeners: []listener{
			{name: "edge", manager: "use_remote_address: true"},
			{name: "behind", manager: "use_remote_address: true, xff_num_trusted_hops: 1"},
		},
		clusters: []cluster{u.cluster(h1)},
	}.String())
	get := func(listener, target string) reply {
		return dialRaw(t, p.address(listener)).send("GET " + target + " HTTP/1.1\r\nHost: a\r\n\r\n").reply()
	}
	get("edge", "https://a/").want(t, 403, "Forbidden")
	wantEqual(t, "requests forwarded", len(u.seen()), 0)
	get("edge", "http://a/").want(t, 200, "ok")
	get("behind", "https://a/").want(t, 200, "ok")
}

func TestProxyConnectionCloseEndsTheConnection(t *testing.T) {
	t.Parallel()
	p := startProxy(t, gateway(listener{}, startUpstream(t, nil).cluster(h1)))
	conn := dialRaw(t, p.address("in")).send("GET / HTTP/1.1\r\nHost: a\r\nProxy-Connection: close\r\n\r\n")
	if !must(http.ReadResponse(conn.reader, nil))(t).Close {
		t.Error("the connection was kept")
	}
}

func TestUnderscoresInTrailers(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		to := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			if _, err := io.Copy(io.Discard, r.Body); err == nil {
				_, _ = io.WriteString(w, r.Trailer.Get("X-Kept")+r.Trailer.Get("X_user"))
			}
		}).cluster(up)
		if up == h1 {
			to.protocolOptions = "enable_trailers: true"
		}
		with := func(action string) listener {
			return listener{name: action, manager: "http_protocol_options: {enable_trailers: true}, " +
				"common_http_protocol_options: {headers_with_underscores_action: " + action + "}"}
		}
		p := startProxy(t, bootstrap{listeners: []listener{with("ALLOW"), with("DROP_HEADER"), with("REJECT_REQUEST")}, clusters: []cluster{to}}.String())
		post := func(listener string, trailer http.Header) reply {
			c := newClient(t, p.address(listener), down, nil)
			req := c.request(http.MethodPost, "/", io.NopCloser(strings.NewReader("data")))
			req.Trailer = trailer
			return c.do(req)
		}
		both := http.Header{"X-Kept": {"a"}, "X_user": {"b"}}
		post("ALLOW", both).want(t, 200, "ab")
		post("DROP_HEADER", both).want(t, 200, "a")
		post("REJECT_REQUEST", both).want(t, 400, "Bad Request")
		post("REJECT_REQUEST", http.Header{"X-Kept": {"a"}}).want(t, 200, "a")
	})
}
