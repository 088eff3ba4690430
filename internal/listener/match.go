package listener

import (
	"net/netip"
	"slices"
	"strings"

	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

// match is a compiled FilterChainMatch. An empty list takes any value.
type match struct {
	destinationPorts, sourcePorts        []uint32
	destinations, directSources, sources []netip.Prefix
	sourceType                           listenerv3.FilterChainMatch_ConnectionSourceType
	// serverNames are in lower case.
	serverNames, transports, protocols []string
}

func compileMatch(s compile.Scope, cfg *listenerv3.FilterChainMatch) match {
	m := match{
		sourcePorts:   cfg.GetSourcePorts(),
		destinations:  compile.Prefixes(s.Field("prefix_ranges"), cfg.GetPrefixRanges()),
		directSources: compile.Prefixes(s.Field("direct_source_prefix_ranges"), cfg.GetDirectSourcePrefixRanges()),
		sources:       compile.Prefixes(s.Field("source_prefix_ranges"), cfg.GetSourcePrefixRanges()),
		sourceType:    cfg.GetSourceType(),
		protocols:     cfg.GetApplicationProtocols(),
	}
	if port := cfg.GetDestinationPort(); port != nil {
		m.destinationPorts = []uint32{port.GetValue()}
	}
	if transport := cfg.GetTransportProtocol(); transport != "" {
		m.transports = []string{transport}
		if transport != message.TransportTLS && transport != message.TransportRaw {
			s.Field("transport_protocol").Warn("no connection matches, since only tls and raw_buffer are ever detected")
		}
	}
	for i, name := range cfg.GetServerNames() {
		if rest := strings.TrimPrefix(name, "*."); rest == "" || strings.Contains(rest, "*") {
			s.Field("server_names").Index(i).Failf("write a whole name, or a wildcard such as *.example.com; leave server_names out to match any",
				"%q is neither a name nor a wildcard for whole labels", name)
		}
		m.serverNames = append(m.serverNames, matcher.LowerASCII(name))
	}
	return m
}

func (m *match) needsInspector() bool {
	return len(m.serverNames)+len(m.protocols) > 0 || slices.Contains(m.transports, message.TransportTLS)
}

// ties reports whether some connection would fit m and other equally well.
func (m *match) ties(other *match) bool {
	return m.sourceType == other.sourceType &&
		overlap(m.serverNames, other.serverNames) && overlap(m.transports, other.transports) && overlap(m.protocols, other.protocols) &&
		overlap(m.destinationPorts, other.destinationPorts) && overlap(m.sourcePorts, other.sourcePorts) &&
		overlap(m.destinations, other.destinations) && overlap(m.directSources, other.directSources) && overlap(m.sources, other.sources)
}

func overlap[T comparable](a, b []T) bool {
	return len(a)+len(b) == 0 || slices.ContainsFunc(a, func(value T) bool { return slices.Contains(b, value) })
}

// fit says how specifically a connection meets each criterion, in the order in which they count.
type fit [9]int

const (
	fails = iota
	takesAny
	// specific is the least of the better fits.
	specific
)

// traits are what a connection is matched by.
type traits struct {
	// direct is the socket's peer, even if a filter has put another in remote.
	local, remote, direct netip.AddrPort
	serverName, transport string
	protocols             []string
}

func (m *match) fit(t *traits) fit {
	local, remote := t.local, t.remote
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
		fitPort(m.destinationPorts, local), fitRange(m.destinations, local),
		fitName(m.serverNames, t.serverName), fitOffer(m.transports, t.transport), fitOffer(m.protocols, t.protocols...),
		fitRange(m.directSources, t.direct), typeFit, fitRange(m.sources, remote), fitPort(m.sourcePorts, remote),
	}
}

// fitName prefers the name itself, and then the longest wildcard.
func fitName(patterns []string, name string) int {
	if len(patterns) == 0 {
		return takesAny
	}
	best := fails
	for _, pattern := range patterns {
		suffix, wild := strings.CutPrefix(pattern, "*")
		if name == suffix && !wild || wild && len(name) > len(suffix) && strings.HasSuffix(name, suffix) {
			best = max(best, specific+len(suffix))
		}
	}
	return best
}

// fitOffer prefers what the client offered first.
func fitOffer(accepted []string, offered ...string) int {
	if len(accepted) == 0 {
		return takesAny
	}
	for i, offer := range offered {
		if slices.Contains(accepted, offer) {
			return specific + len(offered) - i
		}
	}
	return fails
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
func bestMatch(chains []*chain, a *message.Arrival) (best *chain) {
	t := traits{
		local: socket.AddrPort(a.Conn.LocalAddr()), remote: socket.AddrPort(a.Conn.RemoteAddr()), direct: socket.AddrPort(a.Conn.Conn.RemoteAddr()),
		serverName: matcher.LowerASCII(a.Conn.ServerName), transport: a.Transport, protocols: a.Protocols,
	}
	var bestFit fit
	for _, c := range chains {
		if f := c.match.fit(&t); slices.Compare(f[:], bestFit[:]) > 0 {
			best, bestFit = c, f
		}
	}
	if slices.Contains(bestFit[:], fails) {
		return nil
	}
	return best
}
