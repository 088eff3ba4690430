package e2e

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/sendling/sendling/internal/cluster/dns/dnstest"
)

func TestSubClustersBalanceAmongTheAddressesOfAHost(t *testing.T) {
	t.Parallel()
	first := startBackend(t, "first")
	_, port, _ := net.SplitHostPort(first.address())
	twin, err := net.Listen("tcp", "127.0.0.2:"+port)
	if err != nil {
		t.Skip("there is no second loopback address:", err)
	}
	second := &httptest.Server{Listener: twin, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, "second")
	})}}
	second.Start()
	t.Cleanup(second.Close)

	names := dnstest.Start(t, map[string][]string{"pair.test": {"127.0.0.1", "127.0.0.2"}, "one.test": {"127.0.0.2"}})
	resolver := "typed_dns_resolver_config: " + extension("cares", "network.dns_resolver.cares.v3.CaresDnsResolverConfig",
		"resolvers: "+list(socketAddress(names.Address.String())), "dns_resolver_options: {no_default_search_domain: true}")
	dynamic := func(name, fields, sub string) string {
		return mapping("name: "+name, "lb_policy: CLUSTER_PROVIDED", fields,
			"cluster_type: "+extension("dynamic", "clusters.dynamic_forward_proxy.v3.ClusterConfig", "sub_clusters_config: "+mapping(sub)))
	}
	route := func(name, fields string) string {
		return mapping("match: {prefix: /"+name+"}", "route: "+mapping("cluster: "+name, fields),
			"typed_per_filter_config: {dfp: "+typed("filters.http.dynamic_forward_proxy.v3.PerRouteConfig", "host_rewrite_header: x-to")+"}")
	}
	const filterType = "filters.http.dynamic_forward_proxy.v3.FilterConfig"
	l := listener{
		filters: []string{extension("dfp", filterType, "sub_cluster_config: {}")},
		routes:  []string{route("hashed", "hash_policy: [{header: {header_name: x-key}}]")},
	}
	for _, name := range []string{"turns", "ttl", "fixed", "often", "jittered", "few", "brief"} {
		l.routes = append(l.routes, route(name, ""))
	}
	guarded := listener{name: "guarded", routes: l.routes, filters: []string{extension("dfp", filterType,
		"dns_cache_config: "+mapping("name: guarded", resolver, "resolved_address_filter: {ranges: [{address_prefix: 127.0.0.2, prefix_len: 32}]}"))}}
	p := balancingProxyWith(t, bootstrap{listeners: []listener{l, guarded}},
		dynamic("turns", resolver, "lb_policy: ROUND_ROBIN"),
		dynamic("hashed", "", "lb_policy: RING_HASH, dns_cluster_config: "+mapping(resolver)),
		dynamic("ttl", resolver+", dns_refresh_rate: 3600s, respect_dns_ttl: true", ""),
		dynamic("fixed", resolver+", dns_refresh_rate: 3600s", "preresolve_clusters: [{address: one.test, port_value: "+port+"}]"),
		dynamic("often", "", "dns_cluster_config: "+mapping(resolver, "dns_refresh_rate: 0.01s")),
		dynamic("jittered", "", "dns_cluster_config: "+mapping(resolver, "dns_refresh_rate: 0.01s, dns_jitter: 1000000000s")),
		dynamic("few", resolver, "max_sub_clusters: 1"),
		dynamic("brief", resolver, "sub_cluster_ttl: 0.01s"))
	client := p.client(h1)

	pair := "pair.test:" + port
	wantEqual(t, "in turn", balancingReach(client, "/turns", "x-to", pair), "first second")
	wantEqual(t, "for a host with one address", balancingReach(client, "/turns", "x-to", "one.test:"+port), "second")
	wantEqual(t, "for a host with none", client.get("/turns", "x-to", "none.test:"+port).status, 503)
	if got := balancingReach(client, "/hashed", "x-to", pair, "x-key", "k"); got != "first" && got != "second" {
		t.Errorf("one key reaches %q, want one address", got)
	}

	newClient(t, p.address("guarded"), h1, nil).get("/turns", "x-to", pair).want(t, 503, "the destination's address is not allowed")
	p.waitLog("cannot judge what is dialled")

	one := "one.test:" + port
	cacheStat := func(cluster, name string) int { return p.stat("dns_cache.sub_clusters." + cluster + "." + name) }
	p.waitStat("dns_cache.sub_clusters.fixed.dns_query_success", 1)
	// The third look-up shows that two TTLs have passed.
	eventually(t, "answers are renewed as their TTL ends", func() bool {
		for _, path := range []string{"/fixed", "/often", "/jittered", "/ttl"} {
			client.get(path, "x-to", one).want(t, 200, "second")
		}
		return cacheStat("ttl", "dns_query_attempt") >= 3 && cacheStat("often", "dns_query_attempt") > 1
	})
	wantEqual(t, "look-ups without respect_dns_ttl", cacheStat("fixed", "dns_query_attempt"), 1)
	wantEqual(t, "look-ups with much jitter", cacheStat("jittered", "dns_query_attempt"), 1)

	for _, path := range []string{"/few", "/brief"} {
		client.get(path, "x-to", one).want(t, 200, "second")
	}
	wantEqual(t, "the status beyond max_sub_clusters", client.get("/few", "x-to", pair).status, 200)
	wantEqual(t, "names that made way", cacheStat("few", "host_overflow"), 1)
	eventually(t, "an unused name is forgotten", func() bool {
		return client.get("/brief", "x-to", pair).status == 200 && cacheStat("brief", "host_removed") > 0
	})
}
