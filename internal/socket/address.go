package socket

import (
	"net"
	"net/netip"
)

// AddrPort returns a TCP or UDP address in the form that ranges match: without a zone, and as
// IPv4 if it is that. For a Unix socket it returns the invalid address.
func AddrPort(addr net.Addr) netip.AddrPort {
	var full netip.AddrPort
	switch addr := addr.(type) {
	case *net.TCPAddr:
		full = addr.AddrPort()
	case *net.UDPAddr:
		full = addr.AddrPort()
	}
	return netip.AddrPortFrom(full.Addr().Unmap().WithZone(""), full.Port())
}

// InternalAddr is the name of an internal listener, as an address.
type InternalAddr string

// Network implements net.Addr.
func (InternalAddr) Network() string { return "envoy_internal" }

// String has Envoy's form, whose last part is an endpoint's ID and here always empty.
func (a InternalAddr) String() string { return "envoy://" + string(a) + "/" }
