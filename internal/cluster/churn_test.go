package cluster

import (
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

func TestUpdatesUnderTrafficLoseNothingAndLeaveNothing(t *testing.T) {
	r := newDiscoveryRig(t)
	steady, passing := startServer(t), []net.Addr{startServer(t), startServer(t)}
	push := func(n int) {
		r.push(fmt.Sprintf("%s %s %s load_assignment { %s }",
			withHTTP([]string{useHTTP1, useHTTP2}[n/2%2]), httpChecks("/health"), ejectAtOnce, listing(steady, passing[n%2])))
	}
	push(0)

	var clients sync.WaitGroup
	var done atomic.Bool
	var answered atomic.Int64
	stop := func() {
		done.Store(true)
		clients.Wait()
	}
	defer stop()
	for range 2 {
		clients.Go(func() {
			for !done.Load() {
				if _, err := r.send(r.request("/local")); err != nil {
					t.Errorf("a request failed: %v", err)
				}
				answered.Add(1)
			}
		})
	}
	for n := 1; n <= 40; n++ {
		before := answered.Load()
		push(n)
		r.eventually("a request is answered", func() bool { return answered.Load() > before })
	}
	stop()
	r.wantStats(map[string]int{"membership_healthy": 2, "health_check.healthy": 2, "outlier_detection.ejections_active": 0})

	r.manager.Remove("up")
	r.resource.Release()
	r.awaitStat("upstream_cx_active", 0)
	r.awaitStat("upstream_rq_active", 0)
	r.wantStats(map[string]int{"health_check.healthy": 0})
}
