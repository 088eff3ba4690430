package e2e

import (
	"io"
	"net"
	"net/netip"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

func TestMeshTrafficIsMarkedAndKeepsItsSource(t *testing.T) {
	inOwnNetwork(t, func(t *testing.T) {
		r := startTrafficRig(t)
		teller := must(net.Listen("tcp", trafficAPIIP+":8080"))(t)
		defer teller.Close()
		go func() {
			for conn, err := teller.Accept(); err == nil; conn, err = teller.Accept() {
				_, _ = io.WriteString(conn, conn.RemoteAddr().(*net.TCPAddr).IP.String())
				_ = conn.Close()
			}
		}()
		start := func(n trafficNode) *proxy {
			return startProxy(t, strings.ReplaceAll(r.bootstrap(n), "name: straight_", listenerFilters(originalDstFilter)+", name: straight_"))
		}
		web := start(trafficNode{workload: r.web, fields: "packet_mark: 1337"})
		api := start(trafficNode{workload: r.api, fields: "packet_mark: 1337, original_source: 'ON'"})
		port := func(p *proxy, listener string) string { return strings.TrimPrefix(p.address(listener), "127.0.0.1") }
		addTrafficAddresses(t, "10.0.0.9")
		nft := exec.Command(must(networkTool("nft"))(t), "-f", "-")
		nft.Stdin = strings.NewReader(`table ip mesh {
			chain redirects {
				type nat hook output priority -100
				meta mark 1337 return
				ip daddr ` + trafficVIP + ` tcp dport 80 redirect to ` + port(web, "straight_outbound") + `
				ip saddr { 127.0.9.9, 10.0.0.9 } tcp dport 8080 redirect to ` + port(api, "straight_plaintext") + `
			}
			chain unmarked {
				type filter hook output priority 0
				ip daddr 127.0.7.0/24 ct state new meta mark != 1337 ct status ! dnat meta l4proto tcp reject with tcp reset
			}
		}
`)
		if output, err := nft.CombinedOutput(); err != nil {
			t.Fatalf("nft: %v\n%s", err, output)
		}
		if _, err := net.Dial("tcp", r.echo.String()); err == nil {
			t.Fatal("the rules let an unmarked connection through")
		}

		wantEqual(t, "the service echoes", hboneSocketEchoes(dialRaw(t, trafficService)), true)
		wantTrafficEcho(web, startTrafficEcho(t, "127.0.7.8").String())
		client := must((&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 9, 9)}}).Dial("tcp", teller.Addr().String()))(t)
		_ = client.SetDeadline(time.Now().Add(patience))
		wantEqual(t, "the source that the workload sees", string(must(io.ReadAll(client))(t)), "127.0.9.9")
		_ = client.Close()
		api.waitLog("connection complete", "entrance=redirect", "src.addr=127.0.9.9")

		// A redirect hands us even a packet for loopback from outside, which the kernel would have dropped.
		if outsider, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(10, 0, 0, 9)}}).Dial("tcp", teller.Addr().String()); err == nil {
			defer outsider.Close()
			_ = outsider.SetDeadline(time.Now().Add(patience))
			wantTrafficCut(t, outsider)
		}
		api.waitLog("connection failed", "src.addr=10.0.0.9", "is only for this host")

		wantTrafficReset(web, "straight_outbound")
		web.waitLog("was not redirected")
	})
}

// addTrafficAddresses works only within inOwnNetwork.
func addTrafficAddresses(t *testing.T, ips ...string) {
	for _, ip := range ips {
		args := []string{"address", "add", ip, "dev", "lo"}
		if strings.Contains(ip, ":") {
			args = append(args, "nodad")
		}
		if output, err := exec.Command(must(networkTool("ip"))(t), args...).CombinedOutput(); err != nil {
			t.Fatalf("ip: %v\n%s", err, output)
		}
	}
}

func TestMeshTrafficOverIPv6(t *testing.T) {
	inOwnNetwork(t, func(t *testing.T) {
		r := startTrafficRig(t)
		addTrafficAddresses(t, "fd07::1", "fd07::2")
		client, server, echo := meshWorkload("client", "fd07::1"), meshWorkload("server", "fd07::2"), startTrafficEcho(t, "[fd07::2]")
		r.plane.put(meshService("server", "fd96::1", 80, echo.Port(), server), client, server)
		near := r.start(trafficNode{workload: client, redirected: "[fd96::1]:80"})
		far := r.start(trafficNode{workload: server, redirected: echo.String()})
		held := dialRaw(t, near.address("to_outbound"))
		wantEqual(t, "a redirected connection echoes", hboneSocketEchoes(held), true)
		wantEqual(t, "plaintext echoes", hboneSocketEchoes(dialRaw(t, far.address("to_plaintext"))), true)
		for _, target := range []string{"[fd96::1]:80", echo.String(), "server:80"} {
			wantTrafficEcho(near, target)
		}
		waitTrafficMetric(far, 4, "istio_tcp_connections_opened_total", "connection_security_policy=mutual_tls", "source_workload=client")
		wantTrafficRefused(near, "[::1]:"+r.hbonePort, 403, "the proxy's own")
		// The workload api has no proxy, and would take a plain connection.
		wantTrafficRefused(near, strings.Replace(r.echo.String(), trafficAPIIP, "[::ffff:"+trafficAPIIP+"]", 1), 503, "HBONE peer")

		deny := meshPolicy("by-range", workloadpb.Authorization_DENY)
		deny.Groups[0].Rules[0].Matches[0].SourceIps = []*workloadpb.AddressRange{{Address: netip.MustParseAddr("fd07::").AsSlice(), Length: 64}}
		r.plane.put(deny)
		wantTrafficCut(t, held)
	})
}

func TestHBONEPortIs15008ByDefault(t *testing.T) {
	inOwnNetwork(t, func(t *testing.T) {
		r := startTrafficRig(t)
		r.hbonePort = "15008"
		peer := r.startPeer(trafficAPIIP, issue(t, r.ca, "api", meshIdentity("api")), nil)
		socket := "transport_socket: " + mapping("name: hbone", "typed_config: "+mapping(`"@type": type.googleapis.com/sendling.hbone.v1.Upstream`,
			"certificate: {name: default}, ca_bundle: {name: ROOTCA}", `peer_identities: ["`+meshIdentity("api")+`"]`))
		web := startProxy(t, strings.NewReplacer(
			"hbone_port: 15008, ", "", "listeners: [", "listeners: ["+frontListener("in", "up")+", ",
			"clusters: [", "clusters: ["+cluster{endpoints: []string{r.echo.String()}, fields: socket}.String()+", ",
		).Replace(r.bootstrap(trafficNode{workload: r.web})))
		wantTrafficEcho(web, trafficService)
		wantEqual(t, "the transport socket echoes", hboneSocketEchoes(dialRaw(t, web.address("in"))), true)
		wantEqual(t, "CONNECTs", len(peer.seen()), 2)
	})
}
