package balancer

import (
	"math"
	"math/bits"
	"slices"
)

// ring is weighted round robin without a lock. Each choice owns as many slots as its
// weight, the last of them just before ends[i].
type ring struct {
	ends   []uint64
	stride uint64
}

// newRing takes weights of at least 1. A stride that shares no factor with the ring's
// size visits every slot once a round, and one near the golden section spreads each
// choice's turns evenly over that round.
func newRing(weights []uint64) *ring {
	var unit, slots uint64
	for _, weight := range weights {
		unit = gcd(unit, weight)
	}
	r := new(ring)
	for _, weight := range weights {
		slots += weight / unit
		r.ends = append(r.ends, slots)
	}
	r.stride = uint64(float64(slots) / math.Phi)
	for gcd(r.stride, slots) != 1 {
		r.stride++
	}
	return r
}

func gcd(a, b uint64) uint64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// at returns the index of the choice whose turn it is.
func (r *ring) at(turn uint64) int {
	high, low := bits.Mul64(turn, r.stride)
	slot := bits.Rem64(high, low, r.ends[len(r.ends)-1])
	i, _ := slices.BinarySearch(r.ends, slot+1)
	return i
}
