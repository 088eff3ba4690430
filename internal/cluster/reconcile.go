package cluster

import "net"

// endpointKey is what an endpoint is known by from one assignment, or one version of its
// cluster, to the next.
type endpointKey struct {
	// name is the DNS name, if any. The address is empty if that stands for all its addresses.
	name, address string
	port          uint16
	// repeat tells apart the entries of a cluster that lists one address several times.
	repeat int
}

// roster is the endpoints that are to follow the current ones.
type roster struct {
	endpoints []*endpoint
	byKey     map[endpointKey]*endpoint
	// grew is true if one is new, and altered if one that stays has a new standing.
	grew, altered bool
}

func (r *roster) add(e *endpoint) {
	r.endpoints = append(r.endpoints, e)
	r.byKey[e.key] = e
}

// reconcile makes the endpoints those of the assignment. Those that stay keep their
// connections and their health.
func (m *membership) reconcile(policyChanged bool) (changed bool) {
	next := roster{byKey: make(map[endpointKey]*endpoint, len(m.byKey))}
	for _, t := range m.assignment.targets {
		if m.logical && t.addresses != nil {
			m.enrol(&next, endpointKey{name: t.hostname, port: t.port}, t, t.addresses)
			continue
		}
		for _, address := range t.addresses {
			m.enrol(&next, endpointKey{name: t.name, address: address.String()}, t, append([]net.Addr{address}, t.alternatives...))
		}
	}

	var dropped []*endpoint
	for _, e := range m.endpoints {
		switch successor := next.byKey[e.key]; {
		case successor == e:
		case successor == nil && !m.dropHealthy && e.mayLinger():
			e.lingering = true
			next.add(e)
		default:
			dropped = append(dropped, e)
		}
	}
	m.endpoints, m.byKey = next.endpoints, next.byKey

	regrouped := next.grew || dropped != nil
	if regrouped && m.phase == serving {
		m.cluster.stats.membershipChanges.Inc()
	}
	if changed = regrouped || next.altered || policyChanged; changed {
		m.publish()
	}
	// Only now, so that few requests pick an endpoint that is already draining.
	for _, e := range dropped {
		e.retire()
	}
	if regrouped {
		m.renewIfAsked()
	}
	return changed
}

func (m *membership) renewIfAsked() {
	if m.renews {
		for _, e := range m.endpoints {
			e.pool.Renew()
		}
	}
}

func (m *membership) enrol(next *roster, key endpointKey, t *target, addresses []net.Addr) {
	for next.byKey[key] != nil {
		key.repeat++
	}
	e := m.byKey[key]
	if e == nil || !e.suits(t) {
		e, next.grew = m.newEndpoint(key, t, addresses), true
	} else if m.logical {
		e.moveTo(addresses)
	}
	next.altered = next.altered || e.standing != t.standing || !e.metadata.equal(t.metadata) || !e.localityMetadata.equal(t.localityMetadata)
	e.standing, e.metadata, e.localityMetadata, e.lingering = t.standing, t.metadata, t.localityMetadata, false
	next.add(e)
}

// newEndpoint starts from the health that the same address has now behind the same transport
// socket, in this version of the cluster or in the one that it is to replace.
func (m *membership) newEndpoint(key endpointKey, t *target, addresses []net.Addr) *endpoint {
	c := m.cluster
	e := c.newEndpoint(key, t, addresses)
	if e.monitor == nil {
		return e
	}
	earlier := m.byKey[key]
	if earlier == nil && m.phase == warming {
		earlier = c.manager.inService(c.name).find(key)
	}
	if earlier != nil && earlier.socket.name == e.socket.name {
		e.monitor.Inherit(earlier.monitor)
	}
	return e
}

// find returns nil if c is nil or has no such endpoint.
func (c *Cluster) find(key endpointKey) *endpoint {
	if c == nil {
		return nil
	}
	c.members.mu.Lock()
	defer c.members.mu.Unlock()
	return c.members.byKey[key]
}
