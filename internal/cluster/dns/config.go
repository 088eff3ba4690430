package dns

import (
	"log/slog"
	"net"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	dnsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/clusters/dns/v3"
	caresv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/network/dns_resolver/cares/v3"
	getaddrinfov3 "github.com/envoyproxy/go-control-plane/envoy/extensions/network/dns_resolver/getaddrinfo/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const defaultRefresh = 5 * time.Second

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return append(cacheTables(),
		support.Honour(&clusterv3.Cluster_CustomClusterType{}, "name", "typed_config"),
		support.Honour(&clusterv3.Cluster_RefreshRate{}, "base_interval", "max_interval"),
		support.Honour(&dnsv3.DnsCluster{}, "dns_refresh_rate", "dns_failure_refresh_rate", "respect_dns_ttl", "dns_jitter",
			"typed_dns_resolver_config", "dns_lookup_family", "all_addresses_in_single_endpoint", "dns_min_refresh_rate"),
		support.Honour(&dnsv3.DnsCluster_RefreshRate{}, "base_interval", "max_interval"),
		support.Honour(&corev3.DnsResolutionConfig{}, "resolvers", "dns_resolver_options"),
		support.Honour(&corev3.DnsResolverOptions{}, "use_tcp_for_dns_lookups", "no_default_search_domain"),
		support.Honour(&caresv3.CaresDnsResolverConfig{}, "resolvers", "use_resolvers_as_fallback",
			"dns_resolver_options", "query_timeout_seconds", "query_tries").
			Harmless("each query has its own socket", "udp_max_queries", "max_udp_channel_duration", "reinit_channel_on_timeout").
			Harmless("name servers are tried in order", "rotate_nameservers").
			Harmless("a reply too large for UDP is fetched over TCP", "edns0_max_payload_size").
			Harmless("answers are not cached between refreshes", "qcache_max_ttl"),
		support.Honour(&getaddrinfov3.GetAddrInfoDnsResolverConfig{}).
			Harmless("the system's resolver decides this", "num_retries", "num_resolver_threads"),
	)
}

// settings are the fields that a Cluster and a DnsCluster have in common.
type settings interface {
	GetDnsRefreshRate() *durationpb.Duration
	GetDnsJitter() *durationpb.Duration
	GetRespectDnsTtl() bool
}

type refreshRate interface {
	proto.Message
	GetBaseInterval() *durationpb.Duration
	GetMaxInterval() *durationpb.Duration
}

// Compile returns the watcher for the cluster at s, or nil if it does not use DNS.
func Compile(s compile.Scope, cfg *clusterv3.Cluster, log *slog.Logger, cluster stats.Scope) *Watcher {
	w := &Watcher{log: log}
	switch {
	case cfg.GetClusterType() != nil:
		// As in Envoy, the extension's settings replace all of the cluster's own.
		at, typed := s.Field("cluster_type").Field("typed_config"), new(dnsv3.DnsCluster)
		compile.Unpack(at, cfg.GetClusterType().GetTypedConfig(), typed)
		w.Logical = typed.GetAllAddressesInSingleEndpoint()
		w.minRefresh = compile.Duration(typed.GetDnsMinRefreshRate(), 0)
		w.configure(at, typed, typed.GetDnsLookupFamily().String(), typed.GetDnsFailureRefreshRate())
		w.resolver = compileResolver(at, typed.GetTypedDnsResolverConfig(), w.respectTTL)
		refuseOwnResolver(s, cfg)
	case cfg.GetType() == clusterv3.Cluster_STRICT_DNS, cfg.GetType() == clusterv3.Cluster_LOGICAL_DNS:
		w.Logical = cfg.GetType() == clusterv3.Cluster_LOGICAL_DNS
		w.configure(s, cfg, cfg.GetDnsLookupFamily().String(), cfg.GetDnsFailureRefreshRate())
		w.resolver = compileAnyResolver(s, cfg, cfg.GetDnsResolvers(), w.respectTTL)
	default:
		return nil
	}
	w.attempts = cluster.Counter("update_attempt")
	w.successes = cluster.Counter("update_success")
	w.failures = cluster.Counter("update_failure")
	return w
}

// refuseOwnResolver keeps a cluster from naming servers that would never be asked.
func refuseOwnResolver(s compile.Scope, cfg *clusterv3.Cluster) {
	if cfg.GetTypedDnsResolverConfig() != nil || cfg.GetDnsResolutionConfig() != nil || len(cfg.GetDnsResolvers()) > 0 {
		s.Field("cluster_type").Fail("the cluster's own resolver settings do not apply beside it",
			"move them to typed_dns_resolver_config in its typed_config")
	}
}

