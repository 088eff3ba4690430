package balancer

import (
	"math"
	"slices"
	"strconv"
	"testing"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// zone describes a locality. All of its hosts bear its index.
type zone struct {
	weight                       uint32
	healthy, unhealthy, excluded int
}

func inZones(zones ...zone) (members []Member[host]) {
	for i, z := range zones {
		for health, n := range []int{Healthy: z.healthy, Unhealthy: z.unhealthy, Excluded: z.excluded} {
			members = append(members, slices.Repeat([]Member[host]{{
				Host: host{index: i}, Weight: 1, Health: Health(health), Locality: Locality{Zone: strconv.Itoa(i)}, LocalityWeight: z.weight,
			}}, n)...)
		}
	}
	return members
}

func compileText(t *testing.T, text string) Options {
	resource := compiletest.NewResource(t)
	opts := Compile(resource.Scope(), compiletest.Parse(t, &clusterv3.Cluster{}, text), new(stats.Store).Root())
	compiletest.Start(t, resource)
	return opts
}

func policyList(policy string) string {
	return "{ policies { typed_extension_config { typed_config { [type.googleapis.com/envoy.extensions.load_balancing_policies." + policy + "}}}}"
}

func TestLocalityWeights(t *testing.T) {
	const byLocality = "common_lb_config { locality_weighted_lb_config {} }"
	typed := "load_balancing_policy " + policyList("least_request.v3.LeastRequest] { locality_lb_config { locality_weighted_lb_config {} } }")
	wrapped := "load_balancing_policy " + policyList("wrr_locality.v3.WrrLocality] { endpoint_picking_policy "+policyList("random.v3.Random] {}")+"}")
	tests := []struct {
		name, config string
		zones        []zone
		wantPercent  []float64
	}{
		{"not asked for", "", []zone{{1, 3, 0, 0}, {3, 1, 0, 0}}, []float64{75, 25}},
		{"weights, not sizes", byLocality, []zone{{1, 3, 0, 0}, {3, 1, 0, 0}}, []float64{25, 75}},
		{"typed policy", typed, []zone{{1, 3, 0, 0}, {3, 1, 0, 0}}, []float64{25, 75}},
		{"wrr_locality", wrapped, []zone{{1, 3, 0, 0}, {3, 1, 0, 0}}, []float64{25, 75}},
		{"72% healthy keeps its weight", byLocality, []zone{{1, 72, 28, 0}, {2, 100, 0, 0}}, []float64{33.3, 66.7}},
		{"50% healthy", byLocality, []zone{{1, 50, 50, 0}, {2, 100, 0, 0}}, []float64{25.9, 74.1}},
		{"25% healthy", byLocality, []zone{{1, 25, 75, 0}, {2, 100, 0, 0}}, []float64{14.9, 85.1}},
		{"none healthy", byLocality, []zone{{1, 0, 9, 0}, {2, 100, 0, 0}}, []float64{0, 100}},
		{"excluded hosts are not counted", byLocality, []zone{{1, 1, 0, 9}, {1, 2, 0, 0}}, []float64{50, 50}},
		{"no weight, no traffic", byLocality, []zone{{0, 3, 0, 0}, {1, 1, 0, 0}}, []float64{0, 100}},
		{"no weights at all", byLocality, []zone{{0, 3, 0, 0}, {0, 1, 0, 0}}, []float64{75, 25}},
		{"a panic ignores localities", byLocality, []zone{{1, 0, 3, 0}, {3, 0, 1, 0}}, []float64{75, 25}},
		{"largest weights", byLocality, []zone{{math.MaxUint32, 1, 1, 0}, {math.MaxUint32 - 1, 2, 0, 0}}, []float64{41.2, 58.8}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			got := tally(New(compileText(t, tt.config), inZones(tt.zones...)), len(tt.zones), 10000)
			for i, want := range tt.wantPercent {
				if math.Abs(float64(got[i])/100-want) > 0.3 {
					t.Fatalf("picks = %v, want percentages of %v", got, tt.wantPercent)
				}
			}
		})
	}
}

func TestFailTrafficOnPanic(t *testing.T) {
	for _, config := range []string{
		"common_lb_config { zone_aware_lb_config { fail_traffic_on_panic: true } }",
		"load_balancing_policy " + policyList("round_robin.v3.RoundRobin] { locality_lb_config { zone_aware_lb_config { fail_traffic_on_panic: true } } }"),
	} {
		for unhealthy, wantHost := range []bool{true, true, false} {
			_, panicking, ok := New(compileText(t, config), inZones(zone{healthy: 1, unhealthy: unhealthy})).Pick()
			if ok != wantHost || panicking == wantHost {
				t.Errorf("%s, %d unhealthy: picked = %v, panicking = %v", config, unhealthy, ok, panicking)
			}
		}
	}
}

func TestFailover(t *testing.T) {
	members := weighted([]uint32{1, 3, 1})
	members[1].Health, members[2].Priority = Unhealthy, 1
	for failover, want := range map[Failover]int{{140, false}: 70, {140, true}: 35, {100, false}: 50, {200, false}: 100} {
		opts := DefaultOptions()
		opts.Failover = failover
		if got := New(opts, members).tiers[0].share; got != want {
			t.Errorf("%+v: the first priority gets %d%%, want %d%%", failover, got, want)
		}
	}
}
