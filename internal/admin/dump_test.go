package admin_test

import (
	"encoding/base64"
	"strings"
	"testing"

	_ "github.com/cncf/xds/go/xds/type/v3"
	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/admin"
	"github.com/sendling/sendling/internal/compile/compiletest"
)

func packed(name, fields string) string { return "[type.googleapis.com/" + name + "] {" + fields + "}" }

func dumping(parts ...proto.Message) admin.Source {
	return admin.Source{ConfigDump: func(bool) []proto.Message { return parts }}
}

func TestDumpIsRedacted(t *testing.T) {
	const (
		core  = "envoy.config.core.v3."
		route = "envoy.config.route.v3."
		tls   = "envoy.extensions.transport_sockets.tls.v3."
		jwt   = "envoy.extensions.filters.http.jwt_authn.v3."
	)
	// In each, "hunter2" must go and "visible" must stay.
	tests := map[string]string{
		"private key":    packed(tls+"TlsCertificate", `private_key {inline_bytes: "hunter2"} password {inline_string: "hunter2"} certificate_chain {filename: "visible"}`),
		"key in a chain": packed(tls+"Secret", `name: "visible" tls_certificate {certificate_chain {inline_string: "BEGIN PRIVATE KEY-----hunter2"}}`),
		"generic secret": packed(tls+"Secret", `name: "visible" generic_secret {secrets {key: "a" value {inline_string: "hunter2"}}}`),
		"key sets": packed(jwt+"JwtAuthentication", `providers {key: "a" value {local_jwks {inline_string: "hunter2"}}}
			providers {key: "auth0" value {local_jwks {filename: "visible"}}}`),
		"gRPC": packed(core+"GrpcService", `initial_metadata {key: "visible" value: "hunter2"} initial_metadata {key: "b" raw_value: "hunter2"}
			google_grpc {call_credentials {access_token: "hunter2"}}`),
		"URI":              packed(core+"HttpUri", `uri: "https://me:a@hunter2@host/?a=visible&api_key=hunter2"`),
		"URI of no scheme": packed(core+"HttpUri", `uri: "me:hunter2@visible/"`),
		"headers": packed(route+"Route", `request_headers_to_add {header {key: "X-Api-Key" value: "hunter2"}}
			request_headers_to_add {header {key: "x-team" value: "visible"}}`),
		"matchers": packed(route+"RouteMatch", `headers {name: "authorization" string_match {safe_regex {regex: "hunter2"}}}
			headers {name: "cookie" exact_match: "hunter2"} query_parameters {name: "token" string_match {exact: "hunter2"}}
			headers {name: ":authority" exact_match: "visible"}`),
		"a scheme under any name": packed(route+"Route", `match {headers {name: "x-who" string_match {exact: "Bearer hunter2"}}
			headers {name: "x-who" string_match {prefix: "Basic plan is visible"}}}
			request_headers_to_add {header {key: "x-who" value: "basic hunter2"}}`),
		"metadata": packed(core+"Node", `metadata {fields {key: "TOKEN" value {list_value {values {number_value: 1} values {string_value: "hunter2"}}}}
			fields {key: "a" value {string_value: "visible"}}}`),
		"TypedStruct": packed("xds.type.v3.TypedStruct", `type_url: "x/`+core+`HeaderValue" value {
			fields {key: "key" value {string_value: "visible-token"}} fields {key: "value" value {string_value: "hunter2"}}}`),
		"TypedStruct of an unlinked type": packed("xds.type.v3.TypedStruct", `type_url: "x/a.visible" value {fields {key: "a" value {string_value: "hunter2"}}}`),
		"rejection": packed("envoy.admin.v3.UpdateFailureState", `details: "visible: \"Bearer hunter2\" at https://me:hunter2@host -----BEGIN PRIVATE KEY-----hunter2"
			failed_configuration {`+packed(tls+"Secret", `generic_secret {secret {inline_string: "hunter2"}}`)+"}"),
		"rejection that JSON cannot express": packed("envoy.admin.v3.UpdateFailureState", `details: "visible"
			failed_configuration {`+packed(core+"HttpUri", `cluster: "hunter2" timeout {seconds: 1 nanos: -1}`)+"}"),
		"unlinked type": `type_url: "x/a.visible" value: "hunter2"`,
		"corrupt value": packed(core+"TypedExtensionConfig", `name: "visible" typed_config {type_url: "x/`+core+`Pipe" value: "\xffhunter2"}`),
	}
	for name, value := range tests {
		t.Run(name, func(t *testing.T) {
			part := compiletest.Parse(t, &adminv3.ClustersConfigDump{},
				"static_clusters {cluster {"+packed(route+"FilterConfig", "config {"+value+"}")+"}}")
			before := proto.Clone(part)
			status, page := get(dumping(part), "/config_dump?include_eds")
			leaks := strings.Contains(page, "hunter2") || strings.Contains(page, base64.StdEncoding.EncodeToString([]byte("hunter2")))
			if status != 200 || leaks || !strings.Contains(page, "visible") {
				t.Errorf("status %d with:\n%s", status, page)
			}
			if !proto.Equal(part, before) {
				t.Error("the original was changed")
			}
		})
	}
}

