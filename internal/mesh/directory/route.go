package directory

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strconv"
)

// Reasons for having no route, which errors wrap.
var (
	ErrNoEndpoint   = errors.New("no endpoint is healthy and within reach")
	ErrOtherNetwork = errors.New("it is on another network, and double HBONE is not supported")
)

// Route is the way for one outbound connection.
type Route struct {
	// NextHop is the address to dial.
	NextHop netip.AddrPort
	// HBONE is false for plain TCP, which has no Authority or Identities.
	HBONE     bool
	Authority string
	// Identities are the SPIFFE IDs of which the next hop must prove one.
	Identities []string
	// Workload is the next hop, which may be a waypoint. It is nil outside the mesh.
	Workload *Workload
	// Service is what was addressed, or nil. It is also set beside an error.
	Service *Service
}

// Route picks the way from our workload to a destination. It may wait for DNS, or for a
// resource on demand. After an error the connection must be closed, not passed through.
func (d *Directory) Route(ctx context.Context, self *Workload, to netip.AddrPort) (Route, error) {
	p := at(self.Network, to.Addr())
	if err := d.learnPlace(ctx, p); err != nil {
		return Route{}, err
	}
	to = netip.AddrPortFrom(p.ip, to.Port())
	d.mu.RLock()
	service, workload := d.find(p, self.Namespace)
	d.mu.RUnlock()
	if service == nil {
		return d.toAddress(ctx, self, workload, to)
	}
	route, passthrough, err := d.toService(ctx, self, service, to, to.String())
	if passthrough {
		route, err = d.toAddress(ctx, self, workload, to)
	}
	route.Service = service
	return route, err
}

// RouteHost is Route for a host name or an IP address in text. A service's name may be
// short, as in DNS. Any other name is resolved, and routed by its address.
func (d *Directory) RouteHost(ctx context.Context, self *Workload, host string, port uint16) (Route, error) {
	if ip, err := netip.ParseAddr(host); err == nil {
		return d.Route(ctx, self, netip.AddrPortFrom(ip, port))
	}
	service, err := d.learnHost(ctx, self, host)
	if err != nil {
		return Route{}, err
	}
	if service != nil {
		vip, name := service.vip(self.Network), service.Hostname
		if isWildcard(name) {
			name = normalise(host)
		}
		authority := net.JoinHostPort(name, strconv.Itoa(int(port)))
		if vip.IsValid() {
			authority = netip.AddrPortFrom(vip, port).String()
		}
		route, passthrough, err := d.toService(ctx, self, service, netip.AddrPortFrom(vip, port), authority)
		if route.Service = service; !passthrough {
			return route, err
		}
		if ips := d.headlessAddresses(service); len(ips) > 0 {
			route, err = d.Route(ctx, self, netip.AddrPortFrom(pickAddress(ips, vip), port))
			route.Service = service
			return route, err
		}
		host = name
	}
	ip, err := d.resolve(ctx, host, nil, netip.Addr{})
	if err != nil {
		return Route{Service: service}, err
	}
	route, err := d.Route(ctx, self, netip.AddrPortFrom(ip, port))
	if service != nil {
		route.Service = service
	}
	return route, err
}

// toService gives no route if the service leaves the choice of address to its clients.
func (d *Directory) toService(ctx context.Context, self *Workload, s *Service, to netip.AddrPort, authority string) (route Route, passthrough bool, err error) {
	if waypoint := s.pickWaypoint(); waypoint != nil {
		route, err = d.toWaypoint(ctx, self, waypoint, to.Addr(), authority)
		return route, false, err
	}
	if s.passthrough() {
		return Route{}, true, nil
	}
	d.mu.RLock()
	w, port, err := d.pickEndpoint(self, s, to.Port(), false)
	d.mu.RUnlock()
	if err != nil {
		return Route{}, false, err
	}
	ip, err := d.addressOf(ctx, w, s, to.Addr())
	if err == nil && !w.HBONE {
		err = d.learnPlace(ctx, place{self.Network, ip})
	}
	if err == nil {
		route, err = d.direct(self, w, s, netip.AddrPortFrom(ip, port))
	}
	return route, false, err
}

// toAddress takes the workload at the address, or nil.
func (d *Directory) toAddress(ctx context.Context, self, w *Workload, to netip.AddrPort) (Route, error) {
	if w != nil && w.waypoint != nil {
		if err := d.learnGateway(ctx, w.waypoint); err != nil {
			return Route{}, err
		}
		d.mu.RLock()
		passed := d.serves(self, w.waypoint)
		d.mu.RUnlock()
		if !passed {
			return d.toWaypoint(ctx, self, w.waypoint, to.Addr(), to.String())
		}
	}
	return d.direct(self, w, nil, to)
}

