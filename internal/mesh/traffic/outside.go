package traffic

import (
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	meshv1 "github.com/sendling/sendling/api/mesh/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/transport"
	"github.com/sendling/sendling/internal/tunnel/peering"
)

// target is a destination as a client names it: by IP address, or else by a name in lower case.
type target struct {
	ip   netip.Addr
	name string
	port uint16
}

func addressTarget(address netip.AddrPort) target {
	return target{ip: address.Addr(), port: address.Port()}
}

func parseTarget(host string, port uint16) (target, error) {
	if ip, err := netip.ParseAddr(host); err == nil && ip.Zone() == "" && port != 0 {
		return target{ip: ip.Unmap(), port: port}, nil
	}
	if !isHostName(host) || port == 0 {
		return target{}, errBadTarget
	}
	return target{name: strings.ToLower(host), port: port}, nil
}

func isHostName(text string) bool {
	const longest = 254
	return text != "" && len(text) <= longest && !strings.ContainsFunc(text, func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '-' && r != '_' && r != '.'
	})
}

func (t target) String() string {
	if t.ip.IsValid() {
		return netip.AddrPortFrom(t.ip, t.port).String()
	}
	return net.JoinHostPort(strings.TrimSuffix(t.name, "."), strconv.Itoa(int(t.port)))
}

// outsidePeer is an HBONE server outside the mesh, and the destinations behind it.
type outsidePeer struct {
	ranges []netip.Prefix
	// suffixes come from wildcards, and begin with a dot.
	names, suffixes []string
	ports           []uint16

	address string
	peer    transport.Target
	client  *tunnelClient
}

func (m *Mesh) compileOutsidePeer(ctx extension.Context, cfg *meshv1.OutsidePeer, with credentials) *outsidePeer {
	s := ctx.Scope
	p := &outsidePeer{
		ports:   compilePorts(s.Field("ports"), cfg.GetPorts()),
		address: peering.HostPort(s.Field("peer_address"), cfg.GetPeerAddress()),
		peer:    transport.Target{ServerName: cfg.GetSni(), Identities: cfg.GetPeerIdentities()},
	}
	p.compileDestinations(s, cfg)
	peering.CheckIdentities(s.Field("peer_identities"), cfg.GetPeerIdentities())
	if sni := cfg.GetSni(); sni != "" && !isHostName(sni) {
		s.Field("sni").Failf("write a host name, without a port", "%q is not a server name", sni)
	}
	if cfg.GetCertificate() != nil {
		with.certificate = ctx.Secrets.Certificate(s.Field("certificate"), cfg.GetCertificate())
	}
	if cfg.GetCaBundle() != nil {
		with.trust = ctx.Secrets.Trust(s.Field("ca_bundle"), cfg.GetCaBundle())
		transport.VetHBONETrust(s.Field("ca_bundle"), with.trust)
	}
	if cfg.GetBearerToken() != nil {
		with.token = ctx.Secrets.Token(s.Field("bearer_token"), cfg.GetBearerToken())
	}
	p.client = m.newTunnelClient(ctx, with)
	return p
}

func (p *outsidePeer) compileDestinations(s compile.Scope, cfg *meshv1.OutsidePeer) {
	if len(cfg.GetCidrs())+len(cfg.GetHosts()) == 0 {
		s.Field("cidrs").Fail("no destination is listed for this peer", "add cidrs or hosts")
	}
	for i, text := range cfg.GetCidrs() {
		prefix, err := netip.ParsePrefix(text)
		if ip, notIP := netip.ParseAddr(text); notIP == nil {
			prefix, err = ip.Prefix(ip.BitLen())
		}
		if err != nil || prefix.Addr().Is4In6() {
			s.Field("cidrs").Index(i).Failf("write one such as 10.8.0.0/16", "%q is not an address range", text)
		}
		p.ranges = append(p.ranges, prefix)
	}
	for i, text := range cfg.GetHosts() {
		name, wildcard := strings.CutPrefix(strings.TrimSuffix(strings.ToLower(text), "."), "*.")
		switch _, notIP := netip.ParseAddr(name); {
		case !isHostName(name) || notIP == nil:
			s.Field("hosts").Index(i).Failf("write one such as db.example.com or *.example.com, and put addresses in cidrs", "%q is not a host name", text)
		case wildcard:
			p.suffixes = append(p.suffixes, "."+name)
		default:
			p.names = append(p.names, name)
		}
	}
}

func (p *outsidePeer) serves(to target) bool {
	if len(p.ports) > 0 && !slices.Contains(p.ports, to.port) {
		return false
	}
	if to.ip.IsValid() {
		return slices.ContainsFunc(p.ranges, func(r netip.Prefix) bool { return r.Contains(to.ip) })
	}
	return p.lists(strings.TrimSuffix(to.name, "."))
}

func (p *outsidePeer) lists(name string) bool {
	return slices.Contains(p.names, name) || slices.ContainsFunc(p.suffixes, func(suffix string) bool { return strings.HasSuffix(name, suffix) })
}

// outsidePeerFor returns nil if no peer serves the target.
func (m *Mesh) outsidePeerFor(to target) *outsidePeer {
	for _, p := range m.outside {
		if p.serves(to) {
			return p
		}
	}
	return nil
}

// WarnOfUncoveredHosts is for a listener of redirected connections, which bear no name.
func (m *Mesh) WarnOfUncoveredHosts(s compile.Scope) {
	for _, p := range m.outside {
		if len(p.ranges) == 0 && m.standIns == nil {
			s.Warn("the outside peer " + p.address + " lists only hosts, so redirected connections to them may go in plaintext; turn on the DNS proxy, or list their addresses too")
		}
	}
}
