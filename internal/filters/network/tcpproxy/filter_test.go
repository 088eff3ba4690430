package tcpproxy

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	tcpproxyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/tcp_proxy/v3"
	"go.uber.org/goleak"

	"github.com/sendling/sendling/internal/cluster"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const logToStdout = `access_log { typed_config {
	[type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog] { log_format { text_format_source {
		inline_string: "%RESPONSE_FLAGS% %BYTES_RECEIVED% %BYTES_SENT% %UPSTREAM_CLUSTER%\n" } } } } }`

type rig struct {
	t        *testing.T
	store    stats.Store
	log      bytes.Buffer
	resource *compile.Resource
	ctx      extension.Context
	manager  *cluster.Manager
	filter   message.NetworkFilter
	closing  context.Context
	closeNow context.CancelFunc
	served   chan struct{}
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, resource: compiletest.NewResource(t), served: make(chan struct{}, 1)}
	r.manager = cluster.NewManager(slog.New(slog.DiscardHandler), r.store.Root())
	sinks := accesslog.NewSinks(&r.log, io.Discard, slog.New(slog.DiscardHandler), r.store.Root())
	r.ctx = extension.Context{Scope: r.resource.Scope(), Services: &extension.Services{
		Registry: extension.NewRegistry(), Clusters: r.manager, LogSinks: sinks, RootStats: r.store.Root(),
	}}
	r.closing, r.closeNow = context.WithCancel(t.Context())
	t.Cleanup(func() {
		r.manager.Close()
		sinks.Close()
	})
	return r
}

func (r *rig) addCluster(name, extra string, addresses ...net.Addr) {
	text := fmt.Sprintf("name: %q %s load_assignment { endpoints {", name, extra)
	for _, address := range addresses {
		text += fmt.Sprintf(`lb_endpoints { endpoint { address { socket_address { address: "127.0.0.1" port_value: %d }}}}`, address.(*net.TCPAddr).Port)
	}
	r.manager.Add(r.manager.Compile(r.ctx, compiletest.Parse(r.t, &clusterv3.Cluster{}, text+"}}")), r.resource)
}

func (r *rig) start(text string) {
	r.filter = build(r.ctx, compiletest.Parse(r.t, &tcpproxyv3.TcpProxy{}, `stat_prefix: "t" `+text+logToStdout))
	compiletest.Start(r.t, r.resource)
}

// serve does what a listener would.
func (r *rig) serve(conn net.Conn) {
	go func() {
		r.filter.Serve(&message.Conn{Conn: conn, Closing: r.closing}, nil)
		conn.Close()
		r.served <- struct{}{}
	}()
}

// connect returns the client's end of a connection that the filter is serving.
func (r *rig) connect(serverTLS *tls.Config) net.Conn {
	front := listen(r.t)
	client, err := net.Dial("tcp", front.Addr().String())
	check(r.t, err)
	r.t.Cleanup(func() { socket.Reset(client) })
	conn, err := front.Accept()
	check(r.t, err)
	if conn = socket.Wrap(conn); serverTLS != nil {
		conn, client = tls.Server(conn, serverTLS), tls.Client(client, &tls.Config{InsecureSkipVerify: true})
	}
	r.serve(conn)
	return client
}

// wantLog waits for the connection to end, and checks how the log's line begins.
func (r *rig) wantLog(prefix string) {
	r.t.Helper()
	<-r.served
	r.ctx.LogSinks.Close()
	if !strings.HasPrefix(r.log.String(), prefix) {
		r.t.Errorf("log = %q, want it to begin with %q", r.log.String(), prefix)
	}
}

