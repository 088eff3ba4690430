package balancer

// Locality is where a host runs.
type Locality struct{ Region, Zone, SubZone string }

// weightScale keeps the fractions of a locality's weight once its health has lowered it.
const weightScale = 10000

// divideByLocality has t pick a locality first. Each gets its weight, lowered once too
// few of its hosts are left to carry that. If none has a weight, t stays as it is.
func (t *tier[H]) divideByLocality(l *level[H], overprovisioning uint32) {
	counted := make(map[Locality]int)
	for _, m := range l.all {
		if m.Health != Excluded {
			counted[m.Locality]++
		}
	}
	var order []Locality
	usable := make(map[Locality][]Member[H])
	for _, m := range t.members {
		if m.LocalityWeight == 0 {
			continue
		}
		if usable[m.Locality] == nil {
			order = append(order, m.Locality)
		}
		usable[m.Locality] = append(usable[m.Locality], m)
	}

	var weights []uint64
	for _, locality := range order {
		members := usable[locality]
		available := min(1, float64(overprovisioning)/100*float64(len(members))/float64(counted[locality]))
		weights = append(weights, uint64(members[0].LocalityWeight)*max(uint64(available*weightScale), 1))
		t.localities = append(t.localities, newTier(members, 0, false))
	}
	if weights != nil {
		t.ring = newRing(weights)
	}
}
