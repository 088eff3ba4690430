package directory

import (
	"fmt"
	"math/rand/v2"
	"net/netip"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// Service is a name and virtual addresses for a set of workloads. It never changes.
type Service struct {
	Name, Namespace, Hostname string

	msg *workloadpb.Service
	// key is namespace/hostname.
	key string
	// seen orders services by their first arrival.
	seen     uint64
	vips     []place
	ranges   []addressRange
	waypoint *gateway
	weighted []weightedGateway
}

type addressRange struct {
	network string
	prefix  netip.Prefix
}

type weightedGateway struct {
	*gateway
	weight uint64
}

func newService(msg *workloadpb.Service) (s *Service, err error) {
	s = &Service{Name: msg.GetName(), Namespace: msg.GetNamespace(), Hostname: msg.GetHostname(), msg: msg}
	s.key = s.Namespace + "/" + s.Hostname
	for _, address := range msg.GetAddresses() {
		ip, err := parseIP(address.GetAddress())
		if err != nil {
			return nil, fmt.Errorf("addresses: %w", err)
		}
		switch length := address.GetLength(); {
		case address.Length == nil || length == uint32(ip.BitLen()):
			s.vips = append(s.vips, place{address.GetNetwork(), ip})
		case length > uint32(ip.BitLen()):
			return nil, fmt.Errorf("addresses: the prefix of %v is %d bits long; send at most %d", ip, length, ip.BitLen())
		default:
			s.ranges = append(s.ranges, addressRange{address.GetNetwork(), netip.PrefixFrom(ip, int(length)).Masked()})
		}
	}
	if err := checkPorts(msg.GetPorts()); err != nil {
		return nil, fmt.Errorf("ports: %w", err)
	}
	if err := checkEnums(msg); err != nil {
		return nil, err
	}
	for _, choice := range msg.GetWeightedWaypoints() {
		waypoint, err := newGateway(choice.GetDestination())
		if err != nil {
			return nil, fmt.Errorf("weighted_waypoints: %w", err)
		}
		s.weighted = append(s.weighted, weightedGateway{waypoint, uint64(choice.GetWeight())})
	}
	if msg.GetWaypoint() != nil {
		s.waypoint, err = newGateway(msg.GetWaypoint())
	}
	return s, err
}

// checkEnums refuses values that would leave it open who may be sent where.
func checkEnums(msg *workloadpb.Service) error {
	const unknown = "%s has the unknown value %d; send one that this version of Sendling knows"
	balancing := msg.GetLoadBalancing()
	for _, scope := range balancing.GetRoutingPreference() {
		if scope == workloadpb.LoadBalancing_UNSPECIFIED_SCOPE || !known(scope, workloadpb.LoadBalancing_NETWORK) {
			return fmt.Errorf(unknown, "routing_preference", scope)
		}
	}
	switch {
	case !known(balancing.GetMode(), workloadpb.LoadBalancing_PASSTHROUGH):
		return fmt.Errorf(unknown, "mode", balancing.GetMode())
	case !known(balancing.GetHealthPolicy(), workloadpb.LoadBalancing_ALLOW_ALL):
		return fmt.Errorf(unknown, "health_policy", balancing.GetHealthPolicy())
	case !known(msg.GetIpFamilies(), workloadpb.Service_DUAL):
		return fmt.Errorf(unknown, "ip_families", msg.GetIpFamilies())
	case !known(msg.GetVisibility(), workloadpb.Service_NAMESPACE):
		return fmt.Errorf(unknown, "visibility", msg.GetVisibility())
	}
	return nil
}

func (s *Service) visibleTo(namespace string) bool {
	return s.msg.GetVisibility() == workloadpb.Service_PUBLIC || s.Namespace == namespace
}

func (s *Service) passthrough() bool {
	return s.msg.GetLoadBalancing().GetMode() == workloadpb.LoadBalancing_PASSTHROUGH
}

// admits reports whether an endpoint is healthy enough.
func (s *Service) admits(w *Workload) bool {
	return w.msg.GetStatus() == workloadpb.Workload_HEALTHY || s.msg.GetLoadBalancing().GetHealthPolicy() == workloadpb.LoadBalancing_ALLOW_ALL
}

// allowsFamily takes a nil service, which allows both.
func (s *Service) allowsFamily(ip netip.Addr) bool {
	if s == nil {
		return true
	}
	families := s.msg.GetIpFamilies()
	return (families != workloadpb.Service_IPV4_ONLY || ip.Is4()) && (families != workloadpb.Service_IPV6_ONLY || ip.Is6())
}

// targetPort returns the port on w for a port of the service, or zero.
func (s *Service) targetPort(w *Workload, port uint16) uint16 {
	target, _ := mapPort(w.msg.GetServices()[s.key].GetPorts(), port)
	if target == 0 {
		target, _ = mapPort(s.msg.GetPorts(), port)
	}
	return target
}

// vip returns a virtual address on the network, IPv4 if there is one. It may be invalid.
func (s *Service) vip(network string) (ip netip.Addr) {
	for _, vip := range s.vips {
		if vip.network == network && (!ip.IsValid() || ip.Is6() && vip.ip.Is4()) {
			ip = vip.ip
		}
	}
	return ip
}

// pickWaypoint returns the waypoint for one connection, or nil.
func (s *Service) pickWaypoint() *gateway {
	picked, draw := s.waypoint, lottery(0)
	for _, choice := range s.weighted {
		if draw.wins(choice.weight) {
			picked = choice.gateway
		}
	}
	return picked
}

// lottery picks by weight in one pass. The last entry that wins is the pick.
type lottery uint64

func (l *lottery) wins(weight uint64) bool {
	*l += lottery(weight)
	return weight > 0 && rand.Uint64N(uint64(*l)) < weight
}

// outranks reports whether a client in the namespace prefers s to other, which may be nil.
func (s *Service) outranks(other *Service, namespace string) bool {
	switch {
	case other == nil:
		return true
	case (s.Namespace == namespace) != (other.Namespace == namespace):
		return s.Namespace == namespace
	case s.msg.GetCanonical() != other.msg.GetCanonical():
		return s.msg.GetCanonical()
	}
	return s.seen < other.seen
}

func bestService(services []*Service, namespace string) (best *Service) {
	for _, s := range services {
		if s.visibleTo(namespace) && s.outranks(best, namespace) {
			best = s
		}
	}
	return best
}
