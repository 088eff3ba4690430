package balancer

import (
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"
	"sync/atomic"
)

// tier is a non-empty group of hosts that share a part of the traffic.
type tier[H Host] struct {
	members   []Member[H]
	share     int
	panicking bool

	turn atomic.Uint64
	// ends is nil if all weights are equal. Otherwise each member owns as many slots on a
	// ring as its weight, the last of them just before ends[i].
	ends   []uint64
	stride uint64
}

func newTier[H Host](members []Member[H], share int, panicking bool) *tier[H] {
	t := &tier[H]{members: members, share: share, panicking: panicking}
	// Proxies that start together should not all begin with the same host.
	t.turn.Store(uint64(rand.Uint32()))
	if slices.ContainsFunc(members, func(m Member[H]) bool { return m.Weight != members[0].Weight }) {
		t.layOutRing()
	}
	return t
}

// layOutRing prepares weighted round robin. A stride that shares no factor with the
// ring's size visits every slot once a round, and one near the golden section spreads
// each member's turns evenly over that round.
func (t *tier[H]) layOutRing() {
	var unit, slots uint64
	for _, m := range t.members {
		unit = gcd(unit, uint64(m.Weight))
	}
	for _, m := range t.members {
		slots += uint64(m.Weight) / unit
		t.ends = append(t.ends, slots)
	}
	t.stride = uint64(float64(slots) / math.Phi)
	for gcd(t.stride, slots) != 1 {
		t.stride++
	}
}

func gcd(a, b uint64) uint64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

func (t *tier[H]) pick(opts *Options) H {
	weighted := t.ends != nil
	switch {
	case len(t.members) == 1:
		return t.members[0].Host
	case opts.Policy == Random:
		return t.random()
	case opts.Policy == LeastRequest && !weighted:
		return t.leastLoaded(opts.Choices)
	case opts.Policy == LeastRequest && opts.Bias > 0:
		return t.byWeightAndLoad(opts.Bias)
	case weighted:
		return t.nextOnRing()
	}
	return t.members[t.turn.Add(1)%uint64(len(t.members))].Host
}

func (t *tier[H]) random() H { return t.members[rand.N(len(t.members))].Host }

func (t *tier[H]) nextOnRing() H {
	high, low := bits.Mul64(t.turn.Add(1), t.stride)
	slot := bits.Rem64(high, low, t.ends[len(t.ends)-1])
	i, _ := slices.BinarySearch(t.ends, slot+1)
	return t.members[i].Host
}

// leastLoaded compares a random sample, or every host if there are no more than that.
func (t *tier[H]) leastLoaded(choices uint32) H {
	if uint64(choices) >= uint64(len(t.members)) {
		return t.leastLoadedOfAll()
	}
	best := t.random()
	for ; choices > 1; choices-- {
		if other := t.random(); other.Load() < best.Load() {
			best = other
		}
	}
	return best
}

func (t *tier[H]) leastLoadedOfAll() (best H) {
	least, ties := int64(math.MaxInt64), 0
	for i := range t.members {
		host := t.members[i].Host
		switch load := host.Load(); {
		case load < least:
			best, least, ties = host, load, 1
		case load == least:
			if ties++; rand.N(ties) == 0 {
				best = host
			}
		}
	}
	return best
}

// byWeightAndLoad draws a host with odds of weight / (load+1)^bias, in one pass.
func (t *tier[H]) byWeightAndLoad(bias float64) (drawn H) {
	var sum float64
	for i := range t.members {
		m := &t.members[i]
		odds := float64(m.Weight) / math.Pow(float64(m.Host.Load()+1), bias)
		if sum += odds; rand.Float64()*sum <= odds {
			drawn = m.Host
		}
	}
	return drawn
}
