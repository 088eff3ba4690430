package cluster

import (
	"net/netip"
	"slices"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	dynamicv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/clusters/dynamic_forward_proxy/v3"
	dfpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/dynamic_forward_proxy/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/cluster/dns"
	"github.com/sendling/sendling/internal/compile"
)

// subCluster is the addresses of one destination, in a dynamic forward proxy that balances among them.
// The endpoint of the lowest address holds it, and so it lasts while the destination is in use.
type subCluster struct {
	ips      []netip.Addr
	balancer *balancer.Balancer[subHost]
}

// subHost stands for an endpoint that is made when it is picked, and may be dropped when it is idle.
type subHost struct {
	table *hostTable[dynamicKey]
	key   dynamicKey
}

// Load implements the balancer's Host.
func (h subHost) Load() int64 { return h.table.loadOf(h.key) }

// compileSubClusters returns the options by which a destination's addresses are balanced, or
// nil if they are all one endpoint. s is cfg's position.
func (c *Cluster) compileSubClusters(s compile.Scope, cfg *clusterv3.Cluster, sub *dynamicv3.SubClustersConfig) *balancer.Options {
	if policy := sub.GetLbPolicy(); policy == clusterv3.Cluster_CLUSTER_PROVIDED || policy == clusterv3.Cluster_LOAD_BALANCING_POLICY_CONFIG {
		s.Field("cluster_type").Field("typed_config").Field("sub_clusters_config").Field("lb_policy").Fail(
			"it does not say how to pick an address", "write a policy such as ROUND_ROBIN")
	}
	if cfg.GetOutlierDetection() != nil {
		s.Field("outlier_detection").Fail("the addresses of a sub-cluster are not ejected", "remove it")
	}
	if cfg.GetRoundRobinLbConfig().GetSlowStartConfig() != nil || cfg.GetLeastRequestLbConfig().GetSlowStartConfig() != nil {
		s.Field("cluster_type").Fail("the addresses of a sub-cluster do not start slowly", "remove slow_start_config")
	}
	each := compile.Without(cfg, "load_balancing_policy", "lb_subset_config")
	each.LbPolicy = sub.GetLbPolicy()
	options := balancer.Compile(s, each, c.stats.scope)
	if options.Hashes() {
		options.HashPolicies = c.http.hashPolicies
	}
	if sub.GetDnsClusterConfig().GetAllAddressesInSingleEndpoint() {
		return nil
	}
	return &options
}

// subClusterCache describes the DNS cache that stands in for a STRICT_DNS cluster for each destination.
func (c *Cluster) subClusterCache(s compile.Scope, cfg *clusterv3.Cluster, sub *dynamicv3.SubClustersConfig) (*dfpv3.DnsCacheConfig, dns.Renewal) {
	respectTTL, jitter := cfg.GetRespectDnsTtl(), cfg.GetDnsJitter()
	cache := &dfpv3.DnsCacheConfig{
		Name: "sub_clusters." + c.name, MaxHosts: sub.GetMaxSubClusters(), HostTtl: sub.GetSubClusterTtl(), PreresolveHostnames: sub.GetPreresolveClusters(),
		DnsLookupFamily: cfg.GetDnsLookupFamily(), DnsRefreshRate: cfg.GetDnsRefreshRate(), DnsFailureRefreshRate: cfg.GetDnsFailureRefreshRate(),
		TypedDnsResolverConfig: cfg.GetTypedDnsResolverConfig(), DnsResolutionConfig: cfg.GetDnsResolutionConfig(), UseTcpForDnsLookups: cfg.GetUseTcpForDnsLookups(),
	}
	if len(cfg.GetDnsResolvers()) > 0 {
		s.Field("dns_resolvers").Fail("it does not apply to sub-clusters", "list the servers in typed_dns_resolver_config")
	}
	if own := sub.GetDnsClusterConfig(); own != nil {
		if cache.GetTypedDnsResolverConfig() != nil || cache.GetDnsResolutionConfig() != nil {
			s.Field("cluster_type").Fail("the cluster's own resolver settings do not apply beside it", "move them to its dns_cluster_config")
		}
		respectTTL, jitter = own.GetRespectDnsTtl(), own.GetDnsJitter()
		cache.DnsLookupFamily = clusterv3.Cluster_DnsLookupFamily(clusterv3.Cluster_DnsLookupFamily_value[own.GetDnsLookupFamily().String()])
		cache.DnsRefreshRate, cache.DnsMinRefreshRate, cache.TypedDnsResolverConfig = own.GetDnsRefreshRate(), own.GetDnsMinRefreshRate(), own.GetTypedDnsResolverConfig()
		if cache.DnsFailureRefreshRate = nil; own.GetDnsFailureRefreshRate() != nil {
			rate := own.GetDnsFailureRefreshRate()
			cache.DnsFailureRefreshRate = &clusterv3.Cluster_RefreshRate{BaseInterval: rate.GetBaseInterval(), MaxInterval: rate.GetMaxInterval()}
		}
	}
	if cache.GetDnsRefreshRate() == nil {
		cache.DnsRefreshRate = durationpb.New(5 * time.Second)
	}
	if cache.GetDnsMinRefreshRate() == nil {
		// No TTL is shorter.
		cache.DnsMinRefreshRate = durationpb.New(time.Second)
	}
	return cache, dns.Renewal{NeedsTTL: respectTTL, IgnoresTTL: !respectTTL, Jitter: jitter.AsDuration()}
}

// spread picks one of a destination's addresses, of which there are several.
func (d *dynamic) spread(to destination, ips []netip.Addr, ch *choice) (netip.Addr, error) {
	holder, err := d.get(dynamicKey{to, slices.MinFunc(ips, netip.Addr.Compare)})
	if err != nil {
		return netip.Addr{}, err
	}
	sub := holder.subCluster.Load()
	if sub == nil || !slices.Equal(sub.ips, ips) {
		members := make([]balancer.Member[subHost], len(ips))
		// The order of an answer must not decide where a hash leads.
		for i, ip := range slices.SortedFunc(slices.Values(ips), netip.Addr.Compare) {
			members[i] = balancer.Member[subHost]{
				Host: subHost{d.hostTable, dynamicKey{*holder.destination, ip}}, Weight: 1, Address: netip.AddrPortFrom(ip, to.port).String(),
			}
		}
		sub = &subCluster{ips, balancer.New(*d.subOptions, members)}
		holder.subCluster.Store(sub)
	}
	r := balancer.Request{Hash: ch.sel.Hash, Hashed: ch.sel.Hashed}
	if policies := d.subOptions.HashPolicies; policies != nil && ch.req != nil {
		r.Hash, r.Hashed, ch.cookies = policies.Hash(ch.req)
	}
	history := ch.sel.History
	for tried := history.Tried(); ; r.Reselection++ {
		// All are healthy, so one is always found.
		host, _, _ := sub.balancer.PickFor(&r)
		ip := host.key.ip
		if len(tried) == 0 || !history.Avoid.Tried || r.Reselection >= history.Avoid.Reselections || !wasTried(tried, netip.AddrPortFrom(ip, to.port).String()) {
			return ip, nil
		}
	}
}
