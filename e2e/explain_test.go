package e2e

import (
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/golang-jwt/jwt/v5"
)

// explained runs sendling explain, and returns all that it printed.
func explained(t *testing.T, file string, args ...string) (text string, status int) {
	t.Helper()
	cmd := sendling(t, append([]string{"explain", "-c", file}, args...)...)
	out, _ := cmd.CombinedOutput()
	wantNoSecret(t, "the explanation", string(out))
	return string(out), cmd.ProcessState.ExitCode()
}

type explainCase struct {
	caller, method, url string
	// header is a name and a value.
	header []string
	// status is the running proxy's.
	status int
	says   []string
}

func (c explainCase) wantAgreement(t *testing.T, file string, got int) {
	t.Helper()
	args := []string{c.method, c.url, "--caller", c.caller}
	if c.header != nil {
		args = append(args, "-H", strings.Join(c.header, ": "))
	}
	text, exit := explained(t, file, args...)
	wantExit, verdict := 0, "allowed: "
	if got >= 400 {
		wantExit, verdict = 1, fmt.Sprintf("refused with %d: ", got)
	}
	if got != c.status || exit != wantExit || !strings.HasPrefix(text, verdict) {
		t.Errorf("%q: the proxy answered %d, want %d; explain exited with %d after:\n%s", args, got, c.status, exit, text)
	}
	wantContains(t, fmt.Sprint(args), text, c.says...)
}

func TestExplainAgreesWithAShortFilesProxy(t *testing.T) {
	t.Parallel()
	files := newEgressFolder(t)
	ruled, private, passed, plain := files.startAPI(nil), files.startAPI(nil), files.startAPI(nil), startUpstream(t, nil)
	_, guardedPort, _ := net.SplitHostPort(closedAddress(t))
	files.put("password", "open-sesame")
	p := files.serve(
		"secrets: {api: {file: token}, password: {file: password}}",
		"callers: {ci: {password: password}, batch: {password: password}}",
		"upstreams:",
		"- host: "+ruled.address(),
		"  allow:",
		"  - GET /repos/acme/**",
		"  - POST|TRACE /issues",
		"  bearer: api",
		"  ca: roots.pem",
		fmt.Sprintf("- {host: %q, callers: [batch], query: [{name: key, secret: api}], ca: roots.pem}", private.address()),
		fmt.Sprintf("- {host: %q}", passed.address()),
		fmt.Sprintf("- {host: %q, plaintext: true, allow: [GET /**]}", plain.address()),
		fmt.Sprintf(`- {host: "*:%s"}`, guardedPort))
	api := "https://" + ruled.address()
	for _, c := range []explainCase{
		{"ci", "GET", api + "/repos/acme/site?q=" + newSecret(), nil, 200,
			[]string{"egress.yaml:4)", "GET /repos/acme/**  (", "egress.yaml:6)", "intercepted", `secret "api" (file token), as a bearer token`, "file roots.pem", "direct"}},
		{"ci", "POST", api + "/issues", nil, 200, []string{"egress.yaml:7)"}},
		{"ci", "TRACE", api + "/issues", nil, 403, []string{"TRACE cannot carry"}},
		{"ci", "DELETE", api + "/repos/acme/site", nil, 403, []string{`allow: ["DELETE /repos/acme/site"]`}},
		{"ci", "HEAD", api + "/other", nil, 403, []string{`allow: ["HEAD /other"]`}},
		{"ci", "GET", api + "/repos/acme/../other/site", nil, 403, nil},
		{"ci", "GET", api + "/repos/acme/%2e%2e/other", nil, 403, nil},
		{"ci", "POST", api + "/issues", []string{"x-http-method-override", "DELETE"}, 403, []string{"override_header"}},
		{"", "GET", api + "/repos/acme/site", nil, 407, []string{"--caller"}},
		{"batch", "GET", "https://" + private.address() + "/", nil, 200, []string{"in query parameter key", "every request is allowed"}},
		{"ci", "GET", "https://" + private.address() + "/", nil, 403, []string{`callers: ["ci"]`}},
		{"ci", "PUT", "https://" + passed.address() + "/", nil, 200, []string{"passed through"}},
		{"ci", "GET", "http://" + plain.address() + "/", nil, 200, []string{"TLS           none"}},
		{"ci", "HEAD", "http://unlisted.test/", nil, 403, []string{"host: unlisted.test:80"}},
		{"ci", "PUT", "http://" + plain.address() + "/", nil, 403, nil},
		{"ci", "GET", "https://unlisted.test/", nil, 403, []string{"- host: unlisted.test"}},
		{"ci", "GET", "https://127.0.0.1:" + guardedPort + "/", nil, 403, nil},
	} {
		var user *url.Userinfo
		if c.caller != "" {
			user = url.UserPassword(c.caller, "open-sesame")
		}
		client := p.clientOf("", h1, user)
		var tunnel int
		client.http.Transport.(*http.Transport).OnProxyConnectResponse = func(_ context.Context, _ *url.URL, _ *http.Request, resp *http.Response) error {
			tunnel = resp.StatusCode
			return nil
		}
		answer, _ := client.try(client.request(c.method, c.url, nil, c.header...))
		c.wantAgreement(t, files.path("egress.yaml"), cmp.Or(answer.status, tunnel))
	}
}

