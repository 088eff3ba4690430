package cluster

import (
	"errors"
	"net"
	"slices"
	"sync/atomic"
	"testing"

	wire "github.com/miekg/dns"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

// nameServer has one name, whose addresses a test changes. With none set, it fails.
type nameServer struct {
	addresses atomic.Pointer[[]string]
	queries   atomic.Int64
	address   *net.UDPAddr
}

const serverName = "up.example.test"

func startNameServer(t *testing.T, addresses ...string) *nameServer {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	check(t, err)
	s, started := &nameServer{address: conn.LocalAddr().(*net.UDPAddr)}, make(chan struct{})
	s.answer(addresses...)
	server := &wire.Server{PacketConn: conn, Handler: s, NotifyStartedFunc: func() { close(started) }}
	go func() { _ = server.ActivateAndServe() }()
	<-started
	t.Cleanup(func() { _ = server.Shutdown() })
	return s
}

func (s *nameServer) answer(addresses ...string) { s.addresses.Store(&addresses) }

func (s *nameServer) ServeDNS(w wire.ResponseWriter, query *wire.Msg) {
	s.queries.Add(1)
	reply := new(wire.Msg).SetReply(query)
	if addresses := s.addresses.Load(); addresses == nil {
		reply.Rcode = wire.RcodeServerFailure
	} else if query.Question[0].Name == serverName+"." {
		for _, address := range *addresses {
			record, _ := wire.NewRR(serverName + ". A " + address)
			reply.Answer = append(reply.Answer, record)
		}
	}
	_ = w.WriteMsg(reply)
}

func (s *nameServer) cluster(kind, host string, port int) string {
	return "type: " + kind + " dns_lookup_family: V4_ONLY dns_refresh_rate { nanos: 5000000 } " +
		"dns_resolvers {" + socketAddress("127.0.0.1", s.address.Port) + "}" + endpointAt(socketAddress(host, port))
}

// awaitRefresh waits for a look-up that began after it was called.
func (r *rig) awaitRefresh() {
	r.t.Helper()
	before := r.stat("update_attempt")
	r.eventually("the name is resolved again", func() bool { return r.stat("update_attempt") > before+1 })
}

// startTwins returns a port that is served on 127.0.0.1 and 127.0.0.2.
func startTwins(t *testing.T) int {
	var err error
	for range 10 {
		port := startServer(t).(*net.TCPAddr).Port
		var twin net.Listener
		if twin, err = net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2), Port: port}); err == nil {
			server := newServer(t)
			server.Listener.Close()
			server.Listener = twin
			server.Start()
			return port
		}
	}
	t.Skipf("this system has no second loopback address: %v", err)
	return 0
}

func (r *rig) wantReached(want ...string) {
	r.t.Helper()
	var got []string
	for range 4 {
		host, _, _ := net.SplitHostPort(r.get("/local"))
		got = append(got, host)
	}
	slices.Sort(got)
	if got = slices.Compact(got); !slices.Equal(got, want) {
		r.t.Errorf("reached %v, want %v", got, want)
	}
}

func TestStrictDNS(t *testing.T) {
	names := startNameServer(t, "127.0.0.1", "127.0.0.2", "127.0.0.1")
	r := newRig(t).compile(names.cluster("STRICT_DNS", serverName, startTwins(t)))
	if gates := r.resource.Gates(); len(gates) != 1 || gates[0].IsSettled() || names.queries.Load() != 0 {
		t.Fatalf("before the start: gates %v and %d queries", gates, names.queries.Load())
	}
	r.start().wantReached("127.0.0.1", "127.0.0.2")
	if got, err := bodyOf(r.cluster.Send(r.request("/host"), extension.SendOptions{AutoHostRewrite: true})); got != serverName {
		t.Errorf("rewritten host = %q, %v", got, err)
	}

	names.addresses.Store(nil)
	r.eventually("a look-up fails", func() bool { return r.stat("update_failure") > 0 })
	r.wantReached("127.0.0.1", "127.0.0.2")

	names.answer("127.0.0.2")
	r.eventually("the dropped endpoint is drained", func() bool { return r.stat("upstream_cx_active") == 1 })
	r.wantReached("127.0.0.2")
	r.wantStats(map[string]int{"membership_total": 1, "upstream_cx_total": 2})

	names.answer()
	r.awaitRefresh()
	if _, err := r.send(r.request("/")); !errors.Is(err, message.ErrNoHealthyUpstream) {
		t.Errorf("with no address, err = %v", err)
	}
}

func TestLogicalDNS(t *testing.T) {
	// Nothing listens at the first address, so the second is tried.
	port, names := startTwins(t), startNameServer(t, "127.0.0.3", "127.0.0.1")
	r := start(t, names.cluster("LOGICAL_DNS", serverName, port))
	r.wantReached("127.0.0.1")

	names.answer("127.0.0.2")
	r.awaitRefresh()
	r.wantReached("127.0.0.1")

	names.answer()
	r.awaitRefresh()
	busy, err := r.cluster.Send(r.request("/stream"), extension.SendOptions{})
	check(t, err)
	r.wantReached("127.0.0.2")
	r.wantStats(map[string]int{"membership_total": 1})

	r.resource.Release()
	busy.Close()
	r.eventually("the released cluster is drained", func() bool { return r.stat("upstream_cx_active") == 0 })
}

func TestLiteralNeedsNoLookUp(t *testing.T) {
	r := start(t, startNameServer(t).cluster("STRICT_DNS", "127.0.0.1", startServer(t).(*net.TCPAddr).Port))
	r.wantReached("127.0.0.1")
	r.wantStats(map[string]int{"update_attempt": 0})
}
