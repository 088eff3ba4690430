package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/warmup"
)

func eachProtocol(t *testing.T, test func(t *testing.T, protocol string)) {
	t.Run("http1", func(t *testing.T) { test(t, useHTTP1) })
	t.Run("http2", func(t *testing.T) { test(t, useHTTP2) })
}

func wantFailure(t *testing.T, err error, reason message.ResetReason, transport string) {
	t.Helper()
	if failure, ok := errors.AsType[*message.UpstreamError](err); !ok || failure.Reason != reason || !strings.HasPrefix(failure.Transport, transport) {
		t.Errorf("err = %#v, want %v with %q", err, reason, transport)
	}
}

func TestSendRecordsAndCounts(t *testing.T) {
	address := startServer(t)
	r := start(t, at(address))
	req := r.request("/remote")
	for attempt := 1; attempt <= 3; attempt++ {
		remote, err := r.send(req)
		check(t, err)
		got := req.Info.Upstream
		if got.Cluster != "up" || got.Host != address.String() || got.LocalAddr.String() != remote ||
			got.Protocol != message.HTTP11 || got.Attempts != attempt || got.Answered.IsZero() || req.Scheme != "http" {
			t.Errorf("scheme %q and upstream %+v", req.Scheme, got)
		}
	}
	r.cluster.Count(extension.RetryStarted)
	r.wantStats(map[string]int{
		"upstream_cx_total": 1, "upstream_cx_http1_total": 1, "upstream_cx_active": 1, "upstream_rq_total": 3, "upstream_rq_active": 0,
		"upstream_rq_completed": 3, "upstream_rq_200": 3, "upstream_rq_2xx": 3, "upstream_rq_retry": 1, "membership_healthy": 1,
	})
	r.manager.Close()
	r.wantStats(map[string]int{"upstream_cx_active": 0, "upstream_cx_destroy": 1})
}

func TestProtocolChoice(t *testing.T) {
	address, follow := startServer(t), withHTTP("use_downstream_protocol_config {}")
	tests := []struct {
		config string
		client message.Protocol
		want   string
	}{
		{"", message.HTTP2, "HTTP/1.1"},
		{withHTTP(useHTTP1), message.HTTP2, "HTTP/1.1"},
		{withHTTP(useHTTP2), message.HTTP11, "HTTP/2.0"},
		{follow, message.HTTP11, "HTTP/1.1"},
		{follow, message.HTTP2, "HTTP/2.0"},
		{"http2_protocol_options {}", message.HTTP11, "HTTP/2.0"},
		{"http2_protocol_options {} protocol_selection: USE_DOWNSTREAM_PROTOCOL", message.HTTP11, "HTTP/1.1"},
		{"protocol_selection: USE_DOWNSTREAM_PROTOCOL", message.HTTP2, "HTTP/2.0"},
	}
	for _, tt := range tests {
		r := start(t, at(address)+tt.config)
		req := r.request("/proto")
		req.Info.Protocol = tt.client
		if got, err := r.send(req); got != tt.want {
			t.Errorf("%q for a client on %v: got %q, %v; want %s", tt.config, tt.client, got, err, tt.want)
		}
	}
}

func TestPipe(t *testing.T) {
	dir, err := os.MkdirTemp("", "pipe") //nolint:usetesting // t.TempDir can be too long for a socket's path.
	check(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	path := filepath.Join(dir, "s")
	r := start(t, at(&net.UnixAddr{Name: path}))
	_, err = r.send(r.request("/"))
	wantFailure(t, err, message.ConnectFailure, "immediate connect error: No such file or directory")

	server := newServer(t)
	server.Listener.Close()
	server.Listener = listen(t, "unix", path)
	server.Start()
	if got := r.get("/local"); got != path {
		t.Errorf("reached %q, want %q", got, path)
	}
}

func TestConnectFailures(t *testing.T) {
	silent := listen(t, "tcp", "127.0.0.1:0").Addr()
	// Nothing listens on the port of a connection's client, and nobody else can take it.
	held, err := net.Dial("tcp", silent.String())
	check(t, err)
	defer held.Close()

	tests := []struct {
		name, config, transport string
		reason                  message.ResetReason
		timeouts                int
	}{
		{"refused", at(held.LocalAddr()), "delayed connect error: Connection refused", message.ConnectFailure, 0},
		{"handshake hangs", at(silent) + withTLS("") + "connect_timeout { nanos: 20000000 }", "", message.ConnectTimeout, 1},
		{"source is taken", at(silent) + "upstream_bind_config {" + strings.Replace(addressText(silent), "socket", "source", 1) + "}",
			"bind error: Address already in use", message.LocalConnectFailure, 0},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			r := start(t, tt.config)
			req := r.request("/")
			_, err := r.send(req)
			wantFailure(t, err, tt.reason, tt.transport)
			if got := req.Info.Upstream.TransportFailure; got != tt.transport {
				t.Errorf("TransportFailure = %q", got)
			}
			_, err = r.cluster.Dial(t.Context(), new(message.Info), extension.Selection{})
			wantFailure(t, err, tt.reason, tt.transport)
			r.wantStats(map[string]int{"upstream_cx_connect_fail": 2, "upstream_cx_connect_timeout": 2 * tt.timeouts, "upstream_cx_active": 0})
		})
	}
}

