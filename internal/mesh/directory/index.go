package directory

import (
	"net/netip"
	"slices"
	"time"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// index is the resources, by everything that they are looked up by.
type index struct {
	own Self
	// candidates are the workloads that own describes.
	candidates []*Workload

	workloads   map[string]*Workload
	workloadsAt multimap[place, *Workload]
	// workloadsNamed is by namespace/hostname.
	workloadsNamed multimap[string, *Workload]
	// endpoints is by service and then uid. A service may arrive after its endpoints.
	endpoints map[string]map[string]*Workload

	services      map[string]*Service
	servicesAt    multimap[place, *Service]
	servicesIn    multimap[addressRange, *Service]
	servicesNamed multimap[string, *Service]
	arrivals      uint64

	guards
}

// multimap is for keys that few values share.
type multimap[K, V comparable] map[K][]V

func (m multimap[K, V]) set(key K, value V, present bool) {
	if present {
		m[key] = append(m[key], value)
	} else if m[key] = without(m[key], value); len(m[key]) == 0 {
		delete(m, key)
	}
}

func without[V comparable](list []V, value V) []V {
	return slices.DeleteFunc(list, func(other V) bool { return other == value })
}

func newIndex(own Self) index {
	return index{
		own: own, workloads: map[string]*Workload{}, endpoints: map[string]map[string]*Workload{},
		workloadsAt: multimap[place, *Workload]{}, workloadsNamed: multimap[string, *Workload]{},
		services: map[string]*Service{}, servicesAt: multimap[place, *Service]{},
		servicesIn: multimap[addressRange, *Service]{}, servicesNamed: multimap[string, *Service]{},
		guards: guards{rejected: map[string][]addressRange{}, rejectedIn: multimap[addressRange, string]{}, left: map[place]time.Time{}},
	}
}

func (x *index) put(name string, e entry) {
	old := x.services[name]
	x.remove(name)
	if e.workload != nil {
		x.workloads[name] = e.workload
		x.linkWorkload(e.workload, true)
		return
	}
	x.arrivals++
	if e.service.seen = x.arrivals; old != nil {
		e.service.seen = old.seen
	}
	x.services[name] = e.service
	x.linkService(e.service, true)
}

func (x *index) remove(name string) {
	x.forgive(name)
	if w := x.workloads[name]; w != nil {
		delete(x.workloads, name)
		x.linkWorkload(w, false)
	}
	if s := x.services[name]; s != nil {
		delete(x.services, name)
		x.linkService(s, false)
	}
}

func (x *index) linkWorkload(w *Workload, present bool) {
	for _, p := range w.places() {
		x.workloadsAt.set(p, w, present)
		if present {
			delete(x.left, p)
		} else if w.HBONE {
			x.left[p] = time.Now()
		}
	}
	if w.Hostname != "" {
		x.workloadsNamed.set(w.Namespace+"/"+w.Hostname, w, present)
	}
	for service := range w.msg.GetServices() {
		members := x.endpoints[service]
		switch {
		case !present:
			if delete(members, w.UID); len(members) == 0 {
				delete(x.endpoints, service)
			}
		case members == nil:
			x.endpoints[service] = map[string]*Workload{w.UID: w}
		default:
			members[w.UID] = w
		}
	}
	if !present {
		x.candidates = without(x.candidates, w)
	} else if x.own.is(w) {
		x.candidates = append(x.candidates, w)
	}
}

func (x *index) linkService(s *Service, present bool) {
	x.servicesNamed.set(s.Hostname, s, present)
	for _, vip := range s.vips {
		x.servicesAt.set(vip, s, present)
	}
	for _, r := range s.ranges {
		x.servicesIn.set(r, s, present)
	}
}

// reject keeps the last good version of a resource.
func (x *index) reject(name string, msg *workloadpb.Address) {
	if old := x.workloads[name]; old != nil && x.own.is(old) && msg.GetWorkload() != nil {
		// A fault elsewhere in our workload must not keep a new policy from applying to it.
		mended := *old
		mended.Policies = msg.GetWorkload().GetAuthorizationPolicies()
		x.put(name, entry{workload: &mended})
	}
	x.distrust(name, msg)
}

func mostCredible(workloads []*Workload) (best *Workload) {
	for _, w := range workloads {
		if best == nil || w.credibility() >= best.credibility() {
			best = w
		}
	}
	return best
}

// find returns what a client in the namespace reaches at an address. Either or both may be nil.
func (x *index) find(p place, namespace string) (*Service, *Workload) {
	s, w := bestService(x.servicesAt[p], namespace), mostCredible(x.workloadsAt[p])
	if s != nil || w != nil || len(x.servicesIn) == 0 {
		return s, w
	}
	for bits := p.ip.BitLen() - 1; bits >= 0; bits-- {
		match := bestService(x.servicesIn[addressRange{p.network, netip.PrefixFrom(p.ip, bits).Masked()}], namespace)
		if match != nil && match.Namespace == namespace {
			return match, nil
		}
		if s == nil {
			s = match
		}
	}
	return s, nil
}

// findGateway returns the service or else the workload that g refers to.
func (x *index) findGateway(g *gateway, namespace string) (*Service, *Workload) {
	if g.name == "" {
		return x.find(g.address, namespace)
	}
	return x.services[g.name], mostCredible(x.workloadsNamed[g.name])
}

// serves reports whether w is, or is an endpoint of, the waypoint g, which may be nil.
func (x *index) serves(w *Workload, g *gateway) bool {
	if g == nil {
		return false
	}
	service, workload := x.findGateway(g, w.Namespace)
	if service != nil {
		return x.endpoints[service.key][w.UID] != nil
	}
	return workload != nil && workload.UID == w.UID
}