func TestExplainAgreesWithEnvoyConfiguration(t *testing.T) {
	t.Parallel()
	up, key := startUpstream(t, nil), []byte(newSecret())
	keys := fmt.Sprintf(`{"keys": [{"kty": "oct", "k": %q}]}`, base64.RawURLEncoding.EncodeToString(key))
	bearer := func(key []byte) []string {
		return []string{"authorization", "Bearer " + must(jwt.NewWithClaims(jwt.SigningMethodHS256, jwt.MapClaims{"sub": "ci"}).SignedString(key))(t)}
	}
	config := bootstrap{
		listeners: []listener{{
			manager: "normalize_path: true",
			filters: []string{
				extension("jwt", "filters.http.jwt_authn.v3.JwtAuthentication",
					"providers: {idp: {local_jwks: "+inline(keys)+"}}", "rules: [{match: {prefix: /api/private}, requires: {provider_name: idp}}]"),
				extension("rbac", "filters.http.rbac.v3.RBAC",
					"rules: {action: DENY, policies: {no-admin: {permissions: [{url_path: {path: {prefix: /api/admin}}}], principals: [{any: true}]}}}"),
			},
			routes: []string{
				"{name: canary, match: {prefix: /api, headers: [{name: x-canary, present_match: true}]}, route: {weighted_clusters: {clusters: [{name: up, weight: 9}, {name: bare, weight: 1}]}}}",
				"{name: api, match: {prefix: /api}, route: {cluster: up}}",
				"{match: {path: /gone}, direct_response: {status: 410}}",
			},
		}},
		clusters: []cluster{{endpoints: []string{up.address()}, filters: []string{injector("{name: token}")}}, {name: "bare", endpoints: []string{up.address()}}},
		secrets:  []string{staticToken("token", inline(newSecret()))},
	}.String()
	p, file := startProxy(t, config), writeFile(t, "envoy.yaml", config)
	for _, c := range []explainCase{
		{"", "GET", "/api/items", nil, 200, []string{"listener      in  (", "virtual host  all", "route         api  (", "none required", `secret "token" (the configuration), in header authorization`}},
		{"", "GET", "/api/items", []string{"x-canary", "1"}, 200, []string{"route         canary", "cluster       up", "cluster       bare"}},
		{"", "GET", "/api/admin", nil, 403, []string{`denies it, by policy "no-admin"`}},
		{"", "GET", "/api/items/../admin", nil, 403, nil},
		{"", "GET", "/api/private", nil, 401, []string{`a token of provider "idp"`, "Jwt_is_missing"}},
		{"", "GET", "/api/private", bearer(key), 200, nil},
		{"", "GET", "/api/private", bearer([]byte("another key")), 401, nil},
		{"", "TRACE", "/api/items", nil, 403, nil},
		{"", "GET", "/gone", nil, 410, nil},
		{"", "GET", "/elsewhere", nil, 404, []string{"Add a route"}},
	} {
		client := p.client(h1)
		got := client.do(client.request(c.method, c.url, nil, c.header...)).status
		c.url = "http://" + p.address("in") + c.url
		c.wantAgreement(t, file, got)
	}
}

