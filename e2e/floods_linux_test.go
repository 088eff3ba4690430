package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

type frameFlood struct {
	name, reason string
	step         func(f *floodPeer, i uint32) error
}

// frameFloods suit either end of a connection whose stream 1 is open.
func frameFloods() []frameFlood {
	continuing := func(fragment []byte) func(*floodPeer, uint32) error {
		return func(f *floodPeer, i uint32) error {
			if i == 0 {
				return f.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: fragment})
			}
			return f.WriteContinuation(1, false, fragment)
		}
	}
	// Those that are answered meet one of two limits, depending on how fast the answers are read.
	return []frameFlood{
		{"PING", "frames", func(f *floodPeer, _ uint32) error { return f.WritePing(false, [8]byte{}) }},
		{"SETTINGS", "frames", func(f *floodPeer, _ uint32) error { return f.WriteSettings() }},
		{"unasked answers", "no message", func(f *floodPeer, _ uint32) error { return f.WritePing(true, [8]byte{}) }},
		{"unknown frames", "no message", func(f *floodPeer, _ uint32) error { return f.WriteRawFrame(0xee, 0, 0, nil) }},
		{"WINDOW_UPDATE", "WINDOW_UPDATE", func(f *floodPeer, _ uint32) error { return f.WriteWindowUpdate(0, 1) }},
		{"PRIORITY", "PRIORITY", func(f *floodPeer, _ uint32) error { return f.WritePriority(1, http2.PriorityParam{}) }},
		{"empty DATA", "empty", func(f *floodPeer, _ uint32) error { return f.WriteData(1, false, nil) }},
		{"small CONTINUATION", "CONTINUATION", continuing([]byte{0x82})},
		{"large CONTINUATION", "CONTINUATION", continuing(make([]byte, 16<<10))},
	}
}

func TestFloodsFromAnHTTP2Client(t *testing.T) {
	t.Parallel()
	up := startUpstream(t, floodHangAtPath)
	p := startCappedProxy(t, gateway(listener{manager: "delayed_close_timeout: 60s, http2_protocol_options: {max_concurrent_streams: 20}"}, up.cluster(h2)))
	request := floodRequest()
	floods := append(frameFloods(),
		frameFlood{"rapid resets", "too many", func(f *floodPeer, i uint32) error {
			return errors.Join(f.headers(2*i+3, request, true), f.WriteRSTStream(2*i+3, http2.ErrCodeCancel))
		}},
		frameFlood{"provoked resets", "too many", func(f *floodPeer, i uint32) error {
			return errors.Join(f.headers(2*i+3, request, true), f.WriteData(2*i+3, true, []byte("late")))
		}},
		frameFlood{"refused streams", "frames", func(f *floodPeer, i uint32) error { return f.headers(2*i+3, request, true) }},
	)
	for i, flood := range floods {
		f := dialFloodPeer(t, p.address("in"))
		_ = f.headers(1, request, false)
		before := p.stat("http.in.downstream_cx_protocol_error")
		wantContains(t, "GOAWAY after "+flood.name, f.flood(flood.step), "ENHANCE_YOUR_CALM", flood.reason)
		p.waitStat("http.in.downstream_cx_http2_active", i)
		if p.stat("http.in.downstream_cx_protocol_error") <= before {
			t.Errorf("%s was not counted", flood.name)
		}
		p.client(h2).get("/").want(t, 200, "ok")
	}
}

func TestFloodOfHPACKReferences(t *testing.T) {
	t.Parallel()
	p := startCappedProxy(t, gateway(listener{routes: []string{routeSaying("ok")}}))
	f := dialFloodPeer(t, p.address("in"))
	// Each further byte stands for the 3,900 of the table's newest entry, so each block for 50 MB.
	const streams, newestEntry = 50, 0x80 | 62
	block := append(floodRequest("x-large", strings.Repeat("a", 3900)), bytes.Repeat([]byte{newestEntry}, 13_000)...)
	f.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	for i := range uint32(streams) {
		_ = f.headers(2*i+1, block, true)
	}
	_ = f.out.Flush()
	for answered := 0; answered < streams; {
		if head, ok := must(f.ReadFrame())(t).(*http2.MetaHeadersFrame); ok {
			answered++
			wantEqual(t, "status", head.PseudoValue("status"), "431")
		}
	}
	p.client(h2).get("/").want(t, 200, "ok")
}

