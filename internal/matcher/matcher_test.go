package matcher

import (
	"testing"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
)

func TestHeaders(t *testing.T) {
	var req message.Request
	req.Header.Add("x-kind", "Kiwi")
	req.Header.Add("x-sign", "\u212a")
	req.Header.Add("x-list", "1")
	req.Header.Add("x-list", "2")
	req.Header.Add("x-count", "-3")
	for config, want := range map[string]bool{
		`name: "X-Kind"`:                        true,
		`name: "x-absent"`:                      false,
		`name: "x-absent" invert_match: true`:   true,
		`name: "x-absent" present_match: false`: true,
		`name: "x-kind" prefix_match: "Ki"`:     true,
		`name: "x-kind" suffix_match: "Ki"`:     false,
		`name: "x-kind" contains_match: "iw"`:   true,
		`name: "x-list" exact_match: "1,2"`:     true,

		`name: "x-kind" string_match { exact: "kiwi" }`:                   false,
		`name: "x-kind" string_match { exact: "kiwi" ignore_case: true }`: true,
		`name: "x-sign" string_match { exact: "k" ignore_case: true }`:    false,
		`name: "x-kind" string_match { safe_regex { regex: "K|Kiwi" } }`:  true,
		`name: "x-kind" string_match { safe_regex { regex: "Ki|wi" } }`:   false,
		`name: "x-count" range_match { start: -3 end: 0 }`:                true,
		`name: "x-count" range_match { start: -9 end: -3 }`:               false,
		`name: "x-absent" string_match { exact: "a" } invert_match: true`: false,

		`name: "x-absent" string_match { exact: "a" } invert_match: true treat_missing_header_as_empty: true`: true,
	} {
		headers := CompileHeaders(compiletest.NewResource(t).Scope(), []*routev3.HeaderMatcher{compiletest.Parse(t, &routev3.HeaderMatcher{}, config)})
		if got := headers.MatchAll(&req); got != want {
			t.Errorf("{%s} = %v, want %v", config, got, want)
		}
	}
}

func TestARegexCannotEscapeItsAnchorsAndIsNotQuoted(t *testing.T) {
	resource := compiletest.NewResource(t)
	CompileRegex(resource.Scope(), &matcherv3.RegexMatcher{Regex: "a)|(b"})
	compiletest.WantProblem(t, resource, "regex: it is not a valid regular expression: unexpected ); use RE2")
}
