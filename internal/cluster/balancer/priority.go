package balancer

import (
	"maps"
	"slices"
)

// allTraffic is the sum of the tiers' shares, which are whole percentages.
const allTraffic = 100

// level holds the members of one priority.
type level[H Host] struct {
	all      []Member[H]
	byHealth [Excluded + 1][]Member[H]
}

func (l *level[H]) add(m Member[H]) {
	l.all = append(l.all, m)
	l.byHealth[m.Health] = append(l.byHealth[m.Health], m)
}

// capacity returns the percentage of all traffic that the hosts of this health can take.
func (l *level[H]) capacity(health Health, opts Options) int {
	if own := l.all[0].Failover; own != nil {
		opts.Failover = *own
	}
	size := func(members []Member[H]) (sum float64) {
		if !opts.ByWeight {
			return float64(len(members))
		}
		for _, m := range members {
			sum += float64(m.Weight)
		}
		return sum
	}
	counted := size(l.all) - size(l.byHealth[Excluded])
	return int(min(float64(opts.Overprovisioning)*size(l.byHealth[health])/max(counted, 1), allTraffic))
}

func (l *level[H]) usablePercent() float64 {
	usable, counted := len(l.byHealth[Healthy])+len(l.byHealth[Degraded]), len(l.all)-len(l.byHealth[Excluded])
	return 100 * float64(usable) / float64(max(counted, 1))
}

func (l *level[H]) belowPanicThreshold(opts Options) bool {
	return l.usablePercent() < opts.PanicThreshold
}

// tier returns the hosts of one health, of which there is at least one.
func (l *level[H]) tier(health Health, share int, opts Options) *tier[H] {
	t := newTier(l.byHealth[health], share, false)
	if opts.hashing != nil {
		return t
	}
	if opts.ByLocality {
		t.divideByLocality(l, opts.Overprovisioning)
	}
	if opts.zoning != nil && t.localities == nil && health == Healthy && t.members[0].Priority == 0 {
		t.zones = newZoneRouter(l)
	}
	return t
}

func levelsOf[H Host](members []Member[H]) []*level[H] {
	differs := func(m Member[H]) bool { return m.Priority != members[0].Priority || m.Health != members[0].Health }
	if len(members) > 0 && !slices.ContainsFunc(members, differs) {
		// The usual case needs no copies, since members are only read.
		l := &level[H]{all: members}
		l.byHealth[members[0].Health] = members
		return []*level[H]{l}
	}
	byPriority := make(map[uint32]*level[H])
	for _, m := range members {
		l := byPriority[m.Priority]
		if l == nil {
			l = new(level[H])
			byPriority[m.Priority] = l
		}
		l.add(m)
	}
	var levels []*level[H]
	for _, priority := range slices.Sorted(maps.Keys(byPriority)) {
		levels = append(levels, byPriority[priority])
	}
	return levels
}

// splitTraffic returns the groups of hosts that get traffic, with their shares.
func splitTraffic[H Host](opts Options, members []Member[H]) []*tier[H] {
	levels := levelsOf(members)
	capacity, totalPanic := 0, true
	for _, l := range levels {
		capacity += l.capacity(Healthy, opts) + l.capacity(Degraded, opts)
		totalPanic = totalPanic && l.belowPanicThreshold(opts)
	}

	var tiers []*tier[H]
	switch {
	case totalPanic && capacity < allTraffic:
		for _, l := range levels {
			tiers = append(tiers, newTier(l.all, allTraffic*len(l.all)/len(members), true))
		}
	case capacity == 0:
		tiers = lastResort(opts, levels)
	default:
		tiers = spillOver(opts, levels, min(capacity, allTraffic))
	}

	if len(tiers) > 0 {
		leftByRounding := allTraffic
		for _, t := range tiers {
			leftByRounding -= t.share
		}
		tiers[0].share += leftByRounding
	}
	return slices.DeleteFunc(tiers, func(t *tier[H]) bool { return t.share == 0 })
}

// lastResort is for usable hosts that are so few that their capacity rounds down to nothing.
func lastResort[H Host](opts Options, levels []*level[H]) []*tier[H] {
	for _, health := range []Health{Healthy, Degraded} {
		for _, l := range levels {
			if len(l.byHealth[health]) > 0 {
				return []*tier[H]{l.tier(health, allTraffic, opts)}
			}
		}
	}
	return nil
}

// spillOver fills the healthy hosts of each level in turn, and then the degraded ones.
// If together they cannot take everything, each takes proportionally more.
func spillOver[H Host](opts Options, levels []*level[H], capacity int) []*tier[H] {
	var tiers []*tier[H]
	left := allTraffic
	for _, health := range []Health{Healthy, Degraded} {
		for _, l := range levels {
			own := l.capacity(health, opts)
			if own == 0 {
				continue
			}
			share := min(left, own*allTraffic/capacity)
			left -= share
			if capacity < allTraffic && l.belowPanicThreshold(opts) {
				tiers = append(tiers, newTier(l.all, share, true))
				continue
			}
			tiers = append(tiers, l.tier(health, share, opts))
		}
	}
	return tiers
}
