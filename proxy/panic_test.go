package proxy

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/cors/v3"
	echov3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/echo/v3"
	"github.com/quic-go/quic-go/http3"

	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/filters/http/router"
	"github.com/sendling/sendling/internal/filters/http/upstreamcodec"
	"github.com/sendling/sendling/internal/filters/network/httpmanager"
	"github.com/sendling/sendling/internal/filters/network/tcpproxy"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// panicValue stands for a secret that a filter was working on.
const panicValue = "canary-secret"

// buggyFilter panics where the header of its own name says.
type buggyFilter struct{ name string }

func (f buggyFilter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	where := req.Header.Get(f.name)
	if method, ok := strings.CutPrefix(where, "request."); ok {
		req.Body = buggyBody{req.Body, method}
	}
	panicIf(where == "before")
	resp, err := next.RoundTrip(req)
	panicIf(where == "after")
	if method, ok := strings.CutPrefix(where, "response."); ok && err == nil {
		resp.Body = buggyBody{resp.Body, method}
	}
	return resp, err
}

func panicIf(due bool) {
	if due {
		panic(panicValue)
	}
}

// buggyBody is never ready, so that a request's goes to another goroutine.
type buggyBody struct {
	message.Body
	method string
}

func (buggyBody) Ready() bool { return false }

func (b buggyBody) Next() ([]byte, error) {
	panicIf(b.method == "Next")
	return b.Body.Next()
}

func (b buggyBody) Close() {
	panicIf(b.method == "Close")
	b.Body.Close()
}

// buggyConnFilter panics where its name says, in any place that is not HTTP's.
type buggyConnFilter struct{ name string }

func (f buggyConnFilter) Serve(conn *message.Conn, next message.ConnHandler) {
	panicIf(f.name == "network")
	conn.Conn = unwritableConn{conn.Conn}
	next.Serve(conn)
}

func (buggyConnFilter) Inspect(*message.Arrival) error { panic(panicValue) }

func (buggyConnFilter) Receive(extension.Flow, []byte) { panic(panicValue) }

type unwritableConn struct{ net.Conn }

func (unwritableConn) Write([]byte) (int, error) { panic(panicValue) }

// buggyRegistry has filters that panic, under the types of two that have no fields.
func buggyRegistry() *extension.Registry {
	ofHTTP := extension.NewFactory(func(ctx extension.Context, _ *corsv3.Cors) message.Filter { return buggyFilter{ctx.FilterName} })
	return extension.NewRegistry(httpmanager.Extension(), tcpproxy.Extension(), router.Extension(), upstreamcodec.Extension(), extension.Extension{
		Tables:     []support.Table{support.Honour(&corsv3.Cors{}), support.Honour(&echov3.Echo{})},
		HTTPFilter: ofHTTP, UpstreamHTTPFilter: ofHTTP,
		NetworkFilter: extension.NewFactory(func(ctx extension.Context, _ *echov3.Echo) message.NetworkFilter {
			return buggyConnFilter{ctx.FilterName}
		}),
		ListenerFilter: extension.NewFactory(func(extension.Context, *echov3.Echo) message.ListenerFilter { return buggyConnFilter{} }),
		DatagramFilter: extension.NewFactory(func(extension.Context, *echov3.Echo) extension.DatagramFilter { return buggyConnFilter{} }),
	})
}

type buggyProxy struct {
	*Proxy
	t      *testing.T
	panics int64

	mu  sync.Mutex
	out bytes.Buffer
}

func (p *buggyProxy) Write(line []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.out.Write(line)
}

