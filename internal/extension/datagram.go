package extension

import (
	"net/netip"

	"google.golang.org/protobuf/types/known/anypb"
)

// DatagramFilter is the listener filter of a UDP listener, and does all of that listener's work.
type DatagramFilter interface {
	// Receive is called by one goroutine for each socket, which it should not hold up. It may
	// still be called just after the filter's release. The payload is lent until it returns.
	Receive(flow Flow, payload []byte)
}

// Flow is where a datagram came from and where it arrived. It can be a map's key.
type Flow struct {
	Socket      DatagramSocket
	Local, Peer netip.AddrPort
}

// DatagramSocket is a UDP listener's socket.
type DatagramSocket interface {
	// Reply sends to flow's peer, from the address that the peer wrote to. It is safe for concurrent use.
	Reply(flow Flow, payload []byte) error
}

// CompileDatagramFilter compiles the typed_config of a UDP listener's filter, at ctx.
func (r *Registry) CompileDatagramFilter(ctx Context, packed *anypb.Any) DatagramFilter {
	return compileAt(ctx, &r.datagramFilters, packed, false)
}
