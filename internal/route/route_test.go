package route_test

import (
	"strings"
	"testing"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// label is the per-route configuration of a filter that takes a StringValue.
type label string

func (label) IsFilterConfig() {}

// knownClusters has every cluster but "missing".
type knownClusters struct{ extension.Clusters }

func (knownClusters) Require(s compile.Scope, name string) {
	if name == "missing" {
		s.Fail("there is no such cluster", "define it")
	}
}

func newContext(resource *compile.Resource) extension.Context {
	registry := extension.NewRegistry(extension.Extension{
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *wrapperspb.StringValue) message.FilterConfig {
			return label(ctx.FilterName + "=" + cfg.GetValue())
		}),
	})
	return extension.Context{Scope: resource.Scope(), Services: &extension.Services{Registry: registry, Clusters: knownClusters{}, RootStats: new(stats.Store).Root()}}
}

// tryTable checks and compiles a route configuration in the protobuf text format.
func tryTable(t *testing.T, text string) (*route.Table, *compile.Resource) {
	t.Helper()
	checker, err := support.NewChecker(support.CoreTables(), matcher.Tables(), route.Tables())
	if err != nil {
		t.Fatal(err)
	}
	resource := compiletest.NewResource(t)
	cfg := compiletest.Parse(t, &routev3.RouteConfiguration{}, text)
	checker.Check(resource.Scope(), cfg)
	return route.Compile(newContext(resource), cfg, route.Options{ValidateClusters: true}), resource
}

func newTable(t *testing.T, text string) *route.Table {
	t.Helper()
	table, resource := tryTable(t, text)
	compiletest.Start(t, resource)
	return table
}

func anyHost(fields string) string {
	return `virtual_hosts { name: "any" domains: "*" ` + fields + ` }`
}

func anyPath(fields string) string { return anyHost(`routes { match { prefix: "/" } ` + fields + ` }`) }

func toCluster(action string) string { return anyPath(`route { cluster: "c" ` + action + ` }`) }

// newRequest takes headers as "name: value".
func newRequest(path string, headers ...string) *message.Request {
	req := &message.Request{}
	req.Reset()
	req.Method, req.Scheme, req.Authority, req.Path = "GET", "http", "example.test", path
	addHeaders(&req.Header, headers)
	return req
}

func addHeaders(header *message.Header, lines []string) {
	for _, line := range lines {
		name, value, _ := strings.Cut(line, ": ")
		header.Add(name, value)
	}
}

func lines(header *message.Header) (all []string) {
	for _, f := range header.Fields() {
		all = append(all, f.Name+": "+f.Value)
	}
	return all
}

func mustMatch(t *testing.T, table *route.Table, req *message.Request) *route.Entry {
	t.Helper()
	entry, ok := table.Match(req).(*route.Entry)
	if !ok {
		t.Fatalf("no route for %s%s", req.Authority, req.Path)
	}
	return entry
}

