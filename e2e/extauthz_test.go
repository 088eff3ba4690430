package e2e

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	authv3 "github.com/envoyproxy/go-control-plane/envoy/service/auth/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
)

// calloutServer is a grpc-go server that counts its connections.
type calloutServer struct {
	net.Listener
	connections atomic.Int64
}

func startCalloutServer(t *testing.T, register func(*grpc.Server)) *calloutServer {
	s, server := &calloutServer{Listener: must(net.Listen("tcp4", "127.0.0.1:0"))(t)}, grpc.NewServer()
	register(server)
	serveGRPC(server, s)
	t.Cleanup(server.Stop)
	return s
}

func (s *calloutServer) Accept() (net.Conn, error) {
	conn, err := s.Listener.Accept()
	s.connections.Add(1)
	return conn, err
}

func (s *calloutServer) cluster(name string) cluster {
	return cluster{name: name, endpoints: []string{s.Addr().String()}, protocol: h2}
}

// calloutParse reads the protobuf text format.
func calloutParse[Message proto.Message](into Message, text string) Message {
	if err := prototext.Unmarshal([]byte(text), into); err != nil {
		panic(err)
	}
	return into
}

func calloutLog(format string) string {
	return "access_log: " + list(extension("log", "access_loggers.stream.v3.StdoutAccessLog", "log_format: {text_format_source: "+inline(format+"\n")+"}"))
}

// calloutRoutes gives each filter, which is off by default, a route: /NAME.
func calloutRoutes(names ...string) (routes []string) {
	for _, name := range names {
		routes = append(routes, calloutRoute("/"+name, name, `{"@type": type.googleapis.com/envoy.config.route.v3.FilterConfig, config: {}}`))
	}
	return routes
}

func calloutRoute(prefix, filter, config string, fields ...string) string {
	return mapping("match: {path_separated_prefix: "+prefix+"}", "route: {cluster: up}", "typed_per_filter_config: {"+filter+": "+config+"}", joinNonEmpty(fields))
}

func calloutOff(name, extensionType string, fields ...string) string {
	return mapping("name: "+name, "disabled: true", "typed_config: "+typed(extensionType, fields...))
}

func calloutEcho(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	w.Header().Set("X-Upstream", "yes")
	_, _ = w.Write(body)
}

// authzServer answers as it was last told to, and keeps the last call.
type authzServer struct {
	authv3.UnimplementedAuthorizationServer
	*calloutServer
	calls atomic.Int64

	mu       sync.Mutex
	answer   func(context.Context) (*authv3.CheckResponse, error)
	last     *authv3.AttributeContext
	metadata metadata.MD
}

func startAuthz(t *testing.T) *authzServer {
	a := new(authzServer)
	a.say("")
	a.calloutServer = startCalloutServer(t, func(s *grpc.Server) { authv3.RegisterAuthorizationServer(s, a) })
	return a
}

func (a *authzServer) Check(ctx context.Context, req *authv3.CheckRequest) (*authv3.CheckResponse, error) {
	a.calls.Add(1)
	a.mu.Lock()
	a.last = req.GetAttributes()
	a.metadata, _ = metadata.FromIncomingContext(ctx)
	answer := a.answer
	a.mu.Unlock()
	return answer(ctx)
}

func (a *authzServer) do(answer func(context.Context) (*authv3.CheckResponse, error)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.answer = answer
}

func (a *authzServer) say(text string) {
	answer := calloutParse(new(authv3.CheckResponse), text)
	a.do(func(context.Context) (*authv3.CheckResponse, error) { return answer, nil })
}

func (a *authzServer) fail() {
	a.do(func(context.Context) (*authv3.CheckResponse, error) {
		return nil, status.Error(codes.Unavailable, "down")
	})
}

func (a *authzServer) seen() *authv3.AttributeContext {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.last
}

func (a *authzServer) seenMetadata(key string) string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return strings.Join(a.metadata[key], ",")
}

const (
	authzType    = "filters.http.ext_authz.v3.ExtAuthz"
	authzService = "grpc_service: {envoy_grpc: {cluster_name: authz}, timeout: 60s}"
	authzDenial  = "status {code: 7}"
)

func authzPerRoute(fields string) string { return typed(authzType+"PerRoute", fields) }

