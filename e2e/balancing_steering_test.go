package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
)

// balancingKeys returns the body that each of some keys in x-key gets, and fails if one gets several.
func balancingKeys(t *testing.T, c *client, path string) (bodies string) {
	t.Helper()
	for key := range 40 {
		answers := balancingTally(c, 2, path, "x-key", fmt.Sprint(key))
		for body := range answers {
			bodies += body
		}
		if len(answers) != 1 {
			t.Fatalf("%s: key %d goes to %v", path, key, answers)
		}
	}
	return bodies
}

func TestHashKeepsAKeyWithAnEndpoint(t *testing.T) {
	t.Parallel()
	a, b, c := startBackend(t, "a"), startBackend(t, "b"), startBackend(t, "c")
	all := localityOf("", a.entry(), b.entry(), c.entry())
	named := func(b *backend, name string) string {
		return mapping("endpoint: " + mapping("hostname: "+name, "address: "+socketAddress(b.address())))
	}
	keyed := func(b *backend, key string) string {
		return b.entry("metadata: {filter_metadata: {envoy.lb: {hash_key: " + key + "}}}")
	}
	const byKey, byOther = "hash_policy: [{header: {header_name: x-key}}]", "hash_policy: [{header: {header_name: x-other}}]"
	maglev := func(fields ...string) string {
		return "load_balancing_policy: " + balancingPolicy("maglev.v3.Maglev", fields...)
	}
	withOptions := func(policy string) string {
		return "lb_policy: MAGLEV, typed_extension_protocol_options: {envoy.extensions.upstreams.http.v3.HttpProtocolOptions: " +
			typed("upstreams.http.v3.HttpProtocolOptions", "explicit_http_config: {http_protocol_options: {}}", policy) + "}"
	}
	zones := joinNonEmpty([]string{localityOf("locality: {zone: a}, load_balancing_weight: 1", a.entry()), localityOf("locality: {zone: b}, load_balancing_weight: 9", b.entry()),
		localityOf("locality: {zone: c}", c.entry())})
	const byZone = "locality_weighted_lb_config: {}"
	p := balancingProxy(t, listener{routes: []string{
		balancingRoute("zoned-ring"), balancingRoute("zoned-maglev"), balancingRoute("zoned-legacy"),
		balancingRoute("ring", byKey), balancingRoute("murmur", byKey), balancingRoute("maglev", byKey), balancingRoute("typed", byOther),
		balancingRoute("options", byOther), balancingRoute("hostnames", byKey), balancingRoute("labels", byKey), balancingRoute("cookie"),
	}},
		balancingCluster("ring", "lb_policy: RING_HASH, ring_hash_lb_config: {minimum_ring_size: 300}", all),
		balancingCluster("murmur", "load_balancing_policy: "+balancingPolicy("ring_hash.v3.RingHash", "hash_function: MURMUR_HASH_2, minimum_ring_size: 300"), all),
		balancingCluster("zoned-ring", "load_balancing_policy: "+balancingPolicy("ring_hash.v3.RingHash", byZone), zones),
		balancingCluster("zoned-maglev", maglev(byZone), zones),
		balancingCluster("zoned-legacy", "lb_policy: RING_HASH, common_lb_config: "+mapping(byZone), zones),
		balancingCluster("maglev", "lb_policy: MAGLEV", all),
		balancingCluster("typed", maglev("consistent_hashing_lb_config: "+mapping(byKey)), all),
		balancingCluster("options", withOptions(byKey), all),
		balancingCluster("hostnames", maglev("consistent_hashing_lb_config: {use_hostname_for_hashing: true}"), localityOf("", named(a, "one"), named(b, "two"))),
		balancingCluster("labels", maglev(), localityOf("", keyed(b, "one"), keyed(a, "two"))),
		balancingCluster("cookie", withOptions("hash_policy: [{cookie: {name: key, ttl: 60s}}]"), all))
	client := p.client(h1)

	ring, table := balancingKeys(t, client, "/ring"), balancingKeys(t, client, "/maglev")
	if strings.Trim(ring, ring[:1]) == "" || strings.Trim(table, table[:1]) == "" || ring == table || ring == balancingKeys(t, client, "/murmur") {
		t.Errorf("keys go to %s and %s; want them spread, and differently by each policy", ring, table)
	}
	wantEqual(t, "the ring's size", p.stat("cluster.ring.ring_hash_lb.size"), 300)
	wantEqual(t, "by the policy's own hash_policy", balancingKeys(t, client, "/typed"), table)
	wantEqual(t, "by the cluster's own hash_policy", balancingKeys(t, client, "/options"), table)
	wantEqual(t, "with the same names for the other endpoints",
		strings.NewReplacer("a", "b", "b", "a").Replace(balancingKeys(t, client, "/labels")), balancingKeys(t, client, "/hostnames"))
	wantEqual(t, "endpoints reached without a key", len(balancingTally(client, 100, "/maglev")), 3)
	for _, path := range []string{"/zoned-ring", "/zoned-maglev", "/zoned-legacy"} {
		if got := balancingTally(client, 200, path); got["a"] == 0 || got["a"] > 60 || got["c"] != 0 {
			t.Errorf("%s: answers = %v, want a tenth from a and the rest from b", path, got)
		}
	}

	first := client.get("/cookie")
	cookie, _, _ := strings.Cut(first.header.Get("set-cookie"), ";")
	wantContains(t, "the cookie", cookie, "key=")
	wantEqual(t, "with the cookie, on another connection", balancingReach(p.client(h1), "/cookie", "cookie", cookie), first.body)
}

