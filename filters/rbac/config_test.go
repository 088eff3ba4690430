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

	filter "github.com/sendling/sendling/filters/rbac"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/rbac"
	"github.com/sendling/sendling/internal/support"
)

func check(t *testing.T, cfg proto.Message) *compile.Resource {
	t.Helper()
	checker, err := support.NewChecker(support.CoreTables(), matcher.Tables(), filter.Extension().Tables)
	if err != nil {
		t.Fatal(err)
	}
	resource := compiletest.NewResource(t)
	checker.Check(resource.Scope(), cfg)
	switch cfg := cfg.(type) {
	case *httpv3.RBAC:
		rbac.Compile(resource.Scope(), cfg.GetRules(), rbac.Requests)
		rbac.Compile(resource.Scope(), cfg.GetShadowRules(), rbac.Requests)
	case *networkv3.RBAC:
		rbac.Compile(resource.Scope(), cfg.GetRules(), rbac.Connections)
		rbac.Compile(resource.Scope(), cfg.GetShadowRules(), rbac.Connections)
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
	files, _ := filepath.Glob("../../../shared/istio/captures/*/lds*.json")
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
		`matcher {}`: "the matcher API",
		policy("ALLOW", "any: true", "condition {}"):                              "CEL",
		policy("DENY", path("/a"), ""):                                            "under DENY or not_rule",
		policy("ALLOW", "not_rule { or_rules { rules { "+path("/a")+" } } }", ""): "under DENY or not_rule",
		policy("ALLOW", path("a"), ""):                                            "start with a slash",
		policy("ALLOW", `destination_ip { address_prefix: "a" }`, ""):             "not an address range",
		policy("ALLOW", `destination_port_range { start: 2 end: 2 }`, ""):         "not a range of ports",
		policy("ALLOW", `uri_template { name: "t" }`, ""):                         "safe_regex",
		policy("ALLOW", `sourced_metadata { metadata_source: ROUTE }`, ""):        "metadata_source",
	} {
		compiletest.WantProblem(t, check(t, compiletest.Parse(t, &httpv3.RBAC{}, text)), problem)
	}
	network := compiletest.Parse(t, &networkv3.RBAC{}, `stat_prefix: "a" `+policy("DENY", `header { name: "a" }`, ""))
	compiletest.WantProblem(t, check(t, network), "sees no headers")
}
