package balancer

import (
	"cmp"
	"slices"

	"github.com/cespare/xxhash/v2"
)

// maglev has the slots that Envoy's table has, so that both send a key to the same host.
type maglev []int32

// bidder is one host's walk through the slots, in an order of its own.
type bidder struct {
	claim      int
	slot, step uint64
	// due is how far the rounds, scaled by its weight, must have come before it takes another slot.
	due   float64
	slots int64
}

func newMaglev(claims []claim, settings *hashSettings) maglev {
	const free = -1
	size, heaviest := settings.tableSize, 0.0
	bidders := make([]bidder, len(claims))
	for i, c := range claims {
		second := xxhash.NewWithSeed(1)
		_, _ = second.WriteString(c.key) // It never fails.
		bidders[i] = bidder{claim: i, slot: xxhash.Sum64String(c.key) % size, step: second.Sum64()%(size-1) + 1}
		heaviest = max(heaviest, c.weight)
	}
	// The table must not depend on the order in which endpoints are listed.
	slices.SortStableFunc(bidders, func(a, b bidder) int { return cmp.Compare(claims[a.claim].key, claims[b.claim].key) })

	table := slices.Repeat(maglev{free}, int(size))
	for round, left := 1.0, size; left > 0; round++ {
		for i := 0; i < len(bidders) && left > 0; i++ {
			b := &bidders[i]
			if round*claims[b.claim].weight < b.due {
				continue
			}
			// The size is prime, so every walk reaches every slot.
			for table[b.slot] != free {
				b.slot = (b.slot + b.step) % size
			}
			table[b.slot] = int32(b.claim)
			b.due += heaviest
			b.slots++
			left--
		}
	}
	bySlots := func(a, b bidder) int { return cmp.Compare(a.slots, b.slots) }
	settings.fewest.Set(slices.MinFunc(bidders, bySlots).slots)
	settings.most.Set(slices.MaxFunc(bidders, bySlots).slots)
	return table
}

func (m maglev) at(hash uint64, reselection int) int {
	return int(m[(hash^-uint64(reselection))%uint64(len(m))])
}