func startBuggyProxy(t *testing.T, yaml string) *buggyProxy {
	bootstrap, err := config.Read(config.Source{YAML: strings.ReplaceAll(yaml, "TYPE ", `"@type": type.googleapis.com/envoy.extensions.`)})
	if err != nil {
		t.Fatal(err)
	}
	p := &buggyProxy{t: t}
	log := slog.New(slog.NewTextHandler(p, &slog.HandlerOptions{Level: slog.LevelDebug}))
	if p.Proxy, err = Start(t.Context(), bootstrap, WithLogger(log), func(o *options) { o.registry = buggyRegistry() }); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		p.Close()
		p.mu.Lock()
		defer p.mu.Unlock()
		if text := p.out.String(); strings.Contains(text, panicValue) || !strings.Contains(text, "panic_test.go") {
			t.Errorf("the log should say where the panic was, and not with what:\n%s", text)
		}
	})
	<-p.Ready()
	return p
}

func (p *buggyProxy) awaitStat(name string, want int64) {
	p.t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(time.Millisecond) {
		if got, ok := p.stats.Value(name); ok && got == want {
			return
		} else if time.Now().After(deadline) {
			p.t.Fatalf("%s = %d, want %d", name, got, want)
		}
	}
}

func (p *buggyProxy) awaitPanic() {
	p.t.Helper()
	p.panics++
	p.awaitStat("server.envoy_bug_failures", p.panics)
}

const buggyGateway = `
static_resources:
  listeners:
  - name: in
    address: {socket_address: {address: 127.0.0.1, port_value: 0, protocol: %[1]s}}
    %[2]s
    filter_chains:
    - %[3]s
      filters:
      - name: http
        typed_config:
          TYPE filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: in
          codec_type: HTTP%[4]d
          route_config:
            virtual_hosts:
            - name: all
              domains: ["*"]
              routes:
              - match: {prefix: /hedged}
                route: {cluster: up, hedge_policy: {hedge_on_per_try_timeout: true}, retry_policy: {retry_on: reset, per_try_timeout: 60s}, timeout: 0s}
              - {match: {prefix: /mirrored}, route: {cluster: up, timeout: 0s, request_mirror_policies: [{cluster: copy}]}}
              - {match: {prefix: /}, route: {cluster: up, timeout: 0s}}
          http_filters:
          - {name: in-manager, typed_config: {TYPE filters.http.cors.v3.Cors}}
          - {name: router, typed_config: {TYPE filters.http.router.v3.Router}}
`

const buggyCluster = `
  - name: %[1]s
    connect_timeout: 60s
    load_assignment: {cluster_name: %[1]s, endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: %[2]s}}}}]}]}
    %[3]s
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        TYPE upstreams.http.v3.HttpProtocolOptions
        explicit_http_config: {%[4]s_protocol_options: {}}
        http_filters:
        - {name: in-%[1]s, typed_config: {TYPE filters.http.cors.v3.Cors}}
        - {name: codec, typed_config: {TYPE filters.http.upstream_codec.v3.UpstreamCodec}}
`

