package dns

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	wire "github.com/miekg/dns"
	"go.uber.org/goleak"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// serve answers over UDP and TCP on one loopback port.
func serve(t *testing.T, handler wire.HandlerFunc) string {
	for range 20 {
		stream, err := net.Listen("tcp", "127.0.0.1:0")
		check(t, err)
		packets, err := net.ListenPacket("udp", stream.Addr().String())
		if err != nil {
			stream.Close()
			continue
		}
		for _, server := range []*wire.Server{{Listener: stream}, {PacketConn: packets}} {
			started := make(chan struct{})
			server.Handler, server.NotifyStartedFunc = handler, func() { close(started) }
			go func() { _ = server.ActivateAndServe() }()
			<-started
			t.Cleanup(func() { _ = server.Shutdown() })
		}
		return stream.Addr().String()
	}
	t.Fatal("no port is free for both UDP and TCP")
	return ""
}

func zone(w wire.ResponseWriter, query *wire.Msg) {
	reply, question := new(wire.Msg).SetReply(query), query.Question[0]
	add := func(recordType uint16, records ...string) {
		for _, text := range records {
			if record, _ := wire.NewRR(question.Name + " " + text); question.Qtype == recordType {
				reply.Answer = append(reply.Answer, record)
			}
		}
	}
	switch name := question.Name; {
	case name == "dual.test.":
		add(wire.TypeA, "30 A 192.0.2.1")
		add(wire.TypeAAAA, "20 AAAA 2001:db8::1")
	case name == "alias.test.":
		add(wire.TypeA, "7 CNAME four.test.", "30 A 192.0.2.1")
	case name == "large.test." && w.LocalAddr().Network() == "udp":
		reply.Truncated = true
	case name == "broken.test.", name == "half.test." && question.Qtype == wire.TypeAAAA:
		reply.Rcode = wire.RcodeServerFailure
	case name == "old.test." && query.IsEdns0() != nil:
		reply.Rcode = wire.RcodeFormatError
	case name == "confused.test.":
		add(wire.TypeA, "30 A 192.0.2.1")
		reply.Question = []wire.Question{{Name: "other.test.", Qtype: question.Qtype, Qclass: wire.ClassINET}}
	case slices.Contains([]string{"four.test.", "large.test.", "half.test.", "old.test.", "short.corp.test."}, name):
		add(wire.TypeA, "30 A 192.0.2.1")
	default:
		reply.Rcode = wire.RcodeNameError
	}
	_ = w.WriteMsg(reply)
}

func testClient(t *testing.T, servers ...string) *client {
	c, dir := newClient(), t.TempDir()
	c.servers, c.timeout, c.tries = servers, time.Minute, 1
	c.hostsFile, c.configFile = filepath.Join(dir, "hosts"), filepath.Join(dir, "resolv.conf")
	check(t, os.WriteFile(c.hostsFile, []byte("# 192.0.2.8 listed\n192.0.2.9 other Listed # four.test\n"), 0o600))
	check(t, os.WriteFile(c.configFile, []byte("search lab.test corp.test\n"), 0o600))
	return c
}

func TestClient(t *testing.T) {
	refusing := serve(t, func(w wire.ResponseWriter, query *wire.Msg) {
		_ = w.WriteMsg(new(wire.Msg).SetRcode(query, wire.RcodeRefused))
	})
	c := testClient(t, refusing, serve(t, zone))
	const v4, none, fails = "[192.0.2.1] 30s", "[] 0s", "fails"
	tests := []struct {
		name   string
		family family
		want   string
	}{
		{"dual.test", preferIPv6, "[2001:db8::1] 20s"},
		{"dual.test", preferIPv4, v4},
		{"dual.test", onlyIPv4, v4},
		{"dual.test", bothFamilies, "[192.0.2.1 2001:db8::1] 20s"},
		{"four.test", preferIPv6, v4},
		{"four.test", onlyIPv6, none},
		{"alias.test", onlyIPv4, "[192.0.2.1] 7s"},
		{"large.test", onlyIPv4, v4},
		{"old.test", onlyIPv4, v4},
		{"half.test", preferIPv6, v4},
		{"short", onlyIPv4, v4},
		{"listed", preferIPv6, "[192.0.2.9] 0s"},
		{"absent.test", preferIPv6, none},
		{"broken.test", preferIPv6, fails},
		{"confused.test", onlyIPv4, fails},
	}
	for _, tt := range tests {
		found, err := resolve(t.Context(), c, tt.name, tt.family)
		got := fmt.Sprint(found.addresses, found.ttl)
		if err != nil {
			got = fails
		}
		if got != tt.want {
			t.Errorf("%s in family %d = %s (%v), want %s", tt.name, tt.family, got, err, tt.want)
		}
	}
	c.noSearch = true
	if found, err := resolve(t.Context(), c, "short", onlyIPv4); found.addresses != nil || err != nil {
		t.Errorf("without search domains, short = %v, %v", found, err)
	}
}

func TestCancellingEndsAQuery(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	c := testClient(t, serve(t, func(wire.ResponseWriter, *wire.Msg) { cancel() }))
	c.timeout = time.Hour
	if _, err := c.lookup(ctx, "silent.test", ipv4); err == nil {
		t.Error("the look-up succeeded")
	}
}

