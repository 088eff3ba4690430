package socket

import (
	"net"
	"net/netip"
)

// AddrPort returns a TCP address in the form that ranges match: without a zone, and as
// IPv4 if it is that. For a Unix socket it returns the invalid address.
func AddrPort(addr net.Addr) netip.AddrPort {
	if tcp, ok := addr.(*net.TCPAddr); ok {
		return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap().WithZone(""), tcp.AddrPort().Port())
	}
	return netip.AddrPort{}
}
