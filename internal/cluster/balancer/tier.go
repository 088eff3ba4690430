package balancer

import (
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"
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

	hashed hashed
	// youngest is zero if no host is younger than another. mature is set once it has left slow start.
	youngest time.Time
	mature   atomic.Bool
}

func newTier[H Host](members []Member[H], share int, panicking bool) *tier[H] {
	t := &tier[H]{members: members, share: share, panicking: panicking, youngest: youngest(members)}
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
	case opts.slowStart != nil && t.startsSlowly(opts.slowStart.window):
		return t.drawByOdds(opts, opts.slowStart)
	case t.ring != nil:
		return t.weighted(opts)
	case opts.Policy == LeastRequest:
		return t.leastLoaded(opts.Choices)
	}
	return t.members[t.turn.Add(1)%uint64(len(t.members))].Host
}

func (t *tier[H]) random() H { return t.members[rand.N(len(t.members))].Host }

func (t *tier[H]) weighted(opts *Options) H {
	if opts.Policy == LeastRequest && opts.Bias() > 0 {
		return t.drawByOdds(opts, nil)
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

func (t *tier[H]) startsSlowly(window time.Duration) bool {
	if t.mature.Load() {
		return false
	}
	if time.Since(t.youngest) < window {
		return true
	}
	t.mature.Store(true)
	return false
}

// drawByOdds draws a host by its weight, in one pass. LeastRequest divides that by
// (load+1)^bias, and ramp, which may be nil, lowers it for the young.
func (t *tier[H]) drawByOdds(opts *Options, ramp *slowStart) (drawn H) {
	var sum, bias float64
	if opts.Policy == LeastRequest {
		bias = opts.Bias()
	}
	var now time.Time
	if ramp != nil {
		now = time.Now()
	}
	for i := range t.members {
		m := &t.members[i]
		odds := float64(m.Weight) / math.Pow(float64(m.Host.Load()+1), bias)
		if ramp != nil && m.Health == Healthy {
			odds *= ramp.factor(now.Sub(m.HealthySince))
		}
		if sum += odds; rand.Float64()*sum <= odds {
			drawn = m.Host
		}
	}
	return drawn
}
