package listener

import (
	"net"
	"net/netip"
	"slices"

	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/socket"
)

// match is a compiled FilterChainMatch. An empty list takes any value.
type match struct {
	destinationPorts, sourcePorts        []uint32
	destinations, directSources, sources []netip.Prefix
	sourceType                           listenerv3.FilterChainMatch_ConnectionSourceType
}

func compileMatch(s compile.Scope, cfg *listenerv3.FilterChainMatch) match {
	m := match{
		sourcePorts:   cfg.GetSourcePorts(),
		destinations:  compile.Prefixes(s.Field("prefix_ranges"), cfg.GetPrefixRanges()),
		directSources: compile.Prefixes(s.Field("direct_source_prefix_ranges"), cfg.GetDirectSourcePrefixRanges()),
		sources:       compile.Prefixes(s.Field("source_prefix_ranges"), cfg.GetSourcePrefixRanges()),
		sourceType:    cfg.GetSourceType(),
	}
	if port := cfg.GetDestinationPort(); port != nil {
		m.destinationPorts = []uint32{port.GetValue()}
	}
	return m
}

// ties reports whether some connection would fit m and other equally well.
func (m *match) ties(other *match) bool {
	return m.sourceType == other.sourceType &&
		overlap(m.destinationPorts, other.destinationPorts) && overlap(m.sourcePorts, other.sourcePorts) &&
		overlap(m.destinations, other.destinations) && overlap(m.directSources, other.directSources) && overlap(m.sources, other.sources)
}

func overlap[T comparable](a, b []T) bool {
	return len(a)+len(b) == 0 || slices.ContainsFunc(a, func(value T) bool { return slices.Contains(b, value) })
}

// fit says how specifically a connection meets each criterion, in the order in which they count.
type fit [6]int

const (
	fails = iota
	takesAny
	// specific is the least of the better fits.
	specific
)

func (m *match) fit(local, remote netip.AddrPort) fit {
	sourceType := listenerv3.FilterChainMatch_EXTERNAL
	if !remote.IsValid() || remote.Addr().IsLoopback() || remote.Addr() == local.Addr() {
		sourceType = listenerv3.FilterChainMatch_SAME_IP_OR_LOOPBACK
	}
	typeFit := fails
	switch m.sourceType {
	case listenerv3.FilterChainMatch_ANY:
		typeFit = takesAny
	case sourceType:
		typeFit = specific
	}
	return fit{
		fitPort(m.destinationPorts, local), fitRange(m.destinations, local), fitRange(m.directSources, remote),
		typeFit, fitRange(m.sources, remote), fitPort(m.sourcePorts, remote),
	}
}

func fitPort(ports []uint32, addr netip.AddrPort) int {
	switch {
	case len(ports) == 0:
		return takesAny
	case slices.Contains(ports, uint32(addr.Port())):
		return specific
	}
	return fails
}

func fitRange(prefixes []netip.Prefix, addr netip.AddrPort) int {
	if len(prefixes) == 0 {
		return takesAny
	}
	best := fails
	for _, prefix := range prefixes {
		if prefix.Contains(addr.Addr()) {
			best = max(best, specific+prefix.Bits())
		}
	}
	return best
}

// bestMatch returns the chain for a connection, or nil. As in Envoy, each criterion in
// turn keeps only the most specific chains, even if a later one then rules those out.
func bestMatch(chains []*chain, conn net.Conn) (best *chain) {
	local, remote := socket.AddrPort(conn.LocalAddr()), socket.AddrPort(conn.RemoteAddr())
	var bestFit fit
	for _, c := range chains {
		if f := c.match.fit(local, remote); slices.Compare(f[:], bestFit[:]) > 0 {
			best, bestFit = c, f
		}
	}
	if slices.Contains(bestFit[:], fails) {
		return nil
	}
	return best
}
