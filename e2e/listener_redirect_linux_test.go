package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sendling/sendling/internal/socket"
)

func joinedHosts(t *testing.T) (near, far *netHost) {
	near, far = newNetHost(t), newNetHost(t)
	near.join([]string{"10.9.0.1/24", "fd09::1/64"}, far, []string{"10.9.0.2/24", "10.9.0.3/24", "fd09::2/64"})
	return near, far
}

// serveWord answers every request on the host's address with one word.
func (h *netHost) serveWord(address, word string) {
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, word) })}
	l := h.listen(address)
	go func() { _ = server.Serve(l) }()
	h.t.Cleanup(func() { _ = server.Close() })
}

func TestRedirectedConnectionsKeepTheirDestination(t *testing.T) {
	inOwnNetwork(t, func(t *testing.T) {
		near, far := joinedHosts(t)
		far.serveWord("10.9.0.2:80", "the far host")
		near.nft(`table inet test { chain out { type nat hook output priority -100;
			meta mark 1337 return
			tcp dport 80-83 redirect to :15001
			tcp dport 90 redirect to :15002
		}; }`)
		unbound := func(name, address string, fields ...string) string {
			return chainedListener(name, address, append(fields, "bind_to_port: false", filterChains(namedChain(name, "")))...)
		}
		p := near.startProxy(listenersBootstrap([]string{
			chainedListener("capture", "0.0.0.0:15001", "use_original_dst: true", "additional_addresses: [{address: "+socketAddress("[::]:15001")+"}]",
				filterChains(namedChain("capture", ""), namedChain("port 83", "destination_port: 83"))),
			unbound("exact", "10.9.0.2:81", listenerFilters(httpInspector)),
			unbound("wildcard", "0.0.0.0:81", "additional_addresses: [{address: "+socketAddress("[::]:81")+"}]"),
			mapping("name: dual", `address: {socket_address: {address: "::", port_value: 15002, ipv4_compat: true}}`,
				listenerFilters(originalDstFilter), filterChains(namedChain("dual", ""))),
		}))
		for _, tt := range []struct{ destination, chain string }{
			{"10.9.0.2:80", "capture"}, {"[fd09::2]:80", "capture"}, {"10.9.0.2:83", "port 83"},
			{"10.9.0.2:81", "exact"}, {"10.9.0.3:81", "wildcard"}, {"[fd09::2]:81", "wildcard"},
			{"10.9.0.2:90", "dual"}, {"[fd09::2]:90", "dual"}, {"127.0.0.1:15001", "capture"},
		} {
			got := near.dial(tt.destination).ask()
			wantEqual(t, "the chain and local address", got.body+" "+got.header.Get("x-local"), tt.chain+" "+tt.destination)
		}
		wantEqual(t, "requests that the second listener inspected", p.stat("http_inspector.http11_found"), 1)
		wantEqual(t, "an unbound listener's address", p.address("exact"), "10.9.0.2:81")
		near.listen("0.0.0.0:81") // It is free.

		near.do(func() {
			dialer := net.Dialer{Control: socket.Mark(1337), Timeout: patience}
			conn := must(dialer.Dial("tcp", "10.9.0.2:80"))(t).(*net.TCPConn)
			defer conn.Close()
			_ = conn.SetDeadline(time.Now().Add(patience))
			(&rawConn{t, conn, bufio.NewReader(conn)}).ask().want(t, 200, "the far host")
		})
	})
}

// Were a direct connection's address taken as restored, the proxy would connect to itself.
func TestOnlyRedirectedConnectionsGoToTheirOriginalDestination(t *testing.T) {
	inOwnNetwork(t, func(t *testing.T) {
		near, far := joinedHosts(t)
		far.serveWord("10.9.0.2:80", "redirected")
		far.serveWord("10.9.0.2:81", "diverted")
		far.nft(`table ip test {
			chain redirected { type nat hook prerouting priority -100; iifname eth0 tcp dport 80 redirect to :15006; }
			chain diverted { type filter hook prerouting priority -150; iifname eth0 tcp dport 81 tproxy to :15006; }
		}`)
		p := far.startProxy(listenersBootstrap(
			[]string{chainedListener("in", "0.0.0.0:15006", "transparent: true", listenerFilters(originalDstFilter), filterChains(relayChain("asked")))},
			"{name: asked, type: ORIGINAL_DST, lb_policy: CLUSTER_PROVIDED}"))

		near.dial("10.9.0.2:80").ask().want(t, 200, "redirected")
		near.dial("10.9.0.2:81").ask().want(t, 200, "diverted")
		near.dial("10.9.0.2:15006").wantClosedByPeer()
		wantEqual(t, "connections accepted", p.stat("listener.0.0.0.0_15006.downstream_cx_total"), 3)
		wantEqual(t, "connections made", p.stat("cluster.asked.upstream_cx_total"), 2)
	})
}

func TestFreebindListensBeforeTheAddressExists(t *testing.T) {
	inOwnNetwork(t, func(t *testing.T) {
		near, far := joinedHosts(t)
		config := func(fields string) string {
			return listenersBootstrap([]string{chainedListener("in", "10.9.0.9:80", fields, filterChains(namedChain("early", "")),
				"additional_addresses: [{address: "+socketAddress("[fd09::9]:80")+"}]")})
		}
		far.do(func() {
			output, _ := run(t, "-c", writeFile(t, "envoy.yaml", config("")))
			wantContains(t, "without freebind", output, "cannot listen on 10.9.0.9:80")
		})
		far.startProxy(config("freebind: true"))
		far.ip("address add 10.9.0.9/24 dev eth0")
		near.dial("10.9.0.9:80").ask().want(t, 200, "early")
	})
}

func TestListenerSocketOptions(t *testing.T) {
	t.Parallel()
	withOption := func(name int, fields ...string) string {
		option := mapping(fmt.Sprintf("level: %d, name: %d", unix.IPPROTO_TCP, name), joinNonEmpty(fields))
		return chainedListener("in", "127.0.0.1:0", "socket_options: "+list(option), filterChains(namedChain("in", "")))
	}
	for _, state := range []string{"STATE_PREBIND", "STATE_LISTENING"} {
		p := startProxy(t, listenersBootstrap([]string{withOption(unix.TCP_MAXSEG, "int_value: 600, state: "+state)}))
		var segment int
		_ = must(dialRaw(t, p.address("in")).SyscallConn())(t).Control(func(fd uintptr) {
			segment = must(unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG))(t)
		})
		if segment > 600 {
			t.Errorf("with %s, the client may send segments of %d bytes", state, segment)
		}
	}

	output, code := run(t, "-c", writeFile(t, "envoy.yaml", listenersBootstrap([]string{withOption(9999, "int_value: 1")})))
	wantEqual(t, "exit code", code, 1)
	wantContains(t, "the error", output, "level 6 and name 9999", "correct the option")

	plane := startControlPlane(t)
	plane.set("1", xdsResource(ldsType, withOption(unix.TCP_MAXSEG, "int_value: 600")))
	p := startProxy(t, plane.bootstrap(modeADS).String())
	plane.set("2", xdsResource(ldsType, withOption(unix.TCP_MAXSEG, "int_value: 700")))
	wantContains(t, "the rejection", plane.waitNack(ldsType, "2"), "other values of", "socket_options")
	dialRaw(t, p.address("in")).ask().want(t, 200, "in")
}
