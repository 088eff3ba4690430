package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"
)

// accessLogNamed writes its name and then the format, for the requests that filter lets by.
func accessLogNamed(name, filter, format string) string {
	if filter != "" {
		filter = "filter: " + filter
	}
	return mapping("name: log", filter, "typed_config: "+typed("access_loggers.stream.v3.StdoutAccessLog",
		"log_format: {text_format_source: "+inline(name+" "+format+"\n")+"}"))
}

func TestAccessLogFilters(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/denied" {
			w.Header().Set("grpc-status", "7")
		}
	})
	expression := func(text string) string {
		return "{extension_filter: " + extension("cel", "access_loggers.filters.cel.v3.ExpressionFilter", fmt.Sprintf("expression: %q", text)) + "}"
	}
	const hint = "matcher: {filter: envoy.common, path: [{key: access_log_hint}], value: {bool_match: true}}"
	tests := []struct{ name, filter, want string }{
		{"cel", expression("response.code >= 400 && xds.node.id == 'test'"), "/gone"},
		{"cel-missing-key", expression("request.headers['x-debug'] == '1'"), "/denied"},
		{"grpc", "{grpc_status_filter: {statuses: [PERMISSION_DENIED, UNIMPLEMENTED]}}", "/denied /gone"},
		{"grpc-not", "{grpc_status_filter: {statuses: [PERMISSION_DENIED], exclude: true}}", "/gone /hinted"},
		{"hint", "{metadata_filter: {match_if_key_not_found: false, " + hint + "}}", "/hinted"},
		{"hint-or-missing", "{metadata_filter: {" + hint + "}}", "/gone /hinted"},
		{"end", "{log_type_filter: {types: [DownstreamEnd]}}", "/denied /gone /hinted"},
		{"not-end", "{log_type_filter: {types: [DownstreamEnd], exclude: true}}", ""},
		{"traced", "{traceable_filter: {}}", ""},
		{"all", "", "/denied /gone /hinted"},
	}
	var logs []string
	for _, test := range tests {
		logs = append(logs, accessLogNamed(test.name, test.filter, "%PATH%"))
	}
	hinting := extension("rbac", "filters.http.rbac.v3.RBAC",
		"rules: {action: LOG, policies: {a: {permissions: [{url_path: {path: {exact: /hinted}}}], principals: [{any: true}]}}}")
	p := startProxy(t, gateway(listener{manager: "access_log: " + list(logs...), filters: []string{hinting}, routes: []string{
		"{match: {path: /gone}, direct_response: {status: 404}, typed_per_filter_config: {rbac: " + typed("filters.http.rbac.v3.RBACPerRoute") + "}}",
		"{match: {prefix: /}, route: {cluster: up}}",
	}}, u.cluster(h1)))
	c := p.client(h1)
	c.get("/denied", "x-debug", "1")
	c.get("/gone")
	c.get("/hinted")
	p.stdout.waitLine(t, "all /hinted")
	for _, test := range tests {
		var paths []string
		for line := range strings.Lines(p.stdout.String()) {
			if path, ok := strings.CutPrefix(line, test.name+" "); ok {
				paths = append(paths, strings.TrimSpace(path))
			}
		}
		wantEqual(t, test.name, strings.Join(paths, " "), test.want)
	}
}

