package balancer

import (
	"math"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/sendling/sendling/internal/proptest"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func zoneAware(t *testing.T, config string) (Options, *atomic.Pointer[Fleet]) {
	opts, fleet := compileText(t, config), new(atomic.Pointer[Fleet])
	opts.RouteByZone(fleet, new(stats.Store).Root())
	return opts, fleet
}

func healthyIn(sizes ...int) []Member[host] {
	var zones []zone
	for _, n := range sizes {
		zones = append(zones, zone{healthy: n})
	}
	return inZones(zones...)
}

func edited(members []Member[host], edit func(*Member[host])) []Member[host] {
	for i := range members {
		edit(&members[i])
	}
	return members
}

var firstZone = Locality{Zone: "0"}

func TestZoneAwareRouting(t *testing.T) {
	const byLocality = "common_lb_config { locality_weighted_lb_config {} }"
	common := func(fields string) string { return "common_lb_config { zone_aware_lb_config {" + fields + "} }" }
	typed := func(fields string) string {
		return "load_balancing_policy " + policyList("round_robin.v3.RoundRobin] { locality_lb_config { zone_aware_lb_config {"+fields+"} } }")
	}
	heavyFirstZone := func(m *Member[host]) {
		if m.Locality == firstZone {
			m.Weight = 2
		}
	}
	tests := []struct {
		name, config    string
		fleet, upstream []Member[host]
		wantPercent     []float64
	}{
		{"enough hosts nearby", "", healthyIn(1, 1), healthyIn(3, 3), []float64{100, 0}},
		{"the rest goes by spare capacity", "", healthyIn(4, 4, 2), healthyIn(2, 4, 2), []float64{62.5, 25, 12.5}},
		{"a full zone takes none of it", "", healthyIn(2, 2, 1), healthyIn(2, 2, 6), []float64{50, 0, 50}},
		{"no host nearby", "", healthyIn(1, 1), healthyIn(0, 3, 3), []float64{0, 0, 100}},
		{"no healthy host nearby", "", healthyIn(1, 1), inZones(zone{unhealthy: 1}, zone{healthy: 6}), []float64{0, 100}},
		{"no zone has capacity to spare", "", inZones(zone{unhealthy: 1}, zone{healthy: 1}, zone{healthy: 1}), healthyIn(0, 3, 3), []float64{0, 50, 50}},
		{"too small a cluster", "", healthyIn(1, 1), healthyIn(3, 2), []float64{60, 40}},
		{"min_cluster_size", common("min_cluster_size { value: 2 }"), healthyIn(1, 1), healthyIn(1, 1), []float64{100, 0}},
		{"routing_enabled", common("routing_enabled { value: 50 }"), healthyIn(1, 1), healthyIn(3, 3), []float64{75, 25}},
		{"turned off", typed("routing_enabled {}"), healthyIn(1, 1), healthyIn(3, 3), []float64{50, 50}},
		{"a fleet in one zone", "", healthyIn(2), healthyIn(2, 6), []float64{25, 75}},
		{"a fleet elsewhere", "", healthyIn(0, 1, 1), healthyIn(3, 3), []float64{50, 50}},
		{"a fleet in a panic", "", inZones(zone{healthy: 1}, zone{healthy: 1, unhealthy: 3}), healthyIn(3, 3), []float64{50, 50}},
		{"a cluster in a panic", "", healthyIn(1, 1), inZones(zone{healthy: 6, unhealthy: 4}, zone{unhealthy: 10}), []float64{50, 50}},
		{"force_local_zone", typed("force_local_zone { min_size { value: 2 } }"), healthyIn(2), healthyIn(2, 6), []float64{100, 0}},
		{"too few to force", typed("force_local_zone { min_size { value: 3 } }"), healthyIn(2), healthyIn(2, 6), []float64{25, 75}},
		{"force_locality_direct_routing", typed("force_locality_direct_routing: true"), healthyIn(1, 1), healthyIn(1, 7), []float64{100, 0}},
		{"by number", "", healthyIn(1, 1), edited(healthyIn(2, 4), heavyFirstZone), []float64{66.7, 33.3}},
		{"by weight", typed("locality_basis: HEALTHY_HOSTS_WEIGHT"), healthyIn(1, 1), edited(healthyIn(2, 4), heavyFirstZone), []float64{100, 0}},
		{"locality weights come first", byLocality, healthyIn(1, 1), inZones(zone{weight: 1, healthy: 3}, zone{weight: 3, healthy: 3}), []float64{25, 75}},
		{"unless there are none", byLocality, healthyIn(1, 1), healthyIn(3, 3), []float64{100, 0}},
		{"only the first priority", "", healthyIn(1, 1), edited(healthyIn(3, 3), func(m *Member[host]) { m.Priority = 1 }), []float64{50, 50}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			opts, fleet := zoneAware(t, tt.config)
			fleet.Store(NewFleet(firstZone, tt.fleet))
			got := tally(New(opts, tt.upstream), len(tt.wantPercent), 20000)
			for i, want := range tt.wantPercent {
				// That is seven standard deviations.
				if math.Abs(float64(got[i])/200-want) > 2.5 || want == 0 && got[i] > 0 {
					t.Fatalf("picks = %v, want percentages of %v", got, tt.wantPercent)
				}
			}
		})
	}
}

func TestZonesFollowTheFleet(t *testing.T) {
	opts, fleet := zoneAware(t, "common_lb_config { zone_aware_lb_config { fail_traffic_on_panic: true } }")
	b := New(opts, healthyIn(3, 3))
	wantNearby := func(when string, want int) {
		t.Helper()
		if got := tally(b, 2, 6)[0]; got != want {
			t.Errorf("%s, %d of 6 requests stay in the zone, want %d", when, got, want)
		}
	}
	wantNearby("with no fleet", 3)
	fleet.Store(NewFleet(firstZone, healthyIn(1, 1)))
	wantNearby("with a fleet", 6)
	if allocs := testing.AllocsPerRun(100, func() { b.Pick() }); allocs > 0 {
		t.Errorf("a pick allocates %v times", allocs)
	}
	fleet.Store(NewFleet(firstZone, healthyIn(0, 1, 1)))
	wantNearby("once the fleet has left", 3)

	fleet.Store(NewFleet(firstZone, inZones(zone{healthy: 1}, zone{unhealthy: 2})))
	if _, _, ok := b.Pick(); ok {
		t.Error("fail_traffic_on_panic does not heed the fleet's panic")
	}
}

func TestZonesNeverLoseARequest(t *testing.T) {
	opts, fleet := zoneAware(t, "common_lb_config { healthy_panic_threshold {} zone_aware_lb_config { min_cluster_size {} } }")
	zones := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) zone {
		return zone{healthy: rapid.IntRange(0, 3).Draw(t, "healthy"), unhealthy: rapid.IntRange(0, 300).Draw(t, "unhealthy")}
	}), 0, 4)
	proptest.Check(t, func(t *rapid.T) {
		fleet.Store(NewFleet(firstZone, inZones(zones.Draw(t, "fleet")...)))
		upstream, anyHealthy := zones.Draw(t, "upstream"), false
		for _, z := range upstream {
			anyHealthy = anyHealthy || z.healthy > 0
		}
		b := New(opts, inZones(upstream...))
		for range 20 {
			if h, _, ok := b.Pick(); ok != anyHealthy || ok && upstream[h.index].healthy == 0 {
				t.Fatalf("picked = %v, in zone %d", ok, h.index)
			}
		}
	})
}