func TestBoundedLoadSpreadsAHotKey(t *testing.T) {
	t.Parallel()
	arrived, release := make(chan string), make(chan struct{})
	holding := func(name string) *backend {
		return &backend{upstream: startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
			arrived <- name
			<-release
			_, _ = io.WriteString(w, name)
		})}
	}
	client := balancingProxy(t, listener{routes: []string{balancingRoute("up", "hash_policy: [{header: {header_name: x-key}}]")}},
		balancingCluster("up", "lb_policy: RING_HASH, common_lb_config: {consistent_hashing_lb_config: {hash_balance_factor: 100}}",
			localityOf("", holding("a").entry(), holding("b").entry()))).client(h1)
	var requests sync.WaitGroup
	held := make(map[string]int)
	for range 10 {
		requests.Go(func() { _, _ = client.try(client.request("GET", "/up", nil, "x-key", "hot")) })
		held[receive(t, "a request", arrived)]++
	}
	close(release)
	requests.Wait()
	if held["a"] < 4 || held["b"] < 4 {
		t.Errorf("requests under way = %v, want them about even", held)
	}
}

func TestSubsetsAndRetriesChooseByLabels(t *testing.T) {
	t.Parallel()
	a, b, c, sick := startBackend(t, "a"), startBackend(t, "b"), startBackend(t, "c"), startBackend(t, "sick")
	sick.sick.Store(true)
	labelled := func(labels string) string { return "{filter_metadata: {envoy.lb: {" + labels + "}}}" }
	versions := localityOf("", a.entry("metadata: "+labelled("v: one")), b.entry("metadata: "+labelled("v: one")), c.entry("metadata: "+labelled("v: two")))
	matching := func(path, cluster, labels string) string {
		return mapping("match: {prefix: "+path+"}", "route: {cluster: "+cluster+", metadata_match: "+labelled(labels)+"}")
	}
	const selectors = "subset_selectors: [{keys: [v]}]"
	otherHost := "retry_policy: {retry_on: 5xx, num_retries: 1, retry_back_off: {base_interval: 0.001s}, host_selection_retry_max_attempts: 200, retry_host_predicate: " +
		list(extension("previous", "retry.host.previous_hosts.v3.PreviousHostsPredicate")) + "}"
	otherPriority := "retry_policy: {retry_on: 5xx, num_retries: 1, retry_back_off: {base_interval: 0.001s}, retry_priority: " +
		extension("previous", "retry.priority.previous_priorities.v3.PreviousPrioritiesConfig", "update_frequency: 1") + "}"
	p := balancingProxy(t, listener{routes: []string{
		matching("/one", "legacy", "v: one"), matching("/two", "typed", "v: two"), matching("/absent", "legacy", "v: three"), matching("/default", "typed", "v: three"),
		balancingRoute("hashed", otherHost, "hash_policy: [{header: {header_name: x-key}}]"), balancingRoute("levels", otherPriority), balancingRoute("chain", otherPriority),
	}},
		balancingCluster("legacy", "lb_subset_config: "+mapping(selectors), versions),
		balancingCluster("typed", "load_balancing_policy: "+balancingPolicy("subset.v3.Subset", selectors, "fallback_policy: DEFAULT_SUBSET, default_subset: {v: one}",
			"subset_lb_policy: "+balancingPolicy("round_robin.v3.RoundRobin")), versions),
		balancingCluster("hashed", "lb_policy: RING_HASH", localityOf("", sick.entry(), a.entry())),
		balancingCluster("levels", "", localityOf("", sick.entry()), localityOf("priority: 1", b.entry())),
		balancingCluster("sick", "", localityOf("", sick.entry())),
		balancingCluster("spare", "", localityOf("", c.entry())),
		mapping("name: chain, lb_policy: CLUSTER_PROVIDED, cluster_type: "+extension("aggregate", "clusters.aggregate.v3.ClusterConfig", "clusters: [sick, spare]")))
	client := p.client(h1)

	for path, want := range map[string]string{"/one": "a b", "/two": "c", "/absent": "no healthy upstream", "/default": "a b", "/levels": "b", "/chain": "c"} {
		wantEqual(t, path, balancingReach(client, path), want)
	}
	wantEqual(t, "with retries on another endpoint", balancingKeys(t, client, "/hashed"), strings.Repeat("a", 40))
	for name, want := range map[string]int{"active": 2, "selected": 12, "fallback": 12} {
		wantEqual(t, name, p.stat("cluster.typed.lb_subsets_"+name), want)
	}
}

