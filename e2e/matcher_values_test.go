package e2e

import (
	"fmt"
	"testing"
)

func matcherCall(function string, args ...string) string {
	return fmt.Sprintf("{call_expr: {function: %q, args: %s}}", function, list(args...))
}

func matcherConstant(field string) string { return "{const_expr: " + mapping(field) + "}" }

func matcherText(text string) string { return matcherConstant(fmt.Sprintf("string_value: %q", text)) }

const (
	matcherHeadersTree = "{select_expr: {operand: {ident_expr: {name: request}}, field: headers}}"
	// matcherKTree is request.headers.k.
	matcherKTree = "{select_expr: {operand: " + matcherHeadersTree + ", field: k}}"
)

func TestMatcherValuesAndSyntaxTrees(t *testing.T) {
	t.Parallel()
	// A case admits one value of the header k, and refuses another.
	type admission struct{ name, rbac, admitted, refused string }
	allowIf := func(predicate string) string {
		return "matcher: " + mapping(matcherList(matcherRule(predicate, matcherVerdict("ALLOW", "in"))))
	}
	value := func(fields string) string {
		return allowIf("{single_predicate: {input: " + matcherHeader("k") + ", value_match: " + mapping(fields) + "}}")
	}
	cases := []admission{
		{"any-case", value("exact: abc, ignore_case: true"), "AbC", "abd"},
		{"own-case", value("exact: abc"), "abc", "AbC"},
		{"regex", value(`safe_regex: {google_re2: {}, regex: "a+b"}`), "aab", "aabc"},
	}

	equal := func(a, b string) string { return matcherCall("_==_", a, b) }
	converted := func(kind, constant string) string {
		return equal(matcherCall(kind, matcherKTree), matcherConstant(constant))
	}
	entry := func(key, constant string) string {
		return mapping("map_key: "+matcherText(key), "value: "+matcherConstant(constant))
	}
	lookUp := matcherCall("_[_]", "{struct_expr: {entries: "+list(entry("a", "null_value: NULL_VALUE"), entry("b", "int64_value: 0"))+"}}", matcherKTree)
	has := func(name string) string {
		return "{select_expr: {operand: " + matcherHeadersTree + ", field: " + name + ", test_only: true}}"
	}
	for _, tree := range []struct{ name, expr, admitted, refused string }{
		{"bool", equal(equal(matcherKTree, matcherText("a")), matcherConstant("bool_value: true")), "a", "b"},
		{"int", converted("int", "int64_value: -7"), "-7", "0"},
		{"uint", converted("uint", `uint64_value: "18446744073709551615"`), "18446744073709551615", "0"},
		{"double", converted("double", "double_value: 7.5"), "7.50", "7"},
		{"bytes", converted("bytes", "bytes_value: YWJj"), "abc", "YWJj"},
		{"null-in-map", equal(lookUp, matcherConstant("null_value: NULL_VALUE")), "a", "b"},
		{"list", matcherCall("@in", matcherKTree, "{list_expr: {elements: "+list(matcherText("a"), matcherText("c"))+"}}"), "c", "b"},
		{"has", matcherCall("_?_:_", equal(matcherKTree, matcherText("a")), has("k"), has("absent")), "a", "b"},
	} {
		// The first is of google.api.expr.v1alpha1, and the second of cel.expr.
		for _, form := range []string{"parsed_expr", "cel_expr_parsed"} {
			cases = append(cases, admission{form + "-" + tree.name, allowIf(matcherExpression(form + ": {expr: " + tree.expr + "}")), tree.admitted, tree.refused})
		}
	}

	policy := func(options, condition string) string {
		return "rules: {policies: {p: " + mapping("permissions: [{any: true}], principals: [{any: true}]", "cel_config: "+mapping(options), "condition: "+condition) + "}}"
	}
	concatenation := equal(matcherCall("_+_", matcherKTree, matcherText("b")), matcherText("ab"))
	conversion := equal(matcherCall("string", matcherCall("int", matcherKTree)), matcherText("7"))
	const concat, convert = "enable_string_concat", "enable_string_conversion"
	cases = append(cases,
		admission{"concat", policy(concat+": true", concatenation), "a", "b"},
		admission{"convert", policy(convert+": true", conversion), "007", "8"})

	up := startUpstream(t, nil).cluster(h1)
	config := func(cases ...admission) string {
		l := listener{filters: []string{extension("rbac", "filters.http.rbac.v3.RBAC")}}
		for _, tt := range cases {
			l.routes = append(l.routes, routeWith("/"+tt.name+"/", "rbac", typed("filters.http.rbac.v3.RBACPerRoute", "rbac: "+mapping(tt.rbac))))
		}
		return gateway(l, up)
	}
	c := startProxy(t, config(cases...)).client(h1)
	for _, tt := range cases {
		wantEqual(t, tt.name+" of "+tt.admitted, c.get("/"+tt.name+"/", "k", tt.admitted).status, 200)
		wantEqual(t, tt.name+" of "+tt.refused, c.get("/"+tt.name+"/", "k", tt.refused).status, 403)
	}

	refusal, code := validate(t, "envoy.yaml", config(
		admission{name: "concat", rbac: policy(convert+": true", concatenation)}, admission{name: "convert", rbac: policy(concat+": true", conversion)}))
	wantEqual(t, "the exit code with the options swapped", code, 1)
	wantContains(t, "the refusal", refusal, "needs "+concat, "needs "+convert)
}
