package dnsproxy_test

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"go.uber.org/goleak"
	"google.golang.org/protobuf/encoding/prototext"

	"github.com/sendling/sendling/internal/mesh/directory"
	"github.com/sendling/sendling/internal/mesh/dnsproxy"
	"github.com/sendling/sendling/internal/mesh/workloadpb"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// listen returns loopback sockets, and their addresses by network.
func listen(t *testing.T) (net.PacketConn, net.Listener, map[string]string) {
	udp, err := net.ListenPacket("udp", "127.0.0.1:0")
	must(t, err)
	tcp, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	return udp, tcp, map[string]string{"udp": udp.LocalAddr().String(), "tcp": tcp.Addr().String()}
}

// startResolver answers "big." with 100 records, tells of "slow." and never answers it, and knows no other name.
func startResolver(t *testing.T, slow chan<- struct{}) map[string]string {
	udp, tcp, addresses := listen(t)
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		switch name := query.Question[0].Name; name {
		case "slow.":
			slow <- struct{}{}
			return
		case "big.":
			for i := range byte(100) {
				reply.Answer = append(reply.Answer, &dns.A{Hdr: dns.RR_Header{Name: name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: net.IPv4(192, 0, 2, i)})
			}
		default:
			reply.Rcode = dns.RcodeNameError
		}
		if w.LocalAddr().Network() == "udp" {
			reply.Truncate(dns.MinMsgSize)
		}
		_ = w.WriteMsg(reply)
	})
	for _, server := range []*dns.Server{{PacketConn: udp}, {Listener: tcp}} {
		started := make(chan struct{})
		server.Handler, server.NotifyStartedFunc = handler, func() { close(started) }
		go func() { _ = server.ActivateAndServe() }()
		<-started
		t.Cleanup(func() { _ = server.Shutdown() })
	}
	return addresses
}

func newDirectory(t *testing.T) *directory.Directory {
	d := directory.New(directory.Options{Self: directory.Self{Namespace: "ns", Name: "me", ServiceAccount: "default"}})
	const v6 = `"\xfd\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01"`
	const member = `services {key: "ns/db.ns.svc.cluster.local" value {}}`
	for _, text := range []string{
		`workload {uid: "me" name: "me" namespace: "ns" addresses: ["\x0a\0\0\x01", ` + v6 + `] ` + member + `}`,
		`workload {uid: "sick" status: UNHEALTHY addresses: "\x0a\0\0\x02" ` + member + `}`,
		`service {namespace: "ns" hostname: "db.ns.svc.cluster.local" ip_families: IPV4_ONLY}`,
		`service {namespace: "ns" hostname: "web.ns.svc.cluster.local" addresses [{address: "\x0a\x60\0\x01"}, {address: ` + v6 + `}, {network: "far" address: "abcd"}]}`,
		`service {namespace: "x" hostname: "*.example.com" addresses {address: "\x0a\x60\0\x02"}}`,
		`service {namespace: "x" hostname: "private.test" visibility: NAMESPACE addresses {address: "\x0a\x60\0\x03"}}`,
		`service {namespace: "ns" hostname: "bare.test"}`,
	} {
		address := new(workloadpb.Address)
		must(t, prototext.Unmarshal([]byte(text), address))
		if rejections := d.Apply([]directory.Change{{Name: address.ResourceName(), Address: address}}, nil); len(rejections) > 0 {
			t.Fatal(rejections)
		}
	}
	return d
}

// startProxy gives the proxy a resolver that is down, and then one that works.
func startProxy(t *testing.T, slow chan<- struct{}) map[string]string {
	resolver, down := startResolver(t, slow), netip.MustParseAddrPort("127.0.0.1:1")
	server, err := dnsproxy.New(dnsproxy.Options{
		Directory: newDirectory(t), Log: slog.New(slog.DiscardHandler), Stats: new(stats.Store).Root(), MaxForwards: 1, Timeout: time.Minute,
		Resolvers: dnsproxy.Resolvers{Servers: []netip.AddrPort{down, netip.MustParseAddrPort(resolver["udp"])}, Search: []string{"corp.test"}},
		Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			if address == down.String() {
				return nil, os.ErrDeadlineExceeded
			}
			return new(net.Dialer).DialContext(ctx, network, resolver[network])
		},
	})
	must(t, err)
	udp, tcp, addresses := listen(t)
	ended := make(chan error)
	go func() { ended <- server.Serve(t.Context(), udp, tcp) }()
	t.Cleanup(func() { must(t, <-ended) })
	return addresses
}

