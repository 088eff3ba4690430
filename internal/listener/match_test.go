package listener

import (
	"net"
	"net/netip"
	"slices"
	"testing"

	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
)

// addressed is a connection that has nothing but its addresses.
type addressed struct {
	net.Conn
	local, remote string
}

func (c addressed) LocalAddr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(c.local))
}
func (c addressed) RemoteAddr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(c.remote))
}

func parseMatch(t *testing.T, text string) match {
	return compileMatch(compiletest.NewResource(t).Scope(), compiletest.Parse(t, &listenerv3.FilterChainMatch{}, text))
}

func TestTheMostSpecificChainWins(t *testing.T) {
	const narrow, wide = `{ address_prefix: "192.0.2.0" prefix_len { value: 28 } }`, `{ address_prefix: "192.0.2.0" prefix_len { value: 24 } }`
	var chains []*chain
	for _, text := range []string{
		"",
		"source_prefix_ranges " + wide,
		"source_prefix_ranges " + narrow,
		"source_type: SAME_IP_OR_LOOPBACK",
		"destination_port { value: 443 } source_ports: [7, 8]",
		"prefix_ranges " + wide,
	} {
		chains = append(chains, &chain{match: parseMatch(t, text)})
	}
	for _, tt := range []struct {
		local, remote string
		want          int
	}{
		{"198.51.100.1:80", "203.0.113.1:1", 0},
		{"198.51.100.1:80", "192.0.2.200:1", 1},
		{"198.51.100.1:80", "[::ffff:192.0.2.1]:1", 2},
		{"198.51.100.1:80", "198.51.100.1:1", 3},
		{"192.0.2.1:443", "127.0.0.1:8", 4},
		{"192.0.2.1:80", "127.0.0.1:8", 5},
		// The port has ruled out every other chain by the time that the source port counts.
		{"192.0.2.1:443", "127.0.0.1:9", -1},
	} {
		if got := slices.Index(chains, bestMatch(chains, &message.Arrival{Conn: &message.Conn{Conn: addressed{local: tt.local, remote: tt.remote}}})); got != tt.want {
			t.Errorf("%s from %s got chain %d, want %d", tt.local, tt.remote, got, tt.want)
		}
	}
}

func TestChainsThatTie(t *testing.T) {
	for _, tt := range []struct {
		a, b string
		want bool
	}{
		{"", "", true},
		{"source_ports: [1, 2]", "source_ports: [2, 3]", true},
		{"source_ports: [1]", "source_ports: [2]", false},
		{"source_ports: [1]", "", false},
		{"source_type: EXTERNAL", "", false},
	} {
		if a, b := parseMatch(t, tt.a), parseMatch(t, tt.b); a.ties(&b) != tt.want {
			t.Errorf("{%s} ties with {%s} = %v", tt.a, tt.b, !tt.want)
		}
	}
}
