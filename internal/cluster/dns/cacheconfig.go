package dns

import (
	"context"
	"slices"
	"time"

	dfpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/dynamic_forward_proxy/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/tasks"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func cacheTables() []support.Table {
	return []support.Table{
		support.Honour(&dfpv3.DnsCacheConfig{}, "name", "dns_lookup_family", "dns_refresh_rate", "dns_min_refresh_rate",
			"host_ttl", "max_hosts", "disable_dns_refresh_on_failure", "dns_failure_refresh_rate", "dns_cache_circuit_breaker",
			"use_tcp_for_dns_lookups", "dns_resolution_config", "typed_dns_resolver_config", "preresolve_hostnames",
			"dns_query_timeout", "resolved_address_filter").
			Refused("remove it: answers are kept only in memory", "key_value_config"),
		support.Honour(&dfpv3.DnsCacheCircuitBreakers{}, "max_pending_requests"),
	}
}

// Caches are one proxy's, by name. They own every look-up, since a request may be waiting for
// one when its cache is released. Only the configuration lock guards them.
type Caches struct {
	root    stats.Scope
	holders []*holder

	ctx     context.Context
	cancel  context.CancelFunc
	lookups tasks.Group
}

// holder is one place in the configuration that names a cache.
type holder struct {
	User
	cfg   *dfpv3.DnsCacheConfig
	cache *Cache
}

// User is who asks for a cache.
type User struct {
	// Cluster is empty for a filter.
	Cluster string
	// Mark is the packet mark for its queries, or zero.
	Mark uint32
	Renewal
}

// Renewal is what a DNS cluster can say of when to ask again, and a DnsCacheConfig cannot. With
// the zero value a TTL counts if the resolver happens to tell it.
type Renewal struct {
	// NeedsTTL chooses a resolver that tells it, and IgnoresTTL goes by the refresh rate alone.
	NeedsTTL, IgnoresTTL bool
	// Jitter is the most that is added to the life of an answer.
	Jitter time.Duration
}

// NewCaches returns an empty set.
func NewCaches(root stats.Scope) *Caches {
	all := &Caches{root: root}
	all.ctx, all.cancel = context.WithCancel(context.Background())
	all.lookups.Start()
	return all
}

// Close ends the look-ups and waits for them.
func (all *Caches) Close() {
	all.cancel()
	all.lookups.Close()
}

// Acquire returns the cache at s, which is held until s's release. All who name a cache must
// agree on it, except that a cluster may differ from the version that it replaces.
func (all *Caches) Acquire(s compile.Scope, cfg *dfpv3.DnsCacheConfig, user User) *Cache {
	// It is compiled even if it exists, so that each place is told of its own mistakes.
	h := &holder{User: user, cfg: cfg, cache: all.compile(s, cfg, user)}
	disagrees, shared := false, false
	for _, other := range all.holders {
		switch {
		case other.cfg.GetName() != cfg.GetName():
		case !proto.Equal(other.cfg, cfg):
			disagrees = disagrees || user.Cluster == "" || other.Cluster != user.Cluster
		case other.Mark == user.Mark && other.Renewal == user.Renewal:
			h.cache, shared = other.cache, true
		}
	}
	if disagrees {
		s.Failf("give it the same settings everywhere, or another name", "DNS cache %q is already in use with different settings", cfg.GetName())
	}
	if !shared {
		h.cache.stats = newCacheStats(all.root.Sub("dns_cache").Sub(cfg.GetName()))
	}
	all.holders = append(all.holders, h)
	s.OnStart(func() error {
		h.cache.preresolve()
		return nil
	})
	s.OnRelease(func() { all.release(h) })
	return h.cache
}

func (all *Caches) release(h *holder) {
	all.holders = slices.DeleteFunc(all.holders, func(other *holder) bool { return other == h })
	if !slices.ContainsFunc(all.holders, func(other *holder) bool { return other.cache == h.cache }) {
		h.cache.retire()
	}
}

func (all *Caches) compile(s compile.Scope, cfg *dfpv3.DnsCacheConfig, user User) *Cache {
	const defaultLimit = 1024
	c := &Cache{
		owner:         all,
		resolver:      marked(compileAnyResolver(s, cfg, nil, user.NeedsTTL), user.Mark),
		renewal:       user.Renewal,
		family:        familyNamed(cfg.GetDnsLookupFamily().String()),
		guard:         compileGuard(s.Field("resolved_address_filter"), cfg.GetResolvedAddressFilter()),
		refresh:       compile.Duration(cfg.GetDnsRefreshRate(), time.Minute),
		minRefresh:    compile.Duration(cfg.GetDnsMinRefreshRate(), 5*time.Second),
		onFailure:     compileFailureRate(s, cfg.GetDnsFailureRefreshRate()),
		retriesAtOnce: cfg.GetDisableDnsRefreshOnFailure(),
		timeout:       compile.Duration(cfg.GetDnsQueryTimeout(), 5*time.Second),
		maxLookups:    int(compile.Uint32(cfg.GetDnsCacheCircuitBreaker().GetMaxPendingRequests(), defaultLimit)),
		MaxHosts:      int(compile.Uint32(cfg.GetMaxHosts(), defaultLimit)),
		HostTTL:       compile.Duration(cfg.GetHostTtl(), 5*time.Minute),
		entries:       make(map[string]*entry),
		pending:       make(map[string]*lookup),
	}
	c.met = c.guard.demand()
	for i, address := range cfg.GetPreresolveHostnames() {
		host, ok := ParseHost(address.GetAddress())
		if !ok {
			s.Field("preresolve_hostnames").Index(i).Field("address").Failf("write the name alone", "%q is not a host name", address.GetAddress())
		} else if !host.IsAddress() {
			c.early = append(c.early, host.name)
		}
	}
	return c
}

type cacheStats struct {
	attempts, successes, failures, timeouts   *stats.Counter
	added, changed, removed, evicted, refused *stats.Counter
	lookupOverflow                            *stats.Counter
	hosts                                     *stats.Gauge
	release                                   func()
}

func newCacheStats(scope stats.Scope) cacheStats {
	scope, release := scope.Hold()
	return cacheStats{
		attempts:       scope.Counter("dns_query_attempt"),
		successes:      scope.Counter("dns_query_success"),
		failures:       scope.Counter("dns_query_failure"),
		timeouts:       scope.Counter("dns_query_timeout"),
		added:          scope.Counter("host_added"),
		changed:        scope.Counter("host_address_changed"),
		removed:        scope.Counter("host_removed"),
		evicted:        scope.Counter("host_overflow"),
		refused:        scope.Counter("dns_address_filter_out"),
		lookupOverflow: scope.Counter("dns_rq_pending_overflow"),
		hosts:          scope.Gauge("num_hosts"),
		release:        release,
	}
}
