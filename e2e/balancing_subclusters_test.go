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
	client := balancingProxy(t, listener{
		filters: []string{extension("dfp", "filters.http.dynamic_forward_proxy.v3.FilterConfig", "sub_cluster_config: {}")},
		routes:  []string{route("turns", ""), route("hashed", "hash_policy: [{header: {header_name: x-key}}]")},
	},
		dynamic("turns", resolver, "lb_policy: ROUND_ROBIN"),
		dynamic("hashed", "", "lb_policy: RING_HASH, dns_cluster_config: "+mapping(resolver))).client(h1)

	pair := "pair.test:" + port
	wantEqual(t, "in turn", balancingReach(client, "/turns", "x-to", pair), "first second")
	wantEqual(t, "for a host with one address", balancingReach(client, "/turns", "x-to", "one.test:"+port), "second")
	wantEqual(t, "for a host with none", client.get("/turns", "x-to", "none.test:"+port).status, 503)
	if got := balancingReach(client, "/hashed", "x-to", pair, "x-key", "k"); got != "first" && got != "second" {
		t.Errorf("one key reaches %q, want one address", got)
	}
}
