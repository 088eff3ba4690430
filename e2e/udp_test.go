package e2e

import (
	"bytes"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"
)

// udpServer answers each datagram with its name, the sender's address and the datagram.
func udpServer(t *testing.T, name string) string {
	conn := must(net.ListenPacket("udp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = conn.Close() })
	go func() {
		payload := make([]byte, 1<<16)
		for {
			n, from, err := conn.ReadFrom(payload)
			if err != nil {
				return
			}
			reply := fmt.Appendf(nil, "%s %s %s", name, from, payload[:n])
			if string(payload[:n]) == "flood" {
				reply = bytes.Repeat(reply, 100)
			}
			_, _ = conn.WriteTo(reply, from)
		}
	}()
	return conn.LocalAddr().String()
}

func udpListener(name, address string, proxyFields string, fields ...string) string {
	return mapping("name: "+name, "stat_prefix: "+name, "address: "+strings.Replace(socketAddress(address), "port_value", "protocol: UDP, port_value", 1),
		"listener_filters: "+list(extension("udp", "filters.udp.udp_proxy.v3.UdpProxyConfig", "stat_prefix: "+name, proxyFields)), joinNonEmpty(fields))
}

func udpRoute(cluster string) string {
	return "{action: " + extension("route", "filters.udp.udp_proxy.v3.Route", "cluster: "+cluster) + "}"
}

func udpLog(field, text string) string {
	return field + ": " + list(extension("log", "access_loggers.stream.v3.StdoutAccessLog", `log_format: {text_format_source: {inline_string: "`+text+`\n"}}`))
}

// udpClient is connected, and so hears only from the address that it wrote to.
type udpClient struct {
	t *testing.T
	net.Conn
}

func udpDial(t *testing.T, address string) udpClient {
	conn := must(net.Dial("udp", address))(t)
	t.Cleanup(func() { _ = conn.Close() })
	return udpClient{t, conn}
}

func (c udpClient) send(text string) { must(c.Write([]byte(text)))(c.t) }

// ask returns the server that answered, and the session's address as that saw it.
func (c udpClient) ask(text string) (server, session string) {
	c.t.Helper()
	c.send(text)
	_ = c.SetReadDeadline(time.Now().Add(patience))
	payload := make([]byte, 1<<16)
	words := strings.SplitN(string(payload[:must(c.Read(payload))(c.t)]), " ", 3)
	wantEqual(c.t, "the echo", words[2], text)
	return words[0], words[1]
}

func TestUDPProxy(t *testing.T) {
	t.Parallel()
	a, b := udpServer(t, "a"), udpServer(t, "b")
	routed, unrouted := must(net.ListenPacket("udp", "127.0.0.1:0"))(t), must(net.ListenPacket("udp", "127.0.0.1:0"))(t)
	defer routed.Close()
	defer unrouted.Close()
	const session = "udp.proxy.session:"
	sessionLog := udpLog("access_log",
		"%ACCESS_LOG_TYPE% %DOWNSTREAM_REMOTE_ADDRESS% %UPSTREAM_HOST% %DYNAMIC_METADATA("+session+"cluster_name)% %BYTES_RECEIVED% %DYNAMIC_METADATA("+session+"datagrams_sent)%")
	p := startProxy(t, listenersBootstrap([]string{
		udpListener("sticky", "127.0.0.1:0", "cluster: both"),
		udpListener("spread", "127.0.0.1:0", "cluster: both, use_per_packet_load_balancing: true"),
		udpListener("by_ip", "127.0.0.1:0", "cluster: ring, hash_policies: [{source_ip: true}]"),
		udpListener("by_key", "127.0.0.1:0", "cluster: ring, hash_policies: [{key: k}]"),
		udpListener("bounded", "127.0.0.1:0", "cluster: one"),
		udpListener("secured", "127.0.0.1:0", "cluster: secured"),
		udpListener("sized", "127.0.0.1:0", "cluster: a, upstream_socket_config: {max_rx_datagram_size: 200}",
			"udp_listener_config: {downstream_socket_config: {max_rx_datagram_size: 100}}"),
		udpListener("routed", "127.0.0.1:0", fmt.Sprintf(`matcher: {matcher_tree: {input: %s, exact_match_map: {map: {"%d": %s}}}}`,
			extension("port", "matching.common_inputs.network.v3.SourcePortInput"), routed.LocalAddr().(*net.UDPAddr).Port, udpRoute("a"))),
		udpListener("announced", "127.0.0.1:0", "cluster: announced"),
		udpListener("logged", "127.0.0.1:0", "cluster: a, access_log_options: {access_log_flush_interval: 0.1s}, "+sessionLog),
		udpListener("brief", "127.0.0.1:0", "cluster: a, idle_timeout: 0.1s, "+sessionLog),
	},
		cluster{name: "a", endpoints: []string{a}}.String(),
		cluster{name: "both", endpoints: []string{a, b}}.String(),
		cluster{name: "ring", endpoints: []string{a, b}, fields: "lb_policy: RING_HASH"}.String(),
		cluster{name: "one", endpoints: []string{a}, fields: "circuit_breakers: {thresholds: [{max_connections: 1}]}"}.String(),
		cluster{name: "announced", endpoints: []string{a}, fields: proxyProtoSocket("version: V2", "")}.String(),
		cluster{name: "secured", endpoints: []string{a}, tls: "sni: a.test"}.String(),
	))
	dial := func(listener string) udpClient { return udpDial(t, p.address(listener)) }
	// distinct counts the servers and the sessions that a dozen datagrams reach.
	distinct := func(next func() udpClient) [2]int {
		servers, sessions := map[string]bool{}, map[string]bool{}
		for range 12 {
			server, session := next().ask("x")
			servers[server], sessions[session] = true, true
		}
		return [2]int{len(servers), len(sessions)}
	}
	for listener, want := range map[string][2]int{"sticky": {1, 1}, "spread": {2, 2}} {
		c := dial(listener)
		wantEqual(t, "one client of "+listener, distinct(func() udpClient { return c }), want)
	}
	for listener, want := range map[string][2]int{"sticky": {2, 12}, "by_ip": {1, 12}, "by_key": {1, 12}} {
		wantEqual(t, "many clients of "+listener, distinct(func() udpClient { return dial(listener) }), want)
	}
	p.waitStat("udp.sticky.downstream_sess_total", 13)
	p.waitStat("udp.sticky.downstream_sess_tx_datagrams", 24)
	p.waitStat("cluster.ring.udp.sess_tx_datagrams", 24)
	wantContains(t, "/listeners", p.admin("/listeners?format=json").body, `"UDP"`)

	first := dial("bounded")
	first.ask("")
	dial("bounded").send("x")
	p.waitStat("cluster.one.upstream_cx_overflow", 1)
	first.ask("still")

	for _, name := range []string{"secured", "announced"} {
		dial(name).send("x")
		p.waitLog("datagrams cannot go through the cluster's TLS", name)
		wantEqual(t, "sessions of "+name, p.stat("udp."+name+".downstream_sess_total"), 0)
	}

	sized := dial("sized")
	sized.send(strings.Repeat("x", 101))
	sized.send("flood")
	sized.ask(strings.Repeat("y", 100))
	p.waitStat("listener.sized.udp.downstream_rx_datagram_dropped", 1)
	p.waitStat("cluster.a.udp.sess_rx_datagrams_dropped", 1)

	for _, from := range []net.PacketConn{unrouted, routed} {
		must(from.WriteTo([]byte("x"), must(net.ResolveUDPAddr("udp", p.address("routed")))(t)))(t)
	}
	p.waitStat("udp.routed.downstream_sess_tx_datagrams", 1)
	p.waitStat("udp.routed.downstream_sess_no_route", 1)

	logged := dial("logged")
	logged.ask("four")
	p.stdout.waitLine(t, "UdpPeriodic "+logged.LocalAddr().String()+" "+a+" a 4 1")

	// This session may end before its reply comes.
	brief := dial("brief")
	brief.send("four")
	p.stdout.waitLine(t, "UdpSessionEnd "+brief.LocalAddr().String()+" "+a+" a 4 ")
	p.waitStat("udp.brief.idle_timeout", 1)
	p.waitStat("udp.brief.downstream_sess_active", 0)
	brief.send("again")
	p.waitStat("udp.brief.downstream_sess_total", 2)
}

func TestUDPListenerThroughUpdates(t *testing.T) {
	t.Parallel()
	a, b, c := udpServer(t, "a"), udpServer(t, "b"), udpServer(t, "c")
	plane, address := startControlPlane(t), reservedAddress(t)
	other := c
	resources := func(proxyFields, endpoint string) []string {
		return []string{
			xdsResource(ldsType, udpListener("udp", address, proxyFields+", "+udpLog("proxy_access_log", "total %DYNAMIC_METADATA(udp.proxy.proxy:datagrams_received)%"))),
			listener{address: address, routes: []string{"{match: {prefix: /}, direct_response: {status: 204}}"}}.resource(),
			cluster{name: "up"}.withEDS(modeADS.source()).resource(), endpointsResource("up", endpoint),
			cluster{name: "other", endpoints: []string{other}}.resource(),
		}
	}
	plane.set("1", resources("cluster: up", a)...)
	p := startProxy(t, plane.bootstrap(modeADS).String())
	p.client(h1).get("/").want(t, 204, "")
	client := udpDial(t, address)
	reach := func(want string) {
		eventually(t, "datagrams reach "+want, func() bool {
			server, _ := client.ask("x")
			return server == want
		})
	}
	reach("a")
	plane.set("2", resources("cluster: up", b)...)
	reach("b")

	plane.set("3", resources("cluster: other", b)...)
	p.stdout.waitLine(t, "total ")
	reach("c")

	other = a
	plane.set("4", resources("cluster: other", b)...)
	reach("a")

	plane.set("5", resources("cluster: other", b)[1:]...)
	eventually(t, "the UDP port is free", func() bool {
		conn, err := net.ListenPacket("udp", address)
		return err == nil && conn.Close() == nil
	})
	p.client(h1).get("/").want(t, 204, "")
}
