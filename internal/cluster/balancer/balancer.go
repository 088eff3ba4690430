// Package balancer picks an endpoint for each request: first a priority level, by
// Envoy's rules of failover and panic, then a locality by its weight or by the proxy's own
// zone, and then a host.
package balancer

import "math/rand/v2"

// Host is what a [Balancer] picks.
type Host interface {
	// Load returns the number of requests under way.
	Load() int64
}

// Health is a host's fitness for requests.
type Health uint8

const (
	// Healthy hosts are preferred.
	Healthy Health = iota
	// Degraded hosts take what the healthy ones of every priority cannot.
	Degraded
	// Unhealthy hosts are used only in a panic.
	Unhealthy
	// Excluded hosts are unhealthy ones that do not count against their priority level.
	Excluded
)

// Member is a host's standing in its cluster.
type Member[H Host] struct {
	Host H
	// Weight is at least 1.
	Weight uint32
	// Priority 0 is the most preferred.
	Priority uint32
	Health   Health
	Locality Locality
	// LocalityWeight is the same for all of one priority and locality, and 0 if it has none.
	LocalityWeight uint32
}

// Policy is how a host is picked from those of one priority level.
type Policy uint8

// The policies. All but Random heed weights.
const (
	RoundRobin Policy = iota
	LeastRequest
	Random
)

// Options configure a [Balancer]. Start from [DefaultOptions].
type Options struct {
	Policy Policy
	// Choices is how many hosts LeastRequest compares when their weights are equal.
	Choices uint32
	// Bias says how strongly a host's load lowers its weight when they are not.
	Bias func() float64
	// PanicThreshold is the percentage of usable hosts below which health is ignored.
	PanicThreshold float64
	// FailOnPanic picks no host instead.
	FailOnPanic bool
	// ByLocality divides each priority level's traffic by its localities' weights.
	ByLocality bool
	Failover

	zones zoneSettings
	// zoning is nil until [Options.RouteByZone].
	zoning *zoning
}

// Failover says when a priority level or a locality starts to lose traffic. It comes with
// the endpoints.
type Failover struct {
	// Overprovisioning is the percentage of its share of traffic that a host can take.
	Overprovisioning uint32
	// ByWeight measures a level's health by its hosts' weights, not their number.
	ByWeight bool
}

// DefaultOptions returns Envoy's defaults.
func DefaultOptions() Options {
	return Options{Choices: 2, Bias: func() float64 { return 1 }, PanicThreshold: 50, Failover: CompileFailover(nil)}
}

// Balancer picks among a fixed set of members, without locks. When the members or their
// health change, make a new one.
type Balancer[H Host] struct {
	opts  Options
	tiers []*tier[H]
}

// New returns a balancer over members.
func New[H Host](opts Options, members []Member[H]) *Balancer[H] {
	return &Balancer[H]{opts: opts, tiers: splitTraffic(opts, members)}
}

// Pick returns a host, if there is one to use, and whether its level is in a panic.
func (b *Balancer[H]) Pick() (host H, panicking, ok bool) {
	if len(b.tiers) == 0 {
		return host, false, false
	}
	t := b.pickTier()
	if t.panicking && b.opts.FailOnPanic {
		return host, true, false
	}
	if t.zones != nil {
		if t = t.zones.narrow(t, &b.opts); t == nil {
			return host, false, false
		}
	}
	return t.pick(&b.opts), t.panicking, true
}

func (b *Balancer[H]) pickTier() *tier[H] {
	if len(b.tiers) > 1 {
		point := rand.N(allTraffic)
		for _, t := range b.tiers {
			if point -= t.share; point < 0 {
				return t
			}
		}
	}
	return b.tiers[0]
}
