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

func TestCriteriaCountInEnvoysOrder(t *testing.T) {
	const source = `{ address_prefix: "192.0.2.0" prefix_len { value: 24 } }`
	var chains []*chain
	for _, text := range []string{
		"destination_port { value: 443 }",
		`prefix_ranges { address_prefix: "198.51.100.1" prefix_len { value: 32 } }`,
		`server_names: "a.test"`,
		`server_names: "*.test"`,
		`transport_protocol: "tls"`,
		`application_protocols: "h2"`,
		`application_protocols: "http/1.1"`,
		`direct_source_prefix_ranges { address_prefix: "127.0.0.1" prefix_len { value: 32 } }`,
		"source_type: EXTERNAL",
		"source_prefix_ranges " + source,
		"source_ports: 7",
		"",
	} {
		chains = append(chains, &chain{match: parseMatch(t, text)})
	}
	restored := addressed{local: "198.51.100.1:443", remote: "192.0.2.1:7"}
	a := &message.Arrival{Transport: message.TransportTLS, Protocols: []string{"h2", "http/1.1"}, Conn: &message.Conn{
		Conn:  addressed{local: "127.0.0.1:1", remote: "127.0.0.1:2"},
		Local: restored.LocalAddr(), Remote: restored.RemoteAddr(), ServerName: "A.test",
	}}
	for i := range chains {
		rest := slices.Clone(chains[i:])
		slices.Reverse(rest)
		if got := slices.Index(chains, bestMatch(rest, a)); got != i {
			t.Errorf("of the chains from %d on, %d won", i, got)
		}
	}
}
