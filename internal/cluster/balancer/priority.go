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
	byHealth [Draining + 1][]Member[H]
}

// percentage returns how much of the level has the given health, scaled so that all of it is whole.
func (l *level[H]) percentage(health Health, whole float64) float64 {
	counted := len(l.all) - len(l.byHealth[Draining])
	return whole * float64(len(l.byHealth[health])) / float64(max(counted, 1))
}

// capacity returns the percentage of all traffic that the hosts of this health can take.
func (l *level[H]) capacity(health Health, opts Options) int {
	return int(min(l.percentage(health, float64(opts.Overprovisioning)), allTraffic))
}

func (l *level[H]) belowPanicThreshold(opts Options) bool {
	return l.percentage(Healthy, 100)+l.percentage(Degraded, 100) < opts.PanicThreshold
}

func levelsOf[H Host](members []Member[H]) []*level[H] {
	byPriority := make(map[uint32]*level[H])
	for _, m := range members {
		l := byPriority[m.Priority]
		if l == nil {
			l = new(level[H])
			byPriority[m.Priority] = l
		}
		l.all = append(l.all, m)
		l.byHealth[m.Health] = append(l.byHealth[m.Health], m)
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
	if totalPanic && capacity < allTraffic {
		for _, l := range levels {
			tiers = append(tiers, newTier(l.all, allTraffic*len(l.all)/len(members), true))
		}
	} else {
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
			} else {
				tiers = append(tiers, newTier(l.byHealth[health], share, false))
			}
		}
	}
	return tiers
}
