package directory

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// Target is where an inbound tunnel leads.
type Target struct {
	// Address is the local IP and the final port: what to dial, and what policies see.
	Address netip.AddrPort
	// ProxyDestination is valid if the workload wants a PROXY header, and is the destination to put there.
	ProxyDestination netip.AddrPort
	// FixedPort is true if the workload's application tunnel chose the port, and not the peer.
	FixedPort bool
	// Service is set if the authority names one. Otherwise see [Directory.ServiceOf].
	Service *Service
}

// Refusal is why an inbound tunnel leads nowhere.
type Refusal struct {
	// Status answers the CONNECT.
	Status int
	Reason string
}

func refuse(status int, format string, args ...any) (Target, *Refusal) {
	return Target{}, &Refusal{status, fmt.Sprintf(format, args...)}
}

// Inbound resolves the authority of a CONNECT that arrived at the address local.
func (d *Directory) Inbound(ctx context.Context, self *Workload, local netip.Addr, authority string) (Target, *Refusal) {
	host, portText, err := net.SplitHostPort(authority)
	number, portErr := strconv.ParseUint(portText, 10, 16)
	if err != nil || portErr != nil || host == "" || number == 0 {
		return refuse(http.StatusBadRequest, "the authority %q is not host:port", authority)
	}
	local = local.Unmap()
	var target Target
	port, appTunnel := uint16(number), self.msg.GetApplicationTunnel()
	named, err := netip.ParseAddr(host)
	if err == nil {
		p := at(self.Network, named)
		if named = p.ip; named != local.WithZone("") && appTunnel == nil && !d.isWaypointOf(ctx, self, p) {
			return refuse(http.StatusBadRequest, "the authority %q is not the address connected to, %v", authority, local)
		}
	} else {
		if target.Service = d.inboundService(ctx, self, normalise(host)); target.Service == nil {
			return refuse(http.StatusServiceUnavailable, "no service is named %q", host)
		}
		if port = target.Service.targetPort(self, port); port == 0 {
			return refuse(http.StatusServiceUnavailable, "service %q has no port %d", host, number)
		}
		named = target.Service.vip(self.Network)
	}
	asked := port
	if target.FixedPort = appTunnel.GetPort() != 0; target.FixedPort {
		port = uint16(appTunnel.GetPort())
	}
	for _, own := range d.opts.OwnPorts {
		if own == asked || own == port {
			return refuse(http.StatusServiceUnavailable, "port %d is the proxy's own", own)
		}
	}
	if appTunnel.GetProtocol() == workloadpb.ApplicationTunnel_PROXY {
		if !named.IsValid() {
			return refuse(http.StatusServiceUnavailable, "service %q has no address to put in a PROXY header", host)
		}
		target.ProxyDestination = netip.AddrPortFrom(named, uint16(number))
	}
	target.Address = netip.AddrPortFrom(local, port)
	return target, nil
}

func (d *Directory) inboundService(ctx context.Context, self *Workload, host string) *Service {
	find := func() *Service { return bestService(d.servicesNamed[host], self.Namespace) }
	// Only our own services are fetched, so that a peer cannot have us ask for any name.
	for key := range self.msg.GetServices() {
		if len(key) > len(host) && key[len(key)-len(host)-1:] == "/"+host {
			_ = d.learn(ctx, func() string { return key }, func() bool { return find() != nil }) // It stays unknown.
		}
	}
	d.mu.RLock()
	defer d.mu.RUnlock()
	return find()
}

func (d *Directory) isWaypointOf(ctx context.Context, self *Workload, p place) bool {
	if d.learnPlace(ctx, p) != nil {
		return false
	}
	d.mu.RLock()
	s, w := d.find(p, self.Namespace)
	d.mu.RUnlock()
	var waypoints []*gateway
	if s != nil {
		waypoints = append(waypoints, s.waypoint)
		for _, choice := range s.weighted {
			waypoints = append(waypoints, choice.gateway)
		}
	} else if w != nil {
		waypoints = append(waypoints, w.waypoint)
	}
	return slices.ContainsFunc(waypoints, func(g *gateway) bool {
		if g == nil || d.learnGateway(ctx, g) != nil {
			return false
		}
		d.mu.RLock()
		defer d.mu.RUnlock()
		return d.serves(self, g)
	})
}
