package traffic

import (
	"context"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/sendling/sendling/internal/mesh/directory"
)

// dialSandwich reaches a workload that is itself a proxy, and tells it whose connection this is.
func (p *passage) dialSandwich(ctx context.Context, to directory.Target, identity string) (conn net.Conn, err error) {
	// A peer that chose the port could reach anything on loopback, our admin port included.
	if p.mesh.localhostAppTunnel && to.FixedPort {
		loopback := netip.IPv6Loopback()
		if to.Address.Addr().Is4() {
			loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		}
		p.record.NextHop = netip.AddrPortFrom(loopback, to.Address.Port()).String()
		conn, err = p.mesh.dialer.dial(ctx, p.record.NextHop)
	} else {
		conn, err = p.dialWorkload(ctx, to.Address)
	}
	if err != nil {
		return nil, err
	}
	if _, err := conn.Write(proxyHeader(p.client, to.ProxyDestination, identity)); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

// proxyHeader is version 2 of the PROXY protocol. Addresses of two families both go as IPv6.
func proxyHeader(source, destination netip.AddrPort, identity string) []byte {
	const (
		signatureAndCommand = "\r\n\r\n\x00\r\nQUIT\n\x21"
		tcpOver4, tcpOver6  = 0x11, 0x21
		identityTLV         = 0xd0
	)
	from, to := source.Addr().As16(), destination.Addr().As16()
	family, body := byte(tcpOver6), slices.Concat(from[:], to[:])
	if source.Addr().Is4() && destination.Addr().Is4() {
		family, body = tcpOver4, slices.Concat(from[12:], to[12:])
	}
	body = binary.BigEndian.AppendUint16(body, source.Port())
	body = binary.BigEndian.AppendUint16(body, destination.Port())
	body = appendCounted(append(body, identityTLV), []byte(identity))
	return appendCounted(append([]byte(signatureAndCommand), family), body)
}

func appendCounted(to, data []byte) []byte {
	return append(binary.BigEndian.AppendUint16(to, uint16(len(data))), data...)
}
