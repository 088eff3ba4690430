package matcher

import (
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	"github.com/sendling/sendling/internal/compile"
)

// CompileQuery compiles a QueryParameterMatcher. find reads a parameter from a path, decoded or not.
func CompileQuery(s compile.Scope, cfg *routev3.QueryParameterMatcher, find func(path, name string) (string, bool)) String {
	name, wantPresent := cfg.GetName(), true
	var matches String
	switch m := cfg.GetQueryParameterMatchSpecifier().(type) {
	case *routev3.QueryParameterMatcher_StringMatch:
		matches = CompileString(s.Field("string_match"), m.StringMatch)
	case *routev3.QueryParameterMatcher_PresentMatch:
		wantPresent = m.PresentMatch
	}
	return func(path string) bool {
		value, found := find(path, name)
		return found == wantPresent && (matches == nil || matches(value))
	}
}