func orFatal[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func portOf(addr net.Addr) string {
	_, port, _ := net.SplitHostPort(addr.String())
	return port
}

// startBuggyGateway speaks one version of HTTP on both sides.
func startBuggyGateway(t *testing.T, version int, upstream http.Handler) (p *buggyProxy, client http.RoundTripper, base string) {
	var port, listenerFields, clusterFields string
	protocol, chainFields, scheme := "TCP", "name: plain", "http://"
	if version == 3 {
		ca := orFatal(devca.New("CA"))(t)
		leaf := orFatal(ca.Issue(devca.Subject{DNSNames: []string{"quic.test"}}))(t)
		socket := orFatal(net.ListenPacket("udp", "127.0.0.1:0"))(t)
		server := &http3.Server{Handler: upstream, TLSConfig: &tls.Config{Certificates: []tls.Certificate{leaf.TLS}}}
		go func() { _ = server.Serve(socket) }()
		overQUIC := &http3.Transport{TLSClientConfig: &tls.Config{RootCAs: ca.Pool(), ServerName: "quic.test"}}
		t.Cleanup(func() { _ = errors.Join(overQUIC.Close(), server.Close(), socket.Close()) })
		const socketOf = "transport_socket: {name: quic, typed_config: {TYPE transport_sockets.quic.v3.Quic%sTransport, %s_tls_context: {common_tls_context: {%s}}}}"
		chainFields = fmt.Sprintf(socketOf, "Downstream", "downstream",
			fmt.Sprintf("tls_certificates: [{certificate_chain: {inline_string: %q}, private_key: {inline_string: %q}}]", leaf.CertPEM, leaf.KeyPEM))
		clusterFields = fmt.Sprintf(socketOf, "Upstream", "upstream", fmt.Sprintf("validation_context: {trusted_ca: {inline_string: %q}}", ca.PEM()))
		port, client = portOf(socket.LocalAddr()), overQUIC
		protocol, listenerFields, scheme = "UDP", "udp_listener_config: {quic_options: {}}", "https://"
	} else {
		only := new(http.Protocols)
		only.SetHTTP1(version == 1)
		only.SetUnencryptedHTTP2(version == 2)
		server := httptest.NewUnstartedServer(upstream)
		server.Config.Protocols = only
		server.Start()
		overTCP := &http.Transport{Protocols: only}
		t.Cleanup(server.Close)
		t.Cleanup(overTCP.CloseIdleConnections)
		port, client = portOf(server.Listener.Addr()), overTCP
	}
	options := map[int]string{1: "http", 2: "http2", 3: "http3"}[version]
	p = startBuggyProxy(t, fmt.Sprintf(buggyGateway, protocol, listenerFields, chainFields, version)+"  clusters:"+
		fmt.Sprintf(buggyCluster, "up", port, clusterFields, options)+fmt.Sprintf(buggyCluster, "copy", port, clusterFields, options))
	return p, client, scheme + p.ListenerAddr("in").String()
}

func TestAPanicEndsOnlyItsRequest(t *testing.T) {
	t.Parallel()
	for version := 1; version <= 3; version++ {
		t.Run(fmt.Sprint("HTTP", version), func(t *testing.T) {
			t.Parallel()
			release := make(chan struct{})
			p, client, base := startBuggyGateway(t, version, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				_ = http.NewResponseController(w).Flush()
				switch {
				case r.URL.Path == "/bystander":
					select {
					case <-release:
					case <-r.Context().Done():
					}
				case strings.HasSuffix(r.URL.Path, "/held"): // Only the proxy can free this response's connection.
					<-r.Context().Done()
				}
				_, _ = io.WriteString(w, "whole")
			}))
			post := func(path, filter, where string) (*http.Response, error) {
				req := orFatal(http.NewRequestWithContext(t.Context(), "POST", base+path, strings.NewReader("body")))(t)
				req.Header.Set(filter, where)
				return client.RoundTrip(req)
			}
			outcome := func(resp *http.Response, err error) string {
				if err != nil {
					return "cut"
				}
				defer resp.Body.Close()
				body, err := io.ReadAll(resp.Body)
				if err != nil {
					return "cut"
				}
				return fmt.Sprint(resp.StatusCode, string(body))
			}
			bystander := orFatal(post("/bystander", "in-none", "nowhere"))(t)

			for _, c := range []struct{ path, filter, where, want string }{
				{"/", "in-manager", "before", "500"},
				{"/held", "in-manager", "after", "500"},
				{"/", "in-manager", "request.Next", "500"},
				{"/", "in-manager", "request.Close", "500 or 200whole"}, // The router closes it, or the upload does.
				{"/held", "in-manager", "response.Next", "cut"},
				{"/", "in-manager", "response.Close", "200whole"},
				{"/held", "in-up", "after", "500"},
				{"/held", "in-up", "response.Next", "cut"},
				{"/hedged/held", "in-up", "after", "500"},
				{"/hedged/held", "in-manager", "after", "500"},
				{"/mirrored", "in-copy", "after", "200whole"},
				{"/mirrored", "in-copy", "response.Next", "200whole"},
			} {
				if got := outcome(post(c.path, c.filter, c.where)); !slices.Contains(strings.Split(c.want, " or "), got) {
					t.Errorf("%+v: got %s", c, got)
				}
				p.awaitPanic()
				p.awaitStat("http.in.downstream_rq_active", 1)
				p.awaitStat("cluster.up.upstream_rq_active", 1)
			}
			p.awaitStat("cluster.copy.upstream_rq_active", 0)
			if close(release); outcome(bystander, nil) != "200whole" {
				t.Error("a request that was under way did not survive the panics of others")
			}
		})
	}
}

