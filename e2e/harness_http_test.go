package e2e

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
)

type protocol string

const (
	h1 protocol = "h1"
	h2 protocol = "h2"
	h3 protocol = "h3"
)

// forEachPairing runs a test in parallel for the protocols that a client and an upstream can speak.
// HTTP/3 meets only itself and HTTP/1.1, which is the least like it. See [withQUICTwins] for how it is served.
func forEachPairing(t *testing.T, test func(t *testing.T, down, up protocol)) {
	forEachTCPPairing(t, test)
	runPairing(t, h3, h1, test)
	runPairing(t, h1, h3, test)
	runPairing(t, h3, h3, test)
}

// forEachTCPPairing is for what cannot be done over QUIC, or without TLS.
func forEachTCPPairing(t *testing.T, test func(t *testing.T, down, up protocol)) {
	t.Parallel()
	for _, down := range []protocol{h1, h2} {
		for _, up := range []protocol{h1, h2} {
			runPairing(t, down, up, test)
		}
	}
}

func runPairing(t *testing.T, down, up protocol, test func(t *testing.T, down, up protocol)) {
	t.Run(fmt.Sprint(down, "-", up), func(t *testing.T) {
		t.Parallel()
		test(t, down, up)
	})
}

// quicTwins maps the TCP address of an upstream or a listener to a func() string, which
// gives the UDP address at which the same is served over HTTP/3.
var quicTwins sync.Map

func registerQUICTwin(t *testing.T, address string, twin func() string) {
	entry := new(sync.OnceValue(twin))
	quicTwins.Store(address, entry)
	t.Cleanup(func() { quicTwins.CompareAndDelete(address, entry) })
}

// quicAddress returns the twin of address, or address itself if it has none.
func quicAddress(address string) string {
	if twin, ok := quicTwins.Load(address); ok {
		return (*twin.(*func() string))()
	}
	return address
}

// upstream is a net/http server that keeps the head of each request. Once a cluster wants
// HTTP/3 of it, quic-go serves the same handler.
type upstream struct {
	*httptest.Server
	connections atomic.Int64

	mu       sync.Mutex
	requests []*http.Request
	overQUIC []*quic.Conn
}

// startUpstream serves handler in plaintext. A nil one answers "ok".
func startUpstream(t *testing.T, handler http.HandlerFunc) *upstream {
	return startTLSUpstream(t, nil, handler)
}

func startTLSUpstream(t *testing.T, config *tls.Config, handler http.HandlerFunc) *upstream {
	u := &upstream{}
	u.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		u.mu.Lock()
		u.requests = append(u.requests, &http.Request{
			Method: r.Method, Host: r.Host, RequestURI: r.RequestURI, ProtoMajor: r.ProtoMajor, Header: r.Header.Clone(), TLS: r.TLS,
		})
		u.mu.Unlock()
		if handler == nil {
			_, _ = io.WriteString(w, "ok")
			return
		}
		handler(w, r)
	}))
	u.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelInfo)
	u.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			u.connections.Add(1)
		}
	}
	if config == nil {
		u.Config.Protocols = protocols(h1, h2)
		u.Start()
	} else {
		u.TLS, u.EnableHTTP2 = config.Clone(), true
		u.TLS.NextProtos = []string{"h2", "http/1.1"}
		u.StartTLS()
	}
	t.Cleanup(func() {
		u.CloseClientConnections()
		u.Close()
	})
	registerQUICTwin(t, u.address(), func() string { return u.serveQUIC(t, config) })
	return u
}

func (u *upstream) serveQUIC(t *testing.T, config *tls.Config) (address string) {
	socket := must(net.ListenPacket("udp", "127.0.0.1:0"))(t)
	server := &http3.Server{
		Handler:   u.Config.Handler,
		TLSConfig: cmp.Or(config, serverTLS(quicIdentity().leaf, nil)),
		ConnContext: func(ctx context.Context, conn *quic.Conn) context.Context {
			u.connections.Add(1)
			u.mu.Lock()
			defer u.mu.Unlock()
			u.overQUIC = append(u.overQUIC, conn)
			return ctx
		},
	}
	go func() { _ = server.Serve(socket) }()
	t.Cleanup(func() {
		_ = server.Close()
		_ = socket.Close()
	})
	return socket.LocalAddr().String()
}

// CloseClientConnections closes those over QUIC too.
func (u *upstream) CloseClientConnections() {
	u.Server.CloseClientConnections()
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, conn := range u.overQUIC {
		_ = conn.CloseWithError(quic.ApplicationErrorCode(http3.ErrCodeNoError), "")
	}
}

func protocols(allowed ...protocol) *http.Protocols {
	var p http.Protocols
	p.SetHTTP1(slices.Contains(allowed, h1))
	p.SetHTTP2(slices.Contains(allowed, h2))
	p.SetUnencryptedHTTP2(p.HTTP2())
	return &p
}

func (u *upstream) address() string { return u.Listener.Addr().String() }

// cluster returns the cluster "up", with this upstream as its endpoint.
func (u *upstream) cluster(p protocol) cluster {
	return cluster{endpoints: []string{u.address()}, protocol: p}
}

func (u *upstream) seen() []*http.Request {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Clone(u.requests)
}

func (u *upstream) last(t *testing.T) *http.Request {
	t.Helper()
	seen := u.seen()
	if len(seen) == 0 {
		t.Fatal("the upstream saw no request")
	}
	return seen[len(seen)-1]
}

