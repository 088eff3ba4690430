// Package balancer picks an endpoint for each request: first a subset by its labels, then a
// priority level, by Envoy's rules of failover and panic, then a locality by its weight or by
// the proxy's own zone, and then a host.
package balancer

import (
	"math/rand/v2"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/cluster/orca"
	"github.com/sendling/sendling/internal/hashpolicy"
)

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

	Address, Hostname string
	// Labels are its metadata in [Namespace].
	Labels *structpb.Struct
	// HealthySince is where slow start counts from.
	HealthySince time.Time
	// Failover, if not nil, takes the place of the options' for its priority level.
	Failover *Failover
}

// Policy is how a host is picked from those of one priority level.
type Policy uint8

// The policies. All but Random heed weights.
const (
	RoundRobin Policy = iota
	LeastRequest
	Random
	RingHash
	Maglev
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

	// Override is nil unless requests may name their hosts, and Reports unless hosts report their
	// load. Both are for the caller to act on.
	Override *Override
	Reports  *orca.Policy
	// HashPolicies, if not nil, give an HTTP request its hash in place of the route's.
	HashPolicies hashpolicy.Policies

	// Each of these is nil unless it is configured.
	hashing   *hashSettings
	slowStart *slowStart
	subsets   *subsetSettings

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

// UsesCriteria reports whether there are subsets for [Request.Criteria] to choose among.
func (o *Options) UsesCriteria() bool { return o.subsets != nil }

// Hashes reports whether the policy heeds [Request.Hash].
func (o *Options) Hashes() bool { return o.hashing != nil }

// Request is what bears on one pick. The zero value asks for nothing.
type Request struct {
	// Hash counts only if Hashed is set.
	Hash   uint64
	Hashed bool
	// Criteria name a subset. Of those that have the same key, the last counts.
	Criteria [3]*structpb.Struct
	// Avoid lists priorities to leave out, as long as another has a usable host.
	Avoid []uint32
	// Reselection counts the picks that were rejected, so that a hash does not lead to the same host.
	Reselection int
}

// Balancer picks among a fixed set of members, without locks but for retries. When the members
// or their health change, make a new one.
type Balancer[H Host] struct {
	opts    Options
	members []Member[H]
	// It has either tiers or subsets.
	tiers   []*tier[H]
	subsets *subsets[H]

	indexing  sync.Once
	byAddress map[string]H

	detouring sync.Mutex
	detours   map[string]*Balancer[H]
}

// New returns a balancer over members, which must not change afterwards.
func New[H Host](opts Options, members []Member[H]) *Balancer[H] {
	b := &Balancer[H]{opts: opts, members: members}
	if opts.subsets != nil {
		b.subsets = newSubsets(opts, members)
	} else {
		b.tiers = splitTraffic(opts, members)
	}
	return b
}

// Members returns what the balancer was made with, for reading.
func (b *Balancer[H]) Members() []Member[H] { return b.members }

// Failover returns what the balancer was made with.
func (b *Balancer[H]) Failover() Failover { return b.opts.Failover }

// Find returns the first host with this address, whatever its health.
func (b *Balancer[H]) Find(address string) (host H, ok bool) {
	b.indexing.Do(func() {
		b.byAddress = make(map[string]H, len(b.members))
		for i := len(b.members) - 1; i >= 0; i-- {
			b.byAddress[b.members[i].Address] = b.members[i].Host
		}
	})
	host, ok = b.byAddress[address]
	return host, ok
}

// PickFor returns a host, if there is one to use, and whether its level is in a panic.
func (b *Balancer[H]) PickFor(r *Request) (host H, panicking, ok bool) {
	if b.subsets != nil {
		return b.subsets.pick(r)
	}
	if len(r.Avoid) > 0 {
		b = b.without(r.Avoid)
	}
	if len(b.tiers) == 0 {
		return host, false, false
	}
	hash, hashes := r.Hash, b.opts.hashing != nil
	if (!hashes || !r.Hashed) && (hashes || len(b.tiers) > 1) {
		hash = rand.Uint64()
	}
	t := b.tierAt(int(hash % allTraffic))
	switch {
	case t.panicking && b.opts.FailOnPanic:
		return host, true, false
	case hashes:
		return t.byHash(&b.opts, hash, r.Reselection), t.panicking, true
	case t.zones != nil:
		if t = t.zones.narrow(t, &b.opts); t == nil {
			return host, false, false
		}
	}
	return t.pick(&b.opts), t.panicking, true
}

func (b *Balancer[H]) tierAt(percent int) *tier[H] {
	for _, t := range b.tiers {
		if percent -= t.share; percent < 0 {
			return t
		}
	}
	return b.tiers[0]
}
