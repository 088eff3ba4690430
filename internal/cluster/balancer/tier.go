package balancer

import (
	"math"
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
	// ring picks among the localities if there are any, and otherwise among members whose
	// weights differ. It is nil if they do not.
	ring       *ring
	localities []*tier[H]
	// zones is nil unless zone-aware routing may apply.
	zones *zoneRouter[H]
}

func newTier[H Host](members []Member[H], share int, panicking bool) *tier[H] {
	t := &tier[H]{members: members, share: share, panicking: panicking}
	// Proxies that start together should not all begin with the same host.
	t.turn.Store(uint64(rand.Uint32()))
	if slices.ContainsFunc(members, func(m Member[H]) bool { return m.Weight != members[0].Weight }) {
		weights := make([]uint64, len(members))
		for i, m := range members {
			weights[i] = uint64(m.Weight)
		}
		t.ring = newRing(weights)
	}
	return t
}

func (t *tier[H]) pick(opts *Options) H {
	switch {
	case len(t.members) == 1:
		return t.members[0].Host
	case t.localities != nil:
		return t.localities[t.ring.at(t.turn.Add(1))].pick(opts)
	case opts.Policy == Random:
		return t.random()
	case t.ring != nil:
		return t.weighted(opts)
	case opts.Policy == LeastRequest:
		return t.leastLoaded(opts.Choices)
	}
	return t.members[t.turn.Add(1)%uint64(len(t.members))].Host
}

func (t *tier[H]) random() H { return t.members[rand.N(len(t.members))].Host }

func (t *tier[H]) weighted(opts *Options) H {
	if opts.Policy == LeastRequest {
		if bias := opts.Bias(); bias > 0 {
			return t.byWeightAndLoad(bias)
		}
	}
	return t.members[t.ring.at(t.turn.Add(1))].Host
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
