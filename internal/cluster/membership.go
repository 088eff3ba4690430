package cluster

import (
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/cluster/balancer"
)

// phase is where one version of a cluster is in its life. Its statistics are shared with
// the other versions, so only the one that is serving writes the gauges.
type phase uint8

const (
	warming phase = iota
	serving
	retired
)

// membership is a cluster's current endpoints. Requests use only its balancer.
type membership struct {
	cluster *Cluster
	options balancer.Options
	// logical is true if all the addresses of a name are one endpoint.
	logical bool
	// dropHealthy removes an endpoint that is no longer listed even if it passes its checks.
	dropHealthy bool
	// excludePending keeps endpoints that await their first check from counting as failed.
	excludePending bool
	// renews gives up every pooled connection when an endpoint comes or goes.
	renews bool
	// preferable are the states of health in which an endpoint may be asked for by a session.
	preferable []corev3.HealthStatus
	// home is the proxy's own locality in the local cluster, and nil in any other.
	home *balancer.Locality

	balancer atomic.Pointer[balancer.Balancer[*endpoint]]
	// drops is nil unless the assignment sheds load.
	drops atomic.Pointer[drops]
	// outdated is true while the balancer lacks a change of health.
	outdated atomic.Bool

	mu         sync.Mutex
	phase      phase
	assignment *assignment
	// shown is the balancer that the statistics describe.
	shown *balancer.Balancer[*endpoint]
	// endpoints are in the order of the assignment, and then those that linger.
	endpoints []*endpoint
	byKey     map[endpointKey]*endpoint
	// hosts counts the endpoints that were made on demand, which are not among those above.
	hosts int
}

// assign replaces the assignment, and reports whether that changed anything.
func (m *membership) assign(a *assignment) (changed bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	old := m.assignment
	m.assignment = a
	m.drops.Store(a.drops)
	return m.reconcile(old == nil || old.failover != a.failover || !maps.Equal(old.localityWeights, a.localityWeights))
}

// locate gives a target's name new addresses, and reports whether that changed the endpoints.
func (m *membership) locate(t *target, addresses []net.Addr) (changed bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	t.addresses = addresses
	return m.reconcile(false)
}

// healthChanged returns once the balancer knows. Changes that come together share one rebuild.
func (m *membership) healthChanged() {
	m.outdated.Store(true)
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.outdated.Swap(false) {
		return
	}
	var dropped []*endpoint
	m.endpoints = slices.DeleteFunc(m.endpoints, func(e *endpoint) bool {
		gone := e.lingering && !e.mayLinger()
		if gone {
			dropped = append(dropped, e)
			delete(m.byKey, e.key)
		}
		return gone
	})
	if dropped != nil && m.phase == serving {
		m.cluster.stats.membershipChanges.Inc()
	}
	m.publish()
	for _, e := range m.endpoints {
		e.disconnectIfFailed()
	}
	for _, e := range dropped {
		e.disconnectIfFailed()
		e.retire()
	}
	if dropped != nil {
		m.renewIfAsked()
	}
}

// publish has requests use the endpoints as they now are.
func (m *membership) publish() {
	now, members := time.Now(), make([]balancer.Member[*endpoint], len(m.endpoints))
	if m.options.Reports != nil {
		m.weigh()
	}
	for i, e := range m.endpoints {
		health := e.health()
		e.age(health, now)
		members[i] = balancer.Member[*endpoint]{
			Host: e, Weight: e.currentWeight(), Priority: e.priority, Health: health, HealthySince: e.healthySince,
			Locality: e.locality, LocalityWeight: m.assignment.localityWeights[e.place],
			Address: e.location.Load().text, Hostname: e.hostname, Labels: e.metadata[balancer.Namespace],
		}
		e.placement.Store(&placement{metadata: e.metadata, localityMetadata: e.localityMetadata, place: e.place, health: health, status: e.statusAt(health)})
	}
	options := m.options
	options.Failover = m.assignment.failover
	next := balancer.New(options, members)
	m.balancer.Store(next)
	if m.phase != serving {
		return
	}
	next.ShowSubsets(m.shown)
	m.shown = next
	m.cluster.stats.showMembers(members)
	if m.cluster.onDemand != nil {
		m.cluster.stats.showHosts(m.hosts)
	}
	if m.home != nil {
		m.cluster.manager.fleet.Store(balancer.NewFleet(*m.home, members))
	}
}

// enterService takes over from previous, which may be nil.
func (m *membership) enterService(previous *Cluster) {
	m.mu.Lock()
	defer m.mu.Unlock()
	same := previous != nil && previous.members.size() == len(m.endpoints)
	for _, e := range m.endpoints {
		if earlier := previous.find(e.key); earlier != nil {
			e.record.Inherit(earlier.record)
			e.healthySince = previous.members.healthySince(earlier)
		} else {
			same = false
		}
	}
	if !same && (previous != nil || len(m.endpoints) > 0) {
		m.cluster.stats.membershipChanges.Inc()
	}
	if previous != nil {
		m.shown = previous.members.balancer.Load()
	}
	m.phase = serving
	m.publish()
}

func (m *membership) healthySince(e *endpoint) time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	return e.healthySince
}

// leaveService keeps the balancer, for the requests that have already found the cluster.
func (m *membership) leaveService() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.phase = retired
}

// countHosts records that the number of endpoints made on demand has changed.
func (m *membership) countHosts(hosts int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.hosts = hosts
	if m.phase == serving {
		m.cluster.stats.membershipChanges.Inc()
		m.cluster.stats.showHosts(hosts)
	}
}

func (m *membership) size() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.endpoints)
}

func (m *membership) forEach(do func(*endpoint)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, e := range m.endpoints {
		do(e)
	}
}