func TestFloodsFromAnHTTP2Upstream(t *testing.T) {
	t.Parallel()
	hostile := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	defer hostile.Close()
	p := startCappedProxy(t, gateway(listener{routes: []string{"{match: {prefix: /hostile}, route: {cluster: up, timeout: 0s}}", routeSaying("ok")}},
		cluster{endpoints: []string{hostile.Addr().String()}, protocol: h2}))
	c := p.client(h1)
	for _, flood := range frameFloods() {
		if flood.name == "empty DATA" { // Before a response's headers, the first such frame is a breach already.
			continue
		}
		status := make(chan int, 1)
		go func() {
			got, _ := c.try(c.request(http.MethodGet, "/hostile", nil))
			status <- got.status
		}()
		conn := must(hostile.Accept())(t)
		must(io.CopyN(io.Discard, conn, int64(len(http2.ClientPreface))))(t)
		f := newFloodPeer(conn)
		for opened := false; !opened; {
			opened = must(f.ReadFrame())(t).Header().Type == http2.FrameHeaders
		}
		_ = f.WriteSettings()
		f.flood(flood.step) // The GOAWAY may be lost to the reset that follows it.
		wantEqual(t, "status after "+flood.name, receive(t, "the reply", status), http.StatusBadGateway)
		p.waitStat("cluster.up.upstream_cx_active", 0)
	}
	c.get("/").want(t, 200, "ok")
}

// floodFields takes "large" or "many".
func floodFields(kind string) http.Header {
	fields := http.Header{}
	switch kind {
	case "large":
		fields.Set("x-large", strings.Repeat("a", 100<<10))
	case "many":
		for i := range 200 {
			fields.Set("x-"+strconv.Itoa(i), "a")
		}
	}
	return fields
}

func floodWithFields(w http.ResponseWriter, r *http.Request) {
	if _, err := io.Copy(io.Discard, r.Body); err != nil {
		return
	}
	query := r.URL.Query()
	hints, _ := strconv.Atoi(query.Get("hints"))
	for range hints {
		w.WriteHeader(http.StatusEarlyHints)
	}
	for name, values := range floodFields(query.Get("header")) {
		w.Header()[name] = values
	}
	_, _ = io.WriteString(w, "ok")
	_ = http.NewResponseController(w).Flush()
	for name, values := range floodFields(query.Get("trailer")) {
		w.Header()[http.TrailerPrefix+name] = values
	}
}

func TestFloodsOfFields(t *testing.T) {
	t.Parallel()
	for _, version := range []protocol{h1, h2, h3} {
		runPairing(t, version, version, func(t *testing.T, down, up protocol) {
			p := startCappedProxy(t, gateway(listener{}, startUpstream(t, floodWithFields).cluster(up)))
			c := p.client(down)
			wantCut := func(what string, req *http.Request) {
				if got, err := c.try(req); err == nil && got.status == http.StatusOK {
					t.Errorf("%s got through", what)
				}
			}
			for _, kind := range []string{"large", "many"} {
				req := c.request(http.MethodGet, "/", nil)
				req.Header = floodFields(kind)
				wantEqual(t, kind+" request headers", c.do(req).status, http.StatusRequestHeaderFieldsTooLarge)
				wantEqual(t, kind+" response headers", c.get("/?header="+kind).status, http.StatusBadGateway)

				req = c.request(http.MethodPost, "/", io.MultiReader(strings.NewReader("body")))
				req.Trailer = floodFields(kind)
				wantCut(kind+" request trailers", req)
				wantCut(kind+" response trailers", c.request(http.MethodGet, "/?trailer="+kind, nil))
			}
			// Of the clients, this one puts up with the most 1xx responses.
			p.client(h1).get("/?hints=20").want(t, 200, "ok")
			wantEqual(t, "a run of 1xx", p.client(h1).get("/?hints=1100").status, http.StatusBadGateway)
			c.get("/").want(t, 200, "ok")
		})
	}
}

