package e2e

import (
	"io"
	"net"
	"os/exec"
	"strings"
	"testing"
	"time"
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
		nft := exec.Command(must(networkTool("nft"))(t), "-f", "-")
		nft.Stdin = strings.NewReader(`table ip mesh {
			chain redirects {
				type nat hook output priority -100
				meta mark 1337 return
				ip daddr ` + trafficVIP + ` tcp dport 80 redirect to ` + port(web, "straight_outbound") + `
				ip saddr 127.0.9.9 tcp dport 8080 redirect to ` + port(api, "straight_plaintext") + `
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

		wantTrafficReset(web, "straight_outbound")
		web.waitLog("was not redirected")
	})
}
