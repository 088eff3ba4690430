package balancer

import (
	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/common/v3"
	leastrequestv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/least_request/v3"
	maglevv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/maglev/v3"
	overridev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/override_host/v3"
	randomv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/random/v3"
	ringhashv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/ring_hash/v3"
	roundrobinv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/round_robin/v3"
	subsetv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/subset/v3"
	wrrlocalityv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/wrr_locality/v3"

	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	slowStart := []string{"slow_start_window", "aggression", "min_weight_percent"}
	selector := []string{"keys", "single_host_per_subset", "fallback_policy", "fallback_keys_subset"}
	subsets := []string{"fallback_policy", "default_subset", "subset_selectors", "locality_weight_aware", "scale_locality_weight",
		"panic_mode_any", "list_as_any", "metadata_fallback_policy"}
	return []support.Table{
		support.Honour(&clusterv3.Cluster_CommonLbConfig{}, "healthy_panic_threshold", "ignore_new_hosts_until_first_hc",
			"locality_weighted_lb_config", "zone_aware_lb_config", "consistent_hashing_lb_config", "override_host_status",
			"close_connections_on_host_set_change").
			Harmless("every change of endpoints applies at once", "update_merge_window"),
		support.Honour(&corev3.HealthStatusSet{}, "statuses"),
		support.Honour(&clusterv3.Cluster_CommonLbConfig_LocalityWeightedLbConfig{}),
		support.Honour(&clusterv3.Cluster_CommonLbConfig_ZoneAwareLbConfig{}, "fail_traffic_on_panic", "routing_enabled", "min_cluster_size"),
		support.Honour(&clusterv3.Cluster_CommonLbConfig_ConsistentHashingLbConfig{}, "use_hostname_for_hashing", "hash_balance_factor"),
		support.Honour(&clusterv3.Cluster_RoundRobinLbConfig{}, "slow_start_config"),
		support.Honour(&clusterv3.Cluster_LeastRequestLbConfig{}, "choice_count", "active_request_bias", "slow_start_config"),
		support.Honour(&clusterv3.Cluster_RingHashLbConfig{}, "minimum_ring_size", "maximum_ring_size", "hash_function"),
		support.Honour(&clusterv3.Cluster_MaglevLbConfig{}, "table_size"),
		support.Honour(&clusterv3.Cluster_SlowStartConfig{}, slowStart...),
		support.Honour(&clusterv3.Cluster_LbSubsetConfig{}, subsets...),
		support.Honour(&clusterv3.Cluster_LbSubsetConfig_LbSubsetSelector{}, selector...),

		support.Honour(&clusterv3.LoadBalancingPolicy{}, "policies"),
		support.Honour(&clusterv3.LoadBalancingPolicy_Policy{}, "typed_extension_config"),
		support.Honour(&roundrobinv3.RoundRobin{}, "locality_lb_config", "slow_start_config"),
		support.Honour(&randomv3.Random{}, "locality_lb_config"),
		support.Honour(&leastrequestv3.LeastRequest{}, "choice_count", "active_request_bias", "selection_method", "locality_lb_config", "slow_start_config").
			Refused("write selection_method: FULL_SCAN", "enable_full_scan"),
		support.Honour(&ringhashv3.RingHash{}, "hash_function", "minimum_ring_size", "maximum_ring_size",
			"use_hostname_for_hashing", "hash_balance_factor", "consistent_hashing_lb_config", "locality_weighted_lb_config"),
		support.Honour(&maglevv3.Maglev{}, "table_size", "consistent_hashing_lb_config", "locality_weighted_lb_config"),
		support.Honour(&subsetv3.Subset{}, append(subsets, "allow_redundant_keys", "subset_lb_policy")...),
		support.Honour(&subsetv3.Subset_LbSubsetSelector{}, selector...),
		support.Honour(&overridev3.OverrideHost{}, "override_host_sources", "selected_host_key", "fallback_policy"),
		support.Honour(&overridev3.OverrideHost_OverrideHostSource{}, "header", "metadata"),
		support.Honour(&wrrlocalityv3.WrrLocality{}, "endpoint_picking_policy"),
		support.Honour(&commonv3.SlowStartConfig{}, slowStart...),
		support.Honour(&commonv3.ConsistentHashingLbConfig{}, "hash_policy", "use_hostname_for_hashing", "hash_balance_factor"),
		support.Honour(&commonv3.LocalityLbConfig{}, "locality_weighted_lb_config", "zone_aware_lb_config"),
		support.Honour(&commonv3.LocalityLbConfig_LocalityWeightedLbConfig{}),
		support.Honour(&commonv3.LocalityLbConfig_ZoneAwareLbConfig{}, "fail_traffic_on_panic", "routing_enabled", "min_cluster_size",
			"force_local_zone", "force_locality_direct_routing", "locality_basis"),
		support.Honour(&commonv3.LocalityLbConfig_ZoneAwareLbConfig_ForceLocalZone{}, "min_size"),
	}
}
