package e2e

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// soakHeapAllowance is for what grows once and has a bound: caches, statistics that appear on first use, and the runtime's records.
const soakHeapAllowance = 1 << 20

// soakUsage is what a proxy holds. The heap is in bytes, and counts garbage until that is collected.
type soakUsage struct{ goroutines, descriptors, heap int }

func (u soakUsage) least(v soakUsage) soakUsage {
	return soakUsage{min(u.goroutines, v.goroutines), min(u.descriptors, v.descriptors), min(u.heap, v.heap)}
}

func (u soakUsage) within(baseline soakUsage) bool {
	return u.goroutines <= baseline.goroutines && u.descriptors <= baseline.descriptors && u.heap <= baseline.heap+soakHeapAllowance
}

// statsMatching is far lighter on the heap than the whole page.
func (p soakProxy) statsMatching(filter string) map[string]int {
	values := make(map[string]int)
	for line := range strings.Lines(p.admin("/stats?filter=" + filter).body) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ": ")
		values[name] = must(strconv.Atoi(value))(p.t)
	}
	return values
}

func (p soakProxy) usage() soakUsage {
	descriptors := must(os.ReadDir(p.process.procFile("fd")))(p.t)
	values := p.statsMatching("^server.(goroutines|memory_allocated)$")
	if len(values) != 2 {
		p.t.Fatalf("the gauges of goroutines and memory are %v", values)
	}
	return soakUsage{values["server.goroutines"], len(descriptors), values["server.memory_allocated"]}
}

// awaitRest waits until the proxies hold only their discovery streams, and have then collected their garbage.
func (s *soak) awaitRest() {
	s.await("the gateway has all of its discovery streams", func() bool {
		streams := s.gateway.statsMatching("upstream_rq_active$")
		return streams["cluster.sds.upstream_rq_active"] == soakPushedSecrets && streams["cluster."+soakControlPlane+".upstream_rq_active"] == 1
	})
	s.awaitBoth("has no connection of the load left", func(p soakProxy) bool {
		for _, open := range p.statsMatching("^(listener.127.*downstream|cluster.(http.|grpc|echo|steady).upstream)_cx_active$") {
			if open > 0 {
				return false
			}
		}
		return true
	})
	const collections = "overload.envoy.overload_actions.shrink_heap.shrink_count"
	targets := make(map[soakProxy]int)
	for _, p := range []soakProxy{s.gateway, s.terminator} {
		// Pooled buffers survive one collection.
		targets[p] = p.statsMatching(collections)[collections] + 2
	}
	s.write("pressure", "1")
	s.awaitBoth("has collected its garbage", func(p soakProxy) bool { return p.statsMatching(collections)[collections] >= targets[p] })
}

// measureBaseline takes the least of several readings, since a fetch of keys may be under way during any one.
func (s *soak) measureBaseline() map[string]soakUsage {
	// The pages have lazy tables of their own.
	s.inspectAdminPorts()
	s.awaitRest()
	defer s.write("pressure", "0")
	baseline := make(map[string]soakUsage)
	for _, p := range []soakProxy{s.gateway, s.terminator} {
		least := p.usage()
		for range 5 {
			time.Sleep(soakPause / 2)
			least = least.least(p.usage())
		}
		baseline[p.process.name] = least
	}
	return baseline
}

func (s *soak) awaitReturnTo(baseline map[string]soakUsage) map[string]soakUsage {
	s.awaitRest()
	final := make(map[string]soakUsage)
	for _, p := range []soakProxy{s.gateway, s.terminator} {
		name, least := p.process.name, p.usage()
		for deadline := time.Now().Add(patience); !least.within(baseline[name]); least = least.least(p.usage()) {
			if time.Now().After(deadline) {
				s.violate("the %s rests at %+v, and its baseline was %+v", name, least, baseline[name])
				p.process.dumpGoroutines()
				s.t.FailNow()
			}
			time.Sleep(soakPause)
		}
		final[name] = least
	}
	return final
}

func describeSoakUsage(baseline, final map[string]soakUsage) (text string) {
	for _, name := range []string{"gateway", "terminator"} {
		before, after := baseline[name], final[name]
		text += fmt.Sprintf("%s, at the baseline and at the end: goroutines %d, %d; descriptors %d, %d; heap in KiB %d, %d\n",
			name, before.goroutines, after.goroutines, before.descriptors, after.descriptors, before.heap>>10, after.heap>>10)
	}
	return text
}