func TestHealthAndPriorities(t *testing.T) {
	first, second := startServer(t), startServer(t)
	assignment := func(firstHealth, secondHealth string) string {
		return fmt.Sprintf(`load_assignment {
			endpoints { lb_endpoints { endpoint { address { %s } } health_status: %s } }
			endpoints { lb_endpoints { endpoint { address { %s } } health_status: %s } priority: 1 } }`,
			addressText(first), firstHealth, addressText(second), secondHealth)
	}
	for health, want := range map[string]net.Addr{"UNKNOWN": first, "UNHEALTHY": second, "DRAINING": second, "DEGRADED": second} {
		if got := start(t, assignment(health, "HEALTHY")).get("/local"); got != want.String() {
			t.Errorf("with the first endpoint %s, reached %s, want %s", health, got, want)
		}
	}

	r := start(t, assignment("UNHEALTHY", "TIMEOUT"))
	r.get("/")
	r.wantStats(map[string]int{"lb_healthy_panic": 1, "membership_total": 2, "membership_healthy": 0})

	r = start(t, assignment("UNHEALTHY", "TIMEOUT")+"common_lb_config { healthy_panic_threshold {} }")
	if _, err := r.send(r.request("/")); !errors.Is(err, message.ErrNoHealthyUpstream) {
		t.Errorf("without panic, err = %v", err)
	}
	r.wantStats(map[string]int{"upstream_cx_none_healthy": 1})
}

func TestLeastRequestAvoidsABusyEndpoint(t *testing.T) {
	r := start(t, fmt.Sprintf(`lb_policy: LEAST_REQUEST load_assignment { endpoints {
		lb_endpoints { endpoint { address { %s } } } lb_endpoints { endpoint { address { %s } } } } }`,
		addressText(startServer(t)), addressText(startServer(t))))
	busy := r.request("/stream")
	resp, err := r.cluster.Send(busy, extension.SendOptions{})
	check(t, err)
	defer resp.Close()
	for range 10 {
		if got := r.get("/local"); got == busy.Info.Upstream.Host {
			t.Fatalf("reached the busy endpoint %s", got)
		}
	}
}

func TestUpstreamFilters(t *testing.T) {
	address := startServer(t)
	routers := message.Chain([]message.NamedFilter{{Filter: tokenFilter("router's")}, {Filter: endFilter{}}})
	tests := []struct {
		filters, want string
		sent, own     int
	}{
		{"", "router's", 1, 0},
		{withToken("cluster's"), "cluster's", 1, 1},
		{withToken(""), "no token", 0, 1},
	}
	for _, tt := range tests {
		r := start(t, at(address)+withHTTP(useHTTP1+tt.filters))
		if got, err := bodyOf(r.cluster.Send(r.request("/token"), extension.SendOptions{Filters: routers})); got != tt.want {
			t.Errorf("got %q, %v; want %q", got, err, tt.want)
		}
		r.wantStats(map[string]int{"upstream_cx_total": tt.sent, "upstream_rq_completed": tt.sent, "token_filters": tt.own})
	}
}

func TestMaxStreamDuration(t *testing.T) {
	address := startServer(t)
	eachProtocol(t, func(t *testing.T, protocol string) {
		r := start(t, at(address)+withHTTP(protocol+"common_http_protocol_options { max_stream_duration { nanos: 200000000 } }"))
		req := r.request("/hang")
		resp, err := r.cluster.Send(req, extension.SendOptions{})
		check(t, err)
		if resp.Status != 504 || !resp.Local || req.Info.Flags.String() != "UMSDR" || req.Err() != nil {
			t.Errorf("status %d with flags %v; the request itself: %v", resp.Status, req.Info.Flags, req.Err())
		}
		resp.Close()
		// On a slow machine even these headers may be late.
		if body, err := r.send(r.request("/stream")); !errors.Is(err, errMaxStreamDuration) && body != errMaxStreamDuration.Error() {
			t.Errorf("an endless body ended with %q, %v", body, err)
		}
		r.wantStats(map[string]int{"upstream_rq_max_duration_reached": 2})
	})
}

// Connections come and go under these requests, none of which may fail.
func TestChurn(t *testing.T) {
	const clients, each = 20, 25
	tests := map[string]struct {
		config string
		tune   func(*http.Server)
	}{
		"we limit requests":     {"max_requests_per_connection { value: 7 }", func(*http.Server) {}},
		"one connection":        {"circuit_breakers { thresholds { max_connections { value: 1 } } }", func(*http.Server) {}},
		"server allows little":  {"", func(s *http.Server) { s.HTTP2 = &http.HTTP2Config{MaxConcurrentStreams: 1} }},
		"server keeps no conns": {"", func(s *http.Server) { s.SetKeepAlivesEnabled(false) }},
	}
	for name, tt := range tests {
		t.Run(name, func(t *testing.T) {
			eachProtocol(t, func(t *testing.T, protocol string) {
				server := newServer(t)
				tt.tune(server.Config)
				server.Start()
				r := start(t, at(server.Listener.Addr())+withHTTP(protocol)+tt.config)
				var running sync.WaitGroup
				for range clients {
					running.Go(func() {
						for range each {
							if _, err := r.send(r.request("/proto")); err != nil {
								t.Error(err)
								return
							}
						}
					})
				}
				running.Wait()
				r.wantStats(map[string]int{"upstream_rq_200": clients * each, "upstream_rq_active": 0, "upstream_rq_pending_active": 0})
			})
		})
	}
}

