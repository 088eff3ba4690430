package balancer

import (
	"cmp"
	"math"
	"math/rand/v2"
	"sync"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

// hashSettings configure RingHash and Maglev.
type hashSettings struct {
	minRing, maxRing uint64
	murmur           bool
	tableSize        uint64

	byHostname bool
	// balanceFactor is the percentage of its fair load beyond which a host is passed over. Zero is never.
	balanceFactor uint32

	// size is nil for Maglev. The others are the entries of one host.
	size, fewest, most *stats.Gauge
}

// claim is a host's part in a hash table. The weights of one table add up to 1.
type claim struct {
	key    string
	weight float64
	// member is an index into the tier's.
	member int
}

// hashTable maps a hash to an index into its claims. Each reselection gives another.
type hashTable interface {
	at(hash uint64, reselection int) int
}

// hashed is a tier's table. The first request builds it, so an idle cluster or subset has none.
type hashed struct {
	once   sync.Once
	claims []claim
	table  hashTable
}

func (t *tier[H]) byHash(opts *Options, hash uint64, reselection int) H {
	h := &t.hashed
	h.once.Do(func() {
		h.claims = t.claims(opts)
		if opts.Policy == Maglev {
			h.table = newMaglev(h.claims, opts.hashing)
		} else {
			h.table = newHashRing(h.claims, opts.hashing)
		}
	})
	chosen := h.claims[h.table.at(hash, reselection)]
	// A fair load is never less than one request.
	if factor := opts.hashing.balanceFactor; factor > 0 && t.members[chosen.member].Host.Load() > 1 {
		chosen = t.withinBounds(chosen, hash, factor)
	}
	return t.members[chosen.member].Host
}

// claims gives each locality its weight, if localities count and any has one, and divides that among its hosts.
func (t *tier[H]) claims(opts *Options) (claims []claim) {
	hostWeights := make(map[Locality]float64)
	var allHosts, allLocalities float64
	for _, m := range t.members {
		if hostWeights[m.Locality] == 0 {
			allLocalities += float64(m.LocalityWeight)
		}
		hostWeights[m.Locality] += float64(m.Weight)
		allHosts += float64(m.Weight)
	}
	for i, m := range t.members {
		weight := float64(m.Weight) / allHosts
		if opts.ByLocality && allLocalities > 0 {
			weight = float64(m.Weight) * (float64(m.LocalityWeight) / allLocalities) / hostWeights[m.Locality]
		}
		key := m.Address
		if opts.hashing.byHostname {
			key = cmp.Or(m.Hostname, key)
		}
		if weight > 0 {
			claims = append(claims, claim{key: cmp.Or(m.Labels.GetFields()["hash_key"].GetStringValue(), key), weight: weight, member: i})
		}
	}
	return claims
}

// withinBounds returns first unless it has more than its share of the load. The search for
// another starts where the hash says, so a key keeps to one substitute and keys spread over all.
func (t *tier[H]) withinBounds(first claim, hash uint64, factor uint32) claim {
	claims, total := t.hashed.claims, int64(1)
	for _, c := range claims {
		total += t.members[c.member].Host.Load()
	}
	slots := math.Ceil(float64(total) * float64(factor) / 100)
	overload := func(c claim) float64 {
		return float64(t.members[c.member].Host.Load()) / max(math.Ceil(slots*c.weight), 1)
	}
	var scrambled rand.PCG
	scrambled.Seed(hash, 0)
	start := int(scrambled.Uint64() % uint64(len(claims)))

	best, least := first, overload(first)
	for i := 0; i < len(claims) && least > 1; i++ {
		other := claims[(start+i)%len(claims)]
		if load := overload(other); load < least {
			best, least = other, load
		}
	}
	return best
}
