package cluster

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	dynamicv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/clusters/dynamic_forward_proxy/v3"
	dfpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/dynamic_forward_proxy/v3"

	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/cluster/dns"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/telemetry/logging"
)

// dynamic is a dynamic forward proxy: it has an endpoint for each host and port that its clients name.
type dynamic struct {
	*hostTable[dynamicKey]
	cache       *dns.Cache
	defaultPort uint16
	// byName is true if the next hop is told the name, and resolves it.
	byName   bool
	warnings logging.Throttle
	// subOptions is nil unless each address of a host is an endpoint.
	subOptions *balancer.Options
}

// dynamicKey has no ip unless that is the endpoint's one address.
type dynamicKey struct {
	destination
	ip netip.Addr
}

func isDynamic(cfg *clusterv3.Cluster) bool {
	return cfg.GetClusterType().GetTypedConfig().MessageIs((*dynamicv3.ClusterConfig)(nil))
}

func (c *Cluster) compileDynamic(s compile.Scope, cfg *clusterv3.Cluster) {
	at, typed := s.Field("cluster_type").Field("typed_config"), new(dynamicv3.ClusterConfig)
	compile.Unpack(at, cfg.GetClusterType().GetTypedConfig(), typed)
	if typed.GetClusterImplementationSpecifier() == nil {
		at.Field("dns_cache_config").Fail("there is no DNS cache", "add one, as in {name: NAME}")
	}
	c.refuseListing(s, cfg, "a dynamic forward proxy cluster")
	d, cache, cacheAt := &dynamic{defaultPort: 80}, typed.GetDnsCacheConfig(), at.Field("dns_cache_config")
	user := dns.User{Cluster: c.name, Mark: socket.MarkAmong(c.connector.binding.options)}
	if sub := typed.GetSubClustersConfig(); sub != nil {
		cacheAt = at.Field("sub_clusters_config")
		d.subOptions = c.compileSubClusters(s, cfg, sub)
		cache, user.Renewal = c.subClusterCache(s, cfg, sub)
	} else if cfg.GetTypedDnsResolverConfig() != nil || cfg.GetDnsResolutionConfig() != nil || len(cfg.GetDnsResolvers()) > 0 {
		s.Field("cluster_type").Fail("the cluster's own resolver settings do not apply beside it", "move them to its dns_cache_config")
	}
	c.http.settleDynamicNames(at, typed.GetAllowInsecureClusterOptions())

	way := c.sockets.match(nil, nil)
	d.byName = way.passesNames()
	if way.tls != nil {
		d.defaultPort = 443
	}
	d.cache = c.manager.dnsCaches.Acquire(cacheAt, cache, user)
	d.hostTable = newHostTable(s, c, d.cache.MaxHosts, d.cache.HostTTL, func(key dynamicKey) *endpoint {
		to := key.destination
		e := c.newEndpoint(endpointKey{address: to.String()}, &target{hostname: to.authority(d.defaultPort)}, []net.Addr{to})
		e.weight, e.destination = 1, &to
		if key.ip.IsValid() {
			e.moveTo(withPort([]netip.Addr{key.ip}, to.port))
		}
		return e
	})
	d.elastic, d.own = true, func(key dynamicKey) dynamicKey { return dynamicKey{destination{key.host.Clone(), key.port}, key.ip} }
	c.onDemand = d
	c.members.assign(emptyAssignment())
}

// settleDynamicNames has TLS name and verify each destination, unless s, the cluster's extension, lets that be turned off.
func (o *httpOptions) settleDynamicNames(s compile.Scope, allowInsecure bool) {
	switch {
	case o.names.header != "":
		s.Fail("override_auto_sni_header would verify another host than the one that is dialled", "remove it")
	case !o.names.stated && (!o.typed || !allowInsecure):
		o.names.sni, o.names.verify = true, true
	case !allowInsecure && (!o.names.sni || !o.names.verify):
		s.Fail("any host with a trusted certificate could pass for the destination",
			"set auto_sni and auto_san_validation in upstream_http_protocol_options, or set allow_insecure_cluster_options")
	}
}

