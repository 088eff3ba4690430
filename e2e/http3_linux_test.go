package e2e

import (
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"regexp"
	"testing"
)

func TestHTTP3ClustersBindTheirSource(t *testing.T) {
	t.Parallel()
	up := startUpstream(t, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Proto, " ", r.RemoteAddr) }).cluster(h3)
	up.fields = "upstream_bind_config: {source_address: {address: 127.0.0.7, port_value: 0}}"
	wantContains(t, "the source", startProxy(t, gateway(listener{}, up)).client(h1).get("/").body, "HTTP/3.0 127.0.0.7:")
}

func TestHTTP3ClustersSurviveANarrowPath(t *testing.T) {
	inOwnNetwork(t, func(t *testing.T) {
		u := startUpstream(t, nil)
		up := u.cluster(h3)
		up.protocolOptions = "quic_protocol_options: {connection_keepalive: {initial_interval: 0.1s}}"
		p := startProxy(t, gateway(listener{}, up))
		c := p.client(h1)
		c.get("/").want(t, 200, "ok")
		nft := func(command string) string {
			return string(must(exec.Command(must(networkTool("nft"))(t), command).Output())(t))
		}
		// It answers "fragmentation needed" as a router would to a probe of the path's MTU, but to
		// lone PINGs. On loopback the write that follows a probe would take the error before a read does.
		_, port, _ := net.SplitHostPort(quicAddress(u.address()))
		nft("add table ip narrow; add chain ip narrow in { type filter hook input priority 0; }; " +
			"add rule ip narrow in udp dport " + port + " counter reject with icmp type 4")
		few := regexp.MustCompile(`packets [0-3] `)
		eventually(t, "several packets are refused", func() bool { return !few.MatchString(nft("list table ip narrow")) })
		nft("delete table ip narrow")
		c.get("/").want(t, 200, "ok")
		wantEqual(t, "upstream connections", p.stat("cluster.up.upstream_cx_total"), 1)
	})
}
