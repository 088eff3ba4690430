package e2e

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
)

const socketsNoTimer, socketsKeepaliveTimer = "00", "02"

// socketsTimer returns the kind of timer that runs on the proxy's end of conn.
func socketsTimer(t *testing.T, conn net.Conn) string {
	local, remote := fmt.Sprintf(":%04X", conn.RemoteAddr().(*net.TCPAddr).Port), fmt.Sprintf(":%04X", conn.LocalAddr().(*net.TCPAddr).Port)
	for line := range strings.Lines(string(must(os.ReadFile("/proc/net/tcp"))(t))) {
		if columns := strings.Fields(line); strings.HasSuffix(columns[1], local) && strings.HasSuffix(columns[2], remote) {
			return columns[5][:2]
		}
	}
	return ""
}

func TestSocketsOfListeners(t *testing.T) {
	t.Parallel()
	echo := filterChains("{filters: " + list(networkEcho()) + "}")
	const keepaliveOption = "{level: 1, name: 9, int_value: 1, "
	p := startProxy(t, listenersBootstrap([]string{
		chainedListener("plain", "127.0.0.1:0", echo, "socket_options: "+list(keepaliveOption+"type: {datagram: {}}}", keepaliveOption+"ip_version: SOCKET_IP_VERSION_IPV6}")),
		chainedListener("option", "127.0.0.1:0", echo, "socket_options: "+list(keepaliveOption+"type: {stream: {}}, ip_version: SOCKET_IP_VERSION_IPV4}")),
		chainedListener("kept", "127.0.0.1:0", echo, "tcp_keepalive: {keepalive_time: 300}",
			"additional_addresses: [{address: "+socketAddress("127.0.0.2:0")+", tcp_keepalive: {keepalive_probes: 0}}]"),
		chainedListener("multipath", "127.0.0.1:0", echo, "enable_mptcp: true"),
		chainedListener("unbound", "127.0.0.1:0", echo, "deprecated_v1: {bind_to_port: false}"),
	}))
	for _, name := range []string{"kept", "option"} {
		conn := networkEchoing(p, name)
		eventually(t, name+" has keepalive", func() bool { return socketsTimer(t, conn) == socketsKeepaliveTimer })
	}
	_, rest, _ := strings.Cut(p.admin("/listeners").body, "kept::127.0.0.2")
	for _, address := range []string{p.address("plain"), "127.0.0.2" + strings.Fields(rest)[0]} {
		conn := dialRaw(t, address).send("a")
		must(conn.reader.ReadByte())(t)
		eventually(t, address+" has no keepalive", func() bool { return socketsTimer(t, conn) == socketsNoTimer })
	}
	wantEqual(t, "the unbound address", p.address("unbound"), "127.0.0.1:0")

	available, _ := os.ReadFile("/proc/sys/net/mptcp/enabled")
	var dialer net.Dialer
	dialer.SetMultipathTCP(true)
	for name, want := range map[string]bool{"plain": false, "multipath": string(available) == "1\n"} {
		conn := must(dialer.Dial("tcp", p.address(name)))(t).(*net.TCPConn)
		wantEqual(t, "Multipath TCP at "+name, must(conn.MultipathTCP())(t), want)
		_ = conn.Close()
	}
}

func TestSocketsTakeTheSourceOfTheirFamily(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.RemoteAddr) })
	const bind = `upstream_bind_config: {source_address: {address: "::1", port_value: 0}, extra_source_addresses: [{address: {address: 127.0.0.7, port_value: 0}}]}`
	p := startProxy(t, listenersBootstrap([]string{listener{}.String(), udpListener("udp", "127.0.0.1:0", "cluster: udp")},
		cluster{endpoints: []string{u.address()}, fields: bind}.String(), cluster{name: "udp", endpoints: []string{udpServer(t, "a")}, fields: bind}.String()))
	wantContains(t, "the source", p.client(h1).get("/").body, "127.0.0.7:")
	_, session := udpDial(t, p.address("udp")).ask("x")
	wantContains(t, "the source of datagrams", session, "127.0.0.7:")
}

func TestSocketsOnWildcardAndAbsentAddresses(t *testing.T) {
	inOwnNetwork(t, func(t *testing.T) {
		up := udpServer(t, "a")
		p := startProxy(t, listenersBootstrap([]string{
			udpListener("four", "0.0.0.0:5304", "cluster: up"),
			strings.Replace(udpListener("both", "[::]:5306", "cluster: up"), "protocol:", "ipv4_compat: true, protocol:", 1),
			udpListener("free", "127.0.0.1:0", "cluster: free"),
		},
			cluster{endpoints: []string{up}}.String(),
			cluster{name: "free", endpoints: []string{"[::1]:9"}, fields: `upstream_bind_config: {freebind: true, source_address: {address: "2001:db8::1", port_value: 0}}`}.String()))
		// The system's own choice of source would be 127.0.0.1, which these clients would not hear.
		for _, address := range []string{"127.0.0.5:5304", "127.0.0.6:5306", "[::1]:5306"} {
			udpDial(t, address).ask("x")
		}
		udpDial(t, p.address("free")).send("x")
		p.waitStat("udp.free.downstream_sess_total", 1)
	})
}

func TestSocketsFallBackOnAnAdditionalAddress(t *testing.T) {
	t.Parallel()
	up := strings.Replace(cluster{endpoints: []string{closedAddress(t)}}.String(), "{endpoint: {",
		"{endpoint: {additional_addresses: [{address: "+socketAddress(startUpstream(t, nil).address())+"}], ", 1)
	p := startProxy(t, listenersBootstrap([]string{listener{}.String()}, up))
	p.client(h1).get("/").want(t, 200, "ok")
	wantEqual(t, "endpoints", p.stat("cluster.up.membership_total"), 1)
}
