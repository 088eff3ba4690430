package balancer

import (
	"math"
	"strings"
	"sync/atomic"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	weightedv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/client_side_weighted_round_robin/v3"
	providedv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/cluster_provided/v3"
	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/common/v3"
	leastrequestv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/least_request/v3"
	maglevv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/maglev/v3"
	overridev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/override_host/v3"
	randomv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/random/v3"
	ringhashv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/ring_hash/v3"
	roundrobinv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/round_robin/v3"
	subsetv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/subset/v3"
	wrrlocalityv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/wrr_locality/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/cluster/orca"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	defaultOverprovisioning = 140
	defaultMinClusterSize   = 6
)

// CompileFailover reads an assignment's policy, which may be nil.
func CompileFailover(policy *endpointv3.ClusterLoadAssignment_Policy) Failover {
	return Failover{
		Overprovisioning: compile.Uint32(policy.GetOverprovisioningFactor(), defaultOverprovisioning),
		ByWeight:         policy.GetWeightedPriorityHealth(),
	}
}

// compiler fills in the options of one cluster.
type compiler struct {
	Options
	stats stats.Scope
}

// Compile returns the options that the cluster at s asks for, with the default [Failover].
// cluster is the scope of its statistics.
func Compile(s compile.Scope, cfg *clusterv3.Cluster, cluster stats.Scope) Options {
	c, common := compiler{DefaultOptions(), cluster}, cfg.GetCommonLbConfig()
	if threshold := common.GetHealthyPanicThreshold(); threshold != nil {
		c.PanicThreshold = math.Trunc(threshold.GetValue())
	}
	c.ByLocality = common.GetLocalityWeightedLbConfig() != nil
	c.setZoneAwareness(common.GetZoneAwareLbConfig())
	warnOfIdleTuning(s, cfg)

	if cfg.GetLoadBalancingPolicy() == nil {
		c.setLegacyPolicy(s, cfg)
		return c.Options
	}
	const beside = "do not apply beside load_balancing_policy"
	if common.GetLocalityConfigSpecifier() != nil {
		s.Field("common_lb_config").Fail("its locality settings "+beside, "move them to the policy's locality_lb_config")
	}
	if common.GetConsistentHashingLbConfig() != nil {
		s.Field("common_lb_config").Fail("its hashing settings "+beside, "move them to the policy's consistent_hashing_lb_config")
	}
	if cfg.GetLbSubsetConfig() != nil {
		s.Field("lb_subset_config").Fail("these subsets "+beside, "list the subset policy there")
	}
	c.setTypedPolicy(s.Field("load_balancing_policy"), cfg.GetLoadBalancingPolicy())
	return c.Options
}

// warnOfIdleTuning points out the settings of another policy than the cluster has.
func warnOfIdleTuning(s compile.Scope, cfg *clusterv3.Cluster) {
	m := cfg.ProtoReflect()
	set := m.WhichOneof(m.Descriptor().Oneofs().ByName("lb_config"))
	if set == nil || cfg.GetOriginalDstLbConfig() != nil {
		return
	}
	policy := strings.ToUpper(strings.TrimSuffix(string(set.Name()), "_lb_config"))
	if policy != cfg.GetLbPolicy().String() || cfg.GetLoadBalancingPolicy() != nil {
		s.Field(string(set.Name())).Warn("it applies only with lb_policy: " + policy + " and no load_balancing_policy")
	}
}

func (c *compiler) setLegacyPolicy(s compile.Scope, cfg *clusterv3.Cluster) {
	consistency := cfg.GetCommonLbConfig().GetConsistentHashingLbConfig()
	switch cfg.GetLbPolicy() {
	case clusterv3.Cluster_ROUND_ROBIN:
		c.slowStart = compileSlowStart(s.Field("round_robin_lb_config"), cfg.GetRoundRobinLbConfig().GetSlowStartConfig())
	case clusterv3.Cluster_LEAST_REQUEST:
		at, tuning := s.Field("least_request_lb_config"), cfg.GetLeastRequestLbConfig()
		c.setLeastRequest(at, tuning.GetChoiceCount(), tuning.GetActiveRequestBias())
		c.slowStart = compileSlowStart(at, tuning.GetSlowStartConfig())
	case clusterv3.Cluster_RANDOM:
		c.Policy = Random
	case clusterv3.Cluster_RING_HASH:
		tuning := cfg.GetRingHashLbConfig()
		c.setRingHash(s.Field("ring_hash_lb_config"), tuning, tuning.GetHashFunction() == clusterv3.Cluster_RingHashLbConfig_MURMUR_HASH_2, consistency)
	case clusterv3.Cluster_MAGLEV:
		c.setMaglev(s.Field("maglev_lb_config"), cfg.GetMaglevLbConfig().GetTableSize(), consistency)
	case clusterv3.Cluster_LOAD_BALANCING_POLICY_CONFIG:
		s.Field("lb_policy").Fail("no policy is given", "set load_balancing_policy, or remove this field")
	}
	if cfg.GetLbSubsetConfig() != nil {
		c.setLegacySubsets(s.Field("lb_subset_config"), cfg.GetLbSubsetConfig())
	}
}

