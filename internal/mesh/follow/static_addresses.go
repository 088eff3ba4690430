package follow

import (
	"net/netip"
	"strings"

	"google.golang.org/protobuf/types/known/wrapperspb"

	pb "github.com/sendling/sendling/internal/mesh/workloadpb"
)

type localWorkload struct {
	UID, Name, Namespace, Network, Hostname, Node, Protocol, Status string

	IPs               []string      `yaml:"workloadIps"`
	NetworkGateway    *localGateway `yaml:"networkGateway"`
	NetworkMode       string        `yaml:"networkMode"`
	TrustDomain       string        `yaml:"trustDomain"`
	ServiceAccount    string        `yaml:"serviceAccount"`
	WorkloadName      string        `yaml:"workloadName"`
	WorkloadType      string        `yaml:"workloadType"`
	CanonicalName     string        `yaml:"canonicalName"`
	CanonicalRevision string        `yaml:"canonicalRevision"`
	NativeTunnel      bool          `yaml:"nativeTunnel"`
	Policies          []string      `yaml:"authorizationPolicies"`
	Cluster           string        `yaml:"clusterId"`
	ApplicationTunnel *struct {
		Protocol string
		Port     uint32
	} `yaml:"applicationTunnel"`

	Waypoint *localGateway
	Locality struct{ Region, Zone, Subzone string }
	Services map[string]map[uint32]uint32
	Capacity *uint32
}

type localService struct {
	Name, Namespace, Hostname, Visibility string

	VIPs      []string
	Ports     map[uint32]uint32
	Waypoint  *localGateway
	Canonical bool
	// Endpoints must be empty, since the workloads say what they serve.
	Endpoints map[string]struct{}

	Ranges     []string `yaml:"cidrVips"`
	SANs       []string `yaml:"subjectAltNames"`
	IPFamilies string   `yaml:"ipFamilies"`
	Weighted   []struct {
		Destination *localGateway
		Weight      uint32
	} `yaml:"weightedWaypoints"`
	Balancer struct {
		Mode         string
		Preferences  []string `yaml:"routingPreferences"`
		HealthPolicy string   `yaml:"healthPolicy"`
	} `yaml:"loadBalancer"`
}

type localGateway struct {
	// Destination is network/ip or namespace/hostname.
	Destination string
	Port        uint32 `yaml:"hboneMtlsPort"`
}

func (c *converter) workload(w localWorkload) *pb.Workload {
	msg := &pb.Workload{
		Uid: w.UID, Name: w.Name, Namespace: w.Namespace, Network: w.Network, Hostname: w.Hostname, Node: w.Node,
		Addresses: each(w.IPs, c.ip), Waypoint: c.gateway(w.Waypoint), NetworkGateway: c.gateway(w.NetworkGateway),
		TrustDomain: w.TrustDomain, ServiceAccount: w.ServiceAccount, WorkloadName: w.WorkloadName, CanonicalName: w.CanonicalName,
		CanonicalRevision: w.CanonicalRevision, NativeTunnel: w.NativeTunnel, AuthorizationPolicies: w.Policies, ClusterId: w.Cluster,
		TunnelProtocol: enum[pb.Workload_TunnelProtocol](c, "protocol", w.Protocol, "TCP", "HBONE"),
		Status:         enum[pb.Workload_Status](c, "status", w.Status, "Healthy", "Unhealthy"),
		NetworkMode:    enum[pb.Workload_NetworkMode](c, "networkMode", w.NetworkMode, "Standard", "HostNetwork"),
		WorkloadType:   enum[pb.Workload_Type](c, "workloadType", w.WorkloadType, "deployment", "cronjob", "pod", "job"),
		Locality:       &pb.Locality{Region: w.Locality.Region, Zone: w.Locality.Zone, Subzone: w.Locality.Subzone},
		Services:       make(map[string]*pb.PortList),
	}
	for name, mapping := range w.Services {
		msg.Services[name] = &pb.PortList{Ports: ports(mapping)}
	}
	if w.Capacity != nil {
		msg.Capacity = wrapperspb.UInt32(*w.Capacity)
	}
	if tunnel := w.ApplicationTunnel; tunnel != nil {
		protocol := enum[pb.ApplicationTunnel_Protocol](c, "applicationTunnel.protocol", tunnel.Protocol, "NONE", "PROXY")
		msg.ApplicationTunnel = &pb.ApplicationTunnel{Protocol: protocol, Port: tunnel.Port}
	}
	return msg
}

