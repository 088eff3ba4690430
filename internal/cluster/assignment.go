package cluster

import (
	"cmp"
	"net"
	"net/netip"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/cluster/health"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/proxyproto"
)

// assignment is a compiled ClusterLoadAssignment.
type assignment struct {
	targets         []*target
	localityWeights map[place]uint32
	failover        balancer.Failover
	// drops is nil unless load is to be shed.
	drops *drops
}

// place is one locality of one priority level.
type place struct {
	priority uint32
	locality balancer.Locality
}

// standing is what an assignment can change about an endpoint that stays.
type standing struct {
	place
	weight uint32
	status corev3.HealthStatus
}

// target is one entry of an assignment, which a DNS name can turn into many endpoints.
type target struct {
	standing
	hostname string
	check    health.Override
	// proxy is the parent that its metadata or its group's names, if any.
	proxy string
	tlvs  []message.ProxyTLV
	// metadata is the endpoint's, and localityMetadata that of its group.
	metadata, localityMetadata metadata

	// name is empty if the address is given.
	name string
	port uint16
	// addresses are a name's latest, under the membership's lock.
	addresses []net.Addr
	// alternatives race with a given address.
	alternatives []net.Addr
}

func emptyAssignment() *assignment { return &assignment{failover: balancer.CompileFailover(nil)} }

// compileAssignment takes host names only if usesDNS. cfg may be nil.
func (c *Cluster) compileAssignment(s compile.Scope, cfg *endpointv3.ClusterLoadAssignment, usesDNS bool) *assignment {
	a := &assignment{localityWeights: make(map[place]uint32), failover: balancer.CompileFailover(cfg.GetPolicy())}
	a.drops = compileDrops(s.Field("policy").Field("drop_overloads"), cfg.GetPolicy().GetDropOverloads())
	for i, group := range cfg.GetEndpoints() {
		locality, entries := group.GetLocality(), s.Field("endpoints").Index(i).Field("lb_endpoints")
		where := place{group.GetPriority(), compileLocality(locality)}
		if weight := group.GetLoadBalancingWeight(); locality != nil && weight != nil {
			a.localityWeights[where] = weight.GetValue()
		}
		groupProxy := compileNamedProxy(s.Field("endpoints").Index(i), group.GetMetadata())
		for j, entry := range group.GetLbEndpoints() {
			t := compileTarget(entries.Index(j).Field("endpoint"), entry.GetEndpoint(), usesDNS)
			t.standing = standing{place: where, weight: max(entry.GetLoadBalancingWeight().GetValue(), 1), status: entry.GetHealthStatus()}
			t.metadata, t.localityMetadata = entry.GetMetadata().GetFilterMetadata(), group.GetMetadata().GetFilterMetadata()
			t.proxy = cmp.Or(compileNamedProxy(entries.Index(j), entry.GetMetadata()), groupProxy)
			t.tlvs = proxyproto.CompilePerHost(entries.Index(j), entry.GetMetadata())
			way := c.sockets.choose(t)
			if (way.tunnel != nil || way.parent.choose(t.proxy) != "") && len(t.addresses) > 0 && t.addresses[0].Network() != "tcp" {
				entries.Index(j).Field("endpoint").Field("address").Fail("an endpoint behind an HBONE peer or a parent proxy needs an IP address and a port", "write a socket_address")
			}
			a.targets = append(a.targets, t)
		}
	}
	return a
}

func compileLocality(cfg *corev3.Locality) balancer.Locality {
	return balancer.Locality{Region: cfg.GetRegion(), Zone: cfg.GetZone(), SubZone: cfg.GetSubZone()}
}

func compileTarget(s compile.Scope, cfg *endpointv3.Endpoint, usesDNS bool) *target {
	t := &target{hostname: cfg.GetHostname(), check: health.CompileOverride(s.Field("health_check_config"), cfg.GetHealthCheckConfig())}
	// auto_host_rewrite sends it as the authority.
	if !httpguts.ValidHostHeader(t.hostname) {
		s.Field("hostname").Failf("write a DNS name", "%q is not a host name", t.hostname)
	}
	if usesDNS {
		t.locateByName(s.Field("address"), cfg.GetAddress().GetSocketAddress())
	} else if inner := cfg.GetAddress().GetEnvoyInternalAddress(); inner != nil {
		t.addresses = []net.Addr{internalAddress{listener: inner.GetServerListenerName(), id: inner.GetEndpointId()}}
	} else if fixed, ok := compile.Address(s.Field("address"), cfg.GetAddress()); ok {
		t.addresses = []net.Addr{fixed}
	}
	t.alternatives = compileAlternatives(s.Field("additional_addresses"), cfg.GetAdditionalAddresses(), t, usesDNS)
	return t
}

func (t *target) locateByName(s compile.Scope, cfg *corev3.SocketAddress) {
	if cfg == nil {
		s.Fail("a DNS cluster's endpoint needs a socket_address", "write one, or use a STATIC cluster for a pipe or an internal listener")
		return
	}
	name := cfg.GetAddress()
	fixed, isIP := ipAddress(cfg)
	if t.hostname == "" {
		if t.hostname = name; isIP && strings.Contains(name, ":") {
			t.hostname = "[" + name + "]"
		}
	}
	switch {
	case isIP:
		t.addresses = []net.Addr{fixed}
	case !httpguts.ValidHostHeader(name) || strings.ContainsAny(name, ":[]"):
		s.Field("socket_address").Field("address").Failf(
			"write the name alone, with no scheme or path, and the port in port_value", "%q is not a host name", name)
	default:
		t.name, t.port = name, uint16(cfg.GetPortValue())
	}
}

func ipAddress(cfg *corev3.SocketAddress) (net.Addr, bool) {
	ip, err := netip.ParseAddr(cfg.GetAddress())
	if err != nil {
		return nil, false
	}
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, uint16(cfg.GetPortValue()))), true
}
