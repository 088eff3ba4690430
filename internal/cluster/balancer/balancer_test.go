package balancer

import (
	"maps"
	"math"
	"slices"
	"testing"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	"pgregory.net/rapid"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/proptest"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

type host struct {
	index int
	load  int64
}

func (h host) Load() int64 { return h.load }

func weighted(weights []uint32, loads ...int64) (members []Member[host]) {
	loads = append(loads, make([]int64, len(weights))...)
	for i, weight := range weights {
		members = append(members, Member[host]{Host: host{i, loads[i]}, Weight: weight})
	}
	return members
}

func tally(b *Balancer[host], hosts, picks int) []int {
	counts := make([]int, hosts)
	for range picks {
		h, _, _ := b.Pick()
		counts[h.index]++
	}
	return counts
}

func TestRoundRobinIsExactOverARound(t *testing.T) {
	proptest.Check(t, func(t *rapid.T) {
		weights := rapid.SliceOfN(rapid.Uint32Range(1, 40), 1, 8).Draw(t, "weights")
		round, want := 0, []int(nil)
		for _, weight := range weights {
			round, want = round+int(weight), append(want, int(weight))
		}
		if got := tally(New(DefaultOptions(), weighted(weights)), len(weights), round); !slices.Equal(got, want) {
			t.Fatalf("picks = %v, want %v", got, want)
		}
	})
}

func TestRoundRobinInterleavesLargeWeights(t *testing.T) {
	b := New(DefaultOptions(), weighted([]uint32{math.MaxUint32, math.MaxUint32 - 1}))
	if got := tally(b, 2, 20); got[0] < 8 || got[1] < 8 {
		t.Errorf("picks = %v, want about even", got)
	}
}

func TestPolicies(t *testing.T) {
	const least = "lb_policy: LEAST_REQUEST "
	typed := func(policy string) string {
		return "load_balancing_policy { policies { typed_extension_config { typed_config {" +
			"[type.googleapis.com/envoy.extensions.load_balancing_policies." + policy + "}}}}"
	}
	tests := []struct {
		name, config string
		members      []Member[host]
		wantPercent  []int
	}{
		{"random ignores weights", "lb_policy: RANDOM", weighted([]uint32{1, 9}), []int{50, 50}},
		{"two choices of four", least, weighted([]uint32{1, 1, 1, 1}, 0, 1, 2, 3), []int{44, 31, 19, 6}},
		{"three choices of four", least + "least_request_lb_config { choice_count { value: 3 } }", weighted([]uint32{1, 1, 1, 1}, 0, 1, 2, 3), []int{58, 30, 11, 2}},
		{"as many choices as hosts", least, weighted([]uint32{1, 1}, 5, 0), []int{0, 100}},
		{"load lowers weight", least, weighted([]uint32{1, 4}, 0, 3), []int{50, 50}},
		{"no bias", least + "least_request_lb_config { active_request_bias {} }", weighted([]uint32{1, 4}, 0, 3), []int{20, 80}},
		{"full scan shares ties", typed("least_request.v3.LeastRequest] { selection_method: FULL_SCAN }"), weighted([]uint32{1, 1, 1}, 1, 2, 1), []int{50, 0, 50}},
		{"typed round robin wins", least + typed("round_robin.v3.RoundRobin] {}"), weighted([]uint32{1, 3}, 0, 9), []int{25, 75}},
		{"typed random", typed("random.v3.Random] {}"), weighted([]uint32{1, 3}), []int{50, 50}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			resource := compiletest.NewResource(t)
			opts := Compile(resource.Scope(), compiletest.Parse(t, &clusterv3.Cluster{}, tt.config), new(stats.Store).Root())
			compiletest.Start(t, resource)
			got := tally(New(opts, tt.members), len(tt.members), 50000)
			for i, want := range tt.wantPercent {
				if math.Abs(float64(got[i])/500-float64(want)) > 2.5 {
					t.Fatalf("picks = %v, want percentages near %v", got, tt.wantPercent)
				}
			}
		})
	}
}

