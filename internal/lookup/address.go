package lookup

import (
	"net/netip"
	"strings"
)

// Address returns the IP address that a header's value is, or the zero address.
func Address(value string) netip.Addr {
	ip, err := netip.ParseAddr(strings.TrimSpace(value))
	if err != nil || ip.Zone() != "" {
		return netip.Addr{}
	}
	return ip.Unmap()
}

// ForwardedFor returns the entry of an x-forwarded-for list that has skip others to its
// right, or the zero address.
func ForwardedFor(list string, skip int) netip.Addr {
	for range skip {
		comma := strings.LastIndexByte(list, ',')
		if comma < 0 {
			return netip.Addr{}
		}
		list = list[:comma]
	}
	return Address(list[strings.LastIndexByte(list, ',')+1:])
}
