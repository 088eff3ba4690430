package cluster

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/sendling/sendling/internal/cluster/dns/dnstest"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

const refusingPrivate = `resolved_address_filter {
	ranges { address_prefix: "10.0.0.0" prefix_len { value: 8 } } ranges { address_prefix: "127.0.0.0" prefix_len { value: 8 } }
	ranges { address_prefix: "::1" prefix_len { value: 128 } } }`

func dynamicType(fields string) string {
	return ` lb_policy: CLUSTER_PROVIDED cluster_type { name: "envoy.clusters.dynamic_forward_proxy" typed_config {
		[type.googleapis.com/envoy.extensions.clusters.dynamic_forward_proxy.v3.ClusterConfig] {` + fields + "}}} "
}

// dynamicRig opens no socket but to its one server, which stands for every address but two:
// 192.0.2.253 refuses, and 2001:db8::dead is silent.
type dynamicRig struct {
	*rig
	names *dnstest.Server

	mu      sync.Mutex
	dialled []string
}

func startDynamic(t *testing.T, server net.Addr, cache, more string) *dynamicRig {
	r := &dynamicRig{rig: newRig(t), names: dnstest.Start(t, map[string][]string{
		"a.example.test": {"192.0.2.1"}, "b.example.test": {"192.0.2.1"}, "other.test": {"192.0.2.1"},
		"private.test": {"10.0.0.1"}, "mapped.test": {"::ffff:10.0.0.1"}, "nat.test": {"64:ff9b::a00:1"},
		"mixed.test": {"10.0.0.1", "192.0.2.2"}, "patchy.test": {"2001:db8::dead", "192.0.2.253", "192.0.2.3"},
	})}
	r.compile(dynamicType(fmt.Sprintf(`dns_cache_config { name: "c" %s dns_resolution_config {
		resolvers { %s } dns_resolver_options { no_default_search_domain: true } } }`,
		cache, socketAddress("127.0.0.1", int(r.names.Address.Port())))) + more)
	r.cluster.connector.system = func(dialer *net.Dialer, ctx context.Context, network, address string) (net.Conn, error) {
		r.mu.Lock()
		r.dialled = append(r.dialled, address)
		r.mu.Unlock()
		switch hostOf(address) {
		case "192.0.2.253":
			return nil, syscall.ECONNREFUSED
		case "2001:db8::dead":
			<-ctx.Done()
			return nil, ctx.Err()
		}
		return dialer.DialContext(ctx, network, server.String())
	}
	r.start()
	return r
}

func (r *dynamicRig) to(authority, path string, state ...message.StateEntry) *message.Request {
	req := r.request(path)
	req.Authority, req.Info.State = authority, state
	return req
}

// wantDialled checks the addresses since its last call.
func (r *dynamicRig) wantDialled(want ...string) {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Equal(r.dialled, want) {
		r.t.Errorf("dialled %q, want %q", r.dialled, want)
	}
	r.dialled = nil
}

func TestOnlyCheckedAddressesAreDialled(t *testing.T) {
	r := startDynamic(t, startServer(t), refusingPrivate, "")
	for authority, want := range map[string]message.DestinationFault{
		"10.0.0.1:80": message.AddressRefused, "[::ffff:10.0.0.1]": message.AddressRefused, "[2002:a00:1::]:1": message.AddressRefused,
		"0.0.0.0": message.AddressRefused, "localhost": message.AddressRefused, "": message.HostMissing,
		"0x7f.1": message.HostInvalid, "2130706433:80": message.HostInvalid, "a.example.test:0": message.HostInvalid,
		"[a.example.test]": message.HostInvalid, "[::2": message.HostInvalid, "[::2]x80": message.HostInvalid, "u@a.example.test": message.HostInvalid,
	} {
		req := r.to(authority, "/")
		_, err := r.cluster.DialFor(req, extension.Selection{})
		if u := req.Info.Upstream.Unreachable; u == nil || !errors.Is(err, u) || u.Fault != want || req.Info.Details != want.Details() {
			t.Errorf("%q: %v, want %s", authority, err, want.Details())
		}
	}
	if n := r.names.Queries(); n > 0 {
		t.Errorf("the name server got %d queries", n)
	}
	for name, want := range map[string]string{"private.test": "10.0.0.1", "mapped.test": "10.0.0.1", "nat.test": "64:ff9b::a00:1"} {
		req := r.to(name, "/")
		_, err := r.send(req)
		if u := req.Info.Upstream.Unreachable; u == nil || u.Fault != message.AddressRefused || u.Host != name || u.Address.String() != want {
			t.Errorf("%s: %v, want a refusal of %s", name, err, want)
		}
	}
	r.wantDialled()

	_, err := r.send(r.to("mixed.test", "/"))
	check(t, err)
	r.wantDialled("192.0.2.2:80")
}

func TestAnotherAddressStandsInForOneThatFails(t *testing.T) {
	r := startDynamic(t, startServer(t), "", "")
	_, err := r.send(r.to("patchy.test:81", "/"))
	check(t, err)
	slices.Sort(r.dialled)
	r.wantDialled("192.0.2.253:81", "192.0.2.3:81", "[2001:db8::dead]:81")
}

