package directory

import (
	"fmt"
	"slices"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// pickEndpoint chooses among the closest usable endpoints by capacity, and returns its port.
func (x *index) pickEndpoint(self *Workload, s *Service, port uint16, asWaypoint bool) (picked *Workload, target uint16, err error) {
	_, listed := mapPort(s.msg.GetPorts(), port)
	if !listed && !asWaypoint {
		return nil, 0, fmt.Errorf("service %s has no port %d", s.key, port)
	}
	best, draw, elsewhere := 0, lottery(0), false
	for _, w := range x.endpoints[s.key] {
		rank, allowed := closeness(s.msg.GetLoadBalancing(), self, w)
		if !allowed || !s.admits(w) || w.capacity() == 0 {
			continue
		}
		mapped := s.targetPort(w, port)
		if mapped == 0 && asWaypoint && w.msg.GetApplicationTunnel() != nil {
			// The proxy in front of it takes the tunnel, so its service need not list the port.
			mapped = port
		}
		if w.Network != self.Network {
			elsewhere = true
			continue
		}
		if mapped == 0 || rank < best || w.Hostname == "" && !slices.ContainsFunc(w.Addresses, s.allowsFamily) {
			continue
		}
		if rank > best {
			best, draw = rank, 0
		}
		if draw.wins(w.capacity()) {
			picked, target = w, mapped
		}
	}
	switch {
	case picked != nil:
		return picked, target, nil
	case elsewhere:
		return nil, 0, fmt.Errorf("service %s: %w", s.key, ErrOtherNetwork)
	}
	return nil, 0, fmt.Errorf("service %s, port %d: %w", s.key, port, ErrNoEndpoint)
}

// closeness counts the leading scopes that two workloads share, and says whether that will do.
func closeness(balancing *workloadpb.LoadBalancing, a, b *Workload) (rank int, allowed bool) {
	if balancing.GetMode() == workloadpb.LoadBalancing_UNSPECIFIED_MODE {
		return 0, true
	}
	for _, scope := range balancing.GetRoutingPreference() {
		if a.within(scope) != b.within(scope) {
			return rank, balancing.GetMode() != workloadpb.LoadBalancing_STRICT
		}
		rank++
	}
	return rank, true
}

func (w *Workload) within(scope workloadpb.LoadBalancing_Scope) string {
	switch scope {
	case workloadpb.LoadBalancing_REGION:
		return w.Region
	case workloadpb.LoadBalancing_ZONE:
		return w.Zone
	case workloadpb.LoadBalancing_SUBZONE:
		return w.Subzone
	case workloadpb.LoadBalancing_NODE:
		return w.Node
	case workloadpb.LoadBalancing_CLUSTER:
		return w.Cluster
	default:
		return w.Network
	}
}
