package health

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
)

func newServer(t *testing.T, handler http.HandlerFunc) *httptest.Server {
	server := httptest.NewUnstartedServer(handler)
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetHTTP2(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	t.Cleanup(server.Close)
	return server
}

func serveHTTP(t *testing.T, handler http.HandlerFunc) net.Addr {
	server := newServer(t, handler)
	server.Start()
	return server.Listener.Addr()
}

// forEachCodec gives test a function that completes the fields of an HTTP check.
func forEachCodec(t *testing.T, test func(t *testing.T, config func(fields string) string)) {
	for _, name := range []string{"HTTP1", "HTTP2"} {
		t.Run(name, func(t *testing.T) {
			test(t, func(fields string) string {
				return `http_health_check { path: "/health?deep" codec_client_type: ` + name + " " + fields + " }"
			})
		})
	}
}

func TestHTTPAnswers(t *testing.T) {
	const ranges = "expected_statuses { start: 204 end: 206 } retriable_statuses { start: 200 end: 503 }"
	const blocks = `receive { text: "616c6c" } receive { binary: "well" }`
	const named = `service_name_matcher { prefix: "api" }`
	padding := strings.Repeat(".", 1017)
	for name, c := range map[string]struct {
		fields       string
		status       int
		header, body string
		want         result
	}{
		"200":                         {status: 200, body: "anything", want: pass},
		"only 200":                    {status: 204, want: result{verdict: refused}},
		"expected before retriable":   {fields: ranges, status: 204, want: pass},
		"retriable":                   {fields: ranges, status: 200, want: result{verdict: retriable}},
		"a range leaves out its end":  {fields: ranges, status: 503, want: result{verdict: refused}},
		"degraded":                    {status: 200, header: degradedHeader, want: result{degraded: true}},
		"immediate failure":           {status: 503, header: immediateFailHeader, want: result{verdict: refused, exclude: true}},
		"which a pass overrules":      {status: 200, header: immediateFailHeader, want: pass},
		"blocks in order":             {fields: blocks, status: 200, body: "so all is well.", want: pass},
		"blocks out of order":         {fields: blocks, status: 200, body: "well, all", want: result{verdict: refused}},
		"blocks with a wrong status":  {fields: blocks, status: 500, body: "all well", want: result{verdict: refused}},
		"blocks that fill the buffer": {fields: blocks, status: 200, body: padding + "allwell!", want: pass},
		"blocks beyond the buffer":    {fields: blocks, status: 200, body: padding + "all well", want: result{verdict: refused}},
		"no limit":                    {fields: blocks + "response_buffer_size {}", status: 200, body: "all" + strings.Repeat(padding, 200) + "well", want: pass},
		"HEAD":                        {fields: "method: HEAD", status: 200, body: "unsent", want: pass},
		"the right service":           {fields: named, status: 200, header: serviceNameHeader, want: pass},
		"a nameless service":          {fields: named, status: 200, want: result{verdict: refused}},
	} {
		t.Run(name, func(t *testing.T) {
			address := serveHTTP(t, func(w http.ResponseWriter, _ *http.Request) {
				if c.header != "" {
					w.Header().Set(c.header, "api-1")
				}
				w.WriteHeader(c.status)
				_, _ = io.WriteString(w, c.body)
			})
			forEachCodec(t, func(t *testing.T, config func(string) string) {
				r := newRig(t).compile(config(c.fields))
				check := r.prober(r.target(address))
				for range 2 {
					got := check()
					wantEqual(t, "has a reason", got.reason != "", got.verdict != passed)
					got.reason, got.status = "", 0
					wantEqual(t, "result", got, c.want)
				}
				wantEqual(t, "connections", r.dials.Load(), 1)
				wantEqual(t, "names verified", r.stat("verify_cluster") == 2, c.fields == named)
			})
		})
	}
}

func TestHTTPRequest(t *testing.T) {
	seen := make(chan string, 1)
	address := serveHTTP(t, func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		seen <- fmt.Sprintf("%s %s%s %q %q %s", r.Method, r.Host, r.RequestURI, r.Header["User-Agent"], r.Header["X-A"], body)
	})
	add := func(key, value, more string) string {
		return fmt.Sprintf("request_headers_to_add { header { key: %q value: %q } %s } ", key, value, more)
	}
	for name, c := range map[string]struct{ cluster, fields, override, want string }{
		"defaults":            {want: `GET up/health?deep ["Envoy/HC"] [] `},
		"host":                {fields: `host: "*"`, want: `GET */health?deep ["Envoy/HC"] [] `},
		"the endpoint's host": {fields: `host: "a.test"`, override: `hostname: "b.test"`, want: `GET b.test/health?deep ["Envoy/HC"] [] `},
		"no name for a host":  {cluster: "route/default/0", want: "GET " + address.String() + `/health?deep ["Envoy/HC"] [] `},
		"a body":              {fields: `method: POST send { text: "6869" }`, want: `POST up/health?deep ["Envoy/HC"] [] hi`},
		"appending": {
			fields: add("X-A", "1", "") + add("x-a", "%UPSTREAM_HOST%", "") + add("x-a", "", "") + add("user-agent", "mine", ""),
			want:   `GET up/health?deep ["Envoy/HC,mine"] ["1" "` + address.String() + `"] `,
		},
		"overwriting": {
			fields: add("user-agent", "mine", "append {}") + add("x-a", "1", "append_action: OVERWRITE_IF_EXISTS"),
			want:   `GET up/health?deep ["mine"] [] `,
		},
		"if absent": {
			fields: add("user-agent", "mine", "append_action: ADD_IF_ABSENT") + add("x-a", "", "append_action: ADD_IF_ABSENT keep_empty_value: true"),
			want:   `GET up/health?deep ["Envoy/HC"] [""] `,
		},
		"removing": {fields: `request_headers_to_remove: "User-Agent"`, want: `GET up/health?deep [] [] `},
	} {
		t.Run(name, func(t *testing.T) {
			forEachCodec(t, func(t *testing.T, config func(string) string) {
				r := newRig(t)
				if c.cluster != "" {
					r.cluster.Name = c.cluster
				}
				target := r.compile(config(c.fields)).target(address)
				target.Override = r.override(c.override)
				check := r.prober(target)
				for range 2 {
					if got := check(); got != pass {
						t.Fatalf("result = %+v", got)
					}
					wantEqual(t, "request", <-seen, c.want)
				}
			})
		})
	}
}