func TestSourcesOfTheDynamicDestination(t *testing.T) {
	r := startDynamic(t, startServer(t), "", "")
	host := message.StateEntry{Key: message.DynamicHostKey, Value: "2001:db8::1"}
	port := message.StateEntry{Key: message.DynamicPortKey, Value: "82"}
	for want, state := range map[string]message.State{
		"192.0.2.1:81": nil, "192.0.2.1:82": {port}, "[2001:db8::1]:80": {host}, "[2001:db8::1]:82": {host, port},
	} {
		_, err := r.send(r.to("a.example.test:81", "/", state...))
		check(t, err)
		r.wantDialled(want)
	}
	conn, err := r.cluster.Dial(t.Context(), &message.Info{Conn: &message.Conn{ServerName: "a.example.test", State: message.State{port}}}, extension.Selection{})
	check(t, err)
	conn.Close()
	r.wantDialled("192.0.2.1:82")
}

func TestTLSIsForTheHostThatIsDialled(t *testing.T) {
	ca := newCA(t)
	r := startDynamic(t, startTLSServer(t, ca, tls.NoClientCert, "h2"), "", withTLS("common_tls_context {"+trusting(ca)+"}")+withHTTP(useHTTP2))
	for _, tt := range [][2]string{{"a.example.test", "a.example.test"}, {"b.example.test", "b.example.test"}, {"A.example.test:443", "a.example.test"}, {"[::1]", ""}} {
		if got, err := r.send(r.to(tt[0], "/sni")); err != nil || got != tt[1] {
			t.Errorf("%s: SNI %q, %v", tt[0], got, err)
		}
	}
	r.wantDialled("192.0.2.1:443", "192.0.2.1:443", "[::1]:443")

	for _, host := range []string{"other.test", "192.0.2.1"} {
		_, sent := r.send(r.to(host, "/"))
		_, dialled := r.cluster.DialFor(r.to(host, ""), extension.Selection{})
		for _, err := range []error{sent, dialled} {
			if !strings.Contains(fmt.Sprint(err), fmt.Sprintf("is not for %q", host)) {
				t.Errorf("%s: %v", host, err)
			}
		}
	}
	req := r.to("b.example.test", "/", message.StateEntry{Key: message.DynamicHostKey, Value: "a.example.test"})
	if _, err := r.send(req); err == nil || req.Info.Details != message.HostMismatch.Details() {
		t.Errorf("a request for one host, on another's connection: %v", err)
	}
}

func TestBusyHostsShutNobodyOut(t *testing.T) {
	r := startDynamic(t, startServer(t), "max_hosts { value: 2 }", "")
	var held []net.Conn
	for port := range 5 {
		conn, err := r.cluster.DialFor(r.to(fmt.Sprint("a.example.test:", port+1), ""), extension.Selection{})
		check(t, err)
		held = append(held, conn)
	}
	for _, conn := range held {
		conn.Close()
	}
	_, err := r.send(r.to("b.example.test", "/"))
	check(t, err)
	r.wantStats(map[string]int{"membership_total": 2})
}

func TestIdleHostsLeaveRoomForTunnels(t *testing.T) {
	r := startDynamic(t, startServer(t), "", "circuit_breakers { thresholds { max_connections { value: 16 } } }")
	for port := range 40 {
		_, err := r.send(r.to(fmt.Sprint("a.example.test:", port+1), "/"))
		check(t, err)
		r.eventually("the breaker has room", func() bool { return r.stat("upstream_cx_active") < 16 })
	}
	conn, err := r.cluster.DialFor(r.to("b.example.test:443", ""), extension.Selection{})
	check(t, err)
	conn.Close()
}

func TestDynamicRefusals(t *testing.T) {
	const cache = `dns_cache_config { name: "c" } `
	names := func(fields string) string {
		return withHTTP(useHTTP1 + "upstream_http_protocol_options {" + fields + "}")
	}
	for want, text := range map[string]string{
		"there is no DNS cache":                   dynamicType(""),
		"could pass for the destination":          dynamicType(cache) + names("auto_sni: true"),
		"another host than the one that is":       dynamicType(cache) + names(`auto_sni: true auto_san_validation: true override_auto_sni_header: "x"`),
		"only the endpoints that its clients ask": dynamicType(cache) + endpointAt(socketAddress("127.0.0.1", 1)),
		"list the cluster_provided policy":        dynamicType(cache) + "load_balancing_policy {}",
		"not an address range":                    dynamicType(`dns_cache_config { resolved_address_filter { ranges { address_prefix: "x" } } }`),
	} {
		compiletest.WantProblem(t, newRig(t).compile(text).resource, want)
	}
	if r := start(t, dynamicType(cache+"allow_insecure_cluster_options: true")+names("")); r.cluster.http.names.verify {
		t.Error("allow_insecure_cluster_options does not let the check be turned off")
	}
}