func TestProblems(t *testing.T) {
	add := func(option string) string { return `request_headers_to_add { ` + option + ` }` }
	regex := func(pattern, substitution string) string {
		return toCluster(`regex_rewrite { pattern { regex: "` + pattern + `" } substitution: "` + substitution + `" }`)
	}
	weighted := func(clusters string) string { return anyPath(`route { weighted_clusters { ` + clusters + ` } }`) }
	tests := []struct{ name, config, want string }{
		{"two wildcards", anyHost("") + anyHost(""), `virtual_hosts[1].domains[0]: domain "*" is already taken`},
		{"same domain in another case", anyHost(`domains: ["a.test", "A.test"]`), `domains[2]: domain "A.test"`},
		{"same suffix", anyHost(`domains: ["*.a", "*.a"]`), "already taken"},
		{"same prefix", anyHost(`domains: ["a.*", "a.*"]`), "already taken"},
		{"unknown cluster", anyPath(`route { cluster: "missing" }`), "routes[0].route.cluster: there is no such cluster"},
		{"unknown weighted cluster", weighted(`clusters { name: "missing" weight { value: 1 } }`), "clusters[0].name: there is no such"},
		{"no weight", weighted(`clusters { name: "a" }`), "no weight is given"},
		{"zero weights", weighted(`clusters { name: "a" weight {} }`), "add up to 0"},
		{"huge weights", weighted(`clusters { name: "a" weight { value: 4294967295 } } clusters { name: "b" weight { value: 1 } }`), "add up to 4294967296"},
		{"nameless weighted cluster", weighted(`clusters { weight { value: 1 } }`), "either name or cluster_header"},
		{"adding a pseudo-header", add(`header { key: ":path" value: "/" }`), `request_headers_to_add[0].header.key: header ":path" cannot`},
		{"removing host", `response_headers_to_remove: "Host"`, `response_headers_to_remove[0]: header "Host" cannot`},
		{"bad header name", add(`header { key: "a b" value: "x" }`), "not a valid header name"},
		{"bad header value", add(`header { key: "a" value: "x\001" }`), "control character"},
		{"bad format string", add(`header { key: "a" value: "%NO_SUCH_THING%" }`), "request_headers_to_add[0].header.value"},
		{"append twice", add(`header { key: "a" value: "x" } append { value: true } append_action: ADD_IF_ABSENT`), "both set"},
		{"two rewrites", toCluster(`prefix_rewrite: "/a" path_rewrite: "/b"`), "more than one way"},
		{"environment in a path", toCluster(`path_rewrite: "/%ENVIRONMENT(HOME)%"`), "may hold a secret"},
		{"environment in a host", toCluster(`host_rewrite: "%ENVIRONMENT(HOME)%"`), "may hold a secret"},
		{"environment in a response", anyHost(`response_headers_to_add { header { key: "a" value: "%ENVIRONMENT(HOME)%" } }`), "may hold a secret"},
		{"relative prefix", toCluster(`prefix_rewrite: "a"`), "cannot begin a path"},
		{"space in a prefix", toCluster(`prefix_rewrite: "/a b"`), "percent-encode"},
		{"bad pattern", regex("(", "/"), "regex_rewrite.pattern.regex"},
		{"missing group", regex("(a)", `\\2`), `no group \2`},
		{"stray backslash", regex("a", `b\\`), "neither a digit"},
		{"URL as host", toCluster(`host_rewrite_literal: "http://a/"`), "not a valid host"},
		{"upgrade twice", toCluster(`upgrade_configs { upgrade_type: "websocket" } upgrade_configs { upgrade_type: "WebSocket" }`), "listed twice"},
		{"PROXY protocol", toCluster(`upgrade_configs { upgrade_type: "CONNECT" connect_config { proxy_protocol_config {} } }`), "proxy_protocol_config"},
		{"terminated UDP", toCluster(`upgrade_configs { upgrade_type: "CONNECT-UDP" connect_config {} }`), "cannot be terminated"},
		{"unknown mirror", toCluster(`request_mirror_policies { cluster: "missing" }`), "request_mirror_policies[0].cluster: there is no such"},
		{"nameless mirror", `request_mirror_policies {}`, "either cluster or cluster_header"},
		{"mirror with another path", toCluster(`request_mirror_policies { cluster: "m" request_headers_mutations { remove: ":path" } }`), "cannot be added or removed"},
		{"cookie attribute", toCluster(`hash_policy { cookie { name: "c" ttl {} path: "/; Domain=x" } }`), "cannot hold a semicolon"},
		{"unknown host predicate", toCluster(`retry_policy { retry_host_predicate { name: "p" } }`), "no type is given"},
		{"unknown plugin", anyPath(`route { cluster_specifier_plugin: "p" }`), `no plugin is named "p"`},
		{"template rewrite alone", toCluster(`path_rewrite_policy { name: "p" }`), "not matched by a template"},
		{"copying the host", toCluster(`internal_redirect_policy { response_headers_to_copy: "Host" }`), "comes from the redirect's location"},
		{"empty virtual cluster", anyHost(`virtual_clusters { name: "v" }`), "nothing to match"},
		{"line break in a CORS policy", anyHost(`cors { allow_methods: "GET\nPUT" }`), "cors.allow_methods"},
		{"back-off", toCluster(`retry_policy { retry_back_off { base_interval { seconds: 2 } max_interval { seconds: 1 } } }`), "shorter than base_interval"},
		{"scheme", anyPath(`redirect { scheme_redirect: "https://" }`), "not a valid scheme"},
		{"port", anyPath(`redirect { port_redirect: 70000 }`), "not a port"},
		{"long body", `max_direct_response_body_size_bytes { value: 2 }` + anyPath(`direct_response { status: 200 body { inline_string: "abc" } }`), "has 3 bytes, and the limit is 2"},
		{"empty filter config", perFilter("f", wrapped("")), `typed_per_filter_config["f"]: it neither`},
		{"unknown filter config", perFilter("f", `[type.googleapis.com/google.protobuf.BoolValue] {}`), "not supported"},
		{"no match or action", anyHost(`routes {}`), "routes[0]"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			_, resource := tryTable(t, tt.config)
			compiletest.WantProblem(t, resource, tt.want)
		})
	}
}

func TestClusterValidationCanBeTurnedOff(t *testing.T) {
	table := newTable(t, `validate_clusters { value: false }`+anyPath(`route { cluster: "missing" }`))
	req := newRequest("/")
	if got := mustMatch(t, table, req).Forwarding().Cluster(req); got != "missing" {
		t.Errorf("cluster = %q", got)
	}
}

func TestAddingAFramingHeaderWarns(t *testing.T) {
	_, resource := tryTable(t, anyHost(`response_headers_to_add { header { key: "Connection" value: "close" } }`))
	if notes := resource.Notes(); len(notes) != 1 || !strings.Contains(notes[0].Text, "max_requests_per_connection") {
		t.Errorf("notes = %v", notes)
	}
}

func TestUnknownRetryConditionWarns(t *testing.T) {
	_, resource := tryTable(t, toCluster(`retry_policy { retry_on: "5xx, 503" }`))
	if notes := resource.Notes(); len(notes) != 1 || !strings.Contains(notes[0].Text, `"503" is not a retry condition`) {
		t.Errorf("notes = %v", notes)
	}
}