func TestHTTPWithoutACompleteAnswer(t *testing.T) {
	for name, c := range map[string]struct {
		beginsBody, aborts bool
		want               verdict
	}{
		"silence":         {want: timedOut},
		"an endless body": {beginsBody: true, want: timedOut},
		"a reset":         {aborts: true, want: unreachable},
		"half a body":     {beginsBody: true, aborts: true, want: unreachable},
	} {
		t.Run(name, func(t *testing.T) {
			address := serveHTTP(t, func(w http.ResponseWriter, r *http.Request) {
				if c.beginsBody {
					_ = http.NewResponseController(w).Flush()
				}
				if !c.aborts {
					<-r.Context().Done()
				}
				panic(http.ErrAbortHandler)
			})
			forEachCodec(t, func(t *testing.T, config func(string) string) {
				text := config("")
				if !c.aborts {
					text += "timeout { nanos: 50000000 }"
				}
				r := newRig(t).compile(text)
				wantEqual(t, "verdict", r.prober(r.target(address))().verdict, c.want)
			})
		})
	}
}

func TestConnectionThatTheEndpointEndsIsNoFailure(t *testing.T) {
	forEachCodec(t, func(t *testing.T, config func(string) string) {
		r := newRig(t).compile(config(""))
		check := r.prober(r.target(serveHTTP(t, func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Connection", "close") })))
		for range 20 {
			wantEqual(t, "result", check(), pass)
		}
	})
	t.Run("as the request arrives", func(t *testing.T) {
		var requests atomic.Int32
		r := newRig(t).compile(`http_health_check { path: "/" }`)
		check := r.prober(r.target(serveHTTP(t, func(http.ResponseWriter, *http.Request) {
			if requests.Add(1) == 2 {
				panic(http.ErrAbortHandler)
			}
		})))
		wantEqual(t, "first", check(), pass)
		wantEqual(t, "second", check(), pass)
		wantEqual(t, "connections", r.dials.Load(), 2)
	})
}

func TestALPN(t *testing.T) {
	seen := make(chan string, 1)
	server := newServer(t, func(_ http.ResponseWriter, r *http.Request) { seen <- r.TLS.NegotiatedProtocol + " " + r.Proto })
	server.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	server.StartTLS()
	for _, c := range []struct{ fields, options, want string }{
		{"", "", "http/1.1 HTTP/1.1"},
		{"codec_client_type: HTTP2", "", "h2 HTTP/2.0"},
		{"use_alpn_protocol: true", "", "h2 HTTP/2.0"},
		{"use_alpn_protocol: true codec_client_type: HTTP2", `alpn_protocols: "http/1.1"`, "http/1.1 HTTP/1.1"},
	} {
		t.Run(c.fields+c.options, func(t *testing.T) {
			r := newRig(t)
			r.cluster.Scheme, r.tls = "https", server.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
			r.tls.ServerName = "127.0.0.1"
			r.compile(`http_health_check { path: "/" ` + c.fields + "} tls_options {" + c.options + "}")
			if got := r.prober(r.target(server.Listener.Addr()))(); got != pass {
				t.Fatalf("result = %+v", got)
			}
			wantEqual(t, "protocols", <-seen, c.want)
		})
	}
}

func TestCheckGoesWhereTheEndpointSays(t *testing.T) {
	own := serveHTTP(t, http.NotFound)
	port := serveHTTP(t, func(http.ResponseWriter, *http.Request) {}).(*net.TCPAddr).Port
	t.Chdir(t.TempDir())
	pipe, overPipe := "health.sock", newServer(t, func(http.ResponseWriter, *http.Request) {})
	_ = overPipe.Listener.Close()
	var err error
	if overPipe.Listener, err = net.Listen("unix", pipe); err != nil {
		t.Fatal(err)
	}
	overPipe.Start()

	for override, want := range map[string]verdict{
		"":                                  refused,
		fmt.Sprintf("port_value: %d", port): passed,
		fmt.Sprintf(`address { socket_address { address: "127.0.0.1" port_value: %d } }`, port):               passed,
		fmt.Sprintf(`address { socket_address { address: "127.0.0.1" port_value: 1 } } port_value: %d`, port): passed,
		fmt.Sprintf("address { pipe { path: %q } }", pipe):                                                    passed,
	} {
		r := newRig(t).compile(`http_health_check { path: "/" }`)
		target := r.target(own)
		target.Override = r.override(override)
		wantEqual(t, "verdict with "+override, r.prober(target)().verdict, want)
	}
}