func TestAccessLogCommands(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "ca")
	u := startTLSUpstream(t, serverTLS(issue(t, ca, "up.test"), nil), nil)
	up := u.cluster(h1)
	up.tls = "sni: up.test, common_tls_context: {validation_context: {trusted_ca: " + inline(ca.PEM()) + "}}"
	up.fields = "metadata: {filter_metadata: {own: {of: cluster}}}"
	json := extension("log", "access_loggers.stream.v3.StdoutAccessLog", `log_format: {json_format_options: {sort_properties: true},
		json_format: {text: "%CEL(response.code)%", typed: "%TYPED_CEL(response.code)%", lower: "%CEL(request.method.lowerAscii())%"}, formatters: `+
		list(extension("cel", "formatter.cel.v3.Cel", "cel_config: {enable_string_functions: true}"))+"}")
	text := bootstrap{
		listeners: []listener{{
			filters: []string{injector("{name: token}", "header: x-key")},
			virtualHosts: []string{`{name: all, domains: ["*"], metadata: {filter_metadata: {own: {of: host}}}, routes: [{match: {prefix: /}, route: {cluster: up},
				metadata: {filter_metadata: {own: {of: route}}}, request_headers_to_add: [{header: {key: x-copy, value: "%CEL(request.headers['x-a'])%"}}]}]}`},
			manager: "access_log: " + list(json,
				accessLogNamed("metadata", "", "%METADATA(ROUTE:own:of)% %METADATA(VIRTUAL_HOST:own:of)% %METADATA(CLUSTER:own:of)% %CLUSTER_METADATA(own)%"),
				accessLogNamed("endpoint", "", "%UPSTREAM_METADATA(own:of)% %METADATA(UPSTREAM_HOST:own:of)%"),
				accessLogNamed("tls", "", "%UPSTREAM_TLS_VERSION% %UPSTREAM_PEER_DNS_SAN% %UPSTREAM_PEER_ISSUER% %DOWNSTREAM_TLS_VERSION%"),
				accessLogNamed("cel", "", "%CEL(request.path)% %CEL(request.headers['authorization'])% %CEL(request.headers['x-key'])% %CEL(request.headers['no'])%"),
				accessLogNamed("everything", "", "%CEL(request.headers)% %CEL(request.query)%")),
		}},
		clusters: []cluster{up}, secrets: []string{staticToken("token", inline(newSecret()))},
	}.String()
	p := startProxy(t, strings.Replace(text, "{endpoint: ", "{metadata: {filter_metadata: {own: {of: it}}}, endpoint: ", 1))
	p.client(h1).get("/?access_token="+newSecret(), "authorization", "Bearer "+newSecret(), "x-a", "1").want(t, 200, "ok")
	wantEqual(t, "a header made by CEL", u.last(t).Header.Get("x-copy"), "1")
	p.stdout.waitLine(t, "everything", `"x-a":"1"`)
	wantContains(t, "the logs", p.stdout.String(),
		`{"lower":"get","text":"200","typed":200}`+"\n", `metadata route host cluster {"of":"cluster"}`+"\n", "tls TLSv1.3 up.test CN=ca -\n",
		"endpoint it it\n", "cel /?access_token=[redacted] [redacted] [redacted] -\n")
}

func TestAccessLogDescribesTheRequest(t *testing.T) {
	t.Parallel()
	arrived := make(chan struct{}, 2)
	u := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	server := &http.Server{Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		arrived <- struct{}{}
		_, _ = io.Copy(io.Discard, r.Body)
	})}
	go func() { _ = server.Serve(u) }()
	t.Cleanup(func() { _ = server.Close() })
	config := bootstrap{listeners: []listener{{
		virtualHosts: []string{`{name: all, domains: ["*"], virtual_clusters: [{name: uploads, headers: [{name: ":path", string_match: {exact: /slow}}]}],
			routes: [{match: {prefix: /}, route: {cluster: up, prefix_rewrite: /moved/}}]}`},
		manager: managerLog("%REQ(:method)% %VIRTUAL_CLUSTER_NAME% %FILTER_CHAIN_NAME% %REQUEST_DURATION% %UNIQUE_ID%"),
	}}, clusters: []cluster{{endpoints: []string{u.Addr().String()}}}, fields: "stats_config: {stats_matcher: {reject_all: true}}"}.String()
	p := startProxy(t, strings.Replace(config, "filter_chains: [{", "filter_chains: [{name: only, ", 1))

	conn := dialRaw(t, p.address("in")).send("POST /slow HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\na")
	receive(t, "the request's start", arrived)
	const pause = 30 // Milliseconds, and only a lower bound.
	time.Sleep(pause * time.Millisecond)
	conn.send("b").reply().want(t, 200, "")
	conn.send("GET / HTTP/1.1\r\nHost: a\r\n\r\n").reply().want(t, 200, "")

	slow, quick := strings.Fields(p.stdout.waitLine(t, "POST uploads only ")), strings.Fields(p.stdout.waitLine(t, "GET - only "))
	wantEqual(t, "the upload took its pause", must(strconv.Atoi(slow[3]))(t) >= pause, true)
	must(strconv.Atoi(quick[3]))(t)
	wantEqual(t, "two UUIDs", len(slow[4]) == 36 && len(quick[4]) == 36 && slow[4] != quick[4], true)
	wantEqual(t, "statistics under reject_all", p.admin("/stats").body, "")
}