func ask(t *testing.T, proxy map[string]string, network, name string, kind uint16) *dns.Msg {
	t.Helper()
	reply, _, err := (&dns.Client{Net: network, Timeout: time.Minute}).Exchange(new(dns.Msg).SetQuestion(name, kind), proxy[network])
	must(t, err)
	return reply
}

func TestAnswers(t *testing.T) {
	proxy := startProxy(t, nil)
	const forwarded = "NXDOMAIN"
	for question, want := range map[string]string{
		"A web.": "10.96.0.1", "A WEB.ns.": "10.96.0.1", "A web.ns.svc.": "10.96.0.1", "AAAA web.ns.svc.cluster.local.": "fd00::1",
		"A web.corp.test.": "web. 10.96.0.1", "A a.b.example.com.": "10.96.0.2", "A a.example.com.corp.test.": "10.96.0.2", "A db.": "10.0.0.1", "AAAA db.": "",
		"A example.com.": forwarded, "A private.test.": forwarded, "A bare.test.": forwarded, "TXT web.": forwarded, "A .": forwarded,
	} {
		kind, name, _ := strings.Cut(question, " ")
		for _, network := range []string{"udp", "tcp"} {
			reply := ask(t, proxy, network, name, dns.StringToType[kind])
			var got []string
			for _, record := range reply.Answer {
				got = append(got, dns.Field(record, 1))
			}
			if reply.Rcode != dns.RcodeSuccess {
				got = append(got, dns.RcodeToString[reply.Rcode])
			}
			if strings.Join(got, " ") != want || reply.Authoritative != (want != forwarded) {
				t.Errorf("%s over %s: want %q, got\n%v", question, network, want, reply)
			}
		}
	}
}

func TestTruncation(t *testing.T) {
	proxy := startProxy(t, nil)
	if reply := ask(t, proxy, "udp", "big.", dns.TypeA); !reply.Truncated {
		t.Errorf("over UDP: %v", reply)
	}
	if reply := ask(t, proxy, "tcp", "big.", dns.TypeA); reply.Truncated || len(reply.Answer) != 100 {
		t.Errorf("over TCP: %v", reply)
	}
}

func TestForwardsAreBounded(t *testing.T) {
	slow := make(chan struct{}, 1)
	proxy := startProxy(t, slow)
	conn, err := dns.Dial("udp", proxy["udp"])
	must(t, err)
	defer conn.Close()
	must(t, conn.WriteMsg(new(dns.Msg).SetQuestion("slow.", dns.TypeA)))
	<-slow
	if reply := ask(t, proxy, "udp", "other.", dns.TypeA); reply.Rcode != dns.RcodeServerFailure {
		t.Errorf("beyond the bound: %v", reply)
	}
	if reply := ask(t, proxy, "udp", "web.", dns.TypeA); len(reply.Answer) != 1 {
		t.Errorf("a mesh name meanwhile: %v", reply)
	}
}

func TestReadResolvers(t *testing.T) {
	path := filepath.Join(t.TempDir(), "resolv.conf")
	must(t, os.WriteFile(path, []byte("nameserver 127.0.0.53\nnameserver ::1\nsearch a.test b.test\n"), 0o600))
	resolvers, err := dnsproxy.ReadResolvers(path)
	if err != nil || fmt.Sprint(resolvers.Servers) != "[127.0.0.53:53 [::1]:53]" || !slices.Equal(resolvers.Search, []string{"a.test", "b.test"}) {
		t.Errorf("got %v, %v", resolvers, err)
	}
	must(t, os.WriteFile(path, nil, 0o600))
	if _, err := dnsproxy.ReadResolvers(path); err == nil {
		t.Error("a file without resolvers was accepted")
	}
}
