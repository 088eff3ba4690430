package directory

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// Dump is the directory, to be written as JSON in the shape of ztunnel's /config_dump.
type Dump struct {
	Workloads []workloadDump `json:"workloads"`
	Services  []serviceDump  `json:"services"`
}

type workloadDump struct {
	IPs               []netip.Addr  `json:"workloadIps"`
	Waypoint          *gatewayDump  `json:"waypoint,omitempty"`
	NetworkGateway    *gatewayDump  `json:"networkGateway,omitempty"`
	Protocol          string        `json:"protocol"`
	NetworkMode       string        `json:"networkMode"`
	UID               string        `json:"uid"`
	Name              string        `json:"name"`
	Namespace         string        `json:"namespace"`
	TrustDomain       string        `json:"trustDomain"`
	ServiceAccount    string        `json:"serviceAccount"`
	Network           string        `json:"network,omitempty"`
	WorkloadName      string        `json:"workloadName,omitempty"`
	WorkloadType      string        `json:"workloadType"`
	CanonicalName     string        `json:"canonicalName,omitempty"`
	CanonicalRevision string        `json:"canonicalRevision,omitempty"`
	Hostname          string        `json:"hostname,omitempty"`
	Node              string        `json:"node,omitempty"`
	NativeTunnel      bool          `json:"nativeTunnel,omitempty"`
	ApplicationTunnel appTunnelDump `json:"applicationTunnel,omitzero"`
	Policies          []string      `json:"authorizationPolicies,omitempty"`
	Status            string        `json:"status"`
	Cluster           string        `json:"clusterId"`
	Locality          localityDump  `json:"locality,omitzero"`
	Services          []string      `json:"services,omitempty"`
	Capacity          uint64        `json:"capacity"`
}

type gatewayDump struct {
	Destination string `json:"destination"`
	Port        uint16 `json:"hboneMtlsPort"`
}

type appTunnelDump struct {
	Protocol string `json:"protocol"`
	Port     uint32 `json:"port,omitempty"`
}

type localityDump struct {
	Region  string `json:"region"`
	Zone    string `json:"zone"`
	Subzone string `json:"subzone"`
}

type serviceDump struct {
	Name       string                  `json:"name"`
	Namespace  string                  `json:"namespace"`
	Hostname   string                  `json:"hostname"`
	VIPs       []string                `json:"vips"`
	Ranges     []string                `json:"cidrVips,omitempty"`
	Ports      map[uint32]uint32       `json:"ports"`
	Endpoints  map[string]endpointDump `json:"endpoints"`
	SANs       []string                `json:"subjectAltNames,omitempty"`
	Waypoint   *gatewayDump            `json:"waypoint,omitempty"`
	Weighted   []weightedDump          `json:"weightedWaypoints,omitempty"`
	Balancer   *balancerDump           `json:"loadBalancer,omitempty"`
	IPFamilies string                  `json:"ipFamilies,omitempty"`
	Canonical  bool                    `json:"canonical"`
	Visibility string                  `json:"visibility"`
}

type endpointDump struct {
	UID    string            `json:"workloadUid"`
	Ports  map[uint32]uint32 `json:"port"`
	Status string            `json:"status"`
}

type weightedDump struct {
	Destination *gatewayDump `json:"destination"`
	Weight      uint64       `json:"weight"`
}

type balancerDump struct {
	Preferences  []string `json:"routingPreferences"`
	Mode         string   `json:"mode"`
	HealthPolicy string   `json:"healthPolicy"`
}

// Dump returns all that is held, in order of name.
func (d *Directory) Dump() Dump {
	d.mu.RLock()
	workloads, services := slices.Collect(maps.Values(d.workloads)), slices.Collect(maps.Values(d.services))
	d.mu.RUnlock()
	slices.SortFunc(workloads, func(a, b *Workload) int { return cmp.Compare(a.UID, b.UID) })
	slices.SortFunc(services, func(a, b *Service) int { return cmp.Or(cmp.Compare(a.Hostname, b.Hostname), cmp.Compare(a.key, b.key)) })
	dump := Dump{Workloads: []workloadDump{}, Services: []serviceDump{}}
	members := make(multimap[string, *Workload])
	for _, w := range workloads {
		dump.Workloads = append(dump.Workloads, w.dump())
		for service := range w.msg.GetServices() {
			members.set(service, w, true)
		}
	}
	for _, s := range services {
		dump.Services = append(dump.Services, s.dump(members[s.key]))
	}
	return dump
}

