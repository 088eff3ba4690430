package e2e

import (
	"crypto/tls"
	"io"
	"net/http"
	"strings"
	"testing"
)

func managerLog(layout string) string {
	return "access_log: " + list(extension("log", "access_loggers.stream.v3.StdoutAccessLog", "log_format: {text_format_source: "+inline(layout+"\n")+"}"))
}

func TestManagerRewritesLocalReplies(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "theirs", 404) })
	onStatus := func(status string) string {
		return "filter: {status_code_filter: {comparison: {op: EQ, value: {default_value: " + status + ", runtime_key: unused}}}}"
	}
	routes := []string{
		"{match: {prefix: /up}, route: {cluster: up}}",
		"{match: {prefix: /teapot}, direct_response: {status: 418, body: " + inline("short") + "}}",
		"{match: {prefix: /gone}, direct_response: {status: 410, body: " + inline("gone") + "}}",
		"{match: {prefix: /markup}, direct_response: {status: 200, body: " + inline("<b>ours") + "}}",
		"{match: {prefix: /empty}, direct_response: {status: 409, body: " + inline("text") + "}}",
	}
	mappers := "mappers: " + list(
		mapping(onStatus("404"), "status_code: 401", "body: "+inline("who?"), `headers_to_add: [{header: {key: x-why, value: "%RESPONSE_FLAGS%"}}]`),
		mapping(onStatus("404"), "status_code: 500"),
		mapping(onStatus("409"), "body: "+inline("")),
		mapping(onStatus("400"), `headers_to_add: [{header: {key: x-copy, value: "%REQ(authorization)%"}}]`),
		mapping(onStatus("403"), "status_code: 200"),
		mapping(onStatus("418"), "body_format_override: {content_type: text/html, text_format_source: "+
			inline("<p>%LOCAL_REPLY_BODY% %REQ(x-name)% %REQ(authorization)%")+"}"))
	config := bootstrap{listeners: []listener{
		{routes: routes, manager: managerLog("%REQ(:path)% %RESPONSE_CODE%") + ", local_reply_config: " +
			mapping(mappers, `body_format: {json_format: {code: "%RESPONSE_CODE%", text: "%LOCAL_REPLY_BODY%"}}`)},
		{name: "page", routes: routes, manager: "local_reply_config: " + mapping(mappers,
			"body_format: {content_type: text/html, text_format_source: "+inline("<p>%LOCAL_REPLY_BODY%")+"}") +
			", use_remote_address: true, internal_address_config: {cidr_ranges: [{address_prefix: 127.0.0.0, prefix_len: 8}]}",
			filters: []string{injector("{name: token}")}},
		{name: "plain", routes: append(routes, "{match: {connect_matcher: {}}, route: {cluster: up}}"), manager: "local_reply_config: " + mapping(mappers)},
	}, clusters: []cluster{u.cluster(h1)}, secrets: []string{staticToken("token", inline(newSecret()))}}.String()
	p := startProxy(t, strings.ReplaceAll(config, "v3.Router", "v3.Router, strict_check_headers: [x-envoy-max-retries]"))

	for _, via := range []protocol{h1, h2} {
		c := p.client(via)
		got := c.get("/nowhere")
		got.want(t, 401, `{"code":401,"text":"who?"}`+"\n")
		wantEqual(t, "type and added header", got.header.Get("Content-Type")+" "+got.header.Get("X-Why"), "application/json NR")
		c.get("/gone").want(t, 410, `{"code":410,"text":"gone"}`+"\n")
		c.get("/up").want(t, 404, "theirs\n")

		got = c.get("/teapot", "X-Name", "<b>", "Authorization", newSecret())
		got.want(t, 418, "<p>short &lt;b&gt; [redacted]")
		wantEqual(t, "the override's type", got.header.Get("Content-Type"), "text/html")

		got = c.do(c.request("HEAD", "/gone", nil))
		got.want(t, 410, "")
		wantEqual(t, "HEAD's length", got.header.Get("Content-Length"), "27")
	}
	p.stdout.waitLine(t, "/nowhere 401")

	call := p.client(h2).get("/nowhere", "Content-Type", "application/grpc")
	call.want(t, 200, "")
	wantEqual(t, "gRPC's form", call.header.Get("Content-Type")+" "+call.header.Get("Grpc-Status")+" "+call.header.Get("Grpc-Message"),
		`application/grpc 16 {"code":401,"text":"who?"}`)
	dialRaw(t, p.address("in")).send("GET / HTTP/1.1\r\nbad line\r\n\r\n").reply().want(t, 400, `{"code":400,"text":"Bad Request"}`+"\n")

	page := newClient(t, p.address("page"), h1, nil)
	page.get("/markup").want(t, 200, "<p><b>ours")
	quoting := page.get("/up", "X-Envoy-Max-Retries", "<b>")
	quoting.want(t, 400, "<p>invalid header &#39;x-envoy-max-retries&#39; with value &#39;&lt;b&gt;&#39;")
	wantNoSecret(t, "a mapper's header", quoting.header.Get("X-Copy"))

	plain := newClient(t, p.address("plain"), h1, nil)
	for path, want := range map[string]string{"/nowhere": "text/plain who?", "/gone": "text/plain gone", "/empty": " "} {
		got := plain.get(path)
		wantEqual(t, path, got.header.Get("Content-Type")+" "+got.body, want)
	}
	refused := dialRaw(t, p.address("plain")).send("CONNECT a:1 HTTP/1.1\r\nHost: a:1\r\n\r\n").reply()
	wantEqual(t, "a refused tunnel's status", refused.status, 403)
}