// configure takes the family by name, since each of the two messages has its own enum.
func (w *Watcher) configure(s compile.Scope, cfg settings, familyName string, onFailure refreshRate) {
	w.family = familyNamed(familyName)
	w.refresh = compile.Duration(cfg.GetDnsRefreshRate(), defaultRefresh)
	w.jitter = compile.Duration(cfg.GetDnsJitter(), 0)
	w.respectTTL = cfg.GetRespectDnsTtl()
	w.onFailure = compileFailureRate(s, onFailure)
}

func familyNamed(name string) family {
	return map[string]family{"V4_ONLY": onlyIPv4, "V6_ONLY": onlyIPv6, "V4_PREFERRED": preferIPv4, "ALL": bothFamilies}[name]
}

// compileFailureRate is given the position of the message that holds cfg, and returns nil if that is unset.
func compileFailureRate(s compile.Scope, cfg refreshRate) *backoff.Policy {
	if !cfg.ProtoReflect().IsValid() {
		return nil
	}
	base := cfg.GetBaseInterval().AsDuration()
	policy := &backoff.Policy{Base: base, Max: compile.Duration(cfg.GetMaxInterval(), 10*base)}
	if policy.Max < base {
		s.Field("dns_failure_refresh_rate").Field("max_interval").Fail("it is less than base_interval", "raise it or remove it")
	}
	return policy
}

// resolverSettings are the fields that a Cluster and a DnsCacheConfig have in common.
type resolverSettings interface {
	GetTypedDnsResolverConfig() *corev3.TypedExtensionConfig
	GetDnsResolutionConfig() *corev3.DnsResolutionConfig
	GetUseTcpForDnsLookups() bool
}

// compileAnyResolver takes the newest of the three ways to configure a resolver.
func compileAnyResolver(s compile.Scope, cfg resolverSettings, servers []*corev3.Address, needsTTL bool) resolver {
	if typed := cfg.GetTypedDnsResolverConfig(); typed != nil {
		return compileResolver(s, typed, needsTTL)
	}
	if older := cfg.GetDnsResolutionConfig(); older != nil {
		return compileCares(s.Field("dns_resolution_config").Field("resolvers"),
			&caresv3.CaresDnsResolverConfig{Resolvers: older.GetResolvers(), DnsResolverOptions: older.GetDnsResolverOptions()}, needsTTL)
	}
	return compileCares(s.Field("dns_resolvers"), &caresv3.CaresDnsResolverConfig{
		Resolvers:          servers,
		DnsResolverOptions: &corev3.DnsResolverOptions{UseTcpForDnsLookups: cfg.GetUseTcpForDnsLookups()},
	}, needsTTL)
}

// compileResolver is given the position of the message that holds typed, which may be nil.
func compileResolver(s compile.Scope, typed *corev3.TypedExtensionConfig, needsTTL bool) resolver {
	at, cares := s.Field("typed_dns_resolver_config").Field("typed_config"), new(caresv3.CaresDnsResolverConfig)
	switch {
	case typed.GetTypedConfig().MessageIs(&getaddrinfov3.GetAddrInfoDnsResolverConfig{}):
		if needsTTL {
			s.Field("respect_dns_ttl").Warn("getaddrinfo tells no TTL, so dns_refresh_rate applies")
		}
		return systemResolver{}
	case typed != nil:
		compile.Unpack(at, typed.GetTypedConfig(), cares)
	}
	return compileCares(at.Field("resolvers"), cares, needsTTL)
}

// compileCares is given the position of the list of servers.
func compileCares(s compile.Scope, cfg *caresv3.CaresDnsResolverConfig, needsTTL bool) resolver {
	c := newClient()
	c.asFallback = cfg.GetUseResolversAsFallback()
	c.tcp = cfg.GetDnsResolverOptions().GetUseTcpForDnsLookups()
	c.noSearch = cfg.GetDnsResolverOptions().GetNoDefaultSearchDomain()
	c.tries = max(int(compile.Uint32(cfg.GetQueryTries(), uint32(c.tries))), 1)
	if seconds := cfg.GetQueryTimeoutSeconds().GetValue(); seconds > 0 {
		c.timeout = time.Duration(min(seconds, 1<<32)) * time.Second
	}
	for i, server := range cfg.GetResolvers() {
		address, ok := compile.Address(s.Index(i), server)
		if ip, isIP := address.(*net.TCPAddr); isIP {
			if ip.Port == 0 {
				ip.Port = 53
			}
			c.servers = append(c.servers, ip.String())
		} else if ok {
			s.Index(i).Fail("a name server cannot be a pipe", "write a socket_address")
		}
	}
	tuned := cfg.GetQueryTries() != nil || cfg.GetQueryTimeoutSeconds() != nil
	if len(c.servers) == 0 && !c.tcp && !c.noSearch && !tuned && !needsTTL {
		return systemResolver{}
	}
	return c
}
