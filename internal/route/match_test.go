package route_test

import (
	"crypto/tls"
	"crypto/x509"
	"testing"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

func TestMatch(t *testing.T) {
	type requests = []*message.Request
	paths := func(paths ...string) (all requests) {
		for _, path := range paths {
			all = append(all, newRequest(path))
		}
		return all
	}
	with := func(headers ...string) *message.Request { return newRequest("/", headers...) }
	connect, certified, anonymous := newRequest(""), with(), with()
	connect.Method = "CONNECT"
	certified.Info.Conn = &message.Conn{TLS: &tls.ConnectionState{PeerCertificates: []*x509.Certificate{{}}}}
	anonymous.Info.Conn = &message.Conn{TLS: &tls.ConnectionState{}}
	const anyCase, root = ` case_sensitive { value: false }`, `prefix: "/" `

	tests := []struct {
		match       string
		hit, missed requests
	}{
		{`prefix: ""`, paths("/", "*"), requests{connect}},
		{`prefix: "/a"`, paths("/a", "/ab", "/a?x"), paths("/", "/A", "/?/a")},
		{`prefix: "/a?x"`, nil, paths("/a?x")},
		{`prefix: "/k"` + anyCase, paths("/Kb"), paths("/\u212a", "/")},
		{`path: "/a"`, paths("/a", "/a?b"), paths("/a/", "/a;b", "/A")},
		{`path: "/a"` + anyCase, paths("/A"), paths("/Ab")},
		{`path_separated_prefix: "/a"`, paths("/a", "/a/b", "/a?b"), paths("/ab", "/")},
		{`safe_regex { regex: "/a|/[0-9]+" }` + anyCase, paths("/a", "/12?x"), paths("/ab", "/x/12", "/A")},
		{`connect_matcher {}`, requests{connect}, paths("/")},
		{root + `grpc {}`, requests{with("content-type: application/grpc+proto")}, requests{with("content-type: application/grpc-web")}},
		{root + `headers { name: "A" exact_match: "1" } headers { name: ":method" exact_match: "GET" }`, requests{with("a: 1")}, requests{with(), with("a: 1", "a: 1")}},
		{root + `query_parameters { name: "q" }`, paths("/?q", "/?a=1&q=2"), paths("/", "/?qq", "/?a=q")},
		{root + `query_parameters { name: "q" present_match: false }`, paths("/", "/?a"), paths("/?q=")},
		{root + `query_parameters { name: "q" string_match { exact: "a%20b" } }`, paths("/?q=a%20b&q=c"), paths("/?q=c&q=a%20b", "/")},
		{root + `cookies { name: "s" string_match { exact: "1" } }`, requests{with("cookie: a=2; s=1"), with("cookie: a=2", `cookie: s="1"`)}, requests{with(), with("cookie: as=1")}},
		{root + `cookies { name: "s" string_match { exact: "1" } invert_match: true }`, requests{with(), with("cookie: s=2")}, requests{with("cookie: s=1")}},
		{root + `tls_context { presented { value: true } }`, requests{certified}, requests{anonymous, with()}},
		{root + `tls_context { presented { value: false } }`, requests{anonymous, with()}, requests{certified}},
		{root + `runtime_fraction { default_value { numerator: 0 } }`, nil, paths("/")},
		{root + `runtime_fraction { default_value { numerator: 10000 denominator: TEN_THOUSAND } }`, paths("/"), nil},
	}
	for _, tt := range tests {
		t.Run(tt.match, func(t *testing.T) {
			resource := compiletest.NewResource(t)
			match := route.CompileMatch(resource.Scope(), compiletest.Parse(t, &routev3.RouteMatch{}, tt.match))
			compiletest.Start(t, resource)
			for want, list := range map[bool]requests{true: tt.hit, false: tt.missed} {
				for _, req := range list {
					if match.Matches(req) != want {
						t.Errorf("%s %q %q: matches = %t", req.Method, req.Path, lines(&req.Header), !want)
					}
				}
			}
		})
	}
}

func TestPathParametersCanBeIgnored(t *testing.T) {
	table := newTable(t, `ignore_path_parameters_in_path_matching: true `+anyHost(`routes { match { path: "/a" } route { cluster: "c" } }`))
	for path, want := range map[string]bool{"/a;v=1": true, "/a;v?q": true, "/a?q;v": true, "/ab;v": false} {
		if got := table.Match(newRequest(path)) != nil; got != want {
			t.Errorf("%s: matches = %t", path, got)
		}
	}
}

func TestDynamicMetadata(t *testing.T) {
	claims, err := structpb.NewValue(map[string]any{"sub": "ann", "admin": true, "level": 3, "none": nil, "groups": []any{"dev", "ops"}})
	if err != nil {
		t.Fatal(err)
	}
	req := newRequest("/")
	req.Info.SetMetadata("jwt", "claims", claims)
	tests := []struct {
		claim, fields string
		want          bool
	}{
		{"sub", `value { string_match { exact: "ann" } }`, true},
		{"sub", `value { string_match { exact: "ann" } } invert: true`, false},
		{"sub", `value { bool_match: false }`, false},
		{"admin", `value { bool_match: true }`, true},
		{"level", `value { double_match { exact: 3 } }`, true},
		{"level", `value { double_match { range { start: 1 end: 3 } } }`, false},
		{"none", `value { null_match {} }`, true},
		{"groups", `value { list_match { one_of { string_match { exact: "ops" } } } }`, true},
		{"groups", `value { list_match { one_of { string_match { exact: "hr" } } } }`, false},
		{"admin", `value { or_match { value_matchers { null_match {} } value_matchers { bool_match: true } } }`, true},
		{"sub", `value { present_match: true }`, true},
		{"absent", `value { present_match: true }`, false},
		{"absent", `value { string_match { exact: "" } }`, false},
	}
	for _, tt := range tests {
		table := newTable(t, anyHost(`routes { route { cluster: "c" } match { prefix: "/"
			dynamic_metadata { filter: "jwt" path { key: "claims" } path { key: "`+tt.claim+`" } `+tt.fields+` } } }`))
		if got := table.Match(req) != nil; got != tt.want {
			t.Errorf("%s %s: matches = %t", tt.claim, tt.fields, got)
		}
	}
}
