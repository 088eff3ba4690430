// Package statsconfig compiles a bootstrap's stats_config: which statistics are shown, with
// which tags, and in which buckets.
package statsconfig

import (
	"slices"

	metricsv3 "github.com/envoyproxy/go-control-plane/envoy/config/metrics/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&metricsv3.StatsConfig{},
			"stats_tags", "use_all_default_tags", "allow_default_tag_overrides", "stats_matcher", "histogram_bucket_settings"),
		support.Honour(&metricsv3.TagSpecifier{}, "tag_name", "regex", "fixed_value"),
		support.Honour(&metricsv3.StatsMatcher{}, "reject_all", "exclusion_list", "inclusion_list"),
		support.Honour(&metricsv3.HistogramBucketSettings{}, "match", "buckets").Harmless("a histogram has only its buckets", "bins"),
	}
}

// Compile compiles cfg, which may be nil. flagTags are those of --stats-tag, as name:value.
func Compile(s compile.Scope, cfg *metricsv3.StatsConfig, flagTags []string) (rules stats.Rules) {
	if !s.Tolerate("stats_config is left out", func() { rules = compileRules(s, cfg, flagTags) }) {
		return compileRules(s, nil, flagTags)
	}
	return rules
}

func compileRules(s compile.Scope, cfg *metricsv3.StatsConfig, flagTags []string) stats.Rules {
	return stats.Rules{
		Shows:   compileMatcher(s.Field("stats_matcher"), cfg.GetStatsMatcher()),
		Relabel: compileTags(s.Field("stats_tags"), cfg, flagTags),
		Bounds:  compileBuckets(s.Field("histogram_bucket_settings"), cfg.GetHistogramBucketSettings()),
	}
}

func compileMatcher(s compile.Scope, cfg *metricsv3.StatsMatcher) func(name string) bool {
	switch {
	case cfg.GetRejectAll():
		return func(string) bool { return false }
	case cfg.GetInclusionList() != nil:
		return matcher.CompileStrings(s.Field("inclusion_list"), cfg.GetInclusionList()).Match
	case cfg.GetExclusionList() != nil:
		excludes := matcher.CompileStrings(s.Field("exclusion_list"), cfg.GetExclusionList()).Match
		return func(name string) bool { return !excludes(name) }
	}
	return nil
}

func compileBuckets(s compile.Scope, list []*metricsv3.HistogramBucketSettings) func(name string) []float64 {
	if len(list) == 0 {
		return nil
	}
	patterns, bounds := make([]matcher.String, len(list)), make([][]float64, len(list))
	for i, cfg := range list {
		patterns[i] = matcher.CompileString(s.Index(i).Field("match"), cfg.GetMatch())
		bounds[i] = slices.Sorted(slices.Values(cfg.GetBuckets()))
	}
	return func(name string) []float64 {
		if i := slices.IndexFunc(patterns, func(matches matcher.String) bool { return matches(name) }); i >= 0 {
			return bounds[i]
		}
		return nil
	}
}
