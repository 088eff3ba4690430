package cluster

import (
	"bufio"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

func withParent(fields string) string {
	return ` transport_socket { name: "parent" typed_config { [type.googleapis.com/sendling.parent.v1.Proxy] {` + fields + "}}} "
}

// startScriptedParent answers one CONNECT with reply, in which TARGET is its target, and hangs up when we do.
func startScriptedParent(t *testing.T, reply string) net.Addr {
	l := listen(t, "tcp", "127.0.0.1:0")
	go func() {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		defer conn.Close()
		if req, err := http.ReadRequest(bufio.NewReader(conn)); err == nil {
			_, _ = io.WriteString(conn, strings.ReplaceAll(reply, "TARGET", req.RequestURI))
			_, _ = io.Copy(io.Discard, conn)
		}
	}()
	return l.Addr()
}

func (r *rig) greeting() (string, error) {
	conn, err := r.cluster.Dial(r.t.Context(), new(message.Info), extension.Selection{})
	if err != nil {
		return "", err
	}
	defer conn.Close()
	return bufio.NewReader(conn).ReadString('\n')
}

func TestWhatAParentAnswers(t *testing.T) {
	for _, tt := range []struct{ reply, settings, want string }{
		{"HTTP/1.0 200 OK\r\n\r\nhello TARGET\n", "", "hello 127.0.0.1:1\n"},
		{"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\nContent-Length: 3\n\nhello\n", "", "hello\n"},
		{"HTTP/1.1 403 No\r\n\r\n", "", "remote connection failure: parent proxy error: it answered 403"},
		{"SSH-2.0 TARGET\r\n\r\n", "", "remote connection failure: the reply is not HTTP/1"},
		{"HTTP/1.1 200 OK\r\n" + strings.Repeat("a: b\r\n", maxParentReply), "", "remote connection failure: EOF"},
		{"HTTP/1.1 200", "connect_timeout { nanos: 50000000 }", "connection timeout"},
	} {
		r := start(t, tt.settings+endpointAt(socketAddress("127.0.0.1", 1))+withParent(fmt.Sprintf("address: %q", startScriptedParent(t, tt.reply))))
		got, err := r.greeting()
		if err != nil {
			got = err.Error()
		}
		if got != tt.want {
			t.Errorf("%.30q: got %q, want %q", tt.reply, got, tt.want)
		}
	}
}

func TestWhichHTTP11ProxyIsUsed(t *testing.T) {
	proxy := func(name string) string {
		return addressText(startScriptedParent(t, "HTTP/1.1 200 OK\r\n\r\n"+name+" TARGET\n"))
	}
	naming := func(name string) string {
		return fmt.Sprintf("metadata { typed_filter_metadata { key: %q value { [type.googleapis.com/envoy.config.core.v3.Address] { %s } } } }", proxyAddressKey, proxy(name))
	}
	for want, metadata := range map[string][2]string{"default": {}, "locality": {naming("locality"), ""}, "endpoint": {naming("locality"), naming("endpoint")}} {
		r := start(t, fmt.Sprintf(`load_assignment { endpoints { %s lb_endpoints { %s endpoint { hostname: "api.test" address { %s } } } } }
			transport_socket { name: "proxy" typed_config {
				[type.googleapis.com/envoy.extensions.transport_sockets.http_11_proxy.v3.Http11ProxyUpstreamTransport] { default_proxy_address { %s } } } }`,
			metadata[0], metadata[1], socketAddress("127.0.0.1", 1), proxy("default")))
		if got, err := r.greeting(); got != want+" api.test:1\n" {
			t.Errorf("got %q, %v; want the %s's proxy", got, err, want)
		}
	}
	server := startServer(t)
	r := start(t, at(server)+`transport_socket { name: "proxy" typed_config {
		[type.googleapis.com/envoy.extensions.transport_sockets.http_11_proxy.v3.Http11ProxyUpstreamTransport] {} } }`)
	if got := r.get("/local"); got != server.String() {
		t.Errorf("with no proxy named, a request reached %s", got)
	}
}

func TestARefusedPasswordIsReplacedOncePerTunnel(t *testing.T) {
	var asked atomic.Int64
	proxy := newServer(t)
	proxy.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if asked.Add(1); req.Header.Get("Proxy-Authorization") != "Basic "+base64.StdEncoding.EncodeToString([]byte("ci:3")) {
			w.WriteHeader(http.StatusProxyAuthRequired)
		}
	})
	proxy.Start()
	r := newRig(t)
	r.ctx.Secrets.Offer(r.ctx.Scope, "password", new(countingSupply), false)
	r.compile(endpointAt(socketAddress("127.0.0.1", 1)) + withParent(fmt.Sprintf(`address: %q user: "ci" password { name: "password" }`, proxy.Listener.Addr()))).start()
	_, err := r.cluster.Dial(t.Context(), new(message.Info), extension.Selection{})
	wantFailure(t, err, message.ConnectFailure, "parent proxy error: it answered 407")
	conn, err := r.cluster.Dial(t.Context(), new(message.Info), extension.Selection{})
	check(t, err)
	conn.Close()
	if asked.Load() != 4 {
		t.Errorf("the parent was asked %d times, want twice for each tunnel", asked.Load())
	}
	r.wantStats(map[string]int{"parent.tunnels_refused": 1, "parent.tunnels": 1})
}

func TestAParentIsNotDialledWithoutItsPassword(t *testing.T) {
	r := newRig(t)
	r.ctx.Secrets.Define(r.ctx.Scope, compiletest.Parse(t, new(tlsv3.Secret), `name: "empty" generic_secret { secret { inline_string: "\n" } }`))
	proxy := startScriptedParent(t, "HTTP/1.1 200 OK\r\n\r\nhello\n")
	r.compile(endpointAt(socketAddress("127.0.0.1", 1)) + withParent(fmt.Sprintf(`address: %q user: "ci" password { name: "empty" }`, proxy))).start()
	_, err := r.greeting()
	wantFailure(t, err, message.LocalConnectFailure, "parent proxy error: the password is missing")
	r.wantStats(map[string]int{"parent.password_missing": 1, "parent.tunnels": 0})
}

func TestParentRefusals(t *testing.T) {
	for fields, want := range map[string]string{
		`address: "http://proxy"`:           "not a host and a port",
		`address: "proxy:3128" user: "a"`:   "a user but no password",
		`address: "proxy:3128" user: "a:b"`: "cannot hold a colon",
	} {
		compiletest.WantProblem(t, newRig(t).compile(withParent(fields)).resource, want)
	}
}
