package e2e

import (
	"io"
	"net"
	"net/http"
	"os/exec"
	"regexp"
	"strconv"
	"sync/atomic"
	"testing"
)

func TestH2spec(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "CA")
	u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = io.WriteString(w, "h2spec needs a reply of a few bytes")
	})
	const manager = "codec_type: HTTP2, http2_protocol_options: {max_concurrent_streams: 100}"
	p := startProxy(t, bootstrap{
		listeners: []listener{
			{name: "plaintext", manager: manager},
			{name: "tls", manager: manager, tls: "common_tls_context: " + mapping("alpn_protocols: [h2]", inlineCertificate(issue(t, ca, "localhost")))},
		},
		clusters: []cluster{u.cluster(h1)},
	}.String())

	for name, flags := range map[string][]string{"plaintext": nil, "tls": {"--tls", "--insecure"}} {
		host, port, _ := net.SplitHostPort(p.address(name))
		args := append([]string{"tool", "h2spec", "generic", "http2", "hpack", "-h", host, "-p", port, "--timeout", "20"}, flags...)
		output, err := exec.Command("go", args...).CombinedOutput()
		summary := regexp.MustCompile(`\d+ tests, \d+ passed, \d+ skipped, \d+ failed`).Find(output)
		if want := "145 tests, 145 passed, 0 skipped, 0 failed"; err != nil || string(summary) != want {
			t.Errorf("%s: h2spec: %v, want %s:\n%s", name, err, want, output)
		}
	}
}

// The memory that this takes is measured in bench/. Here the upstream's own count shows that it is bounded.
func TestPausedStreamsDelayNoOther(t *testing.T) {
	t.Parallel()
	const paused, size = 50, 16 << 20
	var written atomic.Int64
	u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		chunk := make([]byte, 16<<10)
		total, _ := strconv.Atoi(r.URL.RawQuery)
		for range total / len(chunk) {
			if _, err := w.Write(chunk); err != nil {
				return
			}
			if r.URL.Path == "/paused" {
				written.Add(int64(len(chunk)))
			}
		}
	})
	p := startProxy(t, gateway(listener{routes: []string{"{match: {prefix: /}, route: {cluster: up, timeout: 0s}}"}}, u.cluster(h2)))
	c := p.client(h2)
	const clientWindow = 64 << 10
	c.http.Transport.(*http.Transport).HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerStream: clientWindow}
	c.get("/?0").want(t, 200, "")

	var bodies []io.ReadCloser
	for range paused {
		resp := must(c.http.Do(c.request(http.MethodGet, "/paused?"+strconv.Itoa(size), nil)))(t)
		defer resp.Body.Close()
		bodies = append(bodies, resp.Body)
	}
	eventually(t, "the paused streams have filled their windows", func() bool { return written.Load() >= paused*(256<<10) })

	// The paused streams are not read until these are done, so any wait on them would be for ever.
	for range 100 {
		wantEqual(t, "small reply", len(c.get("/?16384").body), 16384)
	}
	wantEqual(t, "large reply", len(c.get("/?"+strconv.Itoa(size)).body), size)
	wantEqual(t, "downstream connections", p.stat("http.in.downstream_cx_total"), 1)
	wantEqual(t, "upstream connections", u.connections.Load(), 1)
	if held := written.Load() - paused*clientWindow; held > 32<<20 {
		t.Errorf("the proxy took %d MiB that it could not pass on", held>>20)
	}

	for _, body := range bodies[:3] {
		wantEqual(t, "resumed reply", must(io.Copy(io.Discard, body))(t), size)
	}
}

func TestKeepaliveClosesAConnectionThatStopsAnswering(t *testing.T) {
	t.Parallel()
	silent := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = silent.Close() })
	p := startProxy(t, gateway(listener{routes: []string{"{match: {prefix: /}, route: {cluster: up, timeout: 0s}}"}}, cluster{
		endpoints: []string{silent.Addr().String()}, protocol: h2, protocolOptions: "connection_keepalive: {interval: 0.05s, timeout: 0.05s}",
	}))
	p.client(h1).get("/").want(t, 503, "upstream connect error or disconnect/reset before headers. reset reason: connection termination")
}

func TestConnectionsTurnOverUnderLoadWithoutAFailure(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		const limit = "common_http_protocol_options: {max_requests_per_connection: 7}"
		u := startUpstream(t, nil)
		inner := startProxy(t, gateway(listener{manager: limit}, u.cluster(h1)))
		outer := startProxy(t, gateway(listener{manager: limit}, cluster{endpoints: []string{inner.address("in")}, protocol: up}))
		startLoad(t, []*client{outer.client(down)}, []string{"/a", "/b"}).await(t, 500)
		for _, p := range []*proxy{outer, inner} {
			if connections := p.stat("http.in.downstream_cx_total"); connections < 10 {
				t.Errorf("500 requests used only %d connections", connections)
			}
		}
	})
}