func TestSystemResolver(t *testing.T) {
	found, err := resolve(t.Context(), systemResolver{}, "localhost", onlyIPv4)
	if !slices.Contains(found.addresses, netip.MustParseAddr("127.0.0.1")) {
		t.Errorf("localhost = %v, %v", found, err)
	}
}

type resolverFunc func(ctx context.Context) (answer, error)

func (f resolverFunc) lookup(ctx context.Context, _ string, _ version) (answer, error) { return f(ctx) }

func compileText(t *testing.T, text string) *Watcher {
	resource := compiletest.NewResource(t)
	w := Compile(resource.Scope(), compiletest.Parse(t, &clusterv3.Cluster{}, text), slog.New(slog.DiscardHandler), new(stats.Store).Root())
	compiletest.Start(t, resource)
	return w
}

func TestWatch(t *testing.T) {
	const strict, logical = "type: STRICT_DNS dns_lookup_family: V4_ONLY ", "type: LOGICAL_DNS dns_lookup_family: V4_ONLY "
	const typed = `cluster_type { typed_config { [type.googleapis.com/envoy.extensions.clusters.dns.v3.DnsCluster] {
		dns_lookup_family: V4_ONLY respect_dns_ttl: true dns_min_refresh_rate { seconds: 40 } } } }`
	good, failure := answer{[]netip.Addr{netip.MustParseAddr("192.0.2.1")}, 30 * time.Second}, errors.New("no reply")
	tests := []struct {
		name, config      string
		answer            answer
		err               error
		least, most       time.Duration
		wantUpdates, open bool
	}{
		{"default rate", strict, good, nil, 5 * time.Second, 5 * time.Second, true, true},
		{"jitter", strict + "dns_refresh_rate { seconds: 9 } dns_jitter { seconds: 1 }", good, nil, 9*time.Second + 1, 10 * time.Second, true, true},
		{"TTL", strict + "respect_dns_ttl: true", good, nil, 30 * time.Second, 30 * time.Second, true, true},
		{"no TTL", strict + "respect_dns_ttl: true", answer{addresses: good.addresses}, nil, 5 * time.Second, 5 * time.Second, true, true},
		{"TTL with a floor", typed, good, nil, 40 * time.Second, 40 * time.Second, true, true},
		{"failure", strict, answer{}, failure, 5 * time.Second, 5 * time.Second, false, false},
		{"failure backs off", strict + "dns_failure_refresh_rate { base_interval { seconds: 1 } }", answer{}, failure, 0, time.Second, false, false},
		{"strict takes an empty answer", strict, answer{}, nil, 5 * time.Second, 5 * time.Second, true, false},
		{"logical does not", logical, answer{}, nil, 5 * time.Second, 5 * time.Second, false, false},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				w, gate, start, updated := compileText(t, tt.config), warmup.NewGate("name"), time.Now(), false
				w.resolver = resolverFunc(func(context.Context) (answer, error) {
					if gate.IsSettled() {
						cancel()
					}
					return tt.answer, tt.err
				})
				w.Watch(ctx, "name", gate, func([]netip.Addr) { updated = true })
				if wait := time.Since(start); wait < tt.least || wait > tt.most {
					t.Errorf("the second look-up came after %v, want %v to %v", wait, tt.least, tt.most)
				}
				if updated != tt.wantUpdates || gate.IsOpen() != tt.open {
					t.Errorf("updated = %v and gate %q open = %v", updated, gate, gate.IsOpen())
				}
				if failed := w.failures.Value() == 1; w.attempts.Value() != 2 || failed == tt.wantUpdates {
					t.Errorf("%d attempts and %d failures", w.attempts.Value(), w.failures.Value())
				}
			})
		})
	}
}

func TestSilentServerDelaysReadinessOnlySoLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, gate, start := compileText(t, "type: STRICT_DNS"), warmup.NewGate("name"), time.Now()
		w.resolver = resolverFunc(func(ctx context.Context) (answer, error) {
			<-ctx.Done()
			return answer{}, ctx.Err()
		})
		go w.Watch(t.Context(), "name", gate, nil)
		if <-gate.Settled(); time.Since(start) != firstAnswerBound {
			t.Errorf("the gate settled after %v", time.Since(start))
		}
	})
}

func TestWhichResolverIsUsed(t *testing.T) {
	const server = `{ socket_address { address: "127.0.0.1" port_value: 5300 } }`
	const typed = "typed_dns_resolver_config { typed_config { [type.googleapis.com/envoy.extensions.network.dns_resolver."
	for config, want := range map[string]string{
		"":                      "system",
		"respect_dns_ttl: true": "[] tcp=false",
		"use_tcp_for_dns_lookups: true dns_resolvers " + server:                   "[127.0.0.1:5300] tcp=true",
		"dns_resolution_config { resolvers " + server + "}":                       "[127.0.0.1:5300] tcp=false",
		typed + "cares.v3.CaresDnsResolverConfig] { resolvers " + server + " }}}": "[127.0.0.1:5300] tcp=false",
		typed + "getaddrinfo.v3.GetAddrInfoDnsResolverConfig] {}}}":               "system",
	} {
		got := "system"
		if c, ok := compileText(t, "type: STRICT_DNS "+config).resolver.(*client); ok {
			got = fmt.Sprintf("%v tcp=%v", c.servers, c.tcp)
		}
		if got != want {
			t.Errorf("%q uses %s, want %s", config, got, want)
		}
	}
}
