package balancer

import (
	"math/big"

	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/common/v3"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/hashpolicy"
)

// Envoy's defaults.
const (
	defaultMinRing   = 1024
	defaultMaxRing   = 8 << 20
	defaultTableSize = 65537
)

// consistencyConfig is what three messages say of the keys and the loads of hosts.
type consistencyConfig interface {
	GetUseHostnameForHashing() bool
	GetHashBalanceFactor() *wrapperspb.UInt32Value
}

type ringSizes interface {
	GetMinimumRingSize() *wrapperspb.UInt64Value
	GetMaximumRingSize() *wrapperspb.UInt64Value
}

func sizeOr(size *wrapperspb.UInt64Value, fallback uint64) uint64 {
	if size == nil {
		return fallback
	}
	return size.GetValue()
}

func (c *compiler) setHashing(policy Policy, cfg consistencyConfig) *hashSettings {
	c.Policy = policy
	c.hashing = &hashSettings{byHostname: cfg.GetUseHostnameForHashing(), balanceFactor: cfg.GetHashBalanceFactor().GetValue()}
	return c.hashing
}

func (c *compiler) setRingHash(s compile.Scope, sizes ringSizes, murmur bool, cfg consistencyConfig) {
	h, scope := c.setHashing(RingHash, cfg), c.stats.Sub("ring_hash_lb")
	h.minRing, h.maxRing = max(sizeOr(sizes.GetMinimumRingSize(), defaultMinRing), 1), sizeOr(sizes.GetMaximumRingSize(), defaultMaxRing)
	if h.minRing > h.maxRing {
		s.Field("maximum_ring_size").Failf("raise it, or lower minimum_ring_size", "%d is less than minimum_ring_size, which is %d", h.maxRing, h.minRing)
	}
	h.murmur = murmur
	h.size, h.fewest, h.most = scope.Gauge("size"), scope.Gauge("min_hashes_per_host"), scope.Gauge("max_hashes_per_host")
}

func (c *compiler) setMaglev(s compile.Scope, size *wrapperspb.UInt64Value, cfg consistencyConfig) {
	h, scope := c.setHashing(Maglev, cfg), c.stats.Sub("maglev_lb")
	if h.tableSize = sizeOr(size, defaultTableSize); !new(big.Int).SetUint64(h.tableSize).ProbablyPrime(0) {
		s.Field("table_size").Failf("write one such as 65537", "%d is not a prime number", h.tableSize)
	}
	h.fewest, h.most = scope.Gauge("min_entries_per_host"), scope.Gauge("max_entries_per_host")
}

// setHashPolicy is given the position of the message that holds cfg.
func (c *compiler) setHashPolicy(s compile.Scope, cfg *commonv3.ConsistentHashingLbConfig) {
	c.HashPolicies = hashpolicy.Compile(s.Field("consistent_hashing_lb_config").Field("hash_policy"), cfg.GetHashPolicy())
}