func TestExtAuthzOverGRPC(t *testing.T) {
	t.Parallel()
	u, a, other, secret := startUpstream(t, calloutEcho), startAuthz(t), startAuthz(t), newSecret()
	filter := func(name string, fields ...string) string {
		return calloutOff(name, authzType, authzService, "stat_prefix: "+name, joinNonEmpty(fields))
	}
	const never = "filter_enabled: {default_value: {numerator: 0}}"
	routes := append(calloutRoutes("plain", "picky", "ruled", "strict", "open", "never", "shut", "shadow", "slow", "body", "start", "reroute", "retry", "late"),
		calloutRoute("/off", "plain", authzPerRoute("disabled: true")),
		calloutRoute("/own", "plain", authzPerRoute("check_settings: {context_extensions: {b: route}, with_request_body: {max_request_bytes: 9},"+
			"grpc_service: {envoy_grpc: {cluster_name: other}, timeout: 60s}}")),
		calloutRoute("/unbuffered", "body", authzPerRoute("check_settings: {disable_request_body_buffering: true}")),
		mapping("match: {prefix: /chained}", "route: {cluster: up}", "metadata: {filter_metadata: {team: {name: pay}, hidden: {a: b}}}",
			"typed_per_filter_config: {plain: "+authzPerRoute("check_settings: {}")+", second: "+authzPerRoute("disabled: false")+"}"),
	)
	routes = append([]string{"{match: {prefix: /, headers: [{name: x-tier}]}, direct_response: {status: 200, body: {inline_string: rerouted}}}"}, routes...)
	p := startProxy(t, bootstrap{
		listeners: []listener{{
			filters: []string{
				injector("{name: token}", "header: x-key"),
				filter("plain"),
				calloutOff("second", authzType, "grpc_service: {envoy_grpc: {cluster_name: other}, timeout: 60s}",
					"metadata_context_namespaces: [envoy.filters.http.ext_authz]", "route_metadata_context_namespaces: [team]",
					"filter_enabled_metadata: {filter: envoy.filters.http.ext_authz, path: [{key: user}], value: {present_match: true}}"),
				filter("picky", "allowed_headers: {patterns: [{prefix: x-}]}", "disallowed_headers: {patterns: [{exact: x-private}]}", "encode_raw_headers: true",
					"enable_dynamic_metadata_ingestion: false", "max_denied_response_body_bytes: 2", "enforce_response_header_limits: true",
					"charge_cluster_response_stats: false"),
				filter("ruled", "decoder_header_mutation_rules: {disallow_expression: {regex: x-role}}"),
				filter("strict", "validate_mutations: true", "decoder_header_mutation_rules: {disallow_is_error: true}", "status_on_error: {code: 503}"),
				filter("open", "failure_mode_allow: true", "failure_mode_allow_header_add: true"),
				filter("never", never),
				filter("shut", never, "deny_at_disable: {default_value: true, runtime_key: shut}"),
				filter("shadow", "shadow_mode: true"),
				filter("body", "with_request_body: {max_request_bytes: 5}"),
				filter("start", "with_request_body: {max_request_bytes: 5, allow_partial_message: true, pack_as_bytes: true}"),
				filter("reroute", "clear_route_cache: true", "clear_route_cache_headers: [X-Tier]"),
				calloutOff("slow", authzType, "grpc_service: {envoy_grpc: {cluster_name: authz}, timeout: 0.05s}"),
				calloutOff("retry", authzType, `grpc_service: {envoy_grpc: {cluster_name: authz, authority: authz.test}, timeout: 60s,
					initial_metadata: [{key: x-fixed, value: one}, {key: x-from, value: "%REQ(x-user)%%REQ(x-key)%"}],
					retry_policy: {retry_on: unavailable, num_retries: 2, retry_back_off: {base_interval: 0.001s}}}`),
				calloutOff("late", authzType, "grpc_service: {envoy_grpc: {cluster_name: dead}, timeout: 60s}"),
			},
			virtualHosts: []string{mapping("name: all", `domains: ["*"]`, "routes: "+list(routes...)),
				mapping("name: merged", "domains: [merged]", "routes: "+list(routes...),
					"typed_per_filter_config: {plain: "+authzPerRoute("check_settings: {context_extensions: {a: host, b: host}}")+"}")},
			manager: calloutLog("%REQ(x-case)% %RESPONSE_FLAGS% %RESPONSE_CODE_DETAILS% %DYNAMIC_METADATA(envoy.filters.http.ext_authz:user)% %FILTER_STATE(shadow.shadow:PLAIN)%"),
		}},
		clusters: []cluster{u.cluster(h1), a.cluster("authz"), other.cluster("other"), {name: "dead", endpoints: []string{closedAddress(t)}, protocol: h2}},
		secrets:  []string{staticToken("token", inline(secret))},
	}.String())
	c := p.client(h1)
	post := func(path, body string) reply { return c.do(c.request("POST", path, strings.NewReader(body))) }
	logged := func(name string) string { return strings.TrimSpace(p.stdout.waitLine(t, name+" ")) }
	refused := func(got reply, status int, body string) {
		t.Helper()
		got.want(t, status, body)
		wantEqual(t, "the upstream answered", got.header.Get("X-Upstream"), "")
	}

	t.Log("what the server is told")
	c.get("/plain?a=1", "Host", "api.test", "X-Twice", "1", "X-Twice", "2", "X-Odd", "a\xffb", "X-Envoy-Auth-Partial-Body", "false").want(t, 200, "")
	asked := a.seen().GetRequest().GetHttp()
	wantEqual(t, "request", fmt.Sprintln(asked.GetMethod(), asked.GetScheme(), asked.GetHost(), asked.GetPath(), asked.GetProtocol()), "GET http api.test /plain?a=1 HTTP/1.1\n")
	for name, want := range map[string]string{":path": "/plain?a=1", "x-twice": "1,2", "x-odd": "a!b", "x-key": "", "x-envoy-auth-partial-body": ""} {
		wantEqual(t, name, asked.GetHeaders()[name], want)
	}
	wantEqual(t, "the upstream's credential", u.last(t).Header.Get("X-Key"), secret)
	to := a.seen().GetDestination().GetAddress().GetSocketAddress()
	wantEqual(t, "destination", fmt.Sprint(to.GetAddress(), ":", to.GetPortValue()), p.address("in"))
	wantEqual(t, "source", a.seen().GetSource().GetAddress().GetSocketAddress().GetAddress(), "127.0.0.1")
	c.get("/picky", "X-Twice", "1", "X-Twice", "\xff", "X-Private", "1", "Cookie", "1").want(t, 200, "")
	var raw []string
	for _, header := range a.seen().GetRequest().GetHttp().GetHeaderMap().GetHeaders() {
		if header.GetKey() != "x-request-id" && header.GetKey() != "x-forwarded-proto" {
			raw = append(raw, header.GetKey()+"="+string(header.GetRawValue()))
		}
	}
	wantEqual(t, "raw headers", strings.Join(raw, " "), "x-twice=1 x-twice=\xff")

	t.Log("bodies")
	post("/body", "hello").want(t, 200, "hello")
	asked = a.seen().GetRequest().GetHttp()
	wantEqual(t, "whole body", asked.GetBody()+" "+asked.GetHeaders()["x-envoy-auth-partial-body"], "hello false")
	refused(post("/body", "hello!"), 413, "Payload Too Large")
	refused(c.do(c.request("POST", "/body", io.MultiReader(strings.NewReader("hello!")))), 413, "Payload Too Large")
	long := strings.Repeat("0123456789", 50_000)
	wantEqual(t, "a long body arrives whole", post("/start", long).body == long, true)
	asked = a.seen().GetRequest().GetHttp()
	wantEqual(t, "start of the body", string(asked.GetRawBody())+" "+asked.GetHeaders()["x-envoy-auth-partial-body"], "01234 true")
	post("/unbuffered", "hello!").want(t, 200, "hello!")
	wantEqual(t, "body on a route without buffering", a.seen().GetRequest().GetHttp().GetBody(), "")

	t.Log("changes")
	a.say(`dynamic_metadata {fields {key: "user" value {string_value: "alice"}}} ok_response {
		headers {header {key: "X-Role" value: "admin"}} headers {header {key: "x-list" value: "b"} append {value: true}}
		headers {header {key: "x-envoy-note" value: "1"}} headers {header {key: "x-kept" value: "new"} append_action: ADD_IF_ABSENT}
		headers_to_remove: ["authorization", ":path", "not a name"]
		response_headers_to_add {header {key: "x-upstream" value: "too"}}
		query_parameters_to_set {key: "a" value: "x y"} query_parameters_to_remove: "drop"}`)
	sent := []string{"X-Role", "guest", "X-List", "a", "X-Kept", "old", "Authorization", "mine"}
	got := c.get("/plain?a=1&drop=2&b=3", append(sent, "X-Case", "changed")...)
	wantEqual(t, "response headers", strings.Join(got.header["X-Upstream"], " "), "yes too")
	up := u.last(t)
	wantEqual(t, "target", up.RequestURI, "/plain?b=3&a=x%20y")
	wantEqual(t, "headers", fmt.Sprint(up.Header["X-Role"], up.Header["X-List"], up.Header["X-Kept"], up.Header["X-Envoy-Note"], up.Header["Authorization"]), "[admin] [a,b] [old] [1] []")
	wantEqual(t, "log", logged("changed"), "changed - via_upstream alice -")
	c.get("/ruled", sent...).want(t, 200, "")
	up = u.last(t)
	wantEqual(t, "headers under rules", fmt.Sprint(up.Header["X-Role"], up.Header["X-List"], up.Header["X-Envoy-Note"]), "[guest] [a,b] []")
	refused(c.get("/strict", "X-Case", "forbidden"), 500, "")
	wantEqual(t, "log", logged("forbidden"), "forbidden UAEX ext_authz_invalid alice -")
	c.get("/picky", "X-Case", "unheard").want(t, 200, "")
	wantEqual(t, "log", logged("unheard"), "unheard - via_upstream - -")

	t.Log("metadata for a later filter")
	c.get("/chained").want(t, 200, "")
	wantEqual(t, "dynamic metadata", other.seen().GetMetadataContext().GetFilterMetadata()["envoy.filters.http.ext_authz"].AsMap()["user"], "alice")
	ofRoute := other.seen().GetRouteMetadataContext().GetFilterMetadata()
	wantEqual(t, "route metadata", fmt.Sprint(len(ofRoute), ofRoute["team"].AsMap()), "1 map[name:pay]")
	a.say("")
	c.get("/chained").want(t, 200, "")
	wantEqual(t, "calls without the metadata", other.calls.Load(), 1)

	t.Log("changes that cannot be made")
	a.say(`ok_response {query_parameters_to_set {key: "a" value: "x y"}}`)
	refused(c.get("/strict"), 500, "")
	a.say(`ok_response {headers {header {key: "x-a" value: "1\r\nx-b: 2"}}}`)
	refused(c.get("/open"), 500, "")
	a.say("ok_response {" + strings.Repeat(`response_headers_to_add {header {key: "x-a" value: "1"}} `, 101) + "}")
	refused(c.get("/picky"), 500, "")
	c.get("/plain").want(t, 200, "")
	a.say(`ok_response {headers {header {key: "host" value: "elsewhere.test"}}}`)
	c.get("/plain").want(t, 200, "")
	wantEqual(t, "a request for another host", u.last(t).Host+" "+u.last(t).Header.Get("X-Key"), "elsewhere.test ")

	t.Log("routes")
	a.say(`ok_response {headers {header {key: "x-tier" value: "gold"}}}`)
	c.get("/plain").want(t, 200, "")
	c.get("/reroute").want(t, 200, "rerouted")
	a.say(authzDenial)
	c.do(c.request("POST", "/own", strings.NewReader("hi"), "Host", "merged")).want(t, 200, "hi")
	wantEqual(t, "a route's own check", fmt.Sprint(other.seen().GetContextExtensions(), other.seen().GetRequest().GetHttp().GetBody()), "map[a:host b:route]hi")
	c.get("/off", "Host", "merged").want(t, 200, "")
	c.get("/never").want(t, 200, "")
	refused(c.get("/shut"), 403, "")

	t.Log("denials")
	refused(c.get("/open", "X-Case", "denied"), 403, "")
	wantEqual(t, "log", logged("denied"), "denied UAEX ext_authz_denied - -")
	wantEqual(t, "gRPC status", c.get("/plain", "Content-Type", "application/grpc").header.Get("Grpc-Status"), "7")
	a.say(authzDenial + `denied_response {status {code: Unauthorized} body: "<no>"
		headers {header {key: "content-type" value: "text/html"}} headers {header {key: "set-cookie" value: "a"}} headers {header {key: "set-cookie" value: "b"}}}`)
	got = c.get("/plain")
	refused(got, 401, "<no>")
	wantEqual(t, "headers of a denial", fmt.Sprint(got.header["Content-Type"], got.header["Set-Cookie"]), "[text/html] [a b]")
	refused(c.get("/picky"), 401, "<n")
	c.get("/shadow", "X-Case", "shadowed").want(t, 200, "")
	wantContains(t, "log", logged("shadowed"), `{"check_result":"DENIED","status_code":401,"response_headers":[{"key":"content-type"`)

	t.Log("failures")
	a.say(`status {code: 13} error_response {status {code: BadGateway} body: "later"}`)
	refused(c.get("/plain"), 502, "later")
	a.fail()
	refused(c.get("/plain", "X-Case", "failed"), 403, "")
	wantEqual(t, "log", logged("failed"), "failed UAEX ext_authz_error - -")
	refused(c.get("/strict"), 503, "")
	refused(c.get("/late"), 403, "")
	c.get("/open").want(t, 200, "")
	wantEqual(t, "mark", u.last(t).Header.Get("X-Envoy-Auth-Failure-Mode-Allowed"), "true")
	before := a.calls.Load()
	refused(c.get("/retry", "X-User", "bob"), 403, "")
	wantEqual(t, "attempts", a.calls.Load()-before, 3)
	wantEqual(t, "metadata", fmt.Sprintln(a.seenMetadata(":authority"), a.seenMetadata("x-fixed"), a.seenMetadata("x-from")), "authz.test one bob\n")
	a.do(func(ctx context.Context) (*authv3.CheckResponse, error) {
		if _, bounded := ctx.Deadline(); bounded {
			<-ctx.Done()
		}
		return new(authv3.CheckResponse), ctx.Err()
	})
	refused(c.get("/slow"), 403, "")

	for name, want := range map[string]int{
		"http.in.ext_authz.open.denied": 1, "http.in.ext_authz.open.error": 1, "http.in.ext_authz.open.failure_mode_allowed": 1,
		"http.in.ext_authz.strict.invalid": 2, "http.in.ext_authz.never.disabled": 1, "http.in.ext_authz.picky.ignored_dynamic_metadata": 1,
		"http.in.ext_authz.ruled.ok": 1, "cluster.up.ext_authz.ruled.ok": 1, "cluster.up.upstream_rq_401": 1,
	} {
		wantEqual(t, name, p.stat(name), want)
	}
}

