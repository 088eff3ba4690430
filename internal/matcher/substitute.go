package matcher

import (
	"strings"

	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"

	"github.com/sendling/sendling/internal/compile"
)

// CompileSubstitution returns a function that replaces every match in a text. A nil cfg changes nothing.
func CompileSubstitution(s compile.Scope, cfg *matcherv3.RegexMatchAndSubstitute) func(text string) string {
	if cfg != nil {
		if re := compileSearch(s.Field("pattern"), cfg.GetPattern()); re != nil {
			template := translateSubstitution(s.Field("substitution"), cfg.GetSubstitution(), re.NumSubexp())
			return func(text string) string { return re.ReplaceAllString(text, template) }
		}
	}
	return func(text string) string { return text }
}

// translateSubstitution translates RE2's \1 into the ${1} of package regexp.
func translateSubstitution(s compile.Scope, text string, groups int) string {
	var template strings.Builder
	for {
		literal, rest, escaped := strings.Cut(text, `\`)
		template.WriteString(strings.ReplaceAll(literal, "$", "$$"))
		switch {
		case !escaped:
			return template.String()
		case strings.HasPrefix(rest, `\`):
			template.WriteByte('\\')
		case rest == "" || rest[0] < '0' || rest[0] > '9':
			s.Fail("a backslash is followed by neither a digit nor a backslash", `write \1 for the first group, and \\ for a backslash`)
			return ""
		case int(rest[0]-'0') > groups:
			s.Failf("put the part to keep in parentheses", `the pattern has no group \%c`, rest[0])
			return ""
		default:
			template.WriteString("${" + rest[:1] + "}")
		}
		text = rest[1:]
	}
}
