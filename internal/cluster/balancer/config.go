package balancer

import (
	"math"
	"sync/atomic"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/common/v3"
	leastrequestv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/least_request/v3"
	randomv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/random/v3"
	roundrobinv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/round_robin/v3"
	wrrlocalityv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/wrr_locality/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	defaultOverprovisioning = 140
	defaultMinClusterSize   = 6
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&clusterv3.Cluster_CommonLbConfig{}, "healthy_panic_threshold", "ignore_new_hosts_until_first_hc",
			"locality_weighted_lb_config", "zone_aware_lb_config").
			Harmless("every change of endpoints applies at once", "update_merge_window").
			Harmless("no supported filter chooses a host", "override_host_status"),
		support.Honour(&clusterv3.Cluster_CommonLbConfig_LocalityWeightedLbConfig{}),
		support.Honour(&clusterv3.Cluster_CommonLbConfig_ZoneAwareLbConfig{}, "fail_traffic_on_panic", "routing_enabled", "min_cluster_size"),
		support.Honour(&clusterv3.Cluster_RoundRobinLbConfig{}),
		support.Honour(&clusterv3.Cluster_LeastRequestLbConfig{}, "choice_count", "active_request_bias"),
		support.Honour(&clusterv3.LoadBalancingPolicy{}, "policies"),
		support.Honour(&clusterv3.LoadBalancingPolicy_Policy{}, "typed_extension_config"),
		support.Honour(&roundrobinv3.RoundRobin{}, "locality_lb_config"),
		support.Honour(&randomv3.Random{}, "locality_lb_config"),
		support.Honour(&leastrequestv3.LeastRequest{}, "choice_count", "active_request_bias", "selection_method", "locality_lb_config"),
		support.Honour(&wrrlocalityv3.WrrLocality{}, "endpoint_picking_policy"),
		support.Honour(&commonv3.LocalityLbConfig{}, "locality_weighted_lb_config", "zone_aware_lb_config"),
		support.Honour(&commonv3.LocalityLbConfig_LocalityWeightedLbConfig{}),
		support.Honour(&commonv3.LocalityLbConfig_ZoneAwareLbConfig{}, "fail_traffic_on_panic", "routing_enabled", "min_cluster_size",
			"force_local_zone", "force_locality_direct_routing", "locality_basis"),
		support.Honour(&commonv3.LocalityLbConfig_ZoneAwareLbConfig_ForceLocalZone{}, "min_size"),
	}
}

// CompileFailover reads an assignment's policy, which may be nil.
func CompileFailover(policy *endpointv3.ClusterLoadAssignment_Policy) Failover {
	return Failover{
		Overprovisioning: compile.Uint32(policy.GetOverprovisioningFactor(), defaultOverprovisioning),
		ByWeight:         policy.GetWeightedPriorityHealth(),
	}
}

// Compile returns the options that the cluster at s asks for, with the default [Failover].
func Compile(s compile.Scope, cfg *clusterv3.Cluster) Options {
	opts, common := DefaultOptions(), cfg.GetCommonLbConfig()
	if threshold := common.GetHealthyPanicThreshold(); threshold != nil {
		opts.PanicThreshold = math.Trunc(threshold.GetValue())
	}
	opts.ByLocality = common.GetLocalityWeightedLbConfig() != nil
	opts.setZoneAwareness(common.GetZoneAwareLbConfig())

	switch {
	case cfg.GetLoadBalancingPolicy() != nil:
		if common.GetLocalityConfigSpecifier() != nil {
			s.Field("common_lb_config").Fail("its locality settings do not apply beside load_balancing_policy", "move them to the policy's locality_lb_config")
		}
		opts.setTypedPolicy(s.Field("load_balancing_policy"), cfg.GetLoadBalancingPolicy())
	case cfg.GetLbPolicy() == clusterv3.Cluster_LEAST_REQUEST:
		tuning := cfg.GetLeastRequestLbConfig()
		opts.setLeastRequest(s.Field("least_request_lb_config"), tuning.GetChoiceCount(), tuning.GetActiveRequestBias())
		return opts
	case cfg.GetLbPolicy() == clusterv3.Cluster_RANDOM:
		opts.Policy = Random
	case cfg.GetLbPolicy() == clusterv3.Cluster_LOAD_BALANCING_POLICY_CONFIG:
		s.Field("lb_policy").Fail("no policy is given", "set load_balancing_policy, or remove this field")
	}
	if cfg.GetLeastRequestLbConfig() != nil {
		s.Field("least_request_lb_config").Warn("it applies only with lb_policy: LEAST_REQUEST and no load_balancing_policy")
	}
	return opts
}

