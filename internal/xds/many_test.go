package xds_test

import (
	"fmt"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"

	"github.com/sendling/sendling/internal/xds"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

// watchMany has a consumer for each of the names "0", "1" and so on, as that many clusters would.
func watchMany(r *rig, kind xds.Type, count int) (consumers []*consumer) {
	r.Update(func() {
		for i := range count {
			consumers = append(consumers, r.watchLocked(ads, xds.Watch{Type: kind, Names: []string{fmt.Sprint(i)}, Fresh: time.Second}))
		}
	})
	return consumers
}

func TestOneUpdateAllocatesTheSameAmongManySubscriptions(t *testing.T) {
	allocations := func(count int) (each float64) {
		synctest.Test(t, func(t *testing.T) {
			script := make(xdstest.Script)
			consumers := watchMany(newRig(t, script, deltaAPI), xds.EndpointType(), count)
			server, version := acceptPeer(t, script), 0
			update := func(names int) {
				version++
				var resources []*discoveryv3.Resource
				for i := range names {
					assignment := &endpointv3.ClusterLoadAssignment{ClusterName: fmt.Sprint(i)}
					resources = append(resources, &discoveryv3.Resource{Name: fmt.Sprint(i), Version: fmt.Sprint(version), Resource: pack(t, assignment)})
				}
				server.delta(xds.EndpointType(), fmt.Sprint(version), nil, resources...)
				server.take()
			}
			server.take()
			update(count)
			each = testing.AllocsPerRun(20, func() { update(1) })
			consumers[0].wantCounts(map[string]uint64{"update_success": 22})
			consumers[count-1].wantCounts(map[string]uint64{"update_success": 1})
		})
		return each
	}
	if few, many := allocations(2), allocations(1000); many > few+20 {
		t.Errorf("one update takes %v allocations among 1,000 subscriptions, and %v among 2", many, few)
	}
}

func TestSubscriptionsShareTheirTimers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count = 500
		script, before := make(xdstest.Script), runtime.NumGoroutine()
		consumers := watchMany(newRig(t, script, deltaAPI), xds.ClusterType(), count)
		server := acceptPeer(t, script)
		server.take()
		if added := runtime.NumGoroutine() - before; added > count/5 {
			t.Errorf("%d subscriptions wait with %d goroutines", count, added)
		}
		server.delta(xds.ClusterType(), "1", nil, server.versioned("0", "1"))
		server.take()
		consumers[1].release()
		time.Sleep(time.Minute)
		for i, want := range []uint64{0, 0, 1, 1} {
			consumers[i].wantCounts(map[string]uint64{"init_fetch_timeout": want})
		}
	})
}

func TestWhatAnUpdateLeavesAloneIsCurrentInItsVersion(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		script := make(xdstest.Script)
		r := newRig(t, script, deltaAPI)
		watchMany(r, xds.ClusterType(), 3)
		server := acceptPeer(t, script)
		server.take()
		send := func(version, want string, clusters ...*clusterv3.Cluster) {
			t.Helper()
			var resources []*discoveryv3.Resource
			for _, c := range clusters {
				resources = append(resources, server.versioned(c.GetName(), c.GetAltStatName()))
			}
			server.delta(xds.ClusterType(), version, nil, resources...)
			server.take()
			var got []string
			for _, status := range r.Status() {
				got = append(got, status.Version)
			}
			if fmt.Sprintf("%q", got) != want {
				t.Errorf("after version %s the subscriptions are at %q, want %s", version, got, want)
			}
		}
		send("1", `["1" "1" ""]`, cluster("0", "a"), cluster("1", "a"))
		send("2", `["2" "2" ""]`, cluster("0", "b"))
		send("3", `["3" "2" ""]`, cluster("1", "bad"))
		send("4", `["4" "2" "4"]`, cluster("2", "a"))
	})
}
