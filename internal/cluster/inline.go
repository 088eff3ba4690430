package cluster

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"

	"github.com/sendling/sendling/internal/cluster/dns"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/warmup"
)

// compileInline reads the endpoints that a cluster lists in its own load_assignment.
func (c *Cluster) compileInline(s compile.Scope, cfg *clusterv3.Cluster) {
	if cfg.GetEdsClusterConfig() != nil {
		s.Field("eds_cluster_config").Fail("it applies only to an EDS cluster", "set type: EDS, or remove it")
	}
	at := s.Field("load_assignment")
	if cfg.GetLoadAssignment().GetPolicy().GetEndpointStaleAfter() != nil {
		at.Field("policy").Field("endpoint_stale_after").Warn("only endpoints that come by EDS go stale")
	}
	watcher := dns.Compile(s, cfg, c.connector.log, c.stats.scope)
	a := c.compileAssignment(at, cfg.GetLoadAssignment(), watcher != nil)
	if watcher != nil {
		watcher.Mark(socket.MarkAmong(c.connector.binding.options))
		if c.members.logical = watcher.Logical; watcher.Logical && len(a.targets) != 1 {
			at.Field("endpoints").Failf("list one, or use STRICT_DNS", "a LOGICAL_DNS cluster takes one endpoint, not %d", len(a.targets))
		}
		c.followNames(s, watcher, a.targets, compile.Bool(cfg.GetWaitForWarmOnInit(), true))
	}
	c.members.assign(a)
}

// followNames resolves the targets that have names, from s's start to its release. With
// await, the cluster warms until each name has been tried.
func (c *Cluster) followNames(s compile.Scope, watcher *dns.Watcher, targets []*target, await bool) {
	ctx, cancel := context.WithCancel(context.Background())
	var watching sync.WaitGroup
	c.stopDiscovery = func() {
		cancel()
		watching.Wait()
	}
	s.OnRelease(c.stopDiscovery)

	unchanged := c.stats.scope.Counter("update_no_rebuild")
	for _, t := range targets {
		if t.name == "" {
			continue
		}
		gate := warmup.NewGate(fmt.Sprintf("DNS name %q", t.name))
		if await {
			s.Await(gate)
		}
		update := func(ips []netip.Addr) {
			if !c.members.locate(t, withPort(ips, t.port)) {
				unchanged.Inc()
			}
		}
		s.OnStart(func() error {
			watching.Go(func() { watcher.Watch(ctx, t.name, gate, update) })
			return nil
		})
	}
}

// withPort leaves out the addresses that repeat.
func withPort(ips []netip.Addr, port uint16) (addresses []net.Addr) {
	for i, ip := range ips {
		if !slices.Contains(ips[:i], ip) {
			addresses = append(addresses, net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, port)))
		}
	}
	return addresses
}
