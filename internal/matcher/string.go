// Package matcher compiles Envoy's matchers of strings, headers, metadata and filter state.
package matcher

import (
	"errors"
	"regexp"
	"regexp/syntax"
	"strings"

	xdscorev3 "github.com/cncf/xds/go/xds/core/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&matcherv3.StringMatcher{}, "exact", "prefix", "suffix", "contains", "safe_regex", "ignore_case"),
		support.Honour(&matcherv3.ListStringMatcher{}, "patterns"),
		support.Honour(&matcherv3.RegexMatcher{}, "regex", "google_re2"),
		support.Honour(&matcherv3.RegexMatcher_GoogleRE2{}).Harmless("matching takes linear time at any size", "max_program_size"),
		support.Honour(&routev3.HeaderMatcher{},
			"name", "exact_match", "safe_regex_match", "range_match", "present_match", "prefix_match", "suffix_match",
			"contains_match", "string_match", "invert_match", "treat_missing_header_as_empty"),
		support.Honour(&matcherv3.MetadataMatcher{}, "filter", "path", "value", "invert"),
		support.Honour(&matcherv3.MetadataMatcher_PathSegment{}, "key"),
		support.Honour(&matcherv3.ValueMatcher{},
			"null_match", "double_match", "string_match", "bool_match", "present_match", "list_match", "or_match"),
		support.Honour(&matcherv3.ValueMatcher_NullMatch{}),
		support.Honour(&matcherv3.DoubleMatcher{}, "range", "exact"),
		support.Honour(&typev3.DoubleRange{}, "start", "end"),
		support.Honour(&matcherv3.ListMatcher{}, "one_of"),
		support.Honour(&matcherv3.OrMatcher{}, "value_matchers"),
		support.Honour(&matcherv3.FilterStateMatcher{}, "key", "string_match", "address_match"),
		support.Honour(&matcherv3.AddressMatcher{}, "ranges", "invert_match"),
		support.Honour(&xdscorev3.CidrRange{}, "address_prefix", "prefix_len"),
	}
}

// String reports whether a value matches.
type String func(value string) bool

// CompileString compiles a StringMatcher.
func CompileString(s compile.Scope, cfg *matcherv3.StringMatcher) String {
	var compare func(value, pattern string) bool
	var pattern string
	switch p := cfg.GetMatchPattern().(type) {
	case *matcherv3.StringMatcher_Exact:
		compare, pattern = func(value, pattern string) bool { return value == pattern }, p.Exact
	case *matcherv3.StringMatcher_Prefix:
		compare, pattern = strings.HasPrefix, p.Prefix
	case *matcherv3.StringMatcher_Suffix:
		compare, pattern = strings.HasSuffix, p.Suffix
	case *matcherv3.StringMatcher_Contains:
		compare, pattern = strings.Contains, p.Contains
	case *matcherv3.StringMatcher_SafeRegex:
		return CompileRegex(s.Field("safe_regex"), p.SafeRegex)
	default:
		// The walk has refused any other pattern, and a missing one.
		return matchNothing
	}
	if cfg.GetIgnoreCase() {
		pattern = LowerASCII(pattern)
		return func(value string) bool { return compare(LowerASCII(value), pattern) }
	}
	return func(value string) bool { return compare(value, pattern) }
}

// CompileRegex compiles a RegexMatcher, which must match the whole value.
func CompileRegex(s compile.Scope, cfg *matcherv3.RegexMatcher) String {
	// Checked alone first, so that an unbalanced ")" cannot escape the anchors.
	if compileSearch(s, cfg) == nil {
		return matchNothing
	}
	anchored := compileSearch(s, &matcherv3.RegexMatcher{Regex: `^(?:` + cfg.GetRegex() + `)$`})
	if anchored == nil {
		return matchNothing
	}
	return anchored.MatchString
}

// compileSearch compiles a RegexMatcher that may match anywhere. It returns nil if that fails.
func compileSearch(s compile.Scope, cfg *matcherv3.RegexMatcher) *regexp.Regexp {
	re, err := regexp.Compile(cfg.GetRegex())
	if err != nil {
		// The error itself quotes the expression, which may be there to match a credential.
		cause := "it is not a valid regular expression"
		if invalid, ok := errors.AsType[*syntax.Error](err); ok {
			cause += ": " + invalid.Code.String()
		}
		s.Field("regex").Fail(cause, "use RE2 syntax, which has no look-around or back-references")
	}
	return re
}

func matchNothing(string) bool { return false }

// LowerASCII lowers A to Z only. Unicode folding would let "K" (the Kelvin sign) match "k".
func LowerASCII(text string) string {
	isUpper := func(r rune) bool { return 'A' <= r && r <= 'Z' }
	if !strings.ContainsFunc(text, isUpper) {
		return text
	}
	lowered := []byte(text)
	for i, c := range lowered {
		if isUpper(rune(c)) {
			lowered[i] = c + 'a' - 'A'
		}
	}
	return string(lowered)
}