func TestManagerDetectsTheOriginalIP(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	xff := func(fields string) string {
		return extension("xff", "http.original_ip_detection.xff.v3.XffConfig", fields)
	}
	custom := func(fields string) string {
		return extension("custom", "http.original_ip_detection.custom_header.v3.CustomHeaderConfig", "header_name: X-Real-IP", fields)
	}
	detecting := func(name string, detectors ...string) listener {
		return listener{
			name: name,
			manager: "internal_address_config: {cidr_ranges: [{address_prefix: 192.0.2.0, prefix_len: 24}]}, " +
				"original_ip_detection_extensions: " + list(detectors...),
			routes: []string{`{match: {prefix: /}, route: {cluster: up},
				request_headers_to_add: [{header: {key: x-client, value: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%"}}]}`},
		}
	}
	const farProxies = "{address_prefix: 198.51.100.0, prefix_len: 24}"
	p := startProxy(t, bootstrap{listeners: []listener{
		detecting("hops", xff("xff_num_trusted_hops: 1, skip_xff_append: false")),
		detecting("ranges", xff("xff_trusted_cidrs: {cidrs: [{address_prefix: 127.0.0.0, prefix_len: 8}, "+farProxies+"]}")),
		detecting("stranger", xff("xff_trusted_cidrs: {cidrs: ["+farProxies+"]}")),
		detecting("strict", custom("allow_extension_to_set_address_as_trusted: true, reject_with_status: {code: Unauthorized}")),
		detecting("either", custom(""), xff("")),
	}, clusters: []cluster{u.cluster(h1)}}.String())

	const forwarded, realIP = "X-Forwarded-For", "X-Real-IP"
	for _, tt := range []struct {
		listener, header, value, client string
		internal, appended              bool
	}{
		{"hops", forwarded, "203.0.113.1, 192.0.2.2, 203.0.113.3", "192.0.2.2", false, true},
		{"hops", forwarded, "192.0.2.2", "127.0.0.1", false, true},
		{"ranges", forwarded, "192.0.2.1, 203.0.113.2, 198.51.100.3", "203.0.113.2", false, false},
		{"ranges", forwarded, "198.51.100.2, 198.51.100.3", "198.51.100.2", false, false},
		{"ranges", forwarded, "192.0.2.1", "192.0.2.1", true, false},
		{"ranges", forwarded, "192.0.2.1, unknown, 198.51.100.3", "127.0.0.1", false, false},
		{"ranges", forwarded, strings.Repeat("192.0.2.1,", 20) + "192.0.2.1", "127.0.0.1", false, false},
		{"stranger", forwarded, "192.0.2.1", "127.0.0.1", false, true},
		{"strict", realIP, "192.0.2.7", "192.0.2.7", true, false},
		{"either", realIP, "192.0.2.7", "192.0.2.7", false, false},
		{"either", forwarded, "2001:db8::1", "2001:db8::1", false, false},
	} {
		newClient(t, p.address(tt.listener), h1, nil).get("/", tt.header, tt.value).want(t, 200, "ok")
		what, got := tt.listener+" with "+tt.value, u.last(t).Header
		wantEqual(t, what+": client", got.Get("X-Client"), tt.client)
		wantEqual(t, what+": internal", got.Get("X-Envoy-Internal") == "true", tt.internal)
		wantEqual(t, what+": appended", strings.HasPrefix(got.Get(forwarded), tt.value+","), tt.appended)
	}
	strict, before := newClient(t, p.address("strict"), h1, nil), len(u.seen())
	strict.get("/").want(t, 401, "")
	strict.get("/", realIP, "nobody").want(t, 401, "")
	wantEqual(t, "requests forwarded", len(u.seen()), before)
	wantEqual(t, "refusals", p.stat("http.strict.downstream_rq_rejected_via_ip_detection"), 2)
}

