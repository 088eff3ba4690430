package directory

import (
	"context"
	"net/netip"
	"slices"
	"strings"
)

// Host is the mesh's answer for a name.
type Host struct {
	// Addresses are a service's virtual ones or, if it is headless, its endpoints'. The caller may change them.
	Addresses []netip.Addr
	// Wildcard is true if the service is named like *.example.com.
	Wildcard bool
}

// LookupHost answers for a full or short name, as our workload sees it, from what is held.
// It reports false for a name that is left to other resolvers.
func (d *Directory) LookupHost(self *Workload, name string) (Host, bool) {
	s := d.findHost(self, name, func(s *Service) bool { return len(s.vips) > 0 || d.headless(s) })
	if s == nil {
		return Host{}, false
	}
	host := Host{Addresses: d.headlessAddresses(s), Wildcard: isWildcard(s.Hostname)}
	for _, vip := range s.vips {
		if vip.network == self.Network && s.allowsFamily(vip.ip) {
			host.Addresses = append(host.Addresses, vip.ip)
		}
	}
	return host, true
}

func isWildcard(hostname string) bool { return strings.HasPrefix(hostname, "*") }

func normalise(name string) string { return strings.ToLower(strings.TrimSuffix(name, ".")) }

// headless tells a Kubernetes service without addresses from a ServiceEntry, by its domain.
func (d *Directory) headless(s *Service) bool {
	return len(s.vips) == 0 && strings.HasSuffix(s.Hostname, ".svc."+d.opts.ClusterDomain)
}

func (d *Directory) headlessAddresses(s *Service) (ips []netip.Addr) {
	if !d.headless(s) {
		return nil
	}
	d.mu.RLock()
	defer d.mu.RUnlock()
	for _, w := range d.endpoints[s.key] {
		// An address on another network would lead to a stranger on ours.
		if !s.admits(w) || d.self != nil && w.Network != d.self.Network {
			continue
		}
		for _, ip := range w.Addresses {
			if s.allowsFamily(ip) {
				ips = append(ips, ip)
			}
		}
	}
	return ips
}

// expansions returns the name, and the full Kubernetes names that it may be short for.
func (d *Directory) expansions(self *Workload, name string) []string {
	name = normalise(name)
	domain := "." + d.opts.ClusterDomain
	inCluster, inNamespace := name+".svc"+domain, name+"."+self.Namespace+".svc"+domain
	switch labels, endsInSvc := strings.Count(name, ".")+1, strings.HasSuffix(name, ".svc"); {
	case labels == 1:
		return []string{name, inNamespace}
	case labels == 2:
		return []string{name, inCluster, inNamespace}
	case labels == 3 && endsInSvc:
		return []string{name, name + domain, inCluster}
	case labels == 3:
		return []string{name, inCluster}
	case labels == 4 && endsInSvc:
		return []string{name, name + domain}
	}
	return []string{name}
}

// findHost tries each expansion, as it is and then under ever wider wildcards.
func (d *Directory) findHost(self *Workload, name string, usable func(*Service) bool) (best *Service) {
	names := d.expansions(self, name)
	d.mu.RLock()
	defer d.mu.RUnlock()
	for _, rest := range names {
		for candidate, more := rest, true; more; candidate = "*." + rest {
			for _, s := range d.servicesNamed[candidate] {
				if usable(s) && s.visibleTo(self.Namespace) && s.outranks(best, self.Namespace) {
					best = s
				}
			}
			if best != nil {
				return best
			}
			_, rest, more = strings.Cut(rest, ".")
		}
	}
	return nil
}

// learnHost returns the service of a name, or nil. On demand, a service can only be asked
// for with its namespace, which is the one in its name or else taken to be ours.
func (d *Directory) learnHost(ctx context.Context, self *Workload, host string) (*Service, error) {
	find := func() *Service { return d.findHost(self, host, func(*Service) bool { return true }) }
	s := find()
	if s != nil || d.opts.Fetch == nil {
		return s, nil
	}
	for _, name := range d.expansions(self, host) {
		namespace := self.Namespace
		if short, ok := strings.CutSuffix(name, ".svc."+d.opts.ClusterDomain); ok {
			namespace = short[strings.LastIndexByte(short, '.')+1:]
		}
		if err := d.opts.Fetch(ctx, namespace+"/"+name); err != nil {
			return nil, err
		}
		if s = find(); s != nil {
			break
		}
	}
	return s, nil
}

// ServiceOf returns the service that an inbound connection to a port of ours is for, or
// nil. hint is the host name that the peer gave, if any. Without one, there must be just one candidate.
func (d *Directory) ServiceOf(self *Workload, port uint16, hint string) *Service {
	d.mu.RLock()
	defer d.mu.RUnlock()
	var candidates []*Service
	for key := range self.msg.GetServices() {
		s := d.services[key]
		if s == nil {
			continue
		}
		if s.Hostname == hint {
			return s
		}
		for _, p := range s.msg.GetPorts() {
			if s.targetPort(self, uint16(p.GetServicePort())) == port && !slices.Contains(candidates, s) {
				candidates = append(candidates, s)
			}
		}
	}
	if len(candidates) != 1 {
		return nil
	}
	return candidates[0]
}