func (r *rig) wantCount(name string, want uint64) {
	r.t.Helper()
	if got := r.store.Root().Counter(name).Value(); got != want {
		r.t.Errorf("%s = %d, want %d", name, got, want)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listen(t *testing.T) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

// refusingAddress holds its port as the client's end of a connection, where nothing listens.
func refusingAddress(t *testing.T) net.Addr {
	conn, err := net.Dial("tcp", listen(t).Addr().String())
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn.LocalAddr()
}

// pair returns both peers of a relay that has carried a byte each way.
func pair(t *testing.T, secure bool) (r *rig, client, server net.Conn) {
	r = newRig(t)
	back, extra := listen(t), ""
	var serverTLS *tls.Config
	if secure {
		ca, err := devca.New("ca")
		check(t, err)
		leaf, err := ca.Issue(devca.Subject{CommonName: "server"})
		check(t, err)
		serverTLS = &tls.Config{Certificates: []tls.Certificate{leaf.TLS}}
		back = tls.NewListener(back, serverTLS)
		extra = `transport_socket { name: "tls" typed_config {
			[type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext] {} } }`
	}
	r.addCluster("back", extra+` connect_timeout { seconds: 600 }`, back.Addr())
	r.start(`cluster: "back" `)
	client = r.connect(serverTLS)
	server, err := back.Accept()
	check(t, err)
	t.Cleanup(func() { socket.Reset(server) })
	for _, ends := range [][2]net.Conn{{client, server}, {server, client}} {
		go func() { _, _ = ends[0].Write([]byte("!")) }()
		_, err = io.ReadFull(ends[1], make([]byte, 1))
		check(t, err)
	}
	return r, client, server
}

// eachWay runs a test with either peer acting first, with and without TLS.
func eachWay(t *testing.T, test func(t *testing.T, r *rig, first, second net.Conn)) {
	for _, secure := range []bool{false, true} {
		for _, first := range []string{"client", "server"} {
			t.Run(fmt.Sprintf("tls=%v/%s", secure, first), func(t *testing.T) {
				r, a, b := pair(t, secure)
				if first == "server" {
					a, b = b, a
				}
				test(t, r, a, b)
			})
		}
	}
}

func TestHalfClose(t *testing.T) {
	payload := make([]byte, 1<<20)
	rand.Read(payload)
	eachWay(t, func(t *testing.T, r *rig, first, second net.Conn) {
		for _, ends := range [][2]net.Conn{{first, second}, {second, first}} {
			go func() {
				_, _ = ends[0].Write(payload)
				_ = socket.CloseWrite(ends[0])
			}()
			if got, err := io.ReadAll(ends[1]); err != nil || !bytes.Equal(got, payload) {
				t.Fatalf("read %d bytes, %v; want the payload and a clean end", len(got), err)
			}
		}
		r.wantLog("- 1048577 1048577 back")
		r.wantCount("tcp.t.downstream_cx_total", 1)
		r.wantCount("tcp.t.downstream_cx_rx_bytes_total", 1<<20+1)
		r.wantCount("tcp.t.downstream_cx_tx_bytes_total", 1<<20+1)
		r.wantCount("cluster.back.upstream_cx_destroy", 1)
	})
}

func TestAbortIsNotACleanEnd(t *testing.T) {
	eachWay(t, func(t *testing.T, r *rig, first, second net.Conn) {
		socket.Reset(first)
		if _, err := io.ReadAll(second); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("the other peer read %v, want a reset", err)
		}
		<-r.served
		r.wantCount("cluster.back.upstream_cx_destroy", 1)
	})
}

// Whichever of the relay's read and write hears of the reset, no FIN may go out.
func TestAbortWhileBeingWrittenTo(t *testing.T) {
	for range 30 {
		r, client, server := pair(t, false)
		for client.SetWriteDeadline(time.Now().Add(5*time.Millisecond)) == nil {
			if _, err := client.Write(make([]byte, 1<<20)); err != nil {
				break
			}
		}
		socket.Reset(server)
		if _, err := io.ReadAll(client); !errors.Is(err, syscall.ECONNRESET) {
			t.Fatalf("the client read %v, want a reset", err)
		}
		<-r.served
	}
}

func TestSenderToAClosedPeerIsFreed(t *testing.T) {
	eachWay(t, func(t *testing.T, r *rig, first, second net.Conn) {
		_, err := first.Write([]byte("last words"))
		check(t, err)
		first.Close()
		if got, err := io.ReadAll(second); string(got) != "last words" || err != nil {
			t.Errorf("read %q, %v", got, err)
		}
		for giveUp := time.Now().Add(time.Minute); err == nil; time.Sleep(time.Millisecond) {
			if _, err = second.Write([]byte("anyone?")); time.Now().After(giveUp) {
				t.Fatal("writes to a closed peer never failed")
			}
		}
		<-r.served
	})
}

func TestClosingEndsTheRelay(t *testing.T) {
	r, client, server := pair(t, false)
	r.closeNow()
	for _, peer := range []net.Conn{client, server} {
		if _, err := io.ReadAll(peer); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("read %v, want a reset", err)
		}
	}
	r.wantLog("- 1 1 back")
}