func TestManagerMutatesHeadersBeforeReadingThem(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	p := startProxy(t, gateway(listener{
		manager: "early_header_mutation_extensions: " + list(extension("early", "http.early_header_mutation.header_mutation.v3.HeaderMutation",
			`mutations: [{remove: x-tier}, {append: {header: {key: x-tier, value: "%REQ(x-plan)%"}}}, {remove_on_match: {key_matcher: {prefix: x-pl}}},
				{append: {header: {key: x-request-id, value: early}}}]`)),
		routes: []string{"{match: {prefix: /, headers: [{name: x-tier, string_match: {exact: gold}}]}, route: {cluster: up}}"},
	}, u.cluster(h1)))
	c := p.client(h1)
	c.get("/", "X-Tier", "gold").want(t, 404, "")
	c.get("/", "X-Plan", "gold").want(t, 200, "ok")
	wantEqual(t, "the removed header", u.last(t).Header.Get("X-Plan"), "")
	wantEqual(t, "the request's ID", u.last(t).Header.Get("X-Request-Id"), "early")
}

func TestManagerWritesProxyStatus(t *testing.T) {
	t.Parallel()
	routes := []string{"{match: {prefix: /up}, route: {cluster: up}}", "{match: {prefix: /down}, route: {cluster: down}}"}
	p := startProxy(t, bootstrap{listeners: []listener{
		{routes: routes, manager: "proxy_status_config: {}"},
		{name: "terse", routes: routes, manager: "proxy_status_config: {literal_proxy_name: edge, remove_details: true, set_recommended_response_code: true}"},
		{name: "node", routes: routes, manager: "proxy_status_config: {use_node_id: true, remove_response_flags: true}"},
	}, clusters: []cluster{startUpstream(t, nil).cluster(h1), {name: "down", endpoints: []string{closedAddress(t)}}}}.String())
	for _, tt := range []struct {
		listener, path string
		status         int
		want           string
	}{
		{"in", "/up", 200, ""},
		{"in", "/", 404, `envoy; error=destination_not_found; details="route_not_found; NR"`},
		{"terse", "/down", 502, "edge; error=connection_refused"},
		{"node", "/", 404, `test; error=destination_not_found; details="route_not_found"`},
	} {
		got := newClient(t, p.address(tt.listener), h1, nil).get(tt.path)
		wantEqual(t, tt.listener+tt.path, got.status, tt.status)
		wantEqual(t, tt.listener+tt.path, got.header.Get("Proxy-Status"), tt.want)
	}
}

func TestManagerLogsRequestsUnderWay(t *testing.T) {
	t.Parallel()
	finish := make(chan struct{})
	u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Upgrade") != "" {
			w.Header().Set("Connection", "upgrade")
			w.Header().Set("Upgrade", "websocket")
			w.WriteHeader(http.StatusSwitchingProtocols)
			return
		}
		_, _ = io.WriteString(w, "first")
		_ = http.NewResponseController(w).Flush()
		select {
		case <-finish:
		case <-r.Context().Done():
		}
	})
	log := managerLog("%REQ(:path)% %ACCESS_LOG_TYPE% %RESPONSE_CODE% %BYTES_SENT% %UPSTREAM_CLUSTER%")
	p := startProxy(t, bootstrap{listeners: []listener{
		{manager: log + `, upgrade_configs: [{upgrade_type: websocket}], access_log_options: {access_log_flush_interval: 0.02s,
			flush_access_log_on_new_request: true, flush_log_on_tunnel_successfully_established: true}`},
		{name: "old", manager: log + ", access_log_flush_interval: 0.02s, flush_access_log_on_new_request: true"},
	}, clusters: []cluster{u.cluster(h1)}}.String())

	for _, name := range []string{"in", "old"} {
		dialRaw(t, p.address(name)).send("GET /" + name + " HTTP/1.1\r\nHost: a\r\n\r\n")
		p.stdout.waitLine(t, "/"+name+" DownstreamStart 0 0 -")
		p.stdout.waitLine(t, "/"+name+" DownstreamPeriodic 200 5 up")
	}
	close(finish)
	p.stdout.waitLine(t, "/in DownstreamEnd 200 5 up")
	dialRaw(t, p.address("in")).send("GET /ws HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
	p.stdout.waitLine(t, "/ws DownstreamTunnelSuccessfullyEstablished 101")
	if _, later, _ := strings.Cut(p.stdout.String(), "/in DownstreamEnd"); strings.Contains(later, "/in ") {
		t.Errorf("a request was logged after its end:\n%s", later)
	}
}

