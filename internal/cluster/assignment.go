package cluster

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/cluster/dns"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/warmup"
)

// compileMembership reads the cluster's load_assignment. Names wait for the resource to start.
func (c *Cluster) compileMembership(s compile.Scope, cfg *clusterv3.Cluster) *membership {
	ctx, cancel := context.WithCancel(context.Background())
	m := &membership{
		cluster:      c,
		options:      balancer.Compile(s, cfg),
		dns:          dns.Compile(s, cfg, c.connector.log, c.stats.scope),
		awaitNames:   compile.Bool(cfg.GetWaitForWarmOnInit(), true),
		stopWatching: cancel,
	}
	localities := s.Field("load_assignment").Field("endpoints")
	for i, locality := range cfg.GetLoadAssignment().GetEndpoints() {
		for j, entry := range locality.GetLbEndpoints() {
			m.addTarget(localities.Index(i).Field("lb_endpoints").Index(j), entry, locality.GetPriority())
		}
	}
	if m.dns != nil && m.dns.Logical && len(m.targets) != 1 {
		localities.Failf("list one, or use STRICT_DNS", "a LOGICAL_DNS cluster takes one endpoint, not %d", len(m.targets))
	}
	m.publish()

	s.OnStart(func() error {
		m.start(ctx)
		return nil
	})
	s.OnRelease(func() {
		m.stop()
		m.forEach(func(e *endpoint) { e.pool.Drain() })
	})
	return m
}

func (m *membership) addTarget(s compile.Scope, cfg *endpointv3.LbEndpoint, priority uint32) {
	t := &target{
		hostname: cfg.GetEndpoint().GetHostname(),
		standing: balancer.Member[*endpoint]{
			Weight:   max(cfg.GetLoadBalancingWeight().GetValue(), 1),
			Priority: priority,
			Health:   healthOf(cfg.GetHealthStatus()),
		},
	}
	m.targets = append(m.targets, t)
	// auto_host_rewrite sends it as the authority.
	if !httpguts.ValidHostHeader(t.hostname) {
		s.Field("endpoint").Field("hostname").Failf("write a DNS name", "%q is not a host name", t.hostname)
	}

	at, address := s.Field("endpoint").Field("address"), cfg.GetEndpoint().GetAddress()
	if m.dns != nil {
		m.locateByName(at, t, address.GetSocketAddress())
	} else if fixed, ok := compile.Address(at, address); ok {
		t.endpoints = []*endpoint{m.cluster.newEndpoint(t.hostname, fixed)}
	}
}

func (m *membership) locateByName(s compile.Scope, t *target, cfg *corev3.SocketAddress) {
	if cfg == nil {
		s.Fail("a DNS cluster's endpoint needs a socket_address", "write one, or use a STATIC cluster for a pipe")
		return
	}
	name := cfg.GetAddress()
	fixed, isIP := ipAddress(cfg)
	if t.hostname == "" {
		if t.hostname = name; isIP && strings.Contains(name, ":") {
			t.hostname = "[" + name + "]"
		}
	}
	switch {
	case isIP:
		t.endpoints = []*endpoint{m.cluster.newEndpoint(t.hostname, fixed)}
	case !httpguts.ValidHostHeader(name) || strings.ContainsAny(name, ":[]"):
		s.Field("socket_address").Field("address").Failf(
			"write the name alone, with no scheme or path, and the port in port_value", "%q is not a host name", name)
	default:
		t.name, t.port = name, uint16(cfg.GetPortValue())
		t.gate = warmup.NewGate(fmt.Sprintf("DNS name %q", name))
		if m.awaitNames {
			s.Await(t.gate)
		}
	}
}

func ipAddress(cfg *corev3.SocketAddress) (net.Addr, bool) {
	ip, err := netip.ParseAddr(cfg.GetAddress())
	if err != nil {
		return nil, false
	}
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, uint16(cfg.GetPortValue()))), true
}

func healthOf(status corev3.HealthStatus) balancer.Health {
	switch status {
	case corev3.HealthStatus_UNHEALTHY, corev3.HealthStatus_TIMEOUT:
		return balancer.Unhealthy
	case corev3.HealthStatus_DRAINING:
		return balancer.Excluded
	case corev3.HealthStatus_DEGRADED:
		return balancer.Degraded
	}
	return balancer.Healthy
}