func TestMaxRequestsPerConnection(t *testing.T) {
	address := startServer(t)
	eachProtocol(t, func(t *testing.T, protocol string) {
		r := start(t, at(address)+withHTTP(protocol)+"max_requests_per_connection { value: 2 }")
		for range 6 {
			r.get("/")
		}
		r.wantStats(map[string]int{"upstream_cx_total": 3})
	})
}

func TestIdleConnectionClosedByTheServer(t *testing.T) {
	server := newServer(t)
	server.Start()
	r := start(t, at(server.Listener.Addr()))
	for range 10 {
		r.get("/")
		server.CloseClientConnections()
	}
	r.wantStats(map[string]int{"upstream_cx_total": 10, "upstream_rq_completed": 10})
}

func TestRetryBreaker(t *testing.T) {
	r := start(t, "circuit_breakers { thresholds { max_retries { value: 1 } } }")
	release, first := r.cluster.ReserveRetry(false)
	_, second := r.cluster.ReserveRetry(false)
	_, high := r.cluster.ReserveRetry(true)
	release()
	if _, third := r.cluster.ReserveRetry(false); !first || second || !high || !third {
		t.Errorf("allowed: first %v, second %v, high priority %v, after release %v", first, second, high, third)
	}
	r.wantStats(map[string]int{"upstream_rq_retry_overflow": 1})
}

func TestHandlerWaitsUntilWarm(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, gate, results := newRig(t).compile(""), warmup.NewGate("the secret"), make(chan error, 2)
		r.manager.Declare("up")
		impatient := r.request("/")
		for _, req := range []*message.Request{impatient, r.request("/")} {
			go func() {
				_, err := r.send(req)
				results <- err
			}()
		}
		synctest.Wait()
		r.ctx.Await(gate)
		r.manager.Add(r.cluster, r.resource)
		synctest.Wait()
		impatient.Cancel(context.DeadlineExceeded)
		if err := <-results; !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), "the secret") {
			t.Errorf("err = %v, want the cause and what was awaited", err)
		}
		gate.GiveUp()
		if err := <-results; !errors.Is(err, message.ErrNoHealthyUpstream) {
			t.Errorf("err = %v, want that of the empty cluster", err)
		}
	})
}

// instantConn answers with one response, so that only the cluster's own work is measured.
type instantConn struct {
	conn  io.Closer
	owner codec.ConnOwner
	resp  message.Response
}

func (*instantConn) Reserve() bool { return true }
func (*instantConn) Drain()        {}

func (c *instantConn) RoundTrip(*message.Request) (*message.Response, error) {
	c.owner.StreamEnded()
	return &c.resp, nil
}

func (c *instantConn) Close() {
	c.conn.Close()
	go c.owner.Closed(nil)
}

func TestWarmPathDoesNotAllocate(t *testing.T) {
	server := newServer(t)
	server.StartTLS()
	plain := at(server.Listener.Addr()) + withTLS("") + withHTTP(useHTTP1+"upstream_http_protocol_options { auto_sni: true }")
	judged := "outlier_detection {} common_lb_config { locality_weighted_lb_config {} } " + withTLS("") + tcpChecks("seconds: 3600") +
		"load_assignment {" + inZone("a", 1, listed(server.Listener.Addr(), "")) + inZone("b", 2, listed(server.Listener.Addr(), "")) + "}"
	for name, config := range map[string]string{"plain": plain, "judged and weighted": judged} {
		t.Run(name, func(t *testing.T) { wantNoAllocations(t, start(t, config)) })
	}
}

func wantNoAllocations(t *testing.T, r *rig) {
	check(t, warmup.Wait(t.Context(), r.resource.Gates(), false))
	r.cluster.sockets[0].pools.NewClient = func(conn net.Conn, _ bool, owner codec.ConnOwner) codec.ClientConn {
		return &instantConn{conn, owner, message.Response{Status: 404}}
	}
	req, name := r.request("/"), strings.Clone("up")
	send := func() {
		c, _ := r.manager.Get(name)
		if _, err := c.Send(req, extension.SendOptions{}); err != nil {
			t.Fatal(err)
		}
	}
	// A handshake alone makes about as many allocations as there are runs.
	for r.stat("upstream_cx_total") < r.stat("membership_total") {
		send()
	}
	if allocations := testing.AllocsPerRun(1000, send); allocations != 0 {
		t.Errorf("%v allocations a request", allocations)
	}
}