func TestSubsetOptions(t *testing.T) {
	t.Parallel()
	a, b, c := startBackend(t, "a"), startBackend(t, "b"), startBackend(t, "c")
	labelled := func(labels string) string { return "{filter_metadata: {envoy.lb: {" + labels + "}}}" }
	zones := joinNonEmpty([]string{
		localityOf("locality: {zone: small}, load_balancing_weight: 1", a.entry("metadata: "+labelled("v: one, stage: prod"))),
		localityOf("locality: {zone: large}, load_balancing_weight: 6", b.entry("metadata: "+labelled("v: one, stage: dev")), c.entry("metadata: "+labelled("v: two, stage: [prod, dev]"))),
	})
	const (
		byV, byBoth = "subset_selectors: [{keys: [v]}], ", "subset_selectors: [{keys: [v]}, {keys: [v, stage]"
		toNobody    = byV + "fallback_policy: DEFAULT_SUBSET, default_subset: {v: none}"
	)
	// want is who answers, or how often each does in 28 requests.
	tests := []struct{ options, criteria, want string }{
		{byV + "fallback_policy: ANY_ENDPOINT", "v: none", "a b c"},
		{toNobody, "v: none", "no healthy upstream"},
		{toNobody + ", panic_mode_any: true", "v: none", "a b c"},
		{"subset_selectors: [{keys: [stage]}]", "stage: dev", "b"},
		{"subset_selectors: [{keys: [stage]}], list_as_any: true", "stage: dev", "b c"},
		{"subset_selectors: [{keys: [v], single_host_per_subset: true}]", "v: one", "a"},
		{byBoth + ", fallback_policy: NO_FALLBACK}], fallback_policy: ANY_ENDPOINT", "v: one, stage: qa", "no healthy upstream"},
		{byBoth + ", fallback_policy: KEYS_SUBSET, fallback_keys_subset: [v]}]", "v: two, stage: qa", "c"},
		{byBoth + "}], metadata_fallback_policy: FALLBACK_LIST", "v: one, fallback_list: [{stage: qa}, {stage: dev}, {stage: prod}]", "b"},
		{byV + "allow_redundant_keys: true", "v: two, other: x", "c"},
		{byV + "locality_weight_aware: true", "v: one", "map[a:4 b:24]"},
		{byV + "locality_weight_aware: true, scale_locality_weight: true", "v: one", "map[a:7 b:21]"},
	}
	var routes, clusters []string
	wants := make(map[string]string)
	for i, tt := range tests {
		const byZone = "locality_weighted_lb_config: {}"
		inner := balancingPolicy("round_robin.v3.RoundRobin", "locality_lb_config: "+mapping(byZone))
		forms := map[string]string{"typed": "load_balancing_policy: " + balancingPolicy("subset.v3.Subset", tt.options, "subset_lb_policy: "+inner)}
		if !strings.Contains(tt.options, "redundant") {
			forms["legacy"] = "common_lb_config: " + mapping(byZone) + ", lb_subset_config: " + mapping(tt.options)
		}
		for form, fields := range forms {
			name := fmt.Sprintf("%s%02d", form, i)
			routes, clusters = append(routes, balancingRoute(name, "metadata_match: "+labelled(tt.criteria))), append(clusters, balancingCluster(name, fields, zones))
			wants["/"+name] = tt.want
		}
	}
	client := balancingProxy(t, listener{routes: routes}, clusters...).client(h1)
	for path, want := range wants {
		if strings.HasPrefix(want, "map") {
			wantEqual(t, path, fmt.Sprint(balancingTally(client, 28, path)), want)
		} else {
			wantEqual(t, path, balancingReach(client, path), want)
		}
	}
}
