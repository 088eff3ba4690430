package e2e

import (
	"fmt"
	"strings"
	"testing"
)

func TestSocketMatcherPreconnectAndBudgetInterval(t *testing.T) {
	t.Parallel()
	a, sick := startBackend(t, "a"), startBackend(t, "sick")
	sick.sick.Store(true)
	const inputs = "matching.common_inputs.transport_socket.v3."
	// The upstream speaks plaintext, so only an endpoint that is given that socket can be reached.
	sockets := joinNonEmpty([]string{
		transportSocket("Upstream", "sni: up.example.test"),
		"transport_socket_matches: " + list(mapping("name: plain", "transport_socket: "+extension("raw", "transport_sockets.raw_buffer.v3.RawBuffer"))),
		"transport_socket_matcher: {matcher_tree: " + mapping("input: "+extension("way", inputs+"EndpointMetadataInput", "filter: net, path: [{key: way}]"),
			"exact_match_map: {map: {local: {action: "+extension("socket", inputs+"TransportSocketNameAction", "name: plain")+"}}}") + "}",
	})
	way := func(name string) string {
		return localityOf("", a.entry("metadata: {filter_metadata: {net: {way: "+name+"}}}"))
	}
	p := balancingProxy(t, listener{routes: []string{
		balancingRoute("local"), balancingRoute("remote"), balancingRoute("eager"), balancingRoute("typed"),
		balancingRoute("budget", "retry_policy: {retry_on: 5xx, retry_back_off: {base_interval: 0.001s}}"),
	}},
		balancingCluster("local", sockets, way("local")),
		balancingCluster("remote", sockets, way("remote")),
		balancingCluster("eager", "preconnect_policy: {per_upstream_preconnect_ratio: 2.5}", localityOf("", a.entry())),
		balancingCluster("budget", "circuit_breakers: {thresholds: [{retry_budget: {budget_percent: {value: 25}, min_retry_concurrency: 0, budget_interval: 600s}}]}", localityOf("", sick.entry())),
		mapping("name: typed, load_balancing_policy: "+balancingPolicy("cluster_provided.v3.ClusterProvided"),
			"cluster_type: "+extension("original", "clusters.original_dst.v3.OriginalDstCluster", "use_http_header: true, http_header_name: x-to")))
	client := p.client(h1)

	client.get("/local").want(t, 200, "a")
	wantEqual(t, "the status over the cluster's own socket", client.get("/remote").status, 503)
	client.get("/typed", "x-to", a.address()).want(t, 200, "a")

	client.get("/eager").want(t, 200, "a")
	p.waitStat("cluster.eager.upstream_cx_http1_total", 3)

	// The fourth request is the first of which a quarter makes room for a retry.
	balancingTally(client, 4, "/budget")
	wantEqual(t, "retries that were refused", p.stat("cluster.budget.upstream_rq_retry_overflow"), 3)
	wantEqual(t, "retries", p.stat("cluster.budget.upstream_rq_retry"), 1)
}

func TestConnectionsAndWeightedClustersChooseByLabels(t *testing.T) {
	t.Parallel()
	a, b, c, sick := startBackend(t, "a"), startBackend(t, "b"), startBackend(t, "c"), startBackend(t, "sick")
	sick.sick.Store(true)
	labelled := func(labels string) string { return "{filter_metadata: {envoy.lb: {" + labels + "}}}" }
	with := func(b *backend, labels string) string { return b.entry("metadata: " + labelled(labels)) }
	omitting := "retry_policy: {retry_on: 5xx, retry_back_off: {base_interval: 0.001s}, host_selection_retry_max_attempts: 5, retry_host_predicate: " + list(
		extension("canary", "retry.host.omit_canary_hosts.v3.OmitCanaryHostsPredicate"),
		extension("labels", "retry.host.omit_host_metadata.v3.OmitHostMetadataConfig", "metadata_match: "+labelled("v: old"))) + "}"
	config := bootstrap{listeners: []listener{
		{routes: []string{
			balancingRoute("omitting", omitting),
			"{match: {prefix: /}, route: {metadata_match: " + labelled("v: one") + ", weighted_clusters: {clusters: [{name: up, weight: 1, metadata_match: " + labelled("v: two") + "}]}}}",
		}},
		{name: "tcp", network: extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy",
			"stat_prefix: tcp, cluster: up, hash_policy: [{source_ip: {}}], metadata_match: "+labelled("v: one"))},
	}}.String()
	p := startProxy(t, strings.Replace(config, "clusters: []", "clusters: "+list(
		balancingCluster("up", "lb_policy: MAGLEV, lb_subset_config: {subset_selectors: [{keys: [v]}]}", localityOf("", with(a, "v: one"), with(b, "v: one"), with(c, "v: two"))),
		balancingCluster("omitting", "", localityOf("", with(sick, "canary: true"), with(sick, "v: old"), a.entry()))), 1))

	wantEqual(t, "by a weighted cluster's labels", balancingReach(p.client(h1), "/"), "c")
	wantEqual(t, "with retries that omit hosts", balancingReach(p.client(h1), "/omitting"), "a")
	reached := make(map[string]int)
	for range 12 {
		reached[dialRaw(t, p.address("tcp")).send("GET / HTTP/1.1\r\nhost: x\r\n\r\n").reply().body]++
	}
	if got := fmt.Sprint(reached); got != "map[a:12]" && got != "map[b:12]" {
		t.Errorf("connections from one address reach %s, want one endpoint of the subset", got)
	}
}