func TestExtAuthzOverHTTP(t *testing.T) {
	t.Parallel()
	var flaky atomic.Int64
	u, secret := startUpstream(t, calloutEcho), newSecret()
	a := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		for name, value := range map[string]string{
			"X-User": "alice" + string(body), "X-List": "b", "X-Seen": "1", "X-Other": "1", "Www-Authenticate": "Basic", "X-Envoy-Auth-Headers-To-Remove": "authorization, cookie",
		} {
			w.Header().Set(name, value)
		}
		switch who := r.Header.Get("Authorization"); {
		case who == "broken", who == "flaky" && flaky.Add(1) == 1:
			w.WriteHeader(http.StatusBadGateway)
		case who == "cut":
			w.Header().Set("Content-Length", "10")
			w.WriteHeader(http.StatusForbidden)
		case who == "created":
			w.WriteHeader(http.StatusCreated)
		case who == "":
			http.Error(w, "who?", http.StatusUnauthorized)
		}
	})
	service := func(fields ...string) string {
		return "http_service: " + mapping("server_uri: {uri: authz.test, cluster: authz, timeout: 60s}", joinNonEmpty(fields))
	}
	only := func(name string) string { return "{patterns: [{exact: " + name + "}]}" }
	p := startProxy(t, bootstrap{
		listeners: []listener{{
			filters: []string{
				injector("{name: token}", "header: x-key"),
				calloutOff("full", authzType, "allowed_headers: {patterns: [{prefix: x-k}, {exact: x-list}]}", "with_request_body: {max_request_bytes: 9}", service(
					"path_prefix: /check", "retry_policy: {retry_back_off: {base_interval: 0.001s}}",
					`authorization_request: {headers_to_add: [{key: x-added, value: "%REQ(:method)%%REQ(x-key)%"}]}`,
					"authorization_response: "+mapping("allowed_upstream_headers: "+only("x-user"), "allowed_upstream_headers_to_append: "+only("x-list"),
						"allowed_client_headers: "+only("x-user"), "allowed_client_headers_on_success: "+only("x-seen"), "dynamic_metadata_from_headers: "+only("x-user")))),
				calloutOff("bare", authzType, "failure_mode_allow: true", service("path_override: /one", "authorization_request: {allowed_headers: "+only("x-old")+"}")),
			},
			routes:  append(calloutRoutes("full", "bare"), calloutRoute("/own", "bare", authzPerRoute("check_settings: {"+service("path_override: /two")+"}"))),
			manager: calloutLog("%REQ(:path)% %DYNAMIC_METADATA(envoy.filters.http.ext_authz:x-user)%"),
		}},
		clusters: []cluster{u.cluster(h2), {name: "authz", endpoints: []string{a.address()}}},
		secrets:  []string{staticToken("token", inline(secret))},
	}.String())
	c := p.client(h2)

	got := c.do(c.request("PUT", "/full?a=1", strings.NewReader("+b"), "Host", "api.test", "Authorization", "flaky", "Cookie", "c", "X-List", "a", "X-User", "root"))
	got.want(t, 200, "+b")
	wantEqual(t, "attempts", len(a.seen()), 2)
	asked, up := a.last(t), u.last(t)
	wantEqual(t, "check", fmt.Sprintln(asked.Method, asked.Host, asked.RequestURI), "PUT api.test /check/full?a=1\n")
	wantEqual(t, "its headers", fmt.Sprint(asked.Header["Authorization"], asked.Header["X-List"], asked.Header["X-Added"], asked.Header["Cookie"], asked.Header["X-Key"]), "[flaky] [a] [PUT] [] []")
	wantEqual(t, "upstream's headers", fmt.Sprint(up.Header["X-User"], up.Header["X-List"], up.Header["X-Other"], up.Header["Authorization"], up.Header["Cookie"]), "[alice+b] [a b] [] [] []")
	wantEqual(t, "client's headers", fmt.Sprint(got.header["X-Seen"], got.header["X-Other"]), "[1] []")
	p.stdout.waitLine(t, "/full?a=1 alice+b")

	got = c.get("/full")
	got.want(t, 401, "who?\n")
	wantEqual(t, "chosen headers of a denial", fmt.Sprint(got.header["X-User"], got.header["Www-Authenticate"], got.header["X-Other"]), "[alice] [Basic] []")
	got = c.get("/bare", "X-Old", "1")
	wantEqual(t, "all headers of a denial", fmt.Sprint(got.header["X-Other"], got.header["X-Envoy-Auth-Headers-To-Remove"]), "[1] []")
	wantEqual(t, "check", a.last(t).RequestURI+" "+a.last(t).Header.Get("X-Old"), "/one 1")
	c.get("/own").want(t, 401, "who?\n")
	wantEqual(t, "a route's own server", a.last(t).RequestURI, "/two")
	c.get("/full", "Authorization", "broken").want(t, 403, "")
	c.get("/bare", "Authorization", "created").want(t, 201, "")
	wantEqual(t, "connections to the server", a.connections.Load() <= 3, true)
	c.get("/bare", "Authorization", "cut").want(t, 403, "")
	wantEqual(t, "requests upstream", len(u.seen()), 1)
	c.get("/bare", "Authorization", "broken").want(t, 200, "")
}

