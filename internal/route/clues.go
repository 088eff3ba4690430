package route

import (
	"regexp/syntax"
	"unicode"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	"github.com/sendling/sendling/internal/matcher"
)

// clues hold for every request that a rule matches. They need not be all that the rule asks for.
type clues struct {
	// pathStart is in lower case, and is what the path starts with if that is put in lower case too.
	pathStart string
	headers   []exactHeader
}

// exactHeader is a value that a header must have.
type exactHeader struct{ name, value string }

// findClues takes a match, and what it was compiled to.
func findClues(cfg *routev3.RouteMatch, compiled *Match) (c clues) {
	switch p := cfg.GetPathSpecifier().(type) {
	case *routev3.RouteMatch_Prefix:
		c.pathStart = p.Prefix
	case *routev3.RouteMatch_Path:
		c.pathStart = p.Path
	case *routev3.RouteMatch_PathSeparatedPrefix:
		c.pathStart = p.PathSeparatedPrefix
	case *routev3.RouteMatch_SafeRegex:
		c.pathStart = literalStart(p.SafeRegex.GetRegex())
	case *routev3.RouteMatch_PathMatchPolicy:
		c.pathStart = literalStart(compiled.template.Expression())
	}
	c.pathStart = matcher.LowerASCII(c.pathStart)
	for _, header := range cfg.GetHeaders() {
		var value string
		switch m := header.GetHeaderMatchSpecifier().(type) {
		case *routev3.HeaderMatcher_ExactMatch:
			value = m.ExactMatch
		case *routev3.HeaderMatcher_StringMatch:
			if !m.StringMatch.GetIgnoreCase() {
				value = m.StringMatch.GetExact()
			}
		}
		if value != "" && !header.GetInvertMatch() {
			c.headers = append(c.headers, exactHeader{matcher.LowerASCII(header.GetName()), value})
		}
	}
	return c
}

// literalStart returns what any text starts with, but for the case of ASCII letters, if the
// whole of it matches a regular expression.
func literalStart(expression string) string {
	re, err := syntax.Parse(expression, syntax.Perl)
	if err != nil {
		return ""
	}
	start, _ := appendLiteral(nil, re)
	return string(start)
}

// appendLiteral also reports whether it has appended all that re matches.
func appendLiteral(text []byte, re *syntax.Regexp) (_ []byte, whole bool) {
	switch re.Op {
	case syntax.OpBeginText, syntax.OpEmptyMatch:
		return text, true
	case syntax.OpLiteral:
		for _, r := range re.Rune {
			if r > unicode.MaxASCII || re.Flags&syntax.FoldCase != 0 && foldsBeyondASCII(r) {
				return text, false
			}
			text = append(text, byte(r))
		}
		return text, true
	case syntax.OpConcat, syntax.OpCapture:
		for _, part := range re.Sub {
			if text, whole = appendLiteral(text, part); !whole {
				return text, false
			}
		}
		return text, true
	}
	return text, false
}

// foldsBeyondASCII is true of K and S, which match the Kelvin sign and the long s.
func foldsBeyondASCII(r rune) bool {
	for other := unicode.SimpleFold(r); other != r; other = unicode.SimpleFold(other) {
		if other > unicode.MaxASCII {
			return true
		}
	}
	return false
}