func TestNoUpstream(t *testing.T) {
	tests := []struct {
		name, cluster    string
		endpoints        int
		wantLog, counter string
		want             uint64
	}{
		{"refused", "", 1, "UF,URX 0 0 back", "upstream_cx_connect_fail", 3},
		{"attempts run out", "", 1, "UF,URX", "upstream_cx_connect_attempts_exceeded", 1},
		{"no endpoints", "", 0, "UH 0 0 back", "upstream_cx_none_healthy", 1},
		{"breaker", "circuit_breakers { thresholds { max_connections {} } }", 1, "UO 0 0 back", "upstream_cx_overflow", 1},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			r := newRig(t)
			r.addCluster("back", tt.cluster, []net.Addr{refusingAddress(t)}[:tt.endpoints]...)
			r.start(`cluster: "back" max_connect_attempts { value: 3 } `)
			r.connect(nil)
			r.wantLog(tt.wantLog)
			r.wantCount("cluster.back."+tt.counter, tt.want)
		})
	}
	t.Run("cluster is not there yet", func(t *testing.T) {
		r := newRig(t)
		r.manager.Declare("back")
		r.start(`cluster: "back" `)
		r.connect(nil)
		r.wantLog("NC")
		r.wantCount("tcp.t.downstream_cx_no_route", 1)
	})
}

func TestSecondAttemptReachesAnotherEndpoint(t *testing.T) {
	r, back := newRig(t), listen(t)
	r.addCluster("back", "", refusingAddress(t), back.Addr())
	r.start(`cluster: "back" max_connect_attempts { value: 2 } `)
	for range 2 {
		client := r.connect(nil)
		server, err := back.Accept()
		check(t, err)
		server.Close()
		client.Close()
		<-r.served
	}
	if r.store.Root().Counter("cluster.back.upstream_cx_connect_fail").Value() == 0 {
		t.Error("no attempt went to the dead endpoint")
	}
}

// pipeCluster stands in for the network, which a synctest bubble cannot wait on.
type pipeCluster struct {
	extension.Clusters
	extension.Cluster
	conn net.Conn
}

func (c *pipeCluster) Get(string) (extension.Cluster, bool) { return c, true }
func (c *pipeCluster) Expect(compile.Scope, string)         {}
func (c *pipeCluster) Require(compile.Scope, string)        {}
func (c *pipeCluster) Dial(context.Context, *message.Info, extension.Selection) (net.Conn, error) {
	return c.conn, nil
}

func TestTimeLimits(t *testing.T) {
	tests := []struct {
		name, config     string
		wantEnd          time.Duration
		wantLog, counter string
	}{
		{"idle by default", "", 18*time.Second + time.Hour, "- 2 0", "idle_timeout"},
		{"idle", "idle_timeout { seconds: 10 }", 28 * time.Second, "- 2 0", "idle_timeout"},
		{"duration", "idle_timeout {} max_downstream_connection_duration { seconds: 7200 }", 2 * time.Hour, "DT 2 0", "max_downstream_connection_duration"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r, start := newRig(t), time.Now()
				client, front := net.Pipe()
				back, server := net.Pipe()
				r.ctx.Clusters = &pipeCluster{conn: back}
				r.start(`cluster: "back" ` + tt.config)
				r.serve(front)
				go func() {
					for range 2 {
						time.Sleep(9 * time.Second)
						_, _ = client.Write([]byte("x"))
					}
				}()
				if got, _ := io.ReadAll(server); string(got) != "xx" || time.Since(start) != tt.wantEnd {
					t.Errorf("read %q until %v, want xx until %v", got, time.Since(start), tt.wantEnd)
				}
				r.wantLog(tt.wantLog)
				r.wantCount("tcp.t."+tt.counter, 1)
			})
		})
	}
}

func TestWeightedClusters(t *testing.T) {
	r := newRig(t)
	r.manager.Declare("a")
	r.manager.Declare("b")
	r.start(`weighted_clusters { clusters { name: "a" weight: 1 } clusters { name: "b" weight: 3 } }`)
	picks := map[string]int{}
	for range 20000 {
		picks[r.filter.(*filter).pickCluster().cluster]++
	}
	if picks["a"] < 4500 || picks["a"] > 5500 || picks["a"]+picks["b"] != 20000 {
		t.Errorf("picks = %v, want about 1 to 3", picks)
	}
}

func TestConfiguration(t *testing.T) {
	if _, err := support.NewChecker(Extension().Tables); err != nil {
		t.Error(err)
	}
	r := newRig(t)
	build(r.ctx, compiletest.Parse(t, &tcpproxyv3.TcpProxy{}, `weighted_clusters { clusters { name: "typo" } } idle_timeout { seconds: -1 }`))
	compiletest.WantProblem(t, r.resource, `weighted_clusters.clusters[0].name: there is no cluster named "typo"`)
	compiletest.WantProblem(t, r.resource, "idle_timeout: the timeout is negative")
}