func (c *converter) service(s localService) *pb.Service {
	if len(s.Endpoints) > 0 {
		c.fail("it lists endpoints, which belong under each workload's services")
	}
	msg := &pb.Service{
		Name: s.Name, Namespace: s.Namespace, Hostname: s.Hostname, Ports: ports(s.Ports), SubjectAltNames: s.SANs, Canonical: s.Canonical,
		Addresses: append(each(s.VIPs, c.address), each(s.Ranges, c.address)...), Waypoint: c.gateway(s.Waypoint),
		IpFamilies: enum[pb.Service_IPFamilies](c, "ipFamilies", s.IPFamilies, "", "IPv4", "IPv6", "Dual"),
		Visibility: enum[pb.Service_Visibility](c, "visibility", s.Visibility, "Public", "Namespace"),
		LoadBalancing: &pb.LoadBalancing{
			Mode:         enum[pb.LoadBalancing_Mode](c, "mode", s.Balancer.Mode, "Standard", "Strict", "Failover", "Passthrough"),
			HealthPolicy: enum[pb.LoadBalancing_HealthPolicy](c, "healthPolicy", s.Balancer.HealthPolicy, "OnlyHealthy", "AllowAll"),
			RoutingPreference: each(s.Balancer.Preferences, func(word string) pb.LoadBalancing_Scope {
				return enum[pb.LoadBalancing_Scope](c, "routingPreferences", word, "", "Region", "Zone", "Subzone", "Node", "Cluster", "Network")
			}),
		},
	}
	for _, choice := range s.Weighted {
		msg.WeightedWaypoints = append(msg.WeightedWaypoints, &pb.WeightedWaypoint{Destination: c.gateway(choice.Destination), Weight: choice.Weight})
	}
	return msg
}

func ports(mapping map[uint32]uint32) (list []*pb.Port) {
	for port, target := range mapping {
		list = append(list, &pb.Port{ServicePort: port, TargetPort: target})
	}
	return list
}

func (c *converter) ip(text string) []byte {
	ip, err := netip.ParseAddr(text)
	if err != nil {
		c.fail("%q is not an IP address", text)
	}
	return ip.AsSlice()
}

// address reads network/ip or network/ip/length.
func (c *converter) address(text string) *pb.NetworkAddress {
	network, rest, ok := strings.Cut(text, "/")
	if !ok {
		c.fail("%q lacks its network and slash, as in /10.96.0.1", text)
	}
	if prefix, err := netip.ParsePrefix(rest); err == nil {
		return &pb.NetworkAddress{Network: network, Address: prefix.Addr().AsSlice(), Length: new(uint32(prefix.Bits()))}
	}
	return &pb.NetworkAddress{Network: network, Address: c.ip(rest)}
}

func (c *converter) gateway(g *localGateway) *pb.GatewayAddress {
	if g == nil {
		return nil
	}
	msg := &pb.GatewayAddress{HboneMtlsPort: g.Port}
	namespace, host, ok := strings.Cut(g.Destination, "/")
	if _, err := netip.ParseAddr(host); err == nil || !ok {
		msg.Destination = &pb.GatewayAddress_Address{Address: c.address(g.Destination)}
	} else {
		msg.Destination = &pb.GatewayAddress_Hostname{Hostname: &pb.NamespacedHostname{Namespace: namespace, Hostname: host}}
	}
	return msg
}