func TestFloodsFromAnHTTP1Client(t *testing.T) {
	t.Parallel()
	page := "{match: {prefix: /page}, direct_response: {status: 200, body: " + inline(strings.Repeat("a", 4000)) + "}}"
	p := startCappedProxy(t, gateway(listener{manager: "delayed_close_timeout: 60s", routes: []string{page, otherRoutes}}, startUpstream(t, echoBody).cluster(h1)))
	const chunked = "POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n"
	extended := func(size int) string { return "1;" + strings.Repeat("x", size) + "\r\na\r\n" }
	for _, c := range []struct {
		name, start, repeated string
		status                int
	}{
		{"an endless target", "GET /", "a", 431},
		{"endless headers", "GET / HTTP/1.1\r\n", "a: b\r\n", 431},
		{"endless trailers", chunked + "0\r\n", "a: b\r\n", 431},
		{"an endless extension", chunked + "1;", "x", 400},
		{"more extensions than data", chunked, extended(4000), 400},
	} {
		// It never ends, so the answer cannot have waited for that.
		got := dialRaw(t, p.address("in")).send(c.start + strings.Repeat(c.repeated, 1<<20/len(c.repeated))).reply()
		wantEqual(t, c.name, got.status, c.status)
	}
	dialRaw(t, p.address("in")).send(chunked+strings.Repeat(extended(100), 2000)+"0\r\n\r\n").reply().want(t, 200, strings.Repeat("a", 2000))

	deaf := dialRaw(t, p.address("in"))
	requests := strings.Repeat("GET /page HTTP/1.1\r\nhost: a\r\nx-fill: "+strings.Repeat("a", 2000)+"\r\n\r\n", 100)
	var err error
	for sent := 0; err == nil && sent < floodHeadroom; sent += len(requests) {
		_ = deaf.SetWriteDeadline(time.Now().Add(500 * time.Millisecond))
		_, err = io.WriteString(deaf, requests)
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("a client that pipelines and never reads was not held back: %v", err)
	}
	p.client(h1).postText("/", "ok").want(t, 200, "ok")
}

func TestFloodOfSlowClients(t *testing.T) {
	t.Parallel()
	up := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		_, err := io.Copy(w, r.Body)
		for piece, i := make([]byte, 1<<20), 0; err == nil && r.URL.Path == "/endless" && i < 1<<10; i++ {
			_, err = w.Write(piece)
		}
	})
	const idle = "stream_idle_timeout: 0.2s"
	secure := listener{name: "hello", tls: "common_tls_context: " + mapping(inlineCertificate(quicIdentity().leaf))}
	config := bootstrap{clusters: []cluster{up.cluster(h1)}, listeners: []listener{
		{}, secure, {name: "proxied"}, {name: "head", manager: "request_headers_timeout: 0.2s"},
		{name: "body", manager: "request_timeout: 0.2s"}, {name: "deaf", manager: idle}, {name: "deaf2", manager: idle},
	}}.String()
	config = strings.Replace(config, "transport_socket:", "transport_socket_connect_timeout: 0.2s, transport_socket:", 1)
	config = strings.Replace(config, "{name: proxied,", "{name: proxied, listener_filters_timeout: 0.2s, listener_filters: "+
		list(extension("proxy", "filters.listener.proxy_protocol.v3.ProxyProtocol"))+",", 1)
	p := startCappedProxy(t, config)

	for _, c := range []struct{ listener, start, answer string }{
		{"hello", "\x16\x03\x01\x3f\xff\x01\x00\x3f\xfb", ""},
		{"proxied", "\r\n\r\n\x00\r\nQUIT\n\x21\x11\x3f\xff", ""},
		{"head", "GET / HTTP/1.1\r\nx: ", "HTTP/1.1 408"},
		{"body", "POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 100000\r\n\r\n", "HTTP/1.1 408"},
	} {
		conn := dialRaw(t, p.address(c.listener)).send(c.start)
		go func() { // Progress must not put these limits off.
			for _, err := io.WriteString(conn, "a"); err == nil; _, err = io.WriteString(conn, "a") {
				time.Sleep(20 * time.Millisecond)
			}
		}()
		got, err := io.ReadAll(conn)
		if errors.Is(err, os.ErrDeadlineExceeded) || !strings.HasPrefix(string(got), c.answer) {
			t.Errorf("a slow %s got %q, %v", c.listener, got, err)
		}
	}
	dialRaw(t, p.address("deaf")).send("GET /endless HTTP/1.1\r\nhost: a\r\n\r\n")
	f := dialFloodPeer(t, p.address("deaf2"))
	_ = f.headers(1, floodBlock(":method", "GET", ":scheme", "http", ":authority", "a", ":path", "/endless"), true)
	_ = f.out.Flush()
	p.waitStat("http.deaf.downstream_rq_idle_timeout", 1)
	p.waitStat("http.deaf2.downstream_rq_idle_timeout", 1)
	p.waitStat("cluster.up.upstream_rq_active", 0)
	p.client(h1).postText("/", "ok").want(t, 200, "ok")
}

