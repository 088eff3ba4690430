package cluster

import (
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	"go.uber.org/goleak"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	patience = time.Minute
	useHTTP1 = "explicit_http_config { http_protocol_options {} }"
	useHTTP2 = "explicit_http_config { http2_protocol_options {} }"
)

// rig compiles one cluster, named "up".
type rig struct {
	t        *testing.T
	store    stats.Store
	resource *compile.Resource
	ctx      extension.Context
	manager  *Manager
	cluster  *Cluster
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, resource: compiletest.NewResource(t)}
	log := r.resource.Scope().Log()
	r.manager = NewManager(log, r.store.Root())
	files := filewatch.New(log)
	discovery := xds.NewClient(xds.Options{Log: log, Stats: r.store.Root(), Files: files})
	secrets := secret.NewStore(secret.Options{Log: log, Stats: r.store.Root(), Discovery: discovery, Files: files})
	// This keeps the statistics readable once the cluster is released.
	r.store.Root().Sub("cluster.up").Hold()
	r.ctx = extension.Context{Scope: r.resource.Scope(), Services: &extension.Services{
		Registry: testFilters(), Clusters: r.manager, Secrets: secrets, Discovery: discovery, RootStats: r.store.Root(),
	}}
	t.Cleanup(func() {
		discovery.Close()
		secrets.Close()
		files.Close()
		r.manager.Close()
	})
	return r
}

func (r *rig) compile(text string) *rig {
	cfg := compiletest.Parse(r.t, &clusterv3.Cluster{}, `name: "up" `+text)
	if cfg.GetConnectTimeout() == nil {
		cfg.ConnectTimeout = compiletest.Parse(r.t, &clusterv3.Cluster{}, "connect_timeout { seconds: 60 }").GetConnectTimeout()
	}
	r.cluster = r.manager.Compile(r.ctx, cfg)
	return r
}

func (r *rig) start() *rig {
	r.t.Helper()
	r.manager.Add(r.cluster, r.resource)
	compiletest.Start(r.t, r.resource)
	r.ctx.Secrets.Start()
	return r
}

func start(t *testing.T, text string) *rig {
	t.Helper()
	return newRig(t).compile(text).start()
}

func (r *rig) request(path string) *message.Request {
	return message.NewRequest(r.t.Context(), "GET", "api.example.test", path)
}

// send returns the body of the response to one of the proxy's own requests.
func (r *rig) send(req *message.Request) (string, error) {
	return bodyOf(r.manager.Handler("up").RoundTrip(req))
}

func bodyOf(resp *message.Response, err error) (string, error) {
	if err != nil {
		return "", err
	}
	defer resp.Close()
	body, err := message.ReadAll(resp.Body, 1<<20)
	return string(body), err
}

func (r *rig) get(path string) string {
	r.t.Helper()
	body, err := r.send(r.request(path))
	check(r.t, err)
	return body
}

// stat returns a counter or a gauge of the cluster.
func (r *rig) stat(name string) int {
	scope := r.store.Root().Sub("cluster.up")
	return int(scope.Counter(name).Value()) + int(scope.Gauge(name).Value())
}

func (r *rig) wantStats(want map[string]int) {
	r.t.Helper()
	for name, value := range want {
		if got := r.stat(name); got != value {
			r.t.Errorf("%s = %d, want %d", name, got, value)
		}
	}
}

func (r *rig) eventually(what string, holds func() bool) {
	r.t.Helper()
	for giveUp := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(giveUp) {
			r.t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newServer returns a server that speaks every protocol, and is yet to be started.
// It answers with what it saw, as the path asks.
func newServer(t *testing.T) *httptest.Server {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		switch req.URL.Path {
		case "/proto":
			_, _ = io.WriteString(w, req.Proto)
		case "/host":
			_, _ = io.WriteString(w, req.Host)
		case "/token":
			_, _ = io.WriteString(w, req.Header.Get("token"))
		case "/local":
			fmt.Fprint(w, req.Context().Value(http.LocalAddrContextKey))
		case "/remote":
			_, _ = io.WriteString(w, req.RemoteAddr)
		case "/sni":
			_, _ = io.WriteString(w, req.TLS.ServerName)
		case "/peer":
			_, _ = io.WriteString(w, req.TLS.PeerCertificates[0].Subject.CommonName)
		case "/stream":
			w.(http.Flusher).Flush()
			<-req.Context().Done()
		case "/cut":
			w.(http.Flusher).Flush()
			panic(http.ErrAbortHandler)
		case "/hang":
			<-req.Context().Done()
		}
	}))
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetHTTP2(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	t.Cleanup(server.Close)
	return server
}

func startServer(t *testing.T) net.Addr {
	server := newServer(t)
	server.Start()
	return server.Listener.Addr()
}

func listen(t *testing.T, network, address string) net.Listener {
	l, err := net.Listen(network, address)
	check(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func socketAddress(host string, port int) string {
	return fmt.Sprintf("socket_address { address: %q port_value: %d }", host, port)
}

func addressText(address net.Addr) string {
	if tcp, ok := address.(*net.TCPAddr); ok {
		return socketAddress(tcp.IP.String(), tcp.Port)
	}
	return fmt.Sprintf("pipe { path: %q }", address)
}

func endpointAt(address string) string {
	return " load_assignment { endpoints { lb_endpoints { endpoint { address {" + address + "}}}}} "
}

func at(address net.Addr) string { return endpointAt(addressText(address)) }

func withHTTP(options string) string {
	return fmt.Sprintf(" typed_extension_protocol_options { key: %q value { [type.googleapis.com/%[1]s] { %s } } } ", httpOptionsKey, options)
}

func withTLS(options string) string {
	return ` transport_socket { name: "tls" typed_config {
		[type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext] {` + options + "}}} "
}

// withToken adds an upstream filter that injects a token, or refuses if that is empty.
func withToken(token string) string {
	return fmt.Sprintf(` http_filters { name: "token" typed_config { [type.googleapis.com/google.protobuf.StringValue] { value: %q } } }
		http_filters { name: "end" typed_config { [type.googleapis.com/google.protobuf.Empty] {} } }`, token)
}

type tokenFilter string

func (f tokenFilter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	if f == "" {
		return message.LocalReply(req, 401, "no token", "no_token"), nil
	}
	req.Header.Set("token", string(f))
	return next.RoundTrip(req)
}

type endFilter struct{}

func (endFilter) RoundTrip(req *message.Request, _ message.Handler) (*message.Response, error) {
	return req.Endpoint.RoundTrip(req)
}

func testFilters() *extension.Registry {
	return extension.NewRegistry(
		extension.Extension{UpstreamHTTPFilter: extension.NewFactory(func(ctx extension.Context, cfg *wrapperspb.StringValue) message.Filter {
			ctx.MarkCredential()
			ctx.Stats.Counter("token_filters").Inc()
			return tokenFilter(cfg.GetValue())
		})},
		extension.Extension{Terminal: true, UpstreamHTTPFilter: extension.NewFactory(func(extension.Context, *emptypb.Empty) message.Filter {
			return endFilter{}
		})},
	)
}