func TestExtAuthzSeesTheTLSPeerOfRequestsAndConnections(t *testing.T) {
	t.Parallel()
	u, a, ca := startUpstream(t, nil), startAuthz(t), newCA(t, "root")
	secured := "require_client_certificate: true, common_tls_context: " +
		mapping(inlineCertificate(issue(t, ca, "db.test")), "validation_context: {trusted_ca: "+inline(ca.PEM())+"}")
	const tell = "include_peer_certificate: true, include_tls_session: true, bootstrap_metadata_labels_key: LABELS"
	const namespace = "envoy.filters.network.ext_authz"
	check := func(name string, fields ...string) string {
		return extension(name, "filters.network.ext_authz.v3.ExtAuthz", "stat_prefix: "+name, authzService, joinNonEmpty(fields)) + ", "
	}
	relay := extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: db", "cluster: up",
		calloutLog("state %FILTER_STATE("+namespace+":PLAIN)%"))
	p := startProxy(t, strings.Replace(bootstrap{
		listeners: []listener{
			{tls: secured, filters: []string{extension("authz", authzType, authzService, tell)}},
			{name: "tcp", tls: secured, network: check("tcp", tell) + relay},
			{name: "open", network: check("open", "failure_mode_allow: true") + check("next", "metadata_context_namespaces: ["+namespace+"]",
				"filter_enabled_metadata: {filter: "+namespace+", path: [{key: user}], value: {present_match: true}}") + relay},
			{name: "shadow", network: check("shadow", "shadow_mode: true") + relay},
		},
		clusters: []cluster{u.cluster(h1), a.cluster("authz")},
	}.String(), "id: test,", "id: test, metadata: {LABELS: {app: db}},", 1))
	as := &tls.Config{ServerName: "db.test", RootCAs: ca.Pool(), Certificates: []tls.Certificate{issue(t, ca, "client", "spiffe://prod/pay").TLS}}
	passes := func(listener string, config *tls.Config) bool {
		c := newClient(t, p.address(listener), h1, config)
		got, err := c.try(c.request("GET", "/", nil, "Connection", "close"))
		return err == nil && got.body == "ok"
	}

	for _, name := range []string{"in", "tcp"} {
		wantEqual(t, name+" lets the client in", passes(name, as), true)
		seen := a.seen()
		wantEqual(t, "peers", fmt.Sprintln(seen.GetSource().GetPrincipal(), seen.GetDestination().GetPrincipal(), seen.GetTlsSession().GetSni(), seen.GetDestination().GetLabels()),
			"spiffe://prod/pay db.test db.test map[app:db]\n")
		wantContains(t, "certificate", must(url.PathUnescape(seen.GetSource().GetCertificate()))(t), "-----BEGIN CERTIFICATE-----\n")
	}
	a.say(`dynamic_metadata {fields {key: "user" value {string_value: "alice"}}}`)
	wantEqual(t, "two checks pass", passes("open", nil), true)
	wantEqual(t, "metadata", a.seen().GetMetadataContext().GetFilterMetadata()[namespace].AsMap()["user"], "alice")
	a.say(authzDenial)
	wantEqual(t, "a denied client passes", passes("tcp", as) || passes("open", nil), false)
	wantEqual(t, "a denied client passes in shadow mode", passes("shadow", nil), true)
	p.stdout.waitLine(t, `state {"check_result":"DENIED"}`)
	a.fail()
	wantEqual(t, "passes without a server", passes("tcp", as), false)
	wantEqual(t, "passes with failure_mode_allow", passes("open", nil), true)
	wantEqual(t, "requests upstream", len(u.seen()), 5)
	for name, want := range map[string]int{
		"tcp.total": 3, "tcp.ok": 1, "tcp.denied": 1, "tcp.error": 1, "tcp.cx_closed": 2, "tcp.active": 0, "open.failure_mode_allowed": 1, "next.disabled": 1,
	} {
		wantEqual(t, name, p.stat("ext_authz."+name), want)
	}
}

