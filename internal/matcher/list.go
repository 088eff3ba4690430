package matcher

import (
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"

	"github.com/sendling/sendling/internal/compile"
)

// Strings is a compiled ListStringMatcher. It is nil if that has no patterns.
type Strings []String

// CompileStrings compiles a ListStringMatcher, which may be nil.
func CompileStrings(s compile.Scope, cfg *matcherv3.ListStringMatcher) (list Strings) {
	for i, pattern := range cfg.GetPatterns() {
		list = append(list, CompileString(s.Field("patterns").Index(i), pattern))
	}
	return list
}

// Match reports whether any pattern matches.
func (list Strings) Match(value string) bool {
	for _, matches := range list {
		if matches(value) {
			return true
		}
	}
	return false
}
