package matcher

import (
	"strconv"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"

	"github.com/sendling/sendling/internal/compile"
)

// Message is a request or a response.
type Message interface {
	Lookup(name string) (value string, found bool)
}

// Headers is a list of header matchers.
type Headers []header

// MatchAll is true for an empty list.
func (h Headers) MatchAll(msg Message) bool {
	for i := range h {
		if !h[i].match(msg) {
			return false
		}
	}
	return true
}

// MatchAny is false for an empty list.
func (h Headers) MatchAny(msg Message) bool {
	for i := range h {
		if h[i].match(msg) {
			return true
		}
	}
	return false
}

type header struct {
	name string
	// value is nil when only presence matters.
	value          String
	wantPresent    bool
	invert         bool
	missingIsEmpty bool
}

func (h *header) match(msg Message) bool {
	value, found := msg.Lookup(h.name)
	found = found || h.missingIsEmpty
	if h.value == nil {
		return (found == h.wantPresent) != h.invert
	}
	// A missing header fails even an inverted matcher.
	return found && h.value(value) != h.invert
}

// CompileHeaders compiles a list of HeaderMatchers. s is the list's position.
func CompileHeaders(s compile.Scope, list []*routev3.HeaderMatcher) Headers {
	headers := make(Headers, len(list))
	for i, cfg := range list {
		headers[i] = compileHeader(s.Index(i), cfg)
	}
	return headers
}

// CompileHeader compiles a HeaderMatcher that stands alone.
func CompileHeader(s compile.Scope, cfg *routev3.HeaderMatcher) Headers {
	return Headers{compileHeader(s, cfg)}
}

func compileHeader(s compile.Scope, cfg *routev3.HeaderMatcher) header {
	present, isPresence := cfg.GetHeaderMatchSpecifier().(*routev3.HeaderMatcher_PresentMatch)
	return header{
		name:           LowerASCII(cfg.GetName()),
		value:          compileHeaderValue(s, cfg),
		wantPresent:    !isPresence || present.PresentMatch,
		invert:         cfg.GetInvertMatch(),
		missingIsEmpty: cfg.GetTreatMissingHeaderAsEmpty(),
	}
}

func compileHeaderValue(s compile.Scope, cfg *routev3.HeaderMatcher) String {
	var pattern matcherv3.StringMatcher
	switch m := cfg.GetHeaderMatchSpecifier().(type) {
	case *routev3.HeaderMatcher_StringMatch:
		return CompileString(s.Field("string_match"), m.StringMatch)
	case *routev3.HeaderMatcher_SafeRegexMatch:
		return CompileRegex(s.Field("safe_regex_match"), m.SafeRegexMatch)
	case *routev3.HeaderMatcher_RangeMatch:
		return func(value string) bool {
			n, err := strconv.ParseInt(value, 10, 64)
			return err == nil && m.RangeMatch.GetStart() <= n && n < m.RangeMatch.GetEnd()
		}
	case *routev3.HeaderMatcher_ExactMatch:
		if m.ExactMatch == "" {
			// Envoy takes an empty exact_match to mean any value.
			return func(string) bool { return true }
		}
		pattern.MatchPattern = &matcherv3.StringMatcher_Exact{Exact: m.ExactMatch}
	case *routev3.HeaderMatcher_PrefixMatch:
		pattern.MatchPattern = &matcherv3.StringMatcher_Prefix{Prefix: m.PrefixMatch}
	case *routev3.HeaderMatcher_SuffixMatch:
		pattern.MatchPattern = &matcherv3.StringMatcher_Suffix{Suffix: m.SuffixMatch}
	case *routev3.HeaderMatcher_ContainsMatch:
		pattern.MatchPattern = &matcherv3.StringMatcher_Contains{Contains: m.ContainsMatch}
	default:
		return nil
	}
	return CompileString(s, &pattern)
}