func TestCalloutsShareAConnectionAndWaitForTheirCluster(t *testing.T) {
	t.Parallel()
	u, viaCluster, direct := startUpstream(t, nil), startAuthz(t), startAuthz(t)
	clusters := writeFile(t, "cds.yaml", "resources: []")
	google := func(name, target string) string {
		return calloutOff(name, authzType, fmt.Sprintf(`grpc_service: {timeout: 60s, initial_metadata: [{key: x-from, value: "%%REQ(x-user)%%"}],
			google_grpc: {target_uri: %q, stat_prefix: %s}}`, target, name))
	}
	socket := socketPath(t)
	p := startProxy(t, bootstrap{
		listeners: []listener{{
			filters: []string{
				calloutOff("envoy", authzType, authzService), google("google", direct.Addr().String()), google("restarted", "unix:"+socket),
				calloutOff("hasty", authzType, "grpc_service: {envoy_grpc: {cluster_name: never}, timeout: 0.05s}"),
			},
			routes: calloutRoutes("envoy", "google", "restarted", "hasty"),
		}},
		clusters: []cluster{u.cluster(h1)},
		fields:   fmt.Sprintf("dynamic_resources: {cds_config: {path_config_source: {path: %q}}}", clusters),
	}.String())
	c := p.client(h2)
	c.get("/hasty").want(t, 403, "")

	early := make(chan reply, 1)
	go func() {
		got, _ := c.try(c.request("GET", "/envoy", nil))
		early <- got
	}()
	p.waitStat("http.in.downstream_rq_total", 2)
	late := `{"@type": type.googleapis.com/envoy.config.cluster.v3.Cluster, ` + viaCluster.cluster("authz").String()[1:]
	if err := os.Rename(writeFile(t, "cds.yaml", "resources: "+list(late)), clusters); err != nil {
		t.Fatal(err)
	}
	receive(t, "the reply", early).want(t, 200, "ok")

	for path, a := range map[string]*authzServer{"/envoy": viaCluster, "/google": direct} {
		const calls = 50
		var arrived atomic.Int64
		together := make(chan struct{})
		a.do(func(ctx context.Context) (*authv3.CheckResponse, error) {
			if arrived.Add(1) == calls {
				close(together)
			}
			select {
			case <-together:
			case <-ctx.Done():
			}
			return new(authv3.CheckResponse), ctx.Err()
		})
		var clients sync.WaitGroup
		for range calls {
			clients.Go(func() {
				got, _ := c.try(c.request("GET", path, nil, "X-User", "zoë"))
				got.want(t, 200, "ok")
			})
		}
		clients.Wait()
		wantEqual(t, "connections of "+path, a.connections.Load(), 1)
	}
	wantEqual(t, "metadata", direct.seenMetadata("x-from"), "zo!")
	wantEqual(t, "calls", p.stat("grpc.google.streams_closed_0"), 50)

	c.get("/restarted").want(t, 403, "")
	server := grpc.NewServer()
	authv3.RegisterAuthorizationServer(server, direct)
	serveGRPC(server, must(net.Listen("unix", socket))(t))
	t.Cleanup(server.Stop)
	c.get("/restarted").want(t, 200, "ok")
}

