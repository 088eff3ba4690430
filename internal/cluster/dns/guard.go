package dns

import (
	"fmt"
	"net/netip"
	"slices"

	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"

	"github.com/sendling/sendling/internal/compile"
)

// guard is a compiled resolved_address_filter. The zero value refuses nothing.
type guard struct {
	ranges []netip.Prefix
	// allowList refuses what is outside the ranges instead.
	allowList bool
}

func compileGuard(s compile.Scope, cfg *matcherv3.AddressMatcher) guard {
	g := guard{allowList: cfg.GetInvertMatch()}
	for i, cidr := range cfg.GetRanges() {
		prefix, err := netip.ParsePrefix(fmt.Sprint(cidr.GetAddressPrefix(), "/", cidr.GetPrefixLen().GetValue()))
		if err != nil {
			s.Field("ranges").Index(i).Fail("this is not an address range", "write an IP address in address_prefix and a prefix_len that fits it")
		}
		if prefix = prefix.Masked(); prefix.Addr().Is4In6() {
			// Addresses are judged unmapped, so none would be in it.
			prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-96)
		}
		g.ranges = append(g.ranges, prefix)
	}
	return g
}

// refuses judges an address by itself, and by every other that a connection to it may reach.
func (g *guard) refuses(address netip.Addr) bool {
	// No range holds an address that has a zone.
	address = address.WithZone("").Unmap()
	if g.matches(address) {
		return true
	}
	switch address {
	case netip.IPv4Unspecified():
		return g.matches(ipv4Loopback())
	case netip.IPv6Unspecified():
		// Go falls back from this one to IPv4's.
		return g.matches(netip.IPv6Loopback()) || g.refuses(netip.IPv4Unspecified())
	}
	inner, ok := embeddedIPv4(address)
	return ok && g.refuses(inner)
}

func (g *guard) matches(address netip.Addr) bool {
	return slices.ContainsFunc(g.ranges, func(p netip.Prefix) bool { return p.Contains(address) }) != g.allowList
}

// embeddedIPv4 returns the address to which a translator or a tunnel would pass the packets.
func embeddedIPv4(address netip.Addr) (inner netip.Addr, ok bool) {
	if address.Is4() || address.IsLoopback() {
		return inner, false
	}
	b := address.As16()
	switch {
	case [2]byte(b[:]) == [2]byte{0x20, 0x02}: // 6to4
		return netip.AddrFrom4([4]byte(b[2:])), true
	case [12]byte(b[:]) == [12]byte{1: 0x64, 2: 0xff, 3: 0x9b}, // NAT64
		[6]byte(b[:]) == [6]byte{1: 0x64, 2: 0xff, 3: 0x9b, 5: 1}, // NAT64 for local use, taken as a /96
		[12]byte(b[:]) == [12]byte{8: 0xff, 9: 0xff},              // IPv4-translated
		[12]byte(b[:]) == [12]byte{}:                              // IPv4-compatible
		return netip.AddrFrom4([4]byte(b[12:])), true
	}
	return inner, false
}

func ipv4Loopback() netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 0, 1}) }
