package balancer

import (
	"math/rand/v2"
	"sync/atomic"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

// wholeZoneShare is the sum of the zones' shares of a cluster, which are whole numbers.
const wholeZoneShare = 10000

// size measures some healthy hosts.
type size struct{ hosts, weight uint64 }

func (s *size) add(weight uint32) {
	s.hosts++
	s.weight += uint64(weight)
}

func (s size) shareOf(total size, byWeight bool) uint64 {
	if byWeight {
		return wholeZoneShare * s.weight / max(total.weight, 1)
	}
	return wholeZoneShare * s.hosts / max(total.hosts, 1)
}

// Fleet is where this proxy and its replicas run, as the local cluster lists them at one moment.
type Fleet struct {
	own Locality
	// zones has an entry for each locality that has a replica, healthy or not.
	zones         map[Locality]size
	total         size
	usablePercent float64
}

// NewFleet describes the local cluster's members to a proxy that runs in own. As in Envoy,
// only the first priority counts.
func NewFleet[H Host](own Locality, members []Member[H]) *Fleet {
	f := &Fleet{own: own, zones: make(map[Locality]size)}
	var first level[H]
	for _, m := range members {
		if m.Priority != 0 {
			continue
		}
		first.add(m)
		zone := f.zones[m.Locality]
		if m.Health == Healthy {
			zone.add(m.Weight)
			f.total.add(m.Weight)
		}
		f.zones[m.Locality] = zone
	}
	f.usablePercent = first.usablePercent()
	return f
}

// zoneSettings are a cluster's zone_aware_lb_config.
type zoneSettings struct {
	enabledPercent uint32
	minClusterSize uint64
	// forceAt is how many healthy hosts keep all traffic in the proxy's own zone. Zero is never.
	forceAt  uint64
	byWeight bool
}

// zoning is what all of a cluster's balancers need to route by zone.
type zoning struct {
	// fleet holds nil until the local cluster serves.
	fleet *atomic.Pointer[Fleet]

	direct, sampled, crossZone, noCapacity *stats.Counter
	tooSmall, fleetNotOK                   *stats.Counter
}

// zoneRouter keeps a tier's traffic in the proxy's own zone, as far as that leaves every
// host with the same load if all replicas do likewise.
type zoneRouter[H Host] struct {
	zones map[Locality]*zoneHosts[H]
	total size
	// plan is made by the first request that finds it out of date, so a change in the
	// local cluster costs nothing in the clusters that are idle, and takes none of their locks.
	plan atomic.Pointer[zonePlan[H]]
}

type zoneHosts[H Host] struct {
	*tier[H]
	size size
}

// zonePlan is how traffic is divided for one state of the fleet.
type zonePlan[H Host] struct {
	fleet *Fleet
	// applies is false if zones are to be ignored.
	applies bool
	// own takes ownShare of the traffic.
	own      *tier[H]
	ownShare uint64
	// others take the rest, each by how far its share of the hosts exceeds its share of the fleet.
	others []*tier[H]
	spare  *ring
}

// newZoneRouter returns nil if all of l is in one locality.
func newZoneRouter[H Host](l *level[H]) *zoneRouter[H] {
	healthy := make(map[Locality][]Member[H])
	for _, m := range l.all {
		healthy[m.Locality] = nil
	}
	if len(healthy) < 2 {
		return nil
	}
	for _, m := range l.byHealth[Healthy] {
		healthy[m.Locality] = append(healthy[m.Locality], m)
	}
	r := &zoneRouter[H]{zones: make(map[Locality]*zoneHosts[H])}
	for locality, members := range healthy {
		if members == nil {
			continue
		}
		zone := &zoneHosts[H]{tier: newTier(members, 0, false)}
		for _, m := range members {
			zone.size.add(m.Weight)
			r.total.add(m.Weight)
		}
		r.zones[locality] = zone
	}
	return r
}

// narrow returns the part of all that is to take a request, or nil if the request is to fail.
func (r *zoneRouter[H]) narrow(all *tier[H], opts *Options) *tier[H] {
	z, plan := opts.zoning, r.plan.Load()
	if fleet := z.fleet.Load(); plan == nil || plan.fleet != fleet {
		plan = r.newPlan(fleet, opts)
		r.plan.Store(plan)
	}
	if !plan.applies || rand.Uint32N(100) >= opts.zones.enabledPercent {
		return all
	}
	switch {
	case plan.fleet.usablePercent < opts.PanicThreshold:
		if z.fleetNotOK.Inc(); opts.FailOnPanic {
			return nil
		}
		return all
	case plan.ownShare == wholeZoneShare:
		z.direct.Inc()
		return plan.own
	case rand.Uint64N(wholeZoneShare) < plan.ownShare:
		z.sampled.Inc()
		return plan.own
	}
	z.crossZone.Inc()
	if plan.others == nil {
		z.noCapacity.Inc()
		return all
	}
	return plan.others[plan.spare.at(all.turn.Add(1))]
}

func (r *zoneRouter[H]) newPlan(fleet *Fleet, opts *Options) *zonePlan[H] {
	z, settings, plan := opts.zoning, opts.zones, &zonePlan[H]{fleet: fleet}
	if fleet == nil {
		return plan
	}
	switch _, listed := fleet.zones[fleet.own]; {
	case len(fleet.zones) < 2 && settings.forceAt == 0:
		return plan
	case !listed || fleet.own == Locality{}:
		z.fleetNotOK.Inc()
		return plan
	case r.total.hosts < settings.minClusterSize:
		z.tooSmall.Inc()
		return plan
	}

	plan.applies = true
	var spare []uint64
	for locality, zone := range r.zones {
		supply := zone.size.shareOf(r.total, settings.byWeight)
		demand := fleet.zones[locality].shareOf(fleet.total, settings.byWeight)
		switch {
		case locality != fleet.own:
			if supply > demand {
				plan.others, spare = append(plan.others, zone.tier), append(spare, supply-demand)
			}
		case supply >= demand, settings.forceAt > 0 && zone.size.hosts >= settings.forceAt:
			plan.own, plan.ownShare = zone.tier, wholeZoneShare
		default:
			plan.own, plan.ownShare = zone.tier, wholeZoneShare*supply/demand
		}
	}
	if spare != nil {
		plan.spare = newRing(spare)
	}
	return plan
}