// setTypedPolicy takes the first policy of the list that we know.
func (o *Options) setTypedPolicy(s compile.Scope, cfg *clusterv3.LoadBalancingPolicy) {
	s = s.Field("policies")
	for i, policy := range cfg.GetPolicies() {
		// A policy that cannot be decoded is nil here, and the walk has refused it.
		typed, _ := policy.GetTypedExtensionConfig().GetTypedConfig().UnmarshalNew()
		at := s.Index(i).Field("typed_extension_config").Field("typed_config")
		switch typed := typed.(type) {
		case *roundrobinv3.RoundRobin:
			o.setPolicy(RoundRobin, typed.GetLocalityLbConfig())
		case *randomv3.Random:
			o.setPolicy(Random, typed.GetLocalityLbConfig())
		case *leastrequestv3.LeastRequest:
			o.setPolicy(LeastRequest, typed.GetLocalityLbConfig())
			o.setLeastRequest(at, typed.GetChoiceCount(), typed.GetActiveRequestBias())
			if typed.GetSelectionMethod() == leastrequestv3.LeastRequest_FULL_SCAN {
				o.Choices = math.MaxUint32
			}
		case *wrrlocalityv3.WrrLocality:
			o.setTypedPolicy(at.Field("endpoint_picking_policy"), typed.GetEndpointPickingPolicy())
			o.ByLocality = true
		default:
			continue
		}
		return
	}
	s.Fail("no supported policy is listed", "list the round_robin, least_request or random policy")
}

func (o *Options) setPolicy(policy Policy, localities *commonv3.LocalityLbConfig) {
	o.Policy = policy
	o.ByLocality = localities.GetLocalityWeightedLbConfig() != nil
	cfg := localities.GetZoneAwareLbConfig()
	o.setZoneAwareness(cfg)
	o.zones.byWeight = cfg.GetLocalityBasis() == commonv3.LocalityLbConfig_ZoneAwareLbConfig_HEALTHY_HOSTS_WEIGHT
	if force := cfg.GetForceLocalZone(); force != nil || cfg.GetForceLocalityDirectRouting() {
		o.zones.forceAt = max(uint64(force.GetMinSize().GetValue()), 1)
	}
}

// zoneAwareConfig is what the two messages of that name have in common.
type zoneAwareConfig interface {
	GetFailTrafficOnPanic() bool
	GetRoutingEnabled() *typev3.Percent
	GetMinClusterSize() *wrapperspb.UInt64Value
}

func (o *Options) setZoneAwareness(cfg zoneAwareConfig) {
	o.FailOnPanic = cfg.GetFailTrafficOnPanic()
	o.zones = zoneSettings{enabledPercent: 100, minClusterSize: defaultMinClusterSize}
	if enabled := cfg.GetRoutingEnabled(); enabled != nil {
		o.zones.enabledPercent = uint32(enabled.GetValue())
	}
	if minimum := cfg.GetMinClusterSize(); minimum != nil {
		o.zones.minClusterSize = minimum.GetValue()
	}
}

// RouteByZone turns zone-aware routing on, in options that [Compile] returned. It follows
// whatever fleet holds, and counts in the cluster's scope.
func (o *Options) RouteByZone(fleet *atomic.Pointer[Fleet], cluster stats.Scope) {
	o.zoning = &zoning{
		fleet:      fleet,
		direct:     cluster.Counter("lb_zone_routing_all_directly"),
		sampled:    cluster.Counter("lb_zone_routing_sampled"),
		crossZone:  cluster.Counter("lb_zone_routing_cross_zone"),
		noCapacity: cluster.Counter("lb_zone_no_capacity_left"),
		tooSmall:   cluster.Counter("lb_zone_cluster_too_small"),
		fleetNotOK: cluster.Counter("lb_local_cluster_not_ok"),
	}
}

func (o *Options) setLeastRequest(s compile.Scope, choices *wrapperspb.UInt32Value, bias *corev3.RuntimeDouble) {
	o.Policy = LeastRequest
	o.Choices = compile.Uint32(choices, o.Choices)
	if bias == nil {
		return
	}
	fallback := bias.GetDefaultValue()
	if fallback < 0 || math.IsNaN(fallback) {
		s.Field("active_request_bias").Field("default_value").Failf("write 0 or more", "%v is not a usable bias", fallback)
	}
	current := runtimekeys.Float(s, bias.GetRuntimeKey(), fallback)
	o.Bias = func() float64 {
		if value := current.Load(); value >= 0 {
			return value
		}
		return fallback
	}
}
