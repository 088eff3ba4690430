package balancer

import (
	"fmt"
	"math"
	"slices"
	"testing"
)

// onPorts gives the members the addresses 127.0.0.1:first and up.
func onPorts(first int, members []Member[host]) []Member[host] {
	for i := range members {
		members[i].Address = fmt.Sprint("127.0.0.1:", first+i)
	}
	return members
}

func hostsFor(b *Balancer[host], hashes ...uint64) (indexes []int) {
	for _, hash := range hashes {
		h, _, _ := b.PickFor(&Request{Hash: hash, Hashed: true})
		indexes = append(indexes, h.index)
	}
	return indexes
}

func upTo(n uint64) (hashes []uint64) {
	for i := range n {
		hashes = append(hashes, i)
	}
	return hashes
}

// spread returns hashes from all over the range.
func spread(n uint64) []uint64 {
	hashes := upTo(n)
	for i := range hashes {
		hashes[i] *= 0x9e3779b97f4a7c15
	}
	return hashes
}

// The figures are those that Envoy's own tests expect of it.
func TestKeysGoWhereEnvoySendsThem(t *testing.T) {
	const ring = "lb_policy: RING_HASH ring_hash_lb_config { minimum_ring_size { value: 12 } "
	six := func(port int) []Member[host] { return onPorts(port, weighted([]uint32{1, 1, 1, 1, 1, 1})) }
	tests := []struct {
		name, config string
		members      []Member[host]
		hashes       []uint64
		want         []int
	}{
		{"ring", ring + "}", six(90), []uint64{0, math.MaxUint64, 3551244743356806947, 3551244743356806948, 16117243373044804880}, []int{4, 4, 5, 3, 0}},
		{"murmur", ring + "hash_function: MURMUR_HASH_2 }", six(80), []uint64{1358027074129602068, 1358027074129602069, 15427156902705414897}, []int{5, 3, 0}},
		{"maglev", "lb_policy: MAGLEV maglev_lb_config { table_size { value: 7 } }", six(90), upTo(7), []int{2, 4, 0, 1, 5, 0, 3}},
		{"weighted maglev", "load_balancing_policy " + policyList("maglev.v3.Maglev] { table_size { value: 17 } }"), onPorts(90, weighted([]uint32{1, 2})),
			upTo(17), []int{1, 0, 0, 1, 0, 1, 1, 0, 1, 1, 1, 1, 1, 0, 1, 0, 1}},
	}
	for _, tt := range tests {
		if got := hostsFor(New(compileText(t, tt.config), tt.members), tt.hashes...); !slices.Equal(got, tt.want) {
			t.Errorf("%s: hosts = %v, want %v", tt.name, got, tt.want)
		}
	}
}

func TestFewKeysMoveWhenAHostFails(t *testing.T) {
	for _, config := range []string{"lb_policy: RING_HASH", "lb_policy: MAGLEV"} {
		members, keys := onPorts(1, weighted(slices.Repeat([]uint32{1}, 10))), spread(2000)
		before := hostsFor(New(compileText(t, config), members), keys...)
		members = slices.Clone(members)
		members[3].Health = Unhealthy
		moved := 0
		for i, after := range hostsFor(New(compileText(t, config), members), keys...) {
			if after == 3 {
				t.Fatalf("%s: a key stays with the unhealthy host", config)
			}
			if before[i] != 3 && after != before[i] {
				moved++
			}
		}
		if moved > len(keys)/7 {
			t.Errorf("%s: %d keys of other hosts moved", config, moved)
		}
	}
}

func TestHashingHeedsLocalityWeights(t *testing.T) {
	members := onPorts(1, weighted([]uint32{1, 1, 1, 1}))
	for i, zone := range []string{"a", "b", "b", "none"} {
		members[i].Locality, members[i].LocalityWeight = Locality{Zone: zone}, map[string]uint32{"a": 3, "b": 1}[zone]
	}
	got := tally(New(compileText(t, "lb_policy: MAGLEV common_lb_config { locality_weighted_lb_config {} }"), members), 4, 20000)
	if got[0] < 14500 || got[0] > 15500 || got[1] < 2100 || got[2] < 2100 || got[3] != 0 {
		t.Errorf("picks = %v, want about 15000, 2500, 2500 and none", got)
	}
}

func TestBoundedLoadPassesOverABusyHost(t *testing.T) {
	const config = "lb_policy: RING_HASH common_lb_config { consistent_hashing_lb_config { hash_balance_factor { value: 150 } } }"
	keys := spread(300)
	hostsUnder := func(loads ...int64) []int {
		return hostsFor(New(compileText(t, config), onPorts(1, weighted([]uint32{1, 1, 1}, loads...))), keys...)
	}
	idle := hostsUnder()
	// Of 12 requests and this one, each host may have ceil(20 / 3).
	if !slices.Equal(hostsUnder(7, 3, 2), idle) {
		t.Error("keys move though no host is beyond its bound")
	}
	substitutes := make(map[int]bool)
	for i, got := range hostsUnder(8, 2, 2) {
		if idle[i] == 0 {
			substitutes[got] = true
		} else if got != idle[i] {
			t.Fatal("a key leaves a host that has room")
		}
	}
	if substitutes[0] || len(substitutes) != 2 {
		t.Errorf("the busy host's keys go to %v, want both others", substitutes)
	}
}