// direct is the one place that gives a plain route. w and s may be nil.
func (d *Directory) direct(self, w *Workload, s *Service, to netip.AddrPort) (Route, error) {
	if w == nil || !w.HBONE {
		d.mu.RLock()
		defer d.mu.RUnlock()
		// Another record of the same address may know better.
		p := place{self.Network, to.Addr()}
		if peer := mostCredible(d.workloadsAt[p]); peer != nil && peer.HBONE {
			w = peer
		} else if err := d.allowPlaintext(p, peer != nil); err != nil {
			return Route{}, err
		} else {
			return Route{NextHop: to, Workload: w}, nil
		}
	}
	return tunnel(w, s, netip.AddrPortFrom(to.Addr(), d.opts.HBONEPort), to.String()), nil
}

func tunnel(w *Workload, s *Service, nextHop netip.AddrPort, authority string) Route {
	route := Route{NextHop: nextHop, HBONE: true, Authority: authority, Identities: []string{w.Identity}, Workload: w}
	if s != nil {
		route.Identities = append(route.Identities, s.msg.GetSubjectAltNames()...)
	}
	return route
}

func (d *Directory) toWaypoint(ctx context.Context, self *Workload, g *gateway, like netip.Addr, authority string) (Route, error) {
	err := d.learnGateway(ctx, g)
	if err != nil {
		return Route{}, err
	}
	port := g.port
	d.mu.RLock()
	s, w := d.findGateway(g, self.Namespace)
	if s != nil {
		w, port, err = d.pickEndpoint(self, s, port, true)
	}
	d.mu.RUnlock()
	switch {
	case err != nil:
		return Route{}, fmt.Errorf("waypoint: %w", err)
	case w == nil:
		return Route{}, fmt.Errorf("waypoint %v is unknown: %w", g, ErrNoEndpoint)
	case w.Network != self.Network:
		return Route{}, fmt.Errorf("waypoint %v: %w", g, ErrOtherNetwork)
	case g.name == "":
		like = g.address.ip
	}
	ip, err := d.addressOf(ctx, w, s, like)
	if err != nil {
		return Route{}, fmt.Errorf("waypoint: %w", err)
	}
	return tunnel(w, s, netip.AddrPortFrom(ip, port), authority), nil
}

// addressOf returns an address of w that s allows: like itself, or else one of its family if possible.
func (d *Directory) addressOf(ctx context.Context, w *Workload, s *Service, like netip.Addr) (best netip.Addr, err error) {
	if slices.Contains(w.Addresses, like) {
		return like, nil
	}
	for _, ip := range w.Addresses {
		if s.allowsFamily(ip) && (!best.IsValid() || best.Is6() != like.Is6() && ip.Is6() == like.Is6()) {
			best = ip
		}
	}
	switch {
	case best.IsValid():
		return best, nil
	case w.Hostname == "":
		return best, fmt.Errorf("workload %s has no address: %w", w.UID, ErrNoEndpoint)
	}
	return d.resolve(ctx, w.Hostname, s, like)
}

func (d *Directory) resolve(ctx context.Context, host string, s *Service, like netip.Addr) (netip.Addr, error) {
	if d.opts.Resolve == nil {
		return netip.Addr{}, fmt.Errorf("cannot resolve %q: no resolver is configured", host)
	}
	answer, err := d.opts.Resolve(ctx, host)
	if err != nil {
		return netip.Addr{}, fmt.Errorf("cannot resolve %q: %w", host, err)
	}
	var ips []netip.Addr
	for _, ip := range answer {
		if ip = ip.Unmap(); s.allowsFamily(ip) {
			ips = append(ips, ip)
		}
	}
	if len(ips) == 0 {
		return netip.Addr{}, fmt.Errorf("%q resolves to no usable address: %w", host, ErrNoEndpoint)
	}
	return pickAddress(ips, like), nil
}

// pickAddress picks at random, within like's family if possible. An invalid like counts as IPv4.
func pickAddress(ips []netip.Addr, like netip.Addr) netip.Addr {
	if alike := slices.DeleteFunc(slices.Clone(ips), func(ip netip.Addr) bool { return ip.Is6() != like.Is6() }); len(alike) > 0 {
		ips = alike
	}
	return ips[rand.IntN(len(ips))]
}
