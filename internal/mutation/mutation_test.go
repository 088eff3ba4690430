package mutation

import (
	"testing"

	rulesv3 "github.com/envoyproxy/go-control-plane/envoy/config/common/mutation_rules/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
)

func TestWhatRulesAllow(t *testing.T) {
	const routing = "allow_all_routing {value: true}"
	for _, tt := range []struct {
		rules   string
		change  Change
		allowed bool
	}{
		{"", Change{Set, "X-A", "1"}, true},
		{"", Change{Set, ":path", "/b"}, true},
		{"", Change{Set, ":path", "/a b"}, false},
		{"", Change{Set, ":path", "http://b/"}, false},
		{"", Change{Add, ":path", "/b"}, false},
		{"", Change{Set, ":status", "200"}, false},
		{"", Change{Set, "Host", "b"}, false},
		{"", Change{Set, "X-Envoy-Retry-On", "5xx"}, false},
		{"allow_envoy {value: true}", Change{Set, "x-envoy-retry-on", "5xx"}, true},
		{routing, Change{Set, ":authority", "b"}, true},
		{routing, Change{Set, ":authority", "b/c"}, false},
		{routing, Change{Remove, "host", ""}, false},
		{routing, Change{Set, ":method", "CONNECT"}, false},
		{routing, Change{Set, ":scheme", "https"}, true},
		{routing, Change{Set, ":scheme", "ftp"}, false},
		{routing + ` disallow_expression {regex: ":authority"}`, Change{Set, "host", "b"}, false},
		{"disallow_system {value: true}", Change{Set, ":path", "/b"}, false},
		{"disallow_all {value: true}", Change{Remove, "x-a", ""}, false},
		{`disallow_all {value: true} allow_expression {regex: "x-.*"}`, Change{Set, "x-envoy-a", "1"}, true},
		{`allow_expression {regex: "x-.*"} disallow_expression {regex: "x-a"}`, Change{Set, "x-a", "1"}, false},
	} {
		rules := CompileRules(compiletest.NewResource(t).Scope(), compiletest.Parse(t, new(rulesv3.HeaderMutationRules), tt.rules))
		req := message.NewRequest(t.Context(), "GET", "a", "/")
		refused, err := rules.Apply(OfRequest(req), []Change{tt.change})
		if err != nil || (refused == 0) != tt.allowed {
			t.Errorf("%+v under {%s}: %d refused, %v", tt.change, tt.rules, refused, err)
		}
	}
}