// setTypedPolicy takes the first policy of the list that we know.
func (c *compiler) setTypedPolicy(s compile.Scope, cfg *clusterv3.LoadBalancingPolicy) {
	s = s.Field("policies")
	for i, policy := range cfg.GetPolicies() {
		// A policy that cannot be decoded is nil here, and the walk has refused it.
		typed, _ := policy.GetTypedExtensionConfig().GetTypedConfig().UnmarshalNew()
		if c.setPolicyOf(s.Index(i).Field("typed_extension_config").Field("typed_config"), typed) {
			return
		}
	}
	s.Fail("no supported policy is listed", "list one such as round_robin, least_request, random, ring_hash or maglev")
}

func (c *compiler) setPolicyOf(s compile.Scope, policy proto.Message) (known bool) {
	switch cfg := policy.(type) {
	case *roundrobinv3.RoundRobin:
		c.setPolicy(RoundRobin, cfg.GetLocalityLbConfig())
		c.slowStart = compileSlowStart(s, cfg.GetSlowStartConfig())
	case *randomv3.Random:
		c.setPolicy(Random, cfg.GetLocalityLbConfig())
	case *leastrequestv3.LeastRequest:
		c.setPolicy(LeastRequest, cfg.GetLocalityLbConfig())
		c.setLeastRequest(s, cfg.GetChoiceCount(), cfg.GetActiveRequestBias())
		if cfg.GetSelectionMethod() == leastrequestv3.LeastRequest_FULL_SCAN {
			c.Choices = math.MaxUint32
		}
		c.slowStart = compileSlowStart(s, cfg.GetSlowStartConfig())
	case *ringhashv3.RingHash:
		var consistency consistencyConfig = cfg
		if newer := cfg.GetConsistentHashingLbConfig(); newer != nil {
			consistency = newer
		}
		c.setRingHash(s, cfg, cfg.GetHashFunction() == ringhashv3.RingHash_MURMUR_HASH_2, consistency)
		c.setHashPolicy(s, cfg.GetConsistentHashingLbConfig())
		c.ByLocality = cfg.GetLocalityWeightedLbConfig() != nil
	case *maglevv3.Maglev:
		c.setMaglev(s, cfg.GetTableSize(), cfg.GetConsistentHashingLbConfig())
		c.setHashPolicy(s, cfg.GetConsistentHashingLbConfig())
		c.ByLocality = cfg.GetLocalityWeightedLbConfig() != nil
	case *weightedv3.ClientSideWeightedRoundRobin:
		c.Reports, c.slowStart = orca.Compile(s, cfg), compileSlowStart(s, cfg.GetSlowStartConfig())
	case *wrrlocalityv3.WrrLocality:
		c.setTypedPolicy(s.Field("endpoint_picking_policy"), cfg.GetEndpointPickingPolicy())
		c.ByLocality = true
	case *subsetv3.Subset:
		c.setTypedSubsets(s, cfg)
	case *overridev3.OverrideHost:
		c.setTypedPolicy(s.Field("fallback_policy"), cfg.GetFallbackPolicy())
		if c.Override != nil {
			s.Field("fallback_policy").Fail("it is override_host again", "list all the sources in one")
		}
		c.Override = compileOverride(s, cfg)
	case *providedv3.ClusterProvided:
		s.Fail("only an ORIGINAL_DST, aggregate or dynamic forward proxy cluster chooses its own endpoint", "list a policy such as round_robin")
	default:
		return false
	}
	return true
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
