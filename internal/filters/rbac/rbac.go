// Package rbac is Envoy's role-based access control, as an HTTP filter and a network filter.
package rbac

import (
	"strings"

	xdsmatcherv3 "github.com/cncf/xds/go/xds/type/matcher/v3"
	rbacv3 "github.com/envoyproxy/go-control-plane/envoy/config/rbac/v3"
	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/rbac/v3"
	networkv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/rbac/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/rbac"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Extension registers envoy.filters.http.rbac and envoy.filters.network.rbac.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: append(rbac.Tables(),
			support.Honour(&httpv3.RBAC{},
				"rules", "matcher", "rules_stat_prefix", "shadow_rules", "shadow_matcher", "shadow_rules_stat_prefix", "track_per_rule_stats"),
			support.Honour(&httpv3.RBACPerRoute{}, "rbac"),
			support.Honour(&networkv3.RBAC{},
				"rules", "matcher", "shadow_rules", "shadow_matcher", "shadow_rules_stat_prefix", "stat_prefix", "enforcement_type", "delay_deny"),
		),
		HTTPFilter:    extension.NewFactory(compileHTTPFilter),
		RouteConfig:   extension.NewFactory(compileRouteRules),
		NetworkFilter: extension.NewFactory(compileNetworkFilter),
	}
}

// policies is the configuration of either filter.
type policies interface {
	GetRules() *rbacv3.RBAC
	GetMatcher() *xdsmatcherv3.Matcher
	GetShadowRules() *rbacv3.RBAC
	GetShadowMatcher() *xdsmatcherv3.Matcher
}

func compileEngines(ctx extension.Context, cfg policies, layer rbac.Layer) (enforced, shadow *rbac.Engine) {
	s, in := ctx.Scope, rbac.Surroundings{Layer: layer, Stats: ctx.RootStats, Node: ctx.Node}
	either := func(prefix string, rules *rbacv3.RBAC, matcher *xdsmatcherv3.Matcher) *rbac.Engine {
		if matcher == nil {
			return rbac.Compile(s.Field(prefix+"rules"), rules, in)
		}
		if rules != nil {
			s.Field(prefix + "rules").Warn(prefix + "matcher takes their place, as in Envoy")
		}
		return rbac.CompileMatcher(s.Field(prefix+"matcher"), matcher, in)
	}
	return either("", cfg.GetRules(), cfg.GetMatcher()), either("shadow_", cfg.GetShadowRules(), cfg.GetShadowMatcher())
}

// Where a LOG action leaves its hint for access logs.
const (
	hintNamespace = "envoy.common"
	hintKey       = "access_log_hint"
)

// tally counts the verdicts of enforced or of shadow rules.
type tally struct {
	scope           stats.Scope
	prefix          string
	allowed, denied *stats.Counter
}

func newTally(scope stats.Scope, group, prefix string) tally {
	scope = below(scope.Sub("rbac"), group)
	return tally{scope, prefix, scope.Counter(prefix + "allowed"), scope.Counter(prefix + "denied")}
}

func below(scope stats.Scope, name string) stats.Scope {
	if name = strings.TrimSuffix(name, "."); name != "" {
		return scope.Sub(name)
	}
	return scope
}

func (t *tally) count(v rbac.Verdict, byPolicy bool) {
	if v.Allowed {
		t.allowed.Inc()
	} else {
		t.denied.Inc()
	}
	if byPolicy && v.Matched {
		t.scope.Sub("policy").Sub(v.Policy).Counter(t.prefix + result(v)).Inc()
	}
}

func result(v rbac.Verdict) string {
	if v.Allowed {
		return "allowed"
	}
	return "denied"
}

// verdictKeys name a verdict in dynamic metadata.
type verdictKeys struct{ policy, result string }

func shadowKeys(prefix string) verdictKeys {
	return verdictKeys{prefix + "shadow_effective_policy_id", prefix + "shadow_engine_result"}
}

func enforcedKeys(prefix string) verdictKeys {
	return verdictKeys{prefix + rbac.EnforcedPolicyKey, prefix + "enforced_engine_result"}
}

func (k verdictKeys) record(v rbac.Verdict, namespace string, set func(namespace, key string, value *structpb.Value)) {
	if v.Matched {
		set(namespace, k.policy, structpb.NewStringValue(v.Policy))
	}
	set(namespace, k.result, structpb.NewStringValue(result(v)))
}
