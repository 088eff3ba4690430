package e2e

import (
	"fmt"
	"os"
	"slices"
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

// usage also returns how often garbage has been collected on demand.
func (p soakProxy) usage() (_ soakUsage, collections int) {
	const goroutines, heap, shrinks = "server.goroutines", "server.memory_allocated", "overload.envoy.overload_actions.shrink_heap.shrink_count"
	descriptors := must(os.ReadDir(p.process.procFile("fd")))(p.t)
	values := p.statsMatching("^(" + goroutines + "|" + heap + "|" + shrinks + ")$")
	if len(values) != 3 {
		p.t.Fatalf("a statistic is missing from %v", values)
	}
	return soakUsage{values[goroutines], len(descriptors), values[heap]}, values[shrinks]
}

// awaitRest waits until the proxies hold only their discovery streams.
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
}

// measure takes the least of many readings, since any one may include garbage or a fetch of keys.
// It goes on until each proxy has collected twice, as pooled buffers survive once, and its figures suffice.
func (s *soak) measure(suffices func(name string, least soakUsage) bool) map[string]soakUsage {
	// The pages have lazy tables of their own.
	s.inspectAdminPorts()
	s.awaitRest()
	least, targets, pending := make(map[string]soakUsage), make(map[string]int), []soakProxy{s.gateway, s.terminator}
	for _, p := range pending {
		usage, collections := p.usage()
		least[p.process.name], targets[p.process.name] = usage, collections+2
	}
	s.write("pressure", "1")
	defer s.write("pressure", "0")
	for deadline := time.Now().Add(patience); len(pending) > 0; time.Sleep(soakPause) {
		if p := pending[0].process; time.Now().After(deadline) {
			s.violate("the %s does not get below %+v", p.name, least[p.name])
			p.dumpGoroutines()
			s.t.FailNow()
		}
		pending = slices.DeleteFunc(pending, func(p soakProxy) bool {
			name := p.process.name
			usage, collections := p.usage()
			least[name] = least[name].least(usage)
			return collections >= targets[name] && suffices(name, least[name])
		})
	}
	return least
}

func describeSoakUsage(baseline, final map[string]soakUsage) (text string) {
	for _, name := range []string{"gateway", "terminator"} {
		before, after := baseline[name], final[name]
		text += fmt.Sprintf("%s, at the baseline and at the end: goroutines %d, %d; descriptors %d, %d; heap in KiB %d, %d\n",
			name, before.goroutines, after.goroutines, before.descriptors, after.descriptors, before.heap>>10, after.heap>>10)
	}
	return text
}
