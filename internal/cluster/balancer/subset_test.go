package balancer

import (
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/types/known/structpb"
)

func labels(t *testing.T, fields string) *structpb.Struct {
	parsed := new(structpb.Struct)
	if err := parsed.UnmarshalJSON([]byte("{" + strings.ReplaceAll(fields, "'", `"`) + "}")); err != nil {
		t.Fatal(err)
	}
	return parsed
}

// reached returns the hosts that a request can get.
func reached(b *Balancer[host], r Request) (indexes []int) {
	for range 200 {
		if h, _, ok := b.PickFor(&r); ok {
			indexes = append(indexes, h.index)
		}
	}
	slices.Sort(indexes)
	return slices.Compact(indexes)
}

func TestSubsets(t *testing.T) {
	members := weighted([]uint32{1, 1, 1, 1})
	for i, fields := range []string{"'v': '1', 'stage': 'prod'", "'v': '1', 'stage': 'dev'", "'v': 1, 'stage': ['prod', 'dev']", ""} {
		members[i].Labels = labels(t, fields)
	}
	const (
		byV, byStage = `subset_selectors { keys: "v" } `, `subset_selectors { keys: "stage" } `
		byBoth       = `subset_selectors { keys: "v" keys: "stage" `
		toDev        = `fallback_policy: DEFAULT_SUBSET default_subset { fields { key: "stage" value { string_value: "dev" } } } `
		toNobody     = `fallback_policy: DEFAULT_SUBSET default_subset { fields { key: "stage" value { string_value: "qa" } } } `
	)
	tests := []struct {
		name, config, criteria string
		want                   []int
	}{
		{"one key", byV, "'v': '1'", []int{0, 1}},
		{"a number is not its text", byV, "'v': 1", []int{2}},
		{"two keys", byBoth + "}", "'v': '1', 'stage': 'dev'", []int{1}},
		{"too few keys", byBoth + "}", "'v': '1'", nil},
		{"too many keys", byV, "'v': '1', 'stage': 'dev'", nil},
		{"redundant keys", byV + byBoth + "} allow_redundant_keys: true", "'v': '1', 'stage': 'dev', 'x': 1", []int{1}},
		{"no criteria", byV + "fallback_policy: ANY_ENDPOINT", "", []int{0, 1, 2, 3}},
		{"default subset", byV + toDev, "'v': '9'", []int{1}},
		{"empty default subset", byV + toNobody, "'v': '9'", nil},
		{"panic mode", byV + toNobody + "panic_mode_any: true", "'v': '9'", []int{0, 1, 2, 3}},
		{"a list as a whole", byStage, "'stage': ['prod', 'dev']", []int{2}},
		{"a list as any", byStage + "list_as_any: true", "'stage': 'dev'", []int{1, 2}},
		{"a list as any in the default", byV + toDev + "list_as_any: true", "", []int{1, 2}},
		{"the selector's own fallback", byBoth + "fallback_policy: NO_FALLBACK } fallback_policy: ANY_ENDPOINT", "'v': '9', 'stage': 'dev'", nil},
		{"fewer keys", byV + byBoth + `fallback_policy: KEYS_SUBSET fallback_keys_subset: "v" }`, "'v': '1', 'stage': 'qa'", []int{0, 1}},
		{"single host", `subset_selectors { keys: "v" single_host_per_subset: true }`, "'v': '1'", []int{0}},
		{"fallback list", byBoth + "} metadata_fallback_policy: FALLBACK_LIST", "'v': '1', 'fallback_list': [{'stage': 'qa'}, {'stage': 'prod'}, {'stage': 'dev'}]", []int{0}},
	}
	for _, tt := range tests {
		configs := []string{"load_balancing_policy " + policyList("subset.v3.Subset] { "+tt.config+" subset_lb_policy "+policyList("random.v3.Random] {}")+"}")}
		if !strings.Contains(tt.config, "redundant") {
			configs = append(configs, "lb_subset_config {"+tt.config+"}")
		}
		for _, config := range configs {
			r := Request{Criteria: [3]*structpb.Struct{labels(t, tt.criteria)}}
			if got := reached(New(compileText(t, config), members), r); !slices.Equal(got, tt.want) {
				t.Errorf("%s, in %.16s: hosts = %v, want %v", tt.name, config, got, tt.want)
			}
		}
	}

	b := New(compileText(t, "lb_subset_config {"+byBoth+"} }"), members)
	layered := Request{Criteria: [3]*structpb.Struct{labels(t, "'v': '1', 'stage': 'qa'"), nil, labels(t, "'stage': 'prod'")}}
	if got := reached(b, layered); !slices.Equal(got, []int{0}) {
		t.Errorf("hosts for layered criteria = %v, want 0", got)
	}
	if allocs := testing.AllocsPerRun(100, func() { b.PickFor(&layered) }); allocs > 0 {
		t.Errorf("a pick allocates %v times", allocs)
	}
}