func TestExtAuthzGuardsATunnel(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	a := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodConnect || r.Header.Get("Authorization") == "" {
			http.Error(w, "who?", http.StatusForbidden)
		}
	})
	p := startProxy(t, gateway(listener{
		filters: []string{extension("authz", authzType, "with_request_body: {max_request_bytes: 9}", "http_service: {server_uri: {uri: authz.test, cluster: authz, timeout: 60s}}")},
		routes:  []string{"{match: {connect_matcher: {}}, route: {cluster: up, upgrade_configs: [{upgrade_type: CONNECT, connect_config: {}}]}}"},
	}, u.cluster(h1), cluster{name: "authz", endpoints: []string{a.address()}}))
	const connect = "CONNECT api.test:80 HTTP/1.1\r\nHost: api.test:80\r\n"
	dialRaw(t, p.address("in")).send(connect+"\r\n").reply().want(t, 403, "who?\n")
	wantEqual(t, "connections upstream", u.connections.Load(), 0)
	conn := dialRaw(t, p.address("in")).send(connect + "Authorization: mine\r\n\r\n")
	wantEqual(t, "status", must(http.ReadResponse(conn.reader, &http.Request{Method: http.MethodConnect}))(t).StatusCode, 200)
	conn.send("GET / HTTP/1.1\r\nHost: api.test\r\n\r\n").reply().want(t, 200, "ok")
	wantEqual(t, "the checked host", a.last(t).Host, "api.test:80")
}

