package balancer

import (
	"encoding/binary"
	"slices"
)

// maxDetours bounds how many combinations of priorities one balancer remembers.
const maxDetours = 32

// Spent returns the priorities that a retry is to leave out, given those of the attempts so far.
// They are noted at every so many attempts, and forgotten when no other has a usable host.
func (b *Balancer[H]) Spent(tried []uint32, every int) (spent []uint32) {
	first := 0
	for end := every; end <= len(tried); end += every {
		if spent = tried[first:end]; !b.usableBeyond(spent) {
			spent, first = nil, end
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(spent)))
}

func (b *Balancer[H]) usableBeyond(priorities []uint32) bool {
	return slices.ContainsFunc(b.members, func(m Member[H]) bool {
		return m.Health <= Degraded && !slices.Contains(priorities, m.Priority)
	})
}

// without returns a balancer over the usable hosts of the other priorities, or b if there are none.
func (b *Balancer[H]) without(priorities []uint32) *Balancer[H] {
	var key []byte
	for _, priority := range priorities {
		key = binary.AppendUvarint(key, uint64(priority))
	}
	b.detouring.Lock()
	defer b.detouring.Unlock()
	if detour := b.detours[string(key)]; detour != nil {
		return detour
	}
	if !b.usableBeyond(priorities) {
		return b
	}
	opts := b.opts
	opts.PanicThreshold = 0
	detour := New(opts, slices.DeleteFunc(slices.Clone(b.members), func(m Member[H]) bool { return slices.Contains(priorities, m.Priority) }))
	if b.detours == nil || len(b.detours) >= maxDetours {
		b.detours = make(map[string]*Balancer[H])
	}
	b.detours[string(key)] = detour
	return detour
}
