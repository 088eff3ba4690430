package shortfile

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
)

const (
	// privateRanges are lifted by allow_private. So are loopbackRanges, but not under a wildcard,
	// where a client chooses the name and could so reach the proxy's own ports.
	privateRanges  = "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.168.0.0/16 198.18.0.0/15 fc00::/7 fec0::/10"
	loopbackRanges = "127.0.0.0/8 ::1/128"
	// guardedRanges are lifted only by name: this host's unspecified address, link-local ranges,
	// multicast, and the clouds' metadata servers that stand outside those.
	guardedRanges = "0.0.0.0/8 169.254.0.0/16 192.0.0.0/24 224.0.0.0/3 ::/128 fe80::/10 ff00::/8 " +
		"100.100.100.200/32 168.63.129.16/32 fd00:ec2::/32 fd20:ce::254/128 fd00:c1::a9fe:a9fe/128"
)

// refusedRanges returns the addresses that an entry's host may not resolve to.
func (u *upstream) refusedRanges() (refused []netip.Prefix) {
	if _, isLiteral := u.pattern.address(); isLiteral {
		if u.GetAllowPrivate() || len(u.GetAllowAddresses()) > 0 {
			u.at.Warn("allow_private and allow_addresses are about names, and an address allows itself")
		}
		return nil
	}
	ranges := guardedRanges
	if !u.GetAllowPrivate() {
		ranges += " " + privateRanges
	}
	if !u.GetAllowPrivate() || u.pattern.hasWildHost() {
		ranges += " " + loopbackRanges
	}
	for text := range strings.FieldsSeq(ranges) {
		refused = append(refused, netip.MustParsePrefix(text))
	}
	for i, text := range u.GetAllowAddresses() {
		if allowed, ok := parseRange(u.at.Field("allow_addresses").Index(i), text); ok {
			var rest []netip.Prefix
			for _, prefix := range refused {
				rest = append(rest, subtract(prefix, allowed)...)
			}
			refused = rest
		}
	}
	return refused
}

// warnOfWaysTo names the entries that lead to the port at s, which does not ask who is calling.
func warnOfWaysTo(s compile.Scope, address *corev3.Address, upstreams []*upstream) {
	ip, _ := netip.ParseAddr(address.GetSocketAddress().GetAddress())
	port := strconv.Itoa(int(address.GetSocketAddress().GetPortValue()))
	for _, u := range upstreams {
		host := u.pattern.host
		isOurs := host == ip.String() || host == wildcard || ip.IsLoopback() && strings.HasSuffix("."+host, ".localhost")
		if isOurs && (u.pattern.port == port || u.pattern.port == wildcard) && !slices.ContainsFunc(u.refused, func(p netip.Prefix) bool { return p.Contains(ip) }) {
			u.at.Field("host").Warn("this also leads to the port of " + string(s.Path()) + "; list only the ports that clients need")
		}
	}
}

func parseRange(s compile.Scope, text string) (netip.Prefix, bool) {
	if address, err := netip.ParseAddr(text); err == nil {
		return netip.PrefixFrom(address.Unmap(), address.Unmap().BitLen()), true
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		s.Fail("this is not an address or a range", "write it like 10.1.2.3 or 10.1.0.0/16")
	}
	return prefix.Masked(), err == nil
}

// subtract returns the ranges that cover from without hole.
func subtract(from, hole netip.Prefix) []netip.Prefix {
	switch {
	case !from.Overlaps(hole):
		return []netip.Prefix{from}
	case hole.Bits() <= from.Bits():
		return nil
	}
	upper := from.Addr().AsSlice()
	upper[from.Bits()/8] |= 0x80 >> (from.Bits() % 8)
	upperStart, _ := netip.AddrFromSlice(upper)
	return slices.Concat(
		subtract(netip.PrefixFrom(from.Addr(), from.Bits()+1), hole),
		subtract(netip.PrefixFrom(upperStart, from.Bits()+1), hole))
}