func TestSubsetsScaleLocalityWeights(t *testing.T) {
	members := weighted([]uint32{1, 1, 1, 1, 1})
	for i := range members {
		members[i].LocalityWeight = 4
	}
	members[0].Locality, members[0].Labels, members[1].Labels = Locality{Zone: "small"}, labels(t, "'v': 1"), labels(t, "'v': 1")
	members[0].LocalityWeight = 3
	for fields, want := range map[string]int{"": 14, "locality_weight_aware: true": 12, "locality_weight_aware: true scale_locality_weight: true": 21} {
		b := New(compileText(t, `common_lb_config { locality_weighted_lb_config {} } lb_subset_config { subset_selectors { keys: "v" } `+fields+"}"), members)
		got := 0
		for range 28 {
			if h, _, _ := b.PickFor(&Request{Criteria: [3]*structpb.Struct{members[0].Labels}}); h.index == 0 {
				got++
			}
		}
		if got != want {
			t.Errorf("with %q the small zone gets %d of 28, want %d", fields, got, want)
		}
	}
}

func TestRetriesLeaveOutSpentPriorities(t *testing.T) {
	members := weighted([]uint32{1, 1, 1})
	members[1].Priority, members[1].Health, members[2].Priority = 1, Unhealthy, 2
	b := New(DefaultOptions(), members)
	for every, want := range map[int][]uint32{1: {0, 2, 0, 2, 0}, 2: {0, 0, 2, 2, 0}} {
		var tried []uint32
		for range want {
			h, _, _ := b.PickFor(&Request{Avoid: b.Spent(tried, every)})
			tried = append(tried, members[h.index].Priority)
		}
		if !slices.Equal(tried, want) {
			t.Errorf("updating at every %d, priorities = %v, want %v", every, tried, want)
		}
	}
}

func TestSlowStart(t *testing.T) {
	const window = "slow_start_window { seconds: 100 }"
	tests := []struct {
		config string
		// want are the young host's weights at 1, 25 and 100 seconds, beside one of 1.
		want [3]float64
	}{
		{"round_robin_lb_config { slow_start_config {" + window + "} }", [3]float64{0.1, 0.25, 1}},
		{"lb_policy: LEAST_REQUEST least_request_lb_config { slow_start_config {" + window + " min_weight_percent { value: 40 } } }", [3]float64{0.4, 0.4, 1}},
		{"load_balancing_policy " + policyList("round_robin.v3.RoundRobin] { slow_start_config {"+window+" aggression { default_value: 2 } } }"), [3]float64{0.1, 0.5, 1}},
	}
	for _, tt := range tests {
		synctest.Test(t, func(t *testing.T) {
			members, start := weighted([]uint32{1, 1}), time.Now()
			members[0].HealthySince, members[1].HealthySince = start.Add(-time.Hour), start
			b := New(compileText(t, tt.config), members)
			for i, age := range []time.Duration{1, 25, 100} {
				time.Sleep(time.Until(start.Add(age * time.Second)))
				got := tally(b, 2, 60000)
				if ratio := float64(got[1]) / float64(got[0]) / tt.want[i]; ratio < 0.9 || ratio > 1.1 {
					t.Errorf("%s: picks after %d s = %v, want a ratio of %v", tt.config, age, got, tt.want[i])
				}
			}
		})
	}
}
