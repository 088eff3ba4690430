package e2e

import (
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"strings"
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
		p := startProxy(t, gateway(listener{}, u.cluster(h3)))
		nft := func(command string) string {
			return string(must(exec.Command(must(networkTool("nft"))(t), command).Output())(t))
		}
		// Like a router, it answers "fragmentation needed" to the probes of the path's MTU.
		_, port, _ := net.SplitHostPort(quicAddress(u.address()))
		nft("add table ip narrow; add chain ip narrow in { type filter hook input priority 0; }; " +
			"add rule ip narrow in udp dport " + port + " udp length 1300-1500 counter reject with icmp type 4")
		c := p.client(h1)
		eventually(t, "a probe is refused", func() bool {
			c.get("/").want(t, 200, "ok")
			return !strings.Contains(nft("list table ip narrow"), "packets 0 ")
		})
		c.get("/").want(t, 200, "ok")
		wantEqual(t, "upstream connections", p.stat("cluster.up.upstream_cx_total"), 1)
	})
}
