package dns

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// demandPrefix starts the filter state key of a [Demand].
const demandPrefix = "sendling.resolved_address_filter."

// Demand is a filter's resolved_address_filter, which goes with the traffic to its cluster.
// The filter cannot enforce it: the cluster resolves the name again, may be told another
// host, and keeps connections for other listeners too. The zero value demands nothing.
type Demand struct{ key string }

// NewDemand leaves it to [Caches.Acquire] to report what is wrong with filter.
func NewDemand(filter *matcherv3.AddressMatcher) Demand {
	return compileGuard(compile.NewResource(compile.Env{}, "").Scope(), filter).demand()
}

// demand is the same for guards with the same ranges, in whatever order.
func (g guard) demand() Demand {
	if !g.allowList && len(g.ranges) == 0 {
		return Demand{}
	}
	ranges := slices.Compact(slices.SortedFunc(slices.Values(g.ranges), netip.Prefix.Compare))
	digest := sha256.Sum256(fmt.Append(nil, g.allowList, ranges))
	return Demand{demandPrefix + hex.EncodeToString(digest[:16])}
}

// AddTo returns state with the demand in it.
func (d Demand) AddTo(state message.State) message.State {
	if d.key == "" {
		return state
	}
	return state.With(message.StateEntry{Key: d.key, ReadOnly: true})
}

// Meets reports whether the cache's address filter is the one that each demand in state is for.
func (c *Cache) Meets(state message.State) bool {
	return !slices.ContainsFunc(state, func(entry message.StateEntry) bool {
		return strings.HasPrefix(entry.Key, demandPrefix) && entry.Key != c.met.key
	})
}