func TestManagerChoosesClientCertDetailsByRequest(t *testing.T) {
	t.Parallel()
	ca, u := newCA(t, "Issuing CA"), startUpstream(t, nil)
	action := extension("append", "filters.network.http_connection_manager.v3.HttpConnectionManager.ForwardClientCertConfig",
		"forward_client_cert_details: APPEND_FORWARD, set_current_client_cert_details: {issuer: true}")
	p := startProxy(t, gateway(listener{
		tls: "require_client_certificate: true, common_tls_context: " + mapping(
			inlineCertificate(issue(t, ca, "proxy.test")), "validation_context: {trusted_ca: "+inline(ca.PEM())+"}"),
		manager: `forward_client_cert_details: SANITIZE_SET, set_current_client_cert_details: {uri: true},
			forward_client_cert_matcher: {matcher_tree: {
				input: {name: path, typed_config: {"@type": type.googleapis.com/envoy.type.matcher.v3.HttpRequestHeaderMatchInput, header_name: ":path"}},
				exact_match_map: {map: {/append: {action: ` + action + `}}}}}`,
	}, u.cluster(h1)))
	alice := issue(t, ca, "alice", "spiffe://prod/alice")
	c := newClient(t, p.address("in"), h1, &tls.Config{RootCAs: ca.Pool(), ServerName: "proxy.test", Certificates: []tls.Certificate{alice.TLS}})
	for path, want := range map[string][2]string{"/append": {"URI=earlier,Hash=", `;Issuer="CN=Issuing CA"`}, "/": {"Hash=", ";URI=spiffe://prod/alice"}} {
		c.get(path, "X-Forwarded-Client-Cert", "URI=earlier").want(t, 200, "ok")
		if got := u.last(t).Header.Get("X-Forwarded-Client-Cert"); !strings.HasPrefix(got, want[0]) || !strings.HasSuffix(got, want[1]) {
			t.Errorf("%s forwarded %q, want %s...%s", path, got, want[0], want[1])
		}
	}
}

func TestManagerSchemes(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	absolute := u.cluster(h1)
	absolute.protocolOptions = "send_fully_qualified_url: true"
	ca := newCA(t, "ca")
	secured := startTLSUpstream(t, serverTLS(issue(t, ca, "up.test"), nil), nil)
	overTLS := cluster{name: "tls", endpoints: []string{secured.address()}, protocolOptions: absolute.protocolOptions, tls: "sni: up.test"}
	routes := []string{"{match: {prefix: /tls}, route: {cluster: tls}}", "{match: {prefix: /}, route: {cluster: up}}"}
	balanced := func(name, tls string) string {
		l := listener{name: name, tls: tls, manager: "use_remote_address: true, forward_proto_config: {https_destination_ports: [443], http_destination_ports: [80]}"}
		return strings.Replace(l.String(), "{", "{listener_filters: "+list(extension("proxy", "filters.listener.proxy_protocol.v3.ProxyProtocol"))+", ", 1)
	}
	behindBalancer := balanced("balanced", "") + ", " + balanced("secured", "common_tls_context: "+mapping(inlineCertificate(issue(t, ca, "proxy.test"))))
	config := bootstrap{
		listeners: []listener{{name: "kept", routes: routes}, {routes: routes, manager: "scheme_header_transformation: {match_upstream: true}"}},
		clusters:  []cluster{absolute, overTLS},
	}.String()
	p := startProxy(t, strings.Replace(config, "listeners: [", "listeners: ["+behindBalancer+", ", 1))

	for name, want := range map[string]string{"kept": "https://a/", "in": "http://a/"} {
		newClient(t, p.address(name), h1, nil).get("/", "Host", "a", "X-Forwarded-Proto", "https").want(t, 200, "ok")
		wantEqual(t, name+": the upstream's target", u.last(t).RequestURI, want)
	}
	for name, want := range map[string]string{"kept": "http://a/tls", "in": "https://a/tls"} {
		newClient(t, p.address(name), h1, nil).get("/tls", "Host", "a").want(t, 200, "ok")
		wantEqual(t, name+": the TLS upstream's target", secured.last(t).RequestURI, want)
	}
	for port, want := range map[string]string{"443": "https", "80": "http"} {
		dialRaw(t, p.address("balanced")).send("PROXY TCP4 192.0.2.1 192.0.2.2 5000 "+port+"\r\nGET / HTTP/1.1\r\nHost: a\r\n\r\n").reply().want(t, 200, "ok")
		wantEqual(t, "the protocol of port "+port, u.last(t).Header.Get("X-Forwarded-Proto"), want)
	}
	for port, want := range map[string]string{"80": "http", "81": "https"} {
		raw := dialRaw(t, p.address("secured")).send("PROXY TCP4 192.0.2.1 192.0.2.2 5000 " + port + "\r\n")
		secured := tls.Client(raw.TCPConn, &tls.Config{RootCAs: ca.Pool(), ServerName: "proxy.test"})
		must(io.WriteString(secured, "GET / HTTP/1.1\r\nHost: a\r\n\r\n"))(t)
		raw.reader.Reset(secured)
		raw.reply().want(t, 200, "ok")
		wantEqual(t, "the protocol of port "+port+" over TLS", u.last(t).Header.Get("X-Forwarded-Proto"), want)
	}
}