// spell returns ztunnel's word for an enum's value, or the last for an unknown one.
func spell[Enum ~int32](value Enum, words ...string) string {
	return words[min(uint32(value), uint32(len(words)-1))]
}

func (w *Workload) status() string { return spell(w.msg.GetStatus(), "Healthy", "Unhealthy") }

func (w *Workload) dump() workloadDump {
	networkGateway, _ := newGateway(w.msg.GetNetworkGateway()) // It is only shown.
	dump := workloadDump{
		IPs: append([]netip.Addr{}, w.Addresses...), Waypoint: w.waypoint.dump(), NetworkGateway: networkGateway.dump(),
		Protocol: spell(w.msg.GetTunnelProtocol(), "TCP", "HBONE"), NetworkMode: spell(w.msg.GetNetworkMode(), "Standard", "HostNetwork"),
		UID: w.UID, Name: w.Name, Namespace: w.Namespace, TrustDomain: w.TrustDomain, ServiceAccount: w.ServiceAccount,
		Network: w.Network, WorkloadName: w.Owner, WorkloadType: w.OwnerKind, CanonicalName: w.CanonicalName,
		CanonicalRevision: w.CanonicalRevision, Hostname: w.Hostname, Node: w.Node, NativeTunnel: w.msg.GetNativeTunnel(),
		Policies: w.Policies, Status: w.status(), Cluster: w.Cluster, Locality: localityDump{w.Region, w.Zone, w.Subzone},
		Services: slices.Sorted(maps.Keys(w.msg.GetServices())), Capacity: w.capacity(),
	}
	if tunnel := w.msg.GetApplicationTunnel(); tunnel != nil {
		dump.ApplicationTunnel = appTunnelDump{tunnel.GetProtocol().String(), tunnel.GetPort()}
	}
	return dump
}

func (g *gateway) dump() *gatewayDump {
	if g == nil {
		return nil
	}
	return &gatewayDump{g.String(), g.port}
}

func dumpPorts(ports []*workloadpb.Port) map[uint32]uint32 {
	dump := make(map[uint32]uint32, len(ports))
	for _, port := range ports {
		dump[port.GetServicePort()] = port.GetTargetPort()
	}
	return dump
}

func (s *Service) dump(members []*Workload) serviceDump {
	dump := serviceDump{
		Name: s.Name, Namespace: s.Namespace, Hostname: s.Hostname, VIPs: []string{}, Ports: dumpPorts(s.msg.GetPorts()),
		Endpoints: map[string]endpointDump{}, SANs: s.msg.GetSubjectAltNames(), Waypoint: s.waypoint.dump(),
		IPFamilies: spell(s.msg.GetIpFamilies(), "", "IPv4", "IPv6", "Dual"), Canonical: s.msg.GetCanonical(),
		Visibility: spell(s.msg.GetVisibility(), "Public", "Namespace"),
	}
	for _, vip := range s.vips {
		dump.VIPs = append(dump.VIPs, vip.String())
	}
	for _, r := range s.ranges {
		dump.Ranges = append(dump.Ranges, r.network+"/"+r.prefix.String())
	}
	for _, w := range members {
		if s.admits(w) {
			dump.Endpoints[w.UID] = endpointDump{w.UID, dumpPorts(w.msg.GetServices()[s.key].GetPorts()), w.status()}
		}
	}
	for _, choice := range s.weighted {
		dump.Weighted = append(dump.Weighted, weightedDump{choice.dump(), choice.weight})
	}
	if balancing := s.msg.GetLoadBalancing(); balancing != nil {
		dump.Balancer = &balancerDump{
			Preferences: []string{}, Mode: spell(balancing.GetMode(), "Standard", "Strict", "Failover", "Passthrough"),
			HealthPolicy: spell(balancing.GetHealthPolicy(), "OnlyHealthy", "AllowAll"),
		}
		for _, scope := range balancing.GetRoutingPreference() {
			dump.Balancer.Preferences = append(dump.Balancer.Preferences, spell(scope, "", "Region", "Zone", "Subzone", "Node", "Cluster", "Network"))
		}
	}
	return dump
}
