package cluster

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/cluster/dns"
	"github.com/sendling/sendling/internal/warmup"
)

// membership is a cluster's current endpoints.
type membership struct {
	cluster *Cluster
	options balancer.Options
	// dns is nil for a static cluster.
	dns *dns.Watcher
	// awaitNames holds readiness until each name has been tried.
	awaitNames bool
	balancer   atomic.Pointer[balancer.Balancer[*endpoint]]

	mu      sync.Mutex
	targets []*target

	stopWatching context.CancelFunc
	watching     sync.WaitGroup
}

// target is one entry of the configuration, which a DNS name can turn into many endpoints.
type target struct {
	// standing lacks only its Host.
	standing balancer.Member[*endpoint]
	hostname string

	// name is empty if the address is given.
	name string
	port uint16
	gate *warmup.Gate

	endpoints []*endpoint
}

// start resolves the targets that have names, until stop.
func (m *membership) start(ctx context.Context) {
	for _, t := range m.targets {
		if t.name != "" {
			m.watching.Go(func() {
				m.dns.Watch(ctx, t.name, t.gate, func(ips []netip.Addr) { m.resolved(t, ips) })
			})
		}
	}
}

func (m *membership) stop() {
	m.stopWatching()
	m.watching.Wait()
}

func (m *membership) forEach(do func(*endpoint)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, t := range m.targets {
		for _, e := range t.endpoints {
			do(e)
		}
	}
}

func (m *membership) resolved(t *target, ips []netip.Addr) {
	var addresses []net.Addr
	for i, ip := range ips {
		if !slices.Contains(ips[:i], ip) {
			addresses = append(addresses, net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, t.port)))
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case !m.dns.Logical:
		m.replaceEndpoints(t, addresses)
	case t.endpoints == nil:
		t.endpoints = []*endpoint{m.cluster.newEndpoint(t.hostname, addresses...)}
		m.publish()
	default:
		t.endpoints[0].moveTo(addresses)
	}
}

// replaceEndpoints keeps the endpoints, and so the connections, of addresses that stay.
func (m *membership) replaceEndpoints(t *target, addresses []net.Addr) {
	dropped := make(map[string]*endpoint, len(t.endpoints))
	for _, e := range t.endpoints {
		dropped[e.location.Load().text] = e
	}
	t.endpoints = nil
	grew := false
	for _, address := range addresses {
		e, known := dropped[address.String()]
		if !known {
			e, grew = m.cluster.newEndpoint(t.hostname, address), true
		}
		delete(dropped, address.String())
		t.endpoints = append(t.endpoints, e)
	}
	if grew || len(dropped) > 0 {
		m.publish()
	}
	for _, e := range dropped {
		e.pool.Drain()
	}
}

// publish has requests use the endpoints as they now are.
func (m *membership) publish() {
	var members []balancer.Member[*endpoint]
	var healthy, degraded int64
	for _, t := range m.targets {
		member := t.standing
		for _, member.Host = range t.endpoints {
			members = append(members, member)
		}
		switch member.Health {
		case balancer.Healthy:
			healthy += int64(len(t.endpoints))
		case balancer.Degraded:
			degraded += int64(len(t.endpoints))
		}
	}
	m.balancer.Store(balancer.New(m.options, members))

	stats := m.cluster.stats
	stats.members.Set(int64(len(members)))
	stats.healthyMembers.Set(healthy)
	stats.degradedMembers.Set(degraded)
}
