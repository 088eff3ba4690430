package directory

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strings"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// Workload is one Pod, VM or outside host, with Istio's defaults filled in. It never changes.
type Workload struct {
	UID, Name, Namespace, ServiceAccount, TrustDomain string
	// Identity is its SPIFFE ID.
	Identity  string
	Addresses []netip.Addr
	// Hostname is resolved if no address will do.
	Hostname               string
	Network, Node, Cluster string
	Region, Zone, Subzone  string
	// Owner names what runs it, and OwnerKind is deployment, cronjob, pod or job.
	Owner, OwnerKind                 string
	CanonicalName, CanonicalRevision string
	// HBONE is true if it must be reached through a tunnel.
	HBONE bool
	// Policies are those that select it, as namespace/name.
	Policies []string

	msg      *workloadpb.Workload
	waypoint *gateway
}

// place is an address on a network.
type place struct {
	network string
	ip      netip.Addr
}

// String returns the name to ask a control plane for.
func (p place) String() string { return p.network + "/" + p.ip.String() }

// gateway is a reference to a waypoint, by address or else by name.
type gateway struct {
	address place
	// name is namespace/hostname.
	name string
	port uint16
}

func (g *gateway) String() string {
	if g.name != "" {
		return g.name
	}
	return g.address.String()
}

func newWorkload(msg *workloadpb.Workload) (*Workload, error) {
	w := &Workload{
		UID: msg.GetUid(), Name: msg.GetName(), Namespace: msg.GetNamespace(),
		ServiceAccount: cmp.Or(msg.GetServiceAccount(), "default"), TrustDomain: cmp.Or(msg.GetTrustDomain(), "cluster.local"),
		Hostname: msg.GetHostname(), Network: msg.GetNetwork(), Node: msg.GetNode(), Cluster: cmp.Or(msg.GetClusterId(), "Kubernetes"),
		Region: msg.GetLocality().GetRegion(), Zone: msg.GetLocality().GetZone(), Subzone: msg.GetLocality().GetSubzone(),
		Owner: msg.GetWorkloadName(), OwnerKind: strings.ToLower(msg.GetWorkloadType().String()),
		CanonicalName: msg.GetCanonicalName(), CanonicalRevision: msg.GetCanonicalRevision(),
		HBONE: msg.GetTunnelProtocol() == workloadpb.Workload_HBONE, Policies: msg.GetAuthorizationPolicies(), msg: msg,
	}
	w.Identity = "spiffe://" + w.TrustDomain + "/ns/" + w.Namespace + "/sa/" + w.ServiceAccount
	if !w.HBONE && msg.GetTunnelProtocol() != workloadpb.Workload_NONE {
		return nil, fmt.Errorf("tunnel_protocol %v is not supported; use HBONE or NONE", msg.GetTunnelProtocol())
	}
	for _, raw := range msg.GetAddresses() {
		ip, err := parseIP(raw)
		if err != nil {
			return nil, fmt.Errorf("addresses: %w", err)
		}
		w.Addresses = append(w.Addresses, ip)
	}
	for name, list := range msg.GetServices() {
		if err := checkPorts(list.GetPorts()); err != nil {
			return nil, fmt.Errorf("services[%q]: %w", name, err)
		}
	}
	if tunnel := msg.GetApplicationTunnel(); !known(tunnel.GetProtocol(), workloadpb.ApplicationTunnel_PROXY) || tunnel.GetPort() > math.MaxUint16 {
		return nil, fmt.Errorf("application_tunnel is %v on port %d; use NONE or PROXY, on a port up to 65535", tunnel.GetProtocol(), tunnel.GetPort())
	}
	var err error
	if msg.GetWaypoint() != nil {
		w.waypoint, err = newGateway(msg.GetWaypoint())
	}
	return w, err
}

func known[Enum ~int32](value, last Enum) bool { return value >= 0 && value <= last }

func parseIP(raw []byte) (netip.Addr, error) {
	ip, ok := netip.AddrFromSlice(raw)
	if !ok {
		return ip, fmt.Errorf("an address has %d bytes; send 4 or 16", len(raw))
	}
	return ip.Unmap(), nil
}

func checkPorts(ports []*workloadpb.Port) error {
	for _, port := range ports {
		if n := max(port.GetServicePort(), port.GetTargetPort()); n > math.MaxUint16 {
			return fmt.Errorf("port %d is out of range; send at most 65535", n)
		}
	}
	return nil
}

// mapPort returns the target of a service port, which may be zero although it is listed.
func mapPort(ports []*workloadpb.Port, servicePort uint16) (target uint16, listed bool) {
	for _, port := range ports {
		if port.GetServicePort() == uint32(servicePort) {
			return uint16(port.GetTargetPort()), true
		}
	}
	return 0, false
}

func newGateway(msg *workloadpb.GatewayAddress) (*gateway, error) {
	port := msg.GetHboneMtlsPort()
	if port == 0 || port > math.MaxUint16 {
		return nil, fmt.Errorf("waypoint: hbone_mtls_port is %d; send 1 to 65535", port)
	}
	if host := msg.GetHostname(); host != nil {
		return &gateway{name: host.GetNamespace() + "/" + host.GetHostname(), port: uint16(port)}, nil
	}
	if msg.GetAddress() == nil {
		return nil, errors.New("waypoint: it has no destination; send a hostname or an address")
	}
	ip, err := parseIP(msg.GetAddress().GetAddress())
	if err != nil {
		return nil, fmt.Errorf("waypoint: %w", err)
	}
	return &gateway{address: place{msg.GetAddress().GetNetwork(), ip}, port: uint16(port)}, nil
}

// places returns where the workload is indexed. One on its host's network shares its addresses with others.
func (w *Workload) places() []place {
	if w.msg.GetNetworkMode() == workloadpb.Workload_HOST_NETWORK {
		return nil
	}
	places := make([]place, len(w.Addresses))
	for i, ip := range w.Addresses {
		places[i] = place{w.Network, ip}
	}
	return places
}

func (w *Workload) capacity() uint64 {
	if capacity := w.msg.GetCapacity(); capacity != nil {
		return uint64(capacity.GetValue())
	}
	return 1
}

// credibility ranks workloads that claim one address. A Pod's claim is the hardest to forge.
func (w *Workload) credibility() (rank int) {
	if strings.Contains(w.UID, "//Pod/") {
		rank += 2
	}
	if w.HBONE {
		rank++
	}
	return rank
}