func TestDumpSelection(t *testing.T) {
	cluster := func(name string) string {
		return "static_clusters {cluster {" + packed("envoy.config.cluster.v3.Cluster", `name: "`+name+`"`) + "}}"
	}
	source := dumping(&adminv3.BootstrapConfigDump{}, compiletest.Parse(t, &adminv3.ClustersConfigDump{}, cluster("abc")+cluster("ab")))
	const want = `{"configs":[{"@type":"type.googleapis.com/envoy.admin.v3.ClustersConfigDump.StaticCluster",` +
		`"cluster":{"@type":"type.googleapis.com/envoy.config.cluster.v3.Cluster","name":"ab"}}]}`
	if _, page := get(source, "/config_dump?resource=static_clusters&name_regex=a|ab"); strings.Join(strings.Fields(page), "") != want {
		t.Errorf("page = %s, want %s", page, want)
	}
	for resource, want := range map[string]int{"bootstrap": 400, "nothing": 404} {
		if status, _ := get(source, "/config_dump?resource="+resource); status != want {
			t.Errorf("resource=%s: status %d, want %d", resource, status, want)
		}
	}
}

func TestDumpMask(t *testing.T) {
	source := dumping(
		compiletest.Parse(t, &adminv3.BootstrapConfigDump{}, `bootstrap {node {id: "a" cluster: "b"} flags_path: "c"}`),
		compiletest.Parse(t, &adminv3.ClustersConfigDump{}, `version_info: "1" dynamic_active_clusters {version_info: "2" cluster {`+
			packed("envoy.config.cluster.v3.Cluster", `name: "a" alt_stat_name: "b"`)+"}}"))
	for query, want := range map[string]string{
		"mask=bootstrap.node.id":                             `BootstrapConfigDump","bootstrap":{"node":{"id":"a"}}}]}`,
		"mask=bootstrap.node,bootstrap.node.id":              `BootstrapConfigDump","bootstrap":{"node":{"id":"a","cluster":"b"}}}]}`,
		"mask=version_info,static_clusters":                  `ClustersConfigDump","version_info":"1"}]}`,
		"resource=dynamic_active_clusters&mask=cluster.name": `ClustersConfigDump.DynamicCluster","cluster":{"@type":"type.googleapis.com/envoy.config.cluster.v3.Cluster","name":"a"}}]}`,
	} {
		want = `{"configs":[{"@type":"type.googleapis.com/envoy.admin.v3.` + want
		if _, page := get(source, "/config_dump?"+query); strings.Join(strings.Fields(page), "") != want {
			t.Errorf("%s gives %s, want %s", query, page, want)
		}
	}
	for _, query := range []string{
		"mask=a", "mask=bootstrap.admin.a", "mask=bootstrap.node.id.a", "mask=static_clusters.cluster", "resource=dynamic_active_clusters&mask=cluster.a",
	} {
		if status, page := get(source, "/config_dump?"+query); status != 400 {
			t.Errorf("%s gives %d %s, want 400", query, status, page)
		}
	}
}
