package cluster

import (
	"errors"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/xds"
)

func TestEndpointsThatStayKeepTheirConnections(t *testing.T) {
	r, a, b, c := newDiscoveryRig(t), startServer(t), startServer(t), startServer(t)
	r.pushEDS("")
	r.assign(a, b, a)
	r.wantOnly(a, b)
	r.wantStats(map[string]int{"membership_total": 2, "membership_change": 1, "upstream_cx_total": 2})

	r.assign(c, b)
	r.wantOnly(b, c)
	r.eventually("the removed endpoint is drained", func() bool { return r.stat("upstream_cx_destroy") == 1 })

	check(t, r.tryAssign(inZone("moved", 1, listed(b, "load_balancing_weight { value: 9 }")+listed(c, "health_status: DRAINING"))))
	r.wantOnly(b)
	r.wantStats(map[string]int{"membership_change": 2, "upstream_cx_total": 3, "membership_healthy": 1, "membership_excluded": 1, "max_host_weight": 9})
}

func TestARemovedEndpointFinishesItsRequests(t *testing.T) {
	r := newDiscoveryRig(t)
	r.pushEDS("")
	r.assign(startServer(t))
	busy, err := r.cluster.Send(r.request("/stream"), extension.SendOptions{})
	check(t, err)

	r.assign()
	if _, err := r.send(r.request("/")); !errors.Is(err, message.ErrNoHealthyUpstream) {
		t.Errorf("with an empty assignment, err = %v", err)
	}
	r.wantStats(map[string]int{"upstream_rq_active": 1, "upstream_cx_active": 1})
	busy.Close()
	r.eventually("the connection closes", func() bool { return r.stat("upstream_cx_active") == 0 })
}

func TestUpdatesThatChangeNothing(t *testing.T) {
	r, a := newDiscoveryRig(t), startServer(t)
	r.pushEDS("")
	r.assign(a)
	before := r.stat("update_no_rebuild")

	r.assign(a)
	r.assign(a, a)
	check(t, r.cluster.eds.Apply(xds.Update{Removed: []string{"service"}}))
	for text, want := range map[string]string{
		"endpoints { lb_endpoints { endpoint { address {" + socketAddress("up.example.test", 80) + "}}}}": "is not an IP address",
		"endpoints { lb_endpoints {} }":         `endpoints "service": endpoints[0].lb_endpoints[0].endpoint.address: no address is given`,
		"named_endpoints { key: 'a' value {} }": "named_endpoints: ",
	} {
		if err := r.tryAssign(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("err = %v, want %q", err, want)
		}
	}
	r.wantOnly(a)
	r.wantStats(map[string]int{"update_no_rebuild": before + 2, "update_empty": 1, "membership_change": 1})
}

func TestEndpointsGoStale(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newDiscoveryRig(t)
		r.pushEDS("")
		expiring := "policy { endpoint_stale_after { seconds: 10 } } " + listing(&net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 1})
		for _, step := range []struct {
			assignment     string
			wait           time.Duration
			members, stale int
		}{
			{expiring, 9 * time.Second, 1, 0},
			{expiring, 9 * time.Second, 1, 0},
			{"", time.Second, 0, 1},
			{expiring, 9 * time.Second, 1, 1},
			{listing(&net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 1}), time.Hour, 1, 1},
		} {
			if step.assignment != "" {
				check(t, r.tryAssign(step.assignment))
			}
			time.Sleep(step.wait)
			synctest.Wait()
			r.wantStats(map[string]int{"membership_total": step.members, "assignment_stale": step.stale})
		}
	})
}