func TestPriorities(t *testing.T) {
	type census struct{ healthy, degraded, unhealthy, draining int }
	type group struct {
		priority  uint32
		hosts     int
		panicking bool
	}
	tests := []struct {
		name      string
		threshold float64
		levels    []census
		want      map[group]int
	}{
		{"72% is enough", 50, []census{{72, 0, 28, 0}, {10, 0, 0, 0}}, map[group]int{{0, 72, false}: 100}},
		{"half spills over", 50, []census{{50, 0, 50, 0}, {10, 0, 0, 0}}, map[group]int{{0, 50, false}: 70, {1, 10, false}: 30}},
		{"no panic while others can help", 50, []census{{25, 0, 75, 0}, {10, 0, 0, 0}}, map[group]int{{0, 25, false}: 35, {1, 10, false}: 65}},
		{"failover", 50, []census{{0, 0, 2, 0}, {}, {1, 0, 0, 0}}, map[group]int{{2, 1, false}: 100}},
		{"degraded after every healthy level", 50, []census{{25, 75, 0, 0}, {1, 0, 3, 0}}, map[group]int{{0, 25, false}: 35, {1, 1, false}: 35, {0, 75, false}: 30}},
		{"one level panics", 50, []census{{5, 0, 95, 0}, {65, 0, 35, 0}}, map[group]int{{0, 100, true}: 8, {1, 65, false}: 92}},
		{"total panic goes by size", 50, []census{{0, 0, 1, 0}, {0, 0, 3, 0}}, map[group]int{{0, 1, true}: 25, {1, 3, true}: 75}},
		{"draining hosts are not counted", 50, []census{{1, 0, 0, 9}, {1, 0, 0, 0}}, map[group]int{{0, 1, false}: 100}},
		{"panic turned off", 0, []census{{1, 0, 9, 0}}, map[group]int{{0, 1, false}: 100}},
		{"too few healthy to count, and no panic", 0, []census{{0, 0, 2, 0}, {1, 1, 200, 0}}, map[group]int{{1, 1, false}: 100}},
		{"too few degraded to count, and no panic", 0, []census{{0, 2, 300, 0}}, map[group]int{{0, 2, false}: 100}},
		{"nothing healthy and no panic", 0, []census{{0, 0, 2, 0}}, nil},
		{"no hosts", 50, nil, nil},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			var members []Member[host]
			for priority, c := range tt.levels {
				for health, n := range []int{Healthy: c.healthy, Degraded: c.degraded, Unhealthy: c.unhealthy, Excluded: c.draining} {
					members = append(members, slices.Repeat([]Member[host]{{Weight: 1, Priority: uint32(priority), Health: Health(health)}}, n)...)
				}
			}
			opts := DefaultOptions()
			opts.PanicThreshold = tt.threshold
			b, got := New(opts, members), map[group]int{}
			for _, tier := range b.tiers {
				got[group{tier.members[0].Priority, len(tier.members), tier.panicking}] = tier.share
			}
			if !maps.Equal(got, tt.want) {
				t.Errorf("shares = %v, want %v", got, tt.want)
			}
			if _, _, ok := b.Pick(); ok != (tt.want != nil) {
				t.Errorf("Pick found a host: %v", ok)
			}
		})
	}
}

func TestTrafficFollowsShares(t *testing.T) {
	members := weighted([]uint32{1, 1, 1})
	members[1].Health, members[2].Priority = Unhealthy, 1
	if got := tally(New(DefaultOptions(), members), 3, 20000); got[1] != 0 || got[0] < 13500 || got[0] > 14500 {
		t.Errorf("picks = %v, want 70%%, none and 30%%", got)
	}
}

// Pick is PickFor a request that asks for nothing.
func (b *Balancer[H]) Pick() (host H, panicking, ok bool) { return b.PickFor(&Request{}) }
