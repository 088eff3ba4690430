package balancer

import (
	"cmp"
	"slices"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	subsetv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/subset/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// fallback is where a request goes whose criteria name no subset.
type fallback uint8

const (
	asTheCluster fallback = iota
	toNone
	toAll
	toDefault
	toFewerKeys
)

// fallbackNamed goes by name, since each of four messages has its own enum.
func fallbackNamed(name string) fallback {
	return map[string]fallback{"NO_FALLBACK": toNone, "ANY_ENDPOINT": toAll, "DEFAULT_SUBSET": toDefault, "KEYS_SUBSET": toFewerKeys}[name]
}

type subsetSettings struct {
	selectors []selector
	fallback  fallback
	defaults  *structpb.Struct

	byLocality, scaleLocalities                        bool
	panicToAll, listAsAny, fallbackList, redundantKeys bool

	selected, fellBack, panicked, created, removed *stats.Counter
	active, duplicated                             *stats.Gauge
}

// selector makes a subset of each combination of values that hosts have for its keys, which are sorted.
type selector struct {
	keys, fewerKeys []string
	fallback        fallback
	single          bool
}

// subsetConfig is what lb_subset_config and the subset policy have in common.
type subsetConfig interface {
	GetDefaultSubset() *structpb.Struct
	GetLocalityWeightAware() bool
	GetScaleLocalityWeight() bool
	GetPanicModeAny() bool
	GetListAsAny() bool
}

type selectorConfig interface {
	GetKeys() []string
	GetFallbackKeysSubset() []string
	GetSingleHostPerSubset() bool
}

// setLegacySubsets follows Envoy, for which a configuration without selectors is none.
func (c *compiler) setLegacySubsets(s compile.Scope, cfg *clusterv3.Cluster_LbSubsetConfig) {
	if len(cfg.GetSubsetSelectors()) == 0 {
		s.Warn("there are no subset_selectors, so any endpoint serves any request")
		return
	}
	settings := c.setSubsets(s, cfg, fallbackNamed(cfg.GetFallbackPolicy().String()))
	settings.fallbackList = cfg.GetMetadataFallbackPolicy() == clusterv3.Cluster_LbSubsetConfig_FALLBACK_LIST
	for i, one := range cfg.GetSubsetSelectors() {
		settings.addSelector(s.Field("subset_selectors").Index(i), one, fallbackNamed(one.GetFallbackPolicy().String()))
	}
}

func (c *compiler) setTypedSubsets(s compile.Scope, cfg *subsetv3.Subset) {
	c.setTypedPolicy(s.Field("subset_lb_policy"), cfg.GetSubsetLbPolicy())
	if c.subsets != nil || c.Override != nil {
		s.Field("subset_lb_policy").Fail("this policy cannot be used within a subset", "list one that picks an endpoint; override_host can have subset as its fallback_policy")
	}
	settings := c.setSubsets(s, cfg, fallbackNamed(cfg.GetFallbackPolicy().String()))
	settings.fallbackList = cfg.GetMetadataFallbackPolicy() == subsetv3.Subset_FALLBACK_LIST
	for i, one := range cfg.GetSubsetSelectors() {
		settings.addSelector(s.Field("subset_selectors").Index(i), one, fallbackNamed(one.GetFallbackPolicy().String()))
	}
	if settings.redundantKeys = cfg.GetAllowRedundantKeys(); settings.redundantKeys {
		// The selector that uses most of a request's criteria wins.
		slices.SortStableFunc(settings.selectors, func(a, b selector) int { return cmp.Compare(len(b.keys), len(a.keys)) })
	}
}

func (c *compiler) setSubsets(s compile.Scope, cfg subsetConfig, otherwise fallback) *subsetSettings {
	if cfg.GetLocalityWeightAware() && !c.ByLocality {
		s.Field("locality_weight_aware").Fail("the policy does not use locality weights", "set locality_weighted_lb_config too, or remove this field")
	}
	c.subsets = &subsetSettings{
		fallback:        otherwise,
		defaults:        cfg.GetDefaultSubset(),
		byLocality:      cfg.GetLocalityWeightAware(),
		scaleLocalities: cfg.GetScaleLocalityWeight(),
		panicToAll:      cfg.GetPanicModeAny(),
		listAsAny:       cfg.GetListAsAny(),
		selected:        c.stats.Counter("lb_subsets_selected"),
		fellBack:        c.stats.Counter("lb_subsets_fallback"),
		panicked:        c.stats.Counter("lb_subsets_fallback_panic"),
		created:         c.stats.Counter("lb_subsets_created"),
		removed:         c.stats.Counter("lb_subsets_removed"),
		active:          c.stats.Gauge("lb_subsets_active"),
		duplicated:      c.stats.Gauge("lb_subsets_single_host_per_subset_duplicate"),
	}
	return c.subsets
}

func (s *subsetSettings) addSelector(at compile.Scope, cfg selectorConfig, otherwise fallback) {
	asSet := func(keys []string) []string { return slices.Compact(slices.Sorted(slices.Values(keys))) }
	added := selector{keys: asSet(cfg.GetKeys()), fewerKeys: asSet(cfg.GetFallbackKeysSubset()), fallback: otherwise, single: cfg.GetSingleHostPerSubset()}
	foreign := slices.ContainsFunc(added.fewerKeys, func(key string) bool { return !slices.Contains(added.keys, key) })
	switch fewer := at.Field("fallback_keys_subset"); {
	case otherwise != toFewerKeys && len(added.fewerKeys) > 0:
		fewer.Fail("it applies only with fallback_policy: KEYS_SUBSET", "set that, or remove it")
	case otherwise == toFewerKeys && (foreign || len(added.fewerKeys) == 0 || len(added.fewerKeys) == len(added.keys)):
		fewer.Fail("KEYS_SUBSET needs some of the selector's keys, and not all", "list the keys to keep")
	case len(added.keys) > 0:
		s.selectors = append(s.selectors, added)
	}
}
