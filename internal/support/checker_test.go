package support_test

import (
	"slices"
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/support"
)

func newChecker(t testing.TB, tables ...support.Table) *support.Checker {
	t.Helper()
	checker, err := support.NewChecker(tables)
	if err != nil {
		t.Fatal(err)
	}
	return checker
}

func check(t *testing.T, msg proto.Message) (found []string) {
	t.Helper()
	resource := compiletest.NewResource(t)
	newChecker(t, append(support.CoreTables(),
		support.Honour(&routev3.Route{}, "match", "route", "redirect", "typed_per_filter_config", "request_headers_to_remove").
			Harmless("there is no tracing", "decorator").Refused("use a header", "metadata"),
		support.Honour(&routev3.RouteMatch{}, "prefix", "grpc"),
		support.Honour(&routev3.RouteAction{}, "cluster", "timeout").Only("priority", "DEFAULT"),
		support.Honour(&routev3.RedirectAction{}).Only("response_code", "FOUND"),
		support.Honour(&routev3.FilterConfig{}, "config", "is_optional"),
		support.Honour(&corev3.KeepaliveSettings{}, "timeout"),
		support.Honour(&tlsv3.TlsCertificate{}, "private_key"),
	)...).Check(resource.Scope(), msg)
	for _, problem := range resource.Problems() {
		found = append(found, problem.Error())
	}
	for _, note := range resource.Notes() {
		found = append(found, "note "+string(note.Path)+": "+note.Text)
	}
	return found
}

func TestCheck(t *testing.T) {
	const match, valid = `match {prefix: "/"} `, `match {prefix: "/"} route {cluster: "a"} `
	const config = `typed_per_filter_config["f"]`
	packed := func(name, fields string) string { return "[type.googleapis.com/" + name + "] {" + fields + "}" }
	perFilter := func(value string) string { return valid + `typed_per_filter_config {key: "f" value {` + value + `}}` }
	wrapped := func(fields string) string { return perFilter(packed("envoy.config.route.v3.FilterConfig", fields)) }
	tests := []struct {
		name, route string
		want        []string // the start of each problem and note
	}{
		{"honoured", valid, nil},
		{"harmless", valid + `decorator {operation: "x"}`, []string{"note decorator: there is no tracing"}},
		{"unlisted and refused", valid + `name: "a" metadata {}`, []string{
			"name: this field is not supported; remove it", "metadata: this field is not supported; use a header"}},
		{"refused member of a oneof, whose rules are not applied", match + `direct_response {status: 1}`, []string{
			"direct_response: this field is not supported; use route or redirect instead"}},
		{"enum value", match + `route {cluster: "a" priority: HIGH}`, []string{"route.priority: value HIGH is not supported; use DEFAULT"}},
		{"undefined enum value", match + `route {cluster: "a" priority: 7}`, []string{"route.priority: value 7 is not supported"}},
		{"enum default", match + `redirect {}`, []string{"redirect.response_code: value MOVED_PERMANENTLY, the default, is not supported; use FOUND"}},
		{"message with no table", `match {prefix: "/" grpc {}} route {cluster: "a"}`, []string{"match.grpc: type envoy.config.route.v3.RouteMatch.GrpcRouteMatchOptions is not"}},
		{"negative duration", match + `route {cluster: "a" timeout {nanos: -1}}`, []string{"route.timeout: the duration is negative"}},
		{"required", ``, []string{"match: this field is required", ": a required field is missing; set route or redirect"}},
		{"empty text", match + `route {cluster: ""}`, []string{"route.cluster: a value is required"}},
		{"rule on an element", valid + `request_headers_to_remove: ["a", "b\n"]`, []string{"request_headers_to_remove[1]: the value holds a line break"}},
		{"Any with no type", perFilter(``), nil},
		{"well-known Any", perFilter(packed("google.protobuf.Duration", "seconds: 1")), nil},
		{"unlinked Any", perFilter(`type_url: "x/a.B"`), []string{config + ": type a.B is not supported; remove it; docs"}},
		{"misspelt Any", perFilter(`type_url: "x/envoy.config.route.FilterConfig"`), []string{
			config + ": type envoy.config.route.FilterConfig is not supported; did you mean envoy.config.route.v3.FilterConfig?"}},
		{"corrupt Any", perFilter(`type_url: "x/envoy.config.core.v3.Pipe" value: "\xff"`), []string{config + ": the value is not a valid"}},
		{"could be optional", wrapped(`config {type_url: "x/a.B"}`), []string{config + ".config: type a.B is not supported; remove it or set is_optional: true"}},
		{"guards access", wrapped(`config {type_url: "x/a.rbac.B"}`), []string{
			config + ".config: type a.rbac.B is not supported; it may decide who gets in, so do not just remove it; docs/compatibility.md lists what is supported",
		}},
		{"optional", wrapped(`config {type_url: "x/a.B"} is_optional: true`), nil},
		{"supported and optional", wrapped(`is_optional: true config {` + packed("envoy.config.core.v3.Pipe", `path: "a" mode: 512`) + `}`), []string{
			config + ".config.mode: the value is out of range; make it less than or equal to 511"}},
		{"range", perFilter(packed("envoy.type.v3.Percent", "value: 101")), []string{config + ".value: the value is out of range; make it at least 0 and at most 100"}},
		{"bound in seconds", perFilter(packed("envoy.config.core.v3.KeepaliveSettings", "timeout {nanos: 1}")), []string{
			config + ".timeout: the value is out of range; make it greater than or equal to 0.001s"}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			if got := check(t, compiletest.Parse(t, &routev3.Route{}, tt.route)); !slices.EqualFunc(got, tt.want, strings.HasPrefix) {
				t.Errorf("found %q, want %q", got, tt.want)
			}
		})
	}
}

