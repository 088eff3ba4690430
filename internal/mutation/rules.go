// Package mutation applies the header changes that an external server asks for, as far as
// HeaderMutationRules and HTTP itself allow.
package mutation

import (
	"strings"

	rulesv3 "github.com/envoyproxy/go-control-plane/envoy/config/common/mutation_rules/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&rulesv3.HeaderMutationRules{}, "allow_all_routing", "allow_envoy", "disallow_system", "disallow_all",
			"allow_expression", "disallow_expression", "disallow_is_error"),
	}
}

// Rules say which headers a server may change. The zero value is Envoy's default, which
// protects the routing headers and x-envoy-*.
type Rules struct {
	allowRouting, allowEnvoy, disallowSystem, disallowAll, disallowIsError bool
	// Either may be nil.
	allow, disallow matcher.String
}

// Unrestricted returns the rules of a server that may change any header.
func Unrestricted() Rules { return Rules{allowRouting: true, allowEnvoy: true} }

// CompileRules compiles the rules at s, which may be nil.
func CompileRules(s compile.Scope, cfg *rulesv3.HeaderMutationRules) Rules {
	r := Rules{
		allowRouting:    cfg.GetAllowAllRouting().GetValue(),
		allowEnvoy:      cfg.GetAllowEnvoy().GetValue(),
		disallowSystem:  cfg.GetDisallowSystem().GetValue(),
		disallowAll:     cfg.GetDisallowAll().GetValue(),
		disallowIsError: cfg.GetDisallowIsError().GetValue(),
	}
	if expression := cfg.GetAllowExpression(); expression != nil {
		r.allow = matcher.CompileRegex(s.Field("allow_expression"), expression)
	}
	if expression := cfg.GetDisallowExpression(); expression != nil {
		r.disallow = matcher.CompileRegex(s.Field("disallow_expression"), expression)
	}
	return r
}

// permits takes a name in lower case.
func (r *Rules) permits(name string) bool {
	switch {
	case r.disallow != nil && r.disallow(name):
		return false
	case name == "host" && !r.permitsAuthorityAsHost():
		return false
	case r.allow != nil && r.allow(name):
		return true
	case r.disallowAll:
		return false
	}
	switch name {
	case "host", ":authority", ":method", ":scheme":
		if !r.allowRouting {
			return false
		}
	}
	if strings.HasPrefix(name, ":") || name == "host" {
		return !r.disallowSystem
	}
	return r.allowEnvoy || !strings.HasPrefix(name, "x-envoy")
}

// permitsAuthorityAsHost keeps the other name of :authority from being a way round its ban.
func (r *Rules) permitsAuthorityAsHost() bool { return r.disallow == nil || !r.disallow(":authority") }