func (d *dynamic) pick(life lifetime, info *message.Info, req *message.Request, sel extension.Selection) (*endpoint, []string, error) {
	ch := choice{info: info, req: req, sel: sel}
	e, err := d.choose(life, &ch)
	return e, ch.cookies, err
}

func (d *dynamic) choose(life lifetime, ch *choice) (*endpoint, error) {
	info, req := ch.info, ch.req
	to, err := destinationOf(stateOf(info), info.Conn, req, d.defaultPort)
	if err == nil {
		err = d.checkDemands(stateOf(info), to.host)
	}
	var ips []netip.Addr
	if err == nil {
		ips, err = d.resolve(life.Context(), d.cache, to.host)
	}
	if err != nil {
		d.cluster.stats.noneHealthy.Inc()
		d.cluster.connector.log.Debug("the destination is not dialled", "error", err)
		recordFailure(info, err)
		return nil, err
	}
	if d.subOptions != nil && len(ips) > 1 {
		ip, err := d.spread(to, ips, ch)
		if err != nil {
			return nil, err
		}
		return d.get(dynamicKey{to, ip})
	}
	e, err := d.get(dynamicKey{destination: to})
	if err == nil && !slices.Equal(e.location.Load().ips, ips) {
		// Nothing resolves the name again, so these are what is dialled.
		addresses := withPort(ips, to.port)
		e.location.Store(&location{addresses: addresses, text: addresses[0].String(), ips: ips})
	}
	return e, err
}

var errOtherAddressFilter = errors.New("a filter has a resolved_address_filter that the cluster lacks, and so cannot judge what is dialled; " +
	"give the cluster the filter's dns_cache_config")

// checkDemands refuses traffic that has passed a filter with another address filter than the cluster's.
func (d *dynamic) checkDemands(state message.State, host dns.Host) error {
	if d.cache.Meets(state) {
		return nil
	}
	if d.warnings.Allow(10 * time.Second) {
		d.cluster.connector.log.Warn("refusing traffic", "error", errOtherAddressFilter)
	}
	return &message.DestinationError{Fault: message.AddressRefused, Host: host.String(), Err: errOtherAddressFilter}
}

// resolve returns no address if that is left to the next hop.
func (d *dynamic) resolve(ctx context.Context, cache *dns.Cache, host dns.Host) ([]netip.Addr, error) {
	if d.byName {
		return nil, cache.Vet(host)
	}
	return cache.Resolve(ctx, host)
}

// DNSCache implements [extension.Clusters].
func (m *Manager) DNSCache(s compile.Scope, cfg *dfpv3.DnsCacheConfig) extension.DNSCache {
	if cfg == nil {
		return filterCache{manager: m}
	}
	return filterCache{m, m.dnsCaches.Acquire(s, cfg, dns.User{Mark: socket.MarkAmong(m.binding.options)})}
}

// filterCache is a DNS cache as a filter holds it.
type filterCache struct {
	manager *Manager
	// cache is nil to use each cluster's own.
	cache *dns.Cache
}

// For implements [extension.DNSCache].
func (f filterCache) For(cluster string) (extension.DestinationCheck, bool) {
	if c := f.manager.inService(cluster); c != nil {
		if d, ok := c.onDemand.(*dynamic); ok {
			return destinationCheck{d, cmp.Or(f.cache, d.cache)}, true
		}
	}
	return nil, false
}

type destinationCheck struct {
	cluster *dynamic
	cache   *dns.Cache
}

// Check implements [extension.DestinationCheck].
func (c destinationCheck) Check(req *message.Request, state message.State) error {
	to, err := destinationOf(state, nil, req, c.cluster.defaultPort)
	if err != nil {
		return err
	}
	_, err = c.cluster.resolve(req.Context(), c.cache, to.host)
	return err
}
