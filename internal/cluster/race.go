package cluster

import (
	"context"
	"net"
	"slices"
	"time"

	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/socket"
)

// headStart is how long one address has before the next is tried too, as in RFC 8305.
const headStart = 250 * time.Millisecond

// compileAlternatives returns an endpoint's additional_addresses in the order that makes the families take turns after t's own.
func compileAlternatives(s compile.Scope, list []*endpointv3.Endpoint_AdditionalAddress, t *target, usesDNS bool) (ordered []net.Addr) {
	if len(list) == 0 {
		return nil
	}
	if usesDNS || len(t.addresses) != 1 || t.addresses[0].Network() != "tcp" {
		s.Fail("only a STATIC or EDS cluster's endpoint at an IP address can have more addresses", "remove them")
		return nil
	}
	isIPv4 := func(address net.Addr) bool { return socket.AddrPort(address).Addr().Is4() }
	var same, other []net.Addr
	for i, cfg := range list {
		switch address, ok := compile.Address(s.Index(i).Field("address"), cfg.GetAddress()); {
		case !ok:
		case address.Network() != "tcp":
			s.Index(i).Field("address").Fail("this is not an IP address", "write a socket_address")
		case isIPv4(address) == isIPv4(t.addresses[0]):
			same = append(same, address)
		default:
			other = append(other, address)
		}
	}
	for i := range len(list) {
		for _, family := range [...][]net.Addr{other, same} {
			if i < len(family) {
				ordered = append(ordered, family[i])
			}
		}
	}
	return ordered
}

func sameAddresses(a, b []net.Addr) bool {
	return slices.EqualFunc(a, b, func(a, b net.Addr) bool { return a.String() == b.String() })
}

// dialFirst returns the first connection that opens, or else the first failure.
func (c *connector) dialFirst(ctx context.Context, to course) (winner net.Conn, failure error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type result struct {
		conn net.Conn
		err  error
	}
	results := make(chan result)
	untried, running := to.addresses, 0
	for {
		var next <-chan time.Time
		if len(untried) > 0 && winner == nil && (ctx.Err() == nil || running == 0 && failure == nil) {
			address := untried[0]
			go func() {
				conn, err := c.open(ctx, address, to)
				results <- result{conn, err}
			}()
			untried, running, next = untried[1:], running+1, time.After(headStart)
		}
		if running == 0 {
			return winner, failure
		}
		select {
		case <-next:
		case r := <-results:
			switch running--; {
			case r.err == nil && winner == nil:
				winner, failure = r.conn, nil
				cancel()
			case r.err == nil:
				_ = r.conn.Close()
			case winner == nil && failure == nil:
				failure = r.err
			}
		}
	}
}