func TestExplainNeedsNoSecretAndReachesForNothing(t *testing.T) {
	t.Parallel()
	files, server := newEgressFolder(t), startUpstream(t, nil)
	file := files.configure(
		"secrets:",
		"  unset: {env: EXPLAIN_UNSET_TOKEN}",
		fmt.Sprintf("  run: {command: {run: [touch, %q]}}", files.path("ran")),
		fmt.Sprintf("  fetched: {url: {url: %q}}", server.URL),
		"audit: audit.log",
		"upstreams:",
		"- {host: api.example.com, bearer: unset, header: [{name: x-run, secret: run}, {name: x-fetched, secret: fetched}]}",
		fmt.Sprintf(`- {host: "*.example.org", proxy: {address: %q}}`, server.address()))
	before := len(must(os.ReadDir(files.folder))(t))

	text, status := explained(t, file, "GET", "https://api.example.com/")
	wantEqual(t, "status", status, 0)
	wantContains(t, "the answer", text, "variable EXPLAIN_UNSET_TOKEN", `"run" (command), in header x-run`, "when the name is resolved", "the system's roots", "SNI           api.example.com")
	text, _ = explained(t, file, "CONNECT", "www.example.org:443")
	wantContains(t, "the answer", text, "allowed", "through parent proxy "+server.address())
	wantEqual(t, "files beside the short file", len(must(os.ReadDir(files.folder))(t)), before)
	wantEqual(t, "requests", len(server.seen()), 0)

	for want, args := range map[string][]string{
		"a method and a URL": {"GET"},
		"does not start":     {"GET", "api.example.com"},
		"user name":          {"GET", "https://me:" + newSecret() + "@api.example.com/"},
		"header 1":           {"GET", "https://api.example.com/", "-H", newSecret()},
		"no caller is named": {"GET", "https://api.example.com/", "--caller", "ci"},
		"no listener":        {"GET", "https://api.example.com/", "--listener", "other"},
		"unknown flag":       {"GET", "https://api.example.com/", "--verbose"},
		"bad.yaml:1":         {"GET", "https://api.example.com/", "-c", files.put("bad.yaml", "upstreams: [{host: a.example.com, bearer: unknown}]")},
	} {
		text, status := explained(t, file, args...)
		wantEqual(t, "status for "+want, status, 2)
		wantContains(t, "the error", text, want)
	}
}

func TestExplainSaysWhatTheFileDoesNotDecide(t *testing.T) {
	t.Parallel()
	server := startUpstream(t, nil)
	up := cluster{endpoints: []string{server.address()}}
	allow := func(permission string) []string {
		return []string{extension("rbac", "filters.http.rbac.v3.RBAC",
			"rules: {policies: {office: {permissions: ["+permission+"], principals: [{direct_remote_ip: {address_prefix: 192.0.2.0, prefix_len: 24}}]}}}")}
	}
	remoteKeys := extension("jwt", "filters.http.jwt_authn.v3.JwtAuthentication",
		fmt.Sprintf("providers: {idp: {remote_jwks: {http_uri: {uri: %q, cluster: up, timeout: 1s}}}}", server.URL),
		"rules: [{match: {prefix: /}, requires: {provider_name: idp}}]")
	source := "{api_config_source: {api_type: GRPC, transport_api_version: V3, grpc_services: [{envoy_grpc: {cluster_name: up}}]}}"
	control := cluster{endpoints: up.endpoints, protocol: h2}
	for name, c := range map[string]struct {
		config string
		status int
		says   string
	}{
		"an address":    {gateway(listener{filters: allow("{any: true}")}, up), 2, "the connection's addresses"},
		"from anywhere": {gateway(listener{filters: allow("{url_path: {path: {exact: /other}}}")}, up), 1, "no policy matches"},
		"a matcher": {gateway(listener{filters: []string{extension("rbac", "filters.http.rbac.v3.RBAC", "matcher: {matcher_tree: {input: "+
			extension("ip", "matching.common_inputs.network.v3.SourceIPInput")+", exact_match_map: {map: {192.0.2.1: {matcher: {}}}}}}")}}, up), 2, "the connection's addresses"},
		"a condition": {gateway(listener{filters: []string{extension("rbac", "filters.http.rbac.v3.RBAC",
			"rules: {policies: {p: {permissions: [{any: true}], principals: [{any: true}], condition: {ident_expr: {name: connection.mtls}}}}}")}}, up), 2, "in CEL"},
		"remote keys": {gateway(listener{filters: []string{remoteKeys}}, up), 2, "keys are not fetched"},
		"RDS":         {gateway(listener{}.withRDS("routes", source), control), 2, `RDS sends route configuration "routes"`},
		"LDS":         {bootstrap{clusters: []cluster{control}, fields: "dynamic_resources: {lds_config: " + source + "}"}.String(), 2, "LDS sends"},
		"absent secrets": {bootstrap{
			listeners: []listener{{filters: []string{injector("{name: token}")}}},
			clusters: []cluster{{endpoints: up.endpoints, tls: "sni: api.example.com, common_tls_context: {validation_context: {trusted_ca: {filename: roots.pem}}, " +
				"tls_certificates: [{certificate_chain: {filename: tls.crt}, private_key: {environment_variable: EXPLAIN_UNSET_KEY}}]}"}},
			secrets: []string{staticToken("token", "{environment_variable: EXPLAIN_UNSET_TOKEN}")},
		}.String(), 0, "certificate   file tls.crt\n  CA            file roots.pem\n  SNI           api.example.com"},
	} {
		token := must(jwt.New(jwt.SigningMethodHS256).SignedString([]byte("key")))(t)
		text, status := explained(t, writeFile(t, "envoy.yaml", c.config), "GET", "http://service.test/", "-H", "authorization: Bearer "+token)
		wantEqual(t, "status for "+name, status, c.status)
		wantContains(t, name, text, c.says)
	}
	wantEqual(t, "requests", len(server.seen()), 0)
}
