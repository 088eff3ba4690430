package dns

import (
	"net/netip"

	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"

	"github.com/sendling/sendling/internal/compile"
)

// Refuses reports whether a cache with this resolved_address_filter would keep an address from being dialled.
func Refuses(s compile.Scope, filter *matcherv3.AddressMatcher, address netip.Addr) bool {
	g := compileGuard(s, filter)
	return g.refuses(address)
}
