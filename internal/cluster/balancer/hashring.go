package balancer

import (
	"cmp"
	"encoding/binary"
	"math"
	"slices"
	"strconv"

	"github.com/cespare/xxhash/v2"
)

// hashRing has the points that Envoy's has, so that both send a key to the same host.
type hashRing []ringPoint

type ringPoint struct {
	hash  uint64
	claim int
}

func newHashRing(claims []claim, settings *hashSettings) hashRing {
	lightest := slices.MinFunc(claims, func(a, b claim) int { return cmp.Compare(a.weight, b.weight) }).weight
	// The lightest host gets a whole number of points, if the ring may be that large.
	scale := min(math.Ceil(lightest*float64(settings.minRing))/lightest, float64(settings.maxRing))
	sum := xxhash.Sum64
	if settings.murmur {
		sum = murmurHash2
	}

	r := make(hashRing, 0, int(scale)+1)
	fewest, most := int64(math.MaxInt64), int64(0)
	var due float64
	for i, c := range claims {
		prefix := append(make([]byte, 0, len(c.key)+8), c.key+"_"...)
		var points int64
		for due += scale * c.weight; float64(len(r)) < due; points++ {
			r = append(r, ringPoint{sum(strconv.AppendInt(prefix, points, 10)), i})
		}
		fewest, most = min(fewest, points), max(most, points)
	}
	slices.SortFunc(r, func(a, b ringPoint) int { return cmp.Compare(a.hash, b.hash) })
	settings.size.Set(int64(math.Ceil(scale)))
	settings.fewest.Set(fewest)
	settings.most.Set(most)
	return r
}

func (r hashRing) at(hash uint64, reselection int) int {
	i, _ := slices.BinarySearchFunc(r, hash, func(p ringPoint, hash uint64) int { return cmp.Compare(p.hash, hash) })
	return r[(i+reselection)%len(r)].claim
}

// murmurHash2 is the 64-bit variant, with the seed of GNU's std::hash.
func murmurHash2(data []byte) uint64 {
	const seed, multiplier, shift = 0xc70f6907, 0xc6a4a7935bd1e995, 47
	mix := func(v uint64) uint64 { return v ^ v>>shift }
	h := seed ^ uint64(len(data))*multiplier
	for ; len(data) >= 8; data = data[8:] {
		h = (h ^ mix(binary.LittleEndian.Uint64(data)*multiplier)*multiplier) * multiplier
	}
	if len(data) > 0 {
		var tail [8]byte
		copy(tail[:], data)
		h = (h ^ binary.LittleEndian.Uint64(tail[:])) * multiplier
	}
	return mix(mix(h) * multiplier)
}