const buggyConnections = `
static_resources:
  listeners:
  - name: inspected
    address: &free {socket_address: {address: 127.0.0.1, port_value: 0}}
    listener_filters: [&buggy {name: buggy, typed_config: {TYPE filters.network.echo.v3.Echo}}]
    filter_chains: [{filters: [&tcp {name: tcp, typed_config: {TYPE filters.network.tcp_proxy.v3.TcpProxy, stat_prefix: tcp, cluster: up}}]}]
  - {name: network, address: *free, filter_chains: [{filters: [{<<: *buggy, name: network}, *tcp]}]}
  - {name: relay, address: *free, filter_chains: [{filters: [*buggy, *tcp]}]}
  - {name: sound, address: *free, filter_chains: [{filters: [*tcp]}]}
  - {name: datagrams, address: {socket_address: {address: 127.0.0.1, port_value: 0, protocol: UDP}}, listener_filters: [*buggy]}
  - name: tunnel
    address: *free
    filter_chains:
    - filters:
      - name: http
        typed_config:
          TYPE filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: in
          route_config:
            virtual_hosts:
            - {name: all, domains: ["*"], routes: [{match: {connect_matcher: {}}, route: {cluster: up, upgrade_configs: [{upgrade_type: CONNECT, connect_config: {}}]}}]}
          http_filters:
          - {name: in-manager, typed_config: {TYPE filters.http.cors.v3.Cors}}
          - {name: router, typed_config: {TYPE filters.http.router.v3.Router}}
  clusters:
`

func TestAPanicEndsOnlyItsConnection(t *testing.T) {
	t.Parallel()
	upstream := httptest.NewServer(http.NotFoundHandler())
	t.Cleanup(upstream.Close)
	p := startBuggyProxy(t, buggyConnections+fmt.Sprintf(buggyCluster, "up", portOf(upstream.Listener.Addr()), "", "http"))
	dial := func(network, listener string) net.Conn {
		conn, err := net.Dial(network, p.ListenerAddr(listener).String())
		if err == nil { // A reset can overtake the dial's end.
			t.Cleanup(func() { _ = conn.Close() })
			_ = conn.SetDeadline(time.Now().Add(time.Minute))
		}
		return conn
	}
	const get, connect = "GET / HTTP/1.1\r\nhost: a\r\n\r\n", "CONNECT a:1 HTTP/1.1\r\nhost: a:1\r\nin-manager: "
	bystander := dial("tcp", "sound")

	for _, c := range []struct{ listener, sent string }{
		{"inspected", get}, {"network", get}, {"relay", get},
		{"tunnel", connect + "after\r\n\r\n"}, {"tunnel", connect + "request.Next\r\n\r\n"}, {"tunnel", connect + "response.Next\r\n\r\n"},
	} {
		if conn := dial("tcp", c.listener); conn != nil {
			_, _ = io.WriteString(conn, c.sent)
			_, err := io.Copy(io.Discard, conn)
			if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
				t.Errorf("%+v: the connection stayed open", c)
			}
		}
		p.awaitPanic()
		p.awaitStat("cluster.up.upstream_cx_active", 1)
	}
	for range 2 {
		_, _ = io.WriteString(dial("udp", "datagrams"), "datagram")
		p.awaitPanic()
	}
	_, _ = io.WriteString(bystander, get)
	if resp := orFatal(http.ReadResponse(bufio.NewReader(bystander), nil))(t); resp.StatusCode != http.StatusNotFound {
		t.Errorf("a connection that was open all along got %s", resp.Status)
	}
}