func TestUnknownWireFields(t *testing.T) {
	source := &corev3.DataSource{Specifier: &corev3.DataSource_Filename{Filename: "a"}}
	source.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 99, protowire.VarintType), 1))
	if got := check(t, source); len(got) != 1 || !strings.HasPrefix(got[0], "note : there are unknown fields, numbered 99") {
		t.Errorf("outside TLS: found %q, want a warning", got)
	}
	if got := check(t, &tlsv3.TlsCertificate{PrivateKey: source}); len(got) != 1 || !strings.HasPrefix(got[0], "private_key: there are unknown") {
		t.Errorf("inside TLS: found %q, want a refusal", got)
	}
}

func TestNestingIsBounded(t *testing.T) {
	config := &routev3.FilterConfig{}
	for range 60 {
		packed, err := anypb.New(config)
		if err != nil {
			t.Fatal(err)
		}
		config = &routev3.FilterConfig{Config: packed}
	}
	if got := check(t, config); len(got) != 1 || !strings.Contains(got[0], "nested more than") {
		t.Errorf("found %q, want one problem of depth", got)
	}
}

func TestNewCheckerRefusesBadTables(t *testing.T) {
	_, err := support.NewChecker(support.CoreTables(), []support.Table{
		support.Honour(&corev3.Pipe{}),
		support.Honour(&routev3.RouteAction{}, "clutser").Only("priority", "LOW").Only("cluster", "A"),
	})
	for _, want := range []string{"Pipe has two tables", "no field clutser", "priority has no enum value LOW", "cluster has no enum value A"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error = %v, want %q in it", err, want)
		}
	}
}

func TestWriteMarkdown(t *testing.T) {
	var page strings.Builder
	table := support.Honour(&corev3.HeaderValueOption{}, "header").Only("append_action", "ADD_IF_ABSENT").Harmless("why", "append")
	if err := newChecker(t, table).WriteMarkdown(&page); err != nil {
		t.Fatal(err)
	}
	want := "A type or field that is not listed is refused.\n\n### envoy.config.core.v3\n\n" +
		"| Message | Honoured | Harmless, and left out |\n|---|---|---|\n" +
		"| HeaderValueOption | `header`, `append_action` (only ADD_IF_ABSENT) | `append`: why |\n"
	if page.String() != want {
		t.Errorf("page = %q, want %q", page.String(), want)
	}
}

func TestUnknownFieldPolicies(t *testing.T) {
	source := &corev3.DataSource{Specifier: &corev3.DataSource_Filename{Filename: "a"}}
	support.AddUnknownField(source.ProtoReflect(), "colour")
	for policy, want := range map[support.UnknownFieldPolicy]struct{ problems, notes int }{
		support.WarnUnknown: {0, 1}, support.RejectUnknown: {1, 0}, support.IgnoreUnknown: {0, 0},
	} {
		checker := newChecker(t, append(support.CoreTables(), support.Honour(&tlsv3.TlsCertificate{}, "private_key"))...)
		checker.UnknownFields = policy
		plain, guarded := compiletest.NewResource(t), compiletest.NewResource(t)
		checker.Check(plain.Scope(), source)
		if len(plain.Problems()) != want.problems || len(plain.Notes()) != want.notes {
			t.Errorf("policy %d: problems %v and notes %v, want %+v", policy, plain.Problems(), plain.Notes(), want)
		}
		checker.Check(guarded.Scope(), &tlsv3.TlsCertificate{PrivateKey: source})
		compiletest.WantProblem(t, guarded, `private_key: there are unknown fields, named "colour", and here`)
	}
}

func TestRepeatedNotesAreCutShort(t *testing.T) {
	resource := compiletest.NewResource(t)
	newChecker(t, largeTables()...).Check(resource.Scope(), manyRoutes(t, 30))
	notes := resource.Notes()
	if len(notes) != 10 || notes[9].Path != "virtual_hosts[0].routes[9].decorator" || !strings.Contains(notes[9].Text, "further places") {
		t.Errorf("notes = %v, want ten, of which the last says that there may be more", notes)
	}
}
