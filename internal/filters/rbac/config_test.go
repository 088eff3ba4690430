package rbac_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/rbac/v3"
	networkv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/rbac/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/cel"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	filter "github.com/sendling/sendling/internal/filters/rbac"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func check(t *testing.T, cfg proto.Message) *compile.Resource {
	t.Helper()
	checker, err := support.NewChecker(support.CoreTables(), matcher.Tables(), unified.Tables(), cel.Tables(), filter.Extension().Tables)
	if err != nil {
		t.Fatal(err)
	}
	resource := compiletest.NewResource(t)
	checker.Check(resource.Scope(), cfg)
	ctx := extension.Context{Scope: resource.Scope(), Services: &extension.Services{RootStats: new(stats.Store).Root()}}
	ctx.Stats = ctx.RootStats
	switch registry := extension.NewRegistry(filter.Extension()); cfg.(type) {
	case *httpv3.RBAC:
		registry.CompileHTTPFilter(ctx, compile.Pack(cfg))
	case *networkv3.RBAC:
		registry.CompileNetworkFilter(ctx, compile.Pack(cfg))
	}
	return resource
}

// findFilters returns the RBAC configurations at any depth of a JSON value.
func findFilters(value json.RawMessage) (found []json.RawMessage) {
	var object map[string]json.RawMessage
	var members []json.RawMessage
	if json.Unmarshal(value, &object) != nil && json.Unmarshal(value, &members) != nil {
		return nil
	}
	if strings.Contains(string(object["@type"]), ".rbac.v3.") {
		return []json.RawMessage{value}
	}
	for _, member := range object {
		members = append(members, member)
	}
	for _, member := range members {
		found = append(found, findFilters(member)...)
	}
	return found
}

func TestIstiosPoliciesAreAccepted(t *testing.T) {
	files, _ := filepath.Glob("../../../../shared/istio/captures/*/lds*.json")
	if len(files) == 0 && os.Getenv("CI") == "" {
		t.Skip("the captures of istiod are absent")
	}
	accepted := 0
	for _, file := range files {
		data, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		for _, text := range findFilters(data) {
			var packed anypb.Any
			if err := protojson.Unmarshal(text, &packed); err != nil {
				t.Fatalf("%s: %v", file, err)
			}
			cfg, err := packed.UnmarshalNew()
			if err != nil {
				t.Fatalf("%s: %v", file, err)
			}
			compiletest.Start(t, check(t, cfg))
			accepted++
		}
	}
	if t.Logf("%d filters", accepted); accepted == 0 {
		t.Error("the captures hold no policies")
	}
}

func TestWhatIsNotEvaluatedIsRefused(t *testing.T) {
	policy := func(action, permission, more string) string {
		return `rules { action: ` + action + ` policies { key: "p" value { permissions { ` + permission + ` } principals { any: true } ` + more + ` } } }`
	}
	path := func(pattern string) string {
		return `matcher { name: "m" typed_config { [type.googleapis.com/sendling.egress.v1.Path] { pattern: "` + pattern + `" } } }`
	}
	for text, problem := range map[string]string{
		`matcher { on_no_match { keep_matching: true action { name: "a" typed_config { [type.googleapis.com/envoy.config.rbac.v3.Action] { name: "a" action: DENY } } } } }`: "cannot stand under keep_matching",
		`rules { audit_logging_options {} }`:                                               "access_log",
		policy("ALLOW", "any: true", `condition { ident_expr { name: "response.code" } }`): "no response yet",
		policy("ALLOW", "any: true", `condition {} checked_condition {}`):                  "both set",
		policy("ALLOW", "any: true", "condition {}"):                                       "CEL",
		policy("DENY", path("/a"), ""):                                                     "under DENY or not_rule",
		policy("ALLOW", "not_rule { or_rules { rules { "+path("/a")+" } } }", ""):          "under DENY or not_rule",
		policy("ALLOW", path("a"), ""):                                                     "start with a slash",
		policy("ALLOW", `destination_ip { address_prefix: "a" }`, ""):                      "not an address range",
		policy("ALLOW", `destination_port_range { start: 2 end: 2 }`, ""):                  "not a range of ports",
	} {
		compiletest.WantProblem(t, check(t, compiletest.Parse(t, &httpv3.RBAC{}, text)), problem)
	}
	network := compiletest.Parse(t, &networkv3.RBAC{}, `stat_prefix: "a" `+policy("DENY", `header { name: "a" }`, ""))
	compiletest.WantProblem(t, check(t, network), "sees no headers")

	continuous := compiletest.Parse(t, &networkv3.RBAC{}, `stat_prefix: "a" enforcement_type: CONTINUOUS matcher { matcher_list { matchers {
		predicate { single_predicate {
			input { name: "i" typed_config { [type.googleapis.com/envoy.extensions.matching.common_inputs.network.v3.SourceIPInput] {} } }
			custom_match { name: "m" typed_config { [type.googleapis.com/envoy.extensions.matching.input_matchers.runtime_fraction.v3.RuntimeFraction] {
				runtime_fraction { runtime_key: "open" default_value { numerator: 50 } } } } } } }
		on_match { action { name: "a" typed_config { [type.googleapis.com/envoy.config.rbac.v3.Action] { name: "a" } } } } } } }`)
	compiletest.WantProblem(t, check(t, continuous), "judged only once")
}