// client is a net/http client of one listener.
type client struct {
	t    *testing.T
	base string
	http *http.Client
}

// client returns a client of the listener "in", which has TLS only for HTTP/3.
func (p *proxy) client(via protocol) *client { return newClient(p.t, p.address("in"), via, nil) }

// newClient uses TLS unless config is nil. HTTP/3 then trusts [quicIdentity].
func newClient(t *testing.T, address string, via protocol, config *tls.Config) *client {
	var transport http.RoundTripper
	if via == h3 {
		address, config = quicAddress(address), cmp.Or(config, &tls.Config{ServerName: quicName, RootCAs: quicIdentity().ca.Pool()})
		overQUIC := &http3.Transport{TLSClientConfig: config, DisableCompression: true, Dial: dialQUIC}
		t.Cleanup(func() { _ = overQUIC.Close() })
		transport = overQUIC
	} else {
		overTCP := &http.Transport{Protocols: protocols(via), TLSClientConfig: config, DisableCompression: true, MaxIdleConnsPerHost: 64}
		t.Cleanup(overTCP.CloseIdleConnections)
		transport = overTCP
	}
	scheme := "http://"
	if config != nil {
		scheme = "https://"
	}
	return &client{t: t, base: scheme + address, http: &http.Client{
		Transport:     transport,
		Timeout:       patience,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// dialQUIC keeps to loopback, where quic-go would bind every address, and is patient with a busy machine.
func dialQUIC(ctx context.Context, address string, secure *tls.Config, _ *quic.Config) (*quic.Conn, error) {
	to, err := net.ResolveUDPAddr("udp", address)
	if err != nil {
		return nil, err
	}
	socket, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	conn, err := quic.DialEarly(ctx, socket, to, secure, &quic.Config{HandshakeIdleTimeout: patience, MaxIdleTimeout: patience})
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	context.AfterFunc(conn.Context(), func() { _ = socket.Close() })
	return conn, nil
}

type reply struct {
	status          int
	header, trailer http.Header
	body            string
}

// request takes headers as name, value, name, value.
func (c *client) request(method, path string, body io.Reader, headers ...string) *http.Request {
	req, err := http.NewRequest(method, c.base+path, body)
	if err != nil {
		panic(err)
	}
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Add(pair[0], pair[1])
	}
	if host := req.Header.Get("Host"); host != "" {
		req.Host = host
	}
	return req
}

func (c *client) try(req *http.Request) (reply, error) {
	resp, err := c.http.Do(req)
	if err != nil {
		return reply{}, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return reply{resp.StatusCode, resp.Header, resp.Trailer, string(body)}, err
}

func (c *client) do(req *http.Request) reply {
	c.t.Helper()
	return must(c.try(req))(c.t)
}

func (c *client) get(path string, headers ...string) reply {
	c.t.Helper()
	return c.do(c.request(http.MethodGet, path, nil, headers...))
}

func (r reply) want(t *testing.T, status int, body string) {
	t.Helper()
	if r.status != status || r.body != body {
		t.Errorf("reply = %d %q, want %d %q", r.status, r.body, status, body)
	}
}

// rawConn is for what net/http would not send.
type rawConn struct {
	t *testing.T
	*net.TCPConn
	reader *bufio.Reader
}

func dialRaw(t *testing.T, address string) *rawConn {
	t.Helper()
	conn := must(net.Dial("tcp", address))(t).(*net.TCPConn)
	t.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(patience))
	return &rawConn{t, conn, bufio.NewReader(conn)}
}

func (c *rawConn) send(text string) *rawConn {
	c.t.Helper()
	must(io.WriteString(c, text))(c.t)
	return c
}

// reply reads one HTTP/1 response.
func (c *rawConn) reply() reply {
	c.t.Helper()
	resp := must(http.ReadResponse(c.reader, nil))(c.t)
	defer resp.Body.Close()
	body := must(io.ReadAll(resp.Body))(c.t)
	return reply{resp.StatusCode, resp.Header, resp.Trailer, string(body)}
}

// load keeps requests going until it is stopped, and fails the test if any gets no 200.
type load struct {
	sent     atomic.Int64
	stopping atomic.Bool
	workers  sync.WaitGroup
}

func startLoad(t *testing.T, clients []*client, paths []string, headers ...string) *load {
	l := &load{}
	deadline := time.Now().Add(2 * patience)
	for _, c := range clients {
		for _, path := range slices.Repeat(paths, 2) {
			l.workers.Go(func() {
				for !l.stopping.Load() && time.Now().Before(deadline) {
					got, err := c.try(c.request(http.MethodGet, path, nil, headers...))
					if err != nil || got.status != http.StatusOK {
						t.Errorf("GET %s under load: %d %q, %v", path, got.status, got.body, err)
						l.stopping.Store(true)
					}
					l.sent.Add(1)
				}
			})
		}
	}
	t.Cleanup(l.stop)
	return l
}

// await lets n more requests finish.
func (l *load) await(t *testing.T, n int64) {
	t.Helper()
	target := l.sent.Load() + n
	eventually(t, "the load has moved on", func() bool { return l.sent.Load() >= target || l.stopping.Load() })
}

func (l *load) stop() {
	l.stopping.Store(true)
	l.workers.Wait()
}
