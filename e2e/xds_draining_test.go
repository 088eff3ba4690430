package e2e

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"syscall"
	"testing"
	"time"
)

func relayTo(cluster string) string {
	return extension("relay", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: relay", "cluster: "+cluster)
}

// ask sends one request on a connection that stays open.
func (c *rawConn) ask() reply {
	c.t.Helper()
	return c.send("GET / HTTP/1.1\r\nHost: test\r\n\r\n").reply()
}

func (c *rawConn) wantClosedByPeer() {
	c.t.Helper()
	if _, err := c.reader.ReadByte(); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		c.t.Errorf("the connection is still open: %v", err)
	}
}

func TestAChangedListenerKeepsItsSocketAndItsRequests(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		arrived, release := make(chan struct{}), make(chan struct{})
		u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			close(arrived)
			select {
			case <-release:
				_, _ = io.WriteString(w, "old")
			case <-r.Context().Done():
			}
		})
		plane := startControlPlane(t)
		plane.set("1", listener{routes: []string{"{match: {prefix: /}, route: {cluster: up, timeout: 0s}}"}}.resource(), u.cluster(h1).resource())
		p := startProxy(t, plane.bootstrap(mode).String(), "--drain-time-s", "600", "--drain-strategy", "immediate")
		address := p.address("in")
		held := dialRaw(t, address).send("GET / HTTP/1.1\r\nHost: test\r\n\r\n")
		receive(t, "the request", arrived)

		// It asks for port 0 again, so a new socket would have another port.
		plane.set("2", listener{routes: []string{routeSaying("new")}}.resource(), u.cluster(h1).resource())
		eventually(t, "the new listener is in service", func() bool {
			return p.stat("listener_manager.listener_modified") == 1 && p.stat("listener_manager.total_listeners_warming") == 0
		})
		wantEqual(t, "address", p.address("in"), address)
		dialRaw(t, address).ask().want(t, 200, "new")

		close(release)
		held.reply().want(t, 200, "old")
		held.wantClosedByPeer()
	}, modeADS, modeDelta)
}

// dialFrom connects from another loopback address than 127.0.0.1.
func dialFrom(t *testing.T, source, address string) *rawConn {
	t.Helper()
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(source)}}
	conn, err := dialer.Dial("tcp4", address)
	if errors.Is(err, syscall.EADDRNOTAVAIL) && os.Getenv("CI") == "" {
		t.Skipf("this system's loopback lacks %s", source)
	}
	_ = must(conn, err)(t).SetDeadline(time.Now().Add(patience))
	t.Cleanup(func() { _ = conn.Close() })
	return &rawConn{t, conn.(*net.TCPConn), bufio.NewReader(conn)}
}

func TestOnlyChangedFilterChainsDrain(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		const kept, changed, removed, drainTime = "127.0.0.2", "127.0.0.3", "127.0.0.4", 2 * time.Second
		plane := startControlPlane(t)
		a := cluster{name: "a", endpoints: []string{startNamedUpstream(t, "a").address()}}
		b := cluster{name: "b", endpoints: []string{startNamedUpstream(t, "b").address()}}
		chain := func(source, cluster string) string {
			return fmt.Sprintf("{filter_chain_match: {source_prefix_ranges: [{address_prefix: %s, prefix_len: 32}]}, filters: [%s]}", source, relayTo(cluster))
		}
		push := func(version string, chains ...string) {
			in := mapping("name: in", "address: "+socketAddress("127.0.0.1:0"), "filter_chains: "+list(chains...))
			plane.set(version, xdsResource(ldsType, in), a.resource(), b.resource())
		}
		push("1", chain(kept, "a"), chain(changed, "a"), chain(removed, "a"))
		p := startProxy(t, plane.bootstrap(mode).String(), "--drain-time-s", fmt.Sprint(drainTime.Seconds()))
		address, conns := p.address("in"), make(map[string]*rawConn)
		for _, source := range []string{kept, changed, removed} {
			conns[source] = dialFrom(t, source, address)
			conns[source].ask().want(t, 200, "a")
		}

		pushed := time.Now()
		push("2", chain(changed, "b"), chain(kept, "a"))
		eventually(t, "the changed chain takes new connections", func() bool { return dialFrom(t, changed, address).ask().body == "b" })
		dialFrom(t, removed, address).wantClosedByPeer()

		// A relay has no way to ask its client to leave, so it has all of the drain time.
		for _, source := range []string{removed, changed} {
			conns[source].wantClosedByPeer()
			if lasted := time.Since(pushed); lasted < drainTime {
				t.Errorf("the connection from %s was closed after only %v", source, lasted)
			}
		}
		conns[kept].ask().want(t, 200, "a")
	}, modeADS, modeDeltaADS)
}

func TestARemovedListenerDrains(t *testing.T) {
	t.Parallel()
	const drainTime = 2 * time.Second
	plane, up := startControlPlane(t), startUpstream(t, nil).cluster(h1).resource()
	plane.set("1", listener{network: relayTo("up")}.resource(), listener{name: "stays", network: relayTo("up")}.resource(), up)
	p := startProxy(t, plane.bootstrap(modeADS).String(), "--drain-time-s", fmt.Sprint(drainTime.Seconds()))
	leaving, staying := dialRaw(t, p.address("in")), dialRaw(t, p.address("stays"))
	leaving.ask().want(t, 200, "ok")
	staying.ask().want(t, 200, "ok")

	pushed := time.Now()
	plane.set("2", listener{name: "stays", network: relayTo("up")}.resource(), up)
	leaving.wantClosedByPeer()
	if lasted := time.Since(pushed); lasted < drainTime {
		t.Errorf("the connection was closed after only %v", lasted)
	}
	p.waitStat("listener_manager.total_listeners_draining", 0)
	wantEqual(t, "listeners removed", p.stat("listener_manager.listener_removed"), 1)
	staying.ask().want(t, 200, "ok")
}
