package e2e

import (
	"maps"
	"slices"
	"strings"
	"testing"
)

// balancingCluster is a static cluster of the given LocalityLbEndpoints.
func balancingCluster(name, fields string, localities ...string) string {
	return mapping("name: "+name, fields, "load_assignment: "+mapping("cluster_name: "+name, "endpoints: "+list(localities...)))
}

// balancingPolicy is a LoadBalancingPolicy with one entry, of a type below load_balancing_policies.
func balancingPolicy(policyType string, fields ...string) string {
	return "{policies: [{typed_extension_config: " + extension("policy", "load_balancing_policies."+policyType, fields...) + "}]}"
}

// balancingRoute sends the path /name to the cluster of that name.
func balancingRoute(name string, fields ...string) string {
	return mapping("match: {prefix: /"+name+"}", "route: "+mapping("cluster: "+name, joinNonEmpty(fields)))
}

func balancingProxy(t *testing.T, l listener, clusters ...string) *proxy {
	return balancingProxyWith(t, bootstrap{listeners: []listener{l}}, clusters...)
}

// balancingProxyWith takes a bootstrap that has no clusters.
func balancingProxyWith(t *testing.T, b bootstrap, clusters ...string) *proxy {
	return startProxy(t, strings.Replace(b.String(), "clusters: []", "clusters: "+list(clusters...), 1))
}

// balancingTally counts the bodies of some answers to the same request.
func balancingTally(c *client, requests int, path string, headers ...string) map[string]int {
	answers := make(map[string]int)
	for range requests {
		answers[c.get(path, headers...).body]++
	}
	return answers
}

// balancingReach names the bodies that a request can get, in order and with spaces between them.
func balancingReach(c *client, path string, headers ...string) string {
	return strings.Join(slices.Sorted(maps.Keys(balancingTally(c, 12, path, headers...))), " ")
}