func TestCalloutMistakesAreRefused(t *testing.T) {
	t.Parallel()
	const (
		proc = "filters.http.ext_proc.v3.ExternalProcessor"
		web  = "{uri: a.test, cluster: authz, timeout: 1s}"
	)
	var filters, wanted []string
	for i, tt := range [][3]string{
		{authzType, "", "no server is given; set grpc_service or http_service"},
		{authzType, "grpc_service: {envoy_grpc: {cluster_name: nowhere}}", `there is no cluster named "nowhere"`},
		{authzType, "http_service: {server_uri: " + web + ", path_prefix: check}", "path_prefix: this is not a path"},
		{authzType, "http_service: {server_uri: " + web + ", path_prefix: /a, path_override: /b}", "path_prefix and path_override are both set"},
		{authzType, authzService + ", status_on_error: {code: Continue}", "not the status of a final response"},
		{authzType, authzService + ", typed_metadata_context_namespaces: [a]", "no metadata is kept in typed form"},
		{proc, "", "there must be exactly one server"},
		{proc, authzService + ", processing_mode: {request_body_mode: FULL_DUPLEX_STREAMED}", "set request_trailer_mode: SEND"},
		{proc, authzService + ", processing_mode: {response_body_mode: GRPC}", "response_body_mode: value GRPC is not supported"},
		{proc, authzService + ", disable_clear_route_cache: true, route_cache_action: CLEAR", "keep route_cache_action alone"},
		{proc, "http_service: {http_service: {http_uri: " + web + "}}, processing_mode: {request_body_mode: STREAMED}", "is sent only headers"},
	} {
		filters, wanted = append(filters, extension(fmt.Sprint("f", i), tt[0], tt[1])), append(wanted, tt[2])
	}
	config := gateway(listener{filters: filters}, cluster{}, cluster{name: "authz", protocol: h2})
	output, err := sendling(t, "--mode", "validate", "-c", writeFile(t, "envoy.yaml", config)).CombinedOutput()
	wantEqual(t, "it is refused", err != nil, true)
	wantContains(t, "the errors", string(output), wanted...)
}