func TestFloodsOfCompressedBytes(t *testing.T) {
	t.Parallel()
	const mebibytes = floodHeadroom>>20 + 64
	zeros := make([]byte, 1<<20)
	var inBrotli bytes.Buffer
	w := brotli.NewWriterOptions(&inBrotli, brotli.WriterOptions{Quality: 2, LGWin: 24})
	must(w.Write(zeros))(t)
	_ = w.Close()
	bombs := map[string]string{
		"gzip": strings.Repeat(gzipped(string(zeros)), mebibytes),
		"zstd": strings.Repeat(string(must(zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1)))(t).EncodeAll(zeros, nil)), mebibytes),
		"br":   inBrotli.String(),
		// A frame of one byte that asks for a window of 512 MiB.
		"zstd window": "\x28\xb5\x2f\xfd\x00\x98\x09\x00\x00a",
	}
	up := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if name := r.Header.Get("x-bomb"); name != "" {
			w.Header().Set("content-encoding", strings.Fields(name)[0])
			_, _ = io.WriteString(w, bombs[name])
		} else {
			echoBody(w, r)
		}
	})
	var decompressors []string
	for _, library := range []string{"gzip", "zstd", "brotli"} {
		decompressors = append(decompressors, extension(library, "filters.http.decompressor.v3.Decompressor", compressionLibrary("decompressor", library)))
	}
	p := startCappedProxy(t, bootstrap{
		listeners: []listener{{filters: decompressors}, {name: "scrubbed", filters: []string{ownInjector(inAPIKey, "secret: {name: token}")}, routes: []string{"{match: {prefix: /}, route: {cluster: up, timeout: 0s}}"}}},
		clusters:  []cluster{up.cluster(h1)}, secrets: []string{staticToken("token", inline(newSecret()))},
	}.String())
	plain, scrubbed := p.client(h2), newClient(t, p.address("scrubbed"), h1, nil)
	download := func(c *client, bomb string) (int64, error) {
		resp, err := c.http.Do(c.request(http.MethodGet, "/", nil, "x-bomb", bomb))
		if err != nil {
			return 0, err
		}
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK {
			return 0, fmt.Errorf("status %d", resp.StatusCode)
		}
		return io.Copy(io.Discard, resp.Body)
	}
	for name, bomb := range bombs {
		wantEqual(t, "a request in "+name, plain.postText("/", bomb, "content-encoding", strings.Fields(name)[0]).status, http.StatusBadRequest)
		if n, err := download(plain, name); err == nil || n > max(64<<10, 100*int64(len(bomb))) {
			t.Errorf("a response in %s gave %d bytes, and %v", name, n, err)
		}
	}
	if _, err := download(scrubbed, "zstd window"); err == nil {
		t.Error("the scrubber took a window of 512 MiB")
	}
	if !raceEnabled() { // Without the cap it would show nothing.
		wantEqual(t, "bytes that streamed through the scrubber", must(download(scrubbed, "zstd"))(t), mebibytes<<20)
	}
	plain.postText("/", gzipped("ok"), "content-encoding", "gzip").want(t, 200, "ok")
}
