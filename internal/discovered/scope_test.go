package discovered

import (
	"strings"
	"testing"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

func requestWith(t *testing.T, values ...string) *message.Request {
	req := message.NewRequest(t.Context(), "GET", "a.test:80", "/")
	for _, value := range values {
		req.Header.Add("x-key", value)
	}
	return req
}

func builderOf(t *testing.T, extractors ...string) *hcmv3.ScopedRoutes_ScopeKeyBuilder {
	var text strings.Builder
	for _, e := range extractors {
		text.WriteString("fragments { header_value_extractor { " + e + " } } ")
	}
	return compiletest.Parse(t, &hcmv3.ScopedRoutes_ScopeKeyBuilder{}, text.String())
}

func TestFragments(t *testing.T) {
	const (
		whole   = `name: "X-Key" index: 0`
		second  = `name: "x-key" element_separator: ";" index: 1`
		element = `name: "x-key" element_separator: ";" element { separator: "=" key: "id" }`
	)
	for _, tt := range []struct {
		extractor string
		values    []string
		want      string
		found     bool
	}{
		{`name: "Host" index: 0`, nil, "a.test:80", true},
		{whole, []string{"a;b", "ignored"}, "a;b", true},
		{whole, []string{""}, "", true},
		{whole, nil, "", false},
		{second, []string{"a;b;c"}, "b", true},
		{second, []string{"a;"}, "", true},
		{second, []string{"a"}, "", false},
		{element, []string{"a=1;id=2=3;id=4"}, "2=3", true},
		{element, []string{"a=1;id"}, "", true},
		{element, []string{"a=1; id=2"}, "", false},
	} {
		builder := compileKeyBuilder(compiletest.NewResource(t).Scope(), builderOf(t, tt.extractor))
		if got, found := builder[0].extract(requestWith(t, tt.values...)); got != tt.want || found != tt.found {
			t.Errorf("%s of %q = %q, %t; want %q, %t", tt.extractor, tt.values, got, found, tt.want, tt.found)
		}
	}
}

func TestUnusableExtractors(t *testing.T) {
	for extractor, want := range map[string]string{`name: "a"`: "set index or element", `name: "a" index: 1`: "set element_separator"} {
		resource := compiletest.NewResource(t)
		compileKeyBuilder(resource.Scope(), builderOf(t, extractor))
		compiletest.WantProblem(t, resource, want)
	}
}

func TestFragmentsDoNotRunTogether(t *testing.T) {
	rules := scopeRules{builder: keyBuilder{{header: "x-key", separator: ";"}, {header: "x-key", separator: ";", index: 1}}}
	s := &scope{key: string(appendFragment(appendFragment(nil, "ab"), "c"))}
	index, _ := rules.newIndex([]*scope{s}, nil)
	if index.find(requestWith(t, "ab;c")).scope != s || index.find(requestWith(t, "a;bc")).scope != nil {
		t.Error("only ab;c should find the scope")
	}
}

func TestScopeKeepsOnlyItsOwnRoutesWhileItWaits(t *testing.T) {
	rules, key, table := scopeRules{builder: keyBuilder{{header: "x-key"}}}, string(appendFragment(nil, "k")), &route.Table{}
	before, _ := rules.newIndex([]*scope{{name: "a", key: key, table: table}}, nil)
	for name, want := range map[string]*route.Table{"a": table, "b": nil} {
		after, _ := rules.newIndex([]*scope{{name: name, key: key}}, before)
		if got := after.find(requestWith(t, "k")).table; got != want {
			t.Errorf("scope %s has table %p, want %p", name, got, want)
		}
	}
}
