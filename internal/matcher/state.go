package matcher

import (
	"net/netip"
	"slices"

	xdscorev3 "github.com/cncf/xds/go/xds/core/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// State reports whether filter state matches. A missing key never does.
type State func(state message.State) bool

// CompileState compiles a FilterStateMatcher.
func CompileState(s compile.Scope, cfg *matcherv3.FilterStateMatcher) State {
	key, matches := cfg.GetKey(), CompileString(s.Field("string_match"), cfg.GetStringMatch())
	if addresses := cfg.GetAddressMatch(); addresses != nil {
		matches = compileAddress(s.Field("address_match"), addresses)
	}
	return func(state message.State) bool {
		value, found := state.Lookup(key)
		return found && matches(value)
	}
}

// compileAddress matches an IP address, with or without a port.
func compileAddress(s compile.Scope, cfg *matcherv3.AddressMatcher) String {
	prefixes := CompileRanges(s.Field("ranges"), cfg.GetRanges())
	return func(value string) bool {
		withPort, err := netip.ParseAddrPort(value)
		addr := withPort.Addr()
		if err != nil {
			addr, _ = netip.ParseAddr(value)
		}
		listed := slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr.Unmap().WithZone("")) })
		return addr.IsValid() && listed != cfg.GetInvertMatch()
	}
}

// CompileRanges is [compile.Prefixes] for the xds form of a range.
func CompileRanges(s compile.Scope, list []*xdscorev3.CidrRange) []netip.Prefix {
	var ranges []*corev3.CidrRange
	for _, r := range list {
		ranges = append(ranges, &corev3.CidrRange{AddressPrefix: r.GetAddressPrefix(), PrefixLen: r.GetPrefixLen()})
	}
	return compile.Prefixes(s, ranges)
}
