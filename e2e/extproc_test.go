package e2e

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	procv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
)

// procServer runs a script on each stream.
type procServer struct {
	procv3.UnimplementedExternalProcessorServer
	*calloutServer
	ended chan *procStream

	mu     sync.Mutex
	script func(*procStream) error
}

func startProc(t *testing.T) *procServer {
	p := &procServer{ended: make(chan *procStream, 256)}
	p.calloutServer = startCalloutServer(t, func(s *grpc.Server) { procv3.RegisterExternalProcessorServer(s, p) })
	return p
}

func (p *procServer) Process(stream procv3.ExternalProcessor_ProcessServer) error {
	p.mu.Lock()
	script := p.script
	p.mu.Unlock()
	s := &procStream{stream: stream}
	s.metadata, _ = metadata.FromIncomingContext(stream.Context())
	defer func() { p.ended <- s }()
	return script(s)
}

func (p *procServer) use(script func(*procStream) error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.script = script
}

// during returns the one stream that act causes, once it has ended.
func (p *procServer) during(t *testing.T, script func(*procStream) error, act func()) *procStream {
	t.Helper()
	p.use(script)
	act()
	return receive(t, "the stream's end", p.ended)
}

type procStream struct {
	stream   procv3.ExternalProcessor_ProcessServer
	metadata metadata.MD
	seen     []*procv3.ProcessingRequest
}

// next returns nil at the end.
func (s *procStream) next() *procv3.ProcessingRequest {
	msg, err := s.stream.Recv()
	if err == nil {
		s.seen = append(s.seen, msg)
	}
	return msg
}

func (s *procStream) say(format string, args ...any) {
	_ = s.stream.Send(calloutParse(new(procv3.ProcessingResponse), fmt.Sprintf(format, args...)))
}

// kinds lists what was sent, with a run of one kind as one word.
func (s *procStream) kinds() string {
	var kinds []string
	for _, msg := range s.seen {
		if kind := procKind(msg); len(kinds) == 0 || kinds[len(kinds)-1] != kind {
			kinds = append(kinds, kind)
		}
	}
	return strings.Join(kinds, " ")
}

func (s *procStream) body(kind string) string {
	var body []byte
	for _, msg := range s.seen {
		if procKind(msg) == kind {
			body = append(body, procBody(msg).GetBody()...)
		}
	}
	return string(body)
}

func procKind(msg *procv3.ProcessingRequest) string {
	m := msg.ProtoReflect()
	return string(m.WhichOneof(m.Descriptor().Oneofs().ByName("request")).Name())
}

func procBody(msg *procv3.ProcessingRequest) *procv3.HttpBody {
	if body := msg.GetRequestBody(); body != nil {
		return body
	}
	return msg.GetResponseBody()
}

func procHeaders(headers *corev3.HeaderMap) map[string]string {
	values := map[string]string{}
	for _, header := range headers.GetHeaders() {
		values[header.GetKey()] = string(header.GetRawValue())
	}
	return values
}

// procAnswers takes a kind of message, the answer to it, another kind and so on. The rest go on unchanged.
func procAnswers(pairs ...string) func(*procStream) error {
	return func(s *procStream) error {
		for msg := s.next(); msg != nil; msg = s.next() {
			answer := procKind(msg) + " {}"
			for i := 0; i < len(pairs); i += 2 {
				if pairs[i] == procKind(msg) {
					answer = pairs[i+1]
				}
			}
			s.say("%s", answer)
		}
		return nil
	}
}

func procSilent(s *procStream) error {
	for s.next() != nil {
		continue
	}
	return nil
}

// procSet takes name, value, name, value.
func procSet(pairs ...string) (text string) {
	for i := 0; i < len(pairs); i += 2 {
		text += fmt.Sprintf("set_headers {header {key: %q raw_value: %q}} ", pairs[i], pairs[i+1])
	}
	return text
}

// procShout turns each chunk to upper case, and marks trailers.
func procShout(s *procStream) error {
	for msg := s.next(); msg != nil; msg = s.next() {
		config := s.seen[0].GetProtocolConfig()
		switch kind, body := procKind(msg), procBody(msg); {
		case strings.HasSuffix(kind, "trailers"):
			s.say("%s {header_mutation {%s}}", kind, procSet("x-"+strings.TrimSuffix(kind, "_trailers"), "seen"))
		case body == nil:
			s.say("%s {}", kind)
		case config.GetRequestBodyMode().String() == "FULL_DUPLEX_STREAMED" || config.GetResponseBodyMode().String() == "FULL_DUPLEX_STREAMED":
			s.say("%s {response {body_mutation {streamed_response {body: %q end_of_stream: %v}}}}", kind, bytes.ToUpper(body.GetBody()), body.GetEndOfStream())
		default:
			s.say("%s {response {body_mutation {body: %q}}}", kind, bytes.ToUpper(body.GetBody()))
		}
	}
	return nil
}

const (
	procType    = "filters.http.ext_proc.v3.ExternalProcessor"
	procService = "grpc_service: {envoy_grpc: {cluster_name: proc}}"
	procPatient = "message_timeout: 60s"
)

func procFilter(name string, fields ...string) string {
	return calloutOff(name, procType, procService, procPatient, "stat_prefix: "+name, joinNonEmpty(fields))
}

func procBodies(mode string) string {
	return "processing_mode: {request_trailer_mode: SEND, response_trailer_mode: SEND, request_body_mode: " + mode + ", response_body_mode: " + mode + "}"
}

// procEcho streams the request back, with its trailers.
func procEcho(w http.ResponseWriter, r *http.Request) {
	control := http.NewResponseController(w)
	_ = control.EnableFullDuplex()
	w.Header().Set("X-Length", fmt.Sprint(r.ContentLength))
	for chunk := make([]byte, 32<<10); ; {
		n, err := r.Body.Read(chunk)
		if n > 0 {
			_, _ = w.Write(chunk[:n])
			_ = control.Flush()
		}
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			panic(http.ErrAbortHandler)
		}
	}
	for name, values := range r.Trailer {
		w.Header()[http.TrailerPrefix+name] = values
	}
}

func TestExtProcBodyModes(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		u, server := startUpstream(t, procEcho), startProc(t)
		modes := []string{"STREAMED", "FULL_DUPLEX_STREAMED", "BUFFERED", "BUFFERED_PARTIAL"}
		l := listener{routes: calloutRoutes(append(modes, "early")...), manager: "http_protocol_options: {enable_trailers: true}"}
		for _, mode := range modes {
			l.filters = append(l.filters, procFilter(mode, procBodies(mode)))
		}
		l.filters = append(l.filters, procFilter("early", procBodies("STREAMED"), "send_body_without_waiting_for_header_response: true"))
		const limit = 128 << 10
		config := strings.Replace(gateway(l, u.cluster(up), server.cluster("proc")), "name: in,", fmt.Sprintf("name: in, per_connection_buffer_limit_bytes: %d,", limit), 1)
		c := startProxy(t, config).client(down)
		post := func(mode, body string) reply { return c.do(c.request("POST", "/"+mode, strings.NewReader(body))) }
		long := strings.Repeat("0123456789abcdef", 3*limit/16)

		for _, mode := range append(modes, "early") {
			t.Log(mode)
			s := server.during(t, procShout, func() { post(mode, "hello").want(t, 200, "HELLO") })
			wantEqual(t, "what the server saw", s.body("request_body")+" "+s.body("response_body"), "hello HELLO")
			s = server.during(t, procShout, func() { c.get("/"+mode).want(t, 200, "") })
			wantEqual(t, "a request without a body ends with its headers", s.seen[0].GetRequestHeaders().GetEndOfStream(), true)
			server.during(t, procAnswers("request_headers", "request_headers {}", "request_body", `immediate_response {status {code: Forbidden} body: "no"}`),
				func() { post(mode, "hello").want(t, 403, "no") })
			server.during(t, func(s *procStream) error { s.next(); return nil }, func() { post(mode, "hello").want(t, 200, "hello") })
			if down == h2 && up == h2 {
				req := c.request("POST", "/"+mode, io.MultiReader(strings.NewReader("hello")))
				req.Trailer = http.Header{"X-Sum": {"1"}, "X-Request": nil}
				server.during(t, procShout, func() {
					got := c.do(req)
					got.want(t, 200, "HELLO")
					wantEqual(t, "trailers", fmt.Sprint(got.trailer["X-Sum"], got.trailer["X-Response"]), "[1] [seen]")
				})
			}
		}

		for _, mode := range []string{"STREAMED", "FULL_DUPLEX_STREAMED", "early"} {
			t.Log(mode, "with a long body, and then in turns")
			server.during(t, procShout, func() { wantEqual(t, "it is all processed", post(mode, long).body == strings.ToUpper(long), true) })
			server.during(t, procShout, func() {
				from, to := io.Pipe()
				go func() { _, _ = io.WriteString(to, "one\n") }()
				resp := must(c.http.Do(c.request("POST", "/"+mode, from)))(t)
				defer resp.Body.Close()
				lines := bufio.NewReader(resp.Body)
				wantEqual(t, "first line", must(lines.ReadString('\n'))(t), "ONE\n")
				must(io.WriteString(to, "two\n"))(t)
				_ = to.Close()
				wantEqual(t, "the rest", string(must(io.ReadAll(lines))(t)), "TWO\n")
			})
		}

		t.Log("bodies over the limit")
		s := server.during(t, procShout, func() {
			wantEqual(t, "it all arrives", strings.EqualFold(post("BUFFERED_PARTIAL", long).body, long), true)
		})
		wantEqual(t, "only the start is sent", len(s.body("request_body")) >= limit && len(s.body("request_body")) < 2*limit, true)
		server.during(t, procShout, func() { post("BUFFERED", long[:limit+1]).want(t, 413, "Payload Too Large") })
		grow := fmt.Sprintf(`request_body {response {header_mutation {remove_headers: "content-length"} body_mutation {body: %q}}}`, long)
		server.during(t, procAnswers("request_body", grow), func() { post("BUFFERED", "a").want(t, 500, "Internal Server Error") })

		t.Log("a server that waits for the whole body")
		for _, mode := range []string{"FULL_DUPLEX_STREAMED", "early"} {
			server.during(t, func(s *procStream) error {
				for msg := s.next(); msg != nil && !msg.GetRequestBody().GetEndOfStream(); msg = s.next() {
					continue
				}
				s.say(`request_headers {response {status: CONTINUE_AND_REPLACE body_mutation {body: "%s!"}}}`, s.body("request_body"))
				return nil
			}, func() { post(mode, "hello").want(t, 200, "hello!") })
		}

		t.Log("a server that leaves with a part of the body")
		server.during(t, func(s *procStream) error {
			s.next()
			s.say("request_headers {}")
			s.next()
			s.say(`request_body {response {body_mutation {streamed_response {}}}}`)
			return nil
		}, func() { post("FULL_DUPLEX_STREAMED", "hello").want(t, 500, "") })

		t.Log("an immediate response after the response has begun")
		server.during(t, procAnswers("response_body", `immediate_response {status {code: Forbidden}}`), func() {
			if got, err := c.try(c.request("POST", "/STREAMED", strings.NewReader("hello"))); err == nil {
				t.Errorf("the response was not reset: %+v", got)
			}
		})
	})
}

func TestExtProcHeadsAndFailures(t *testing.T) {
	t.Parallel()
	u, server, other, secret := startUpstream(t, calloutEcho), startProc(t), startProc(t), newSecret()
	web := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		msg := new(procv3.ProcessingRequest)
		if protojson.Unmarshal(body, msg) != nil || procHeaders(msg.GetRequestHeaders().GetHeaders())["x-break"] != "" {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		answer := fmt.Sprintf("%s {response {header_mutation {%s}}}", procKind(msg), procSet("x-web", r.URL.Path+r.Header.Get("X-Via")))
		_, _ = io.WriteString(w, protojson.Format(calloutParse(new(procv3.ProcessingResponse), answer)))
	})
	perRoute := func(fields string) string { return typed("filters.http.ext_proc.v3.ExtProcPerRoute", fields) }
	routes := append(calloutRoutes("plain", "picky", "strict", "system", "clear", "retain", "open", "hasty", "timed", "again", "modes", "limited", "buffered", "length", "meta", "watch", "glance", "deaf", "web", "google", "duplex"),
		calloutRoute("/off", "plain", perRoute("disabled: true")),
		calloutRoute("/own", "plain", perRoute(`overrides: {grpc_service: {envoy_grpc: {cluster_name: other}}, failure_mode_allow: true,
			metadata_options: {receiving_namespaces: {untyped: [notes]}}, grpc_initial_metadata: [{key: x-b, value: route}]}`)),
		mapping("match: {prefix: /two}", "route: {cluster: up}", "typed_per_filter_config: {duplex: "+perRoute("overrides: {}")+", meta: "+
			perRoute("overrides: {grpc_service: {envoy_grpc: {cluster_name: other}}}")+"}"),
	)
	routes = append([]string{"{match: {prefix: /, headers: [{name: x-tier}]}, direct_response: {status: 200, body: {inline_string: rerouted}}}"}, routes...)
	upstreamCluster := u.cluster(h1)
	upstreamCluster.fields = "metadata: {filter_metadata: {owner: {team: pay}}}"
	p := startProxy(t, bootstrap{
		listeners: []listener{{
			filters: []string{
				injector("{name: token}", "header: x-key"),
				procFilter("plain"),
				procFilter("picky", "forward_rules: {allowed_headers: {patterns: [{prefix: x-a}]}, disallowed_headers: {patterns: [{exact: x-ab}]}}",
					"mutation_rules: {allow_all_routing: true, allow_envoy: true}", "processing_mode: {response_header_mode: SKIP}"),
				procFilter("strict", "mutation_rules: {disallow_all: true, allow_expression: {regex: x-ok}, disallow_is_error: true}", "status_on_error: {code: 502}", "failure_mode_allow: true"),
				procFilter("system", "mutation_rules: {disallow_system: true}"),
				procFilter("clear", "route_cache_action: CLEAR"),
				procFilter("retain", "disable_clear_route_cache: true"),
				procFilter("open", "failure_mode_allow: true", procBodies("STREAMED")),
				calloutOff("hasty", procType, "grpc_service: {envoy_grpc: {cluster_name: other}}", "stat_prefix: hasty", "message_timeout: 0.05s", "processing_mode: {response_header_mode: SKIP}"),
				procFilter("timed", "max_message_timeout: 1s"),
				calloutOff("again", procType, procPatient, procBodies("FULL_DUPLEX_STREAMED"),
					"grpc_service: {envoy_grpc: {cluster_name: proc}, retry_policy: {retry_on: unavailable, retry_back_off: {base_interval: 0.001s}}}"),
				procFilter("modes", "allow_mode_override: true"),
				procFilter("limited", "allow_mode_override: true", "allowed_override_modes: [{response_header_mode: SKIP}]"),
				procFilter("buffered", procBodies("BUFFERED")),
				procFilter("length", procBodies("STREAMED"), "allow_content_length_header: true"),
				procFilter("duplex", "processing_mode: {response_body_mode: FULL_DUPLEX_STREAMED, response_trailer_mode: SEND}"),
				procFilter("meta", "processing_mode: {response_body_mode: STREAMED}", `request_attributes: [request.path, request.headers, connection.mtls]`, "response_attributes: [response.code]",
					"metadata_options: {forwarding_namespaces: {untyped: [notes]}, receiving_namespaces: {untyped: [notes]}, cluster_metadata_forwarding_namespaces: {untyped: [owner]}}"),
				procFilter("watch", "observability_mode: true", "deferred_close_timeout: 3600s", procBodies("STREAMED")),
				procFilter("glance", "observability_mode: true", "deferred_close_timeout: 0.01s"),
				procFilter("deaf", "disable_immediate_response: true"),
				calloutOff("web", procType, procPatient, "stat_prefix: web", `http_service: {http_service: {http_uri: {uri: "http://web.test/process", cluster: web, timeout: 60s},
					request_headers_to_add: [{header: {key: x-via, value: "+"}}]}}`),
				calloutOff("google", procType, procPatient, procBodies("STREAMED"), fmt.Sprintf("grpc_service: {google_grpc: {target_uri: %q, stat_prefix: proc}}", server.Addr())),
			},
			virtualHosts: []string{mapping("name: all", `domains: ["*"]`, "routes: "+list(routes...)),
				mapping("name: merged", "domains: [merged]", "routes: "+list(routes...), "typed_per_filter_config: {plain: "+
					perRoute("overrides: {processing_mode: {request_header_mode: SKIP}, grpc_initial_metadata: [{key: x-a, value: host}, {key: x-b, value: host}]}")+"}")},
			manager: calloutLog("%REQ(x-case)% %RESPONSE_CODE_DETAILS% %DYNAMIC_METADATA(notes:a)% %DYNAMIC_METADATA(notes:b)% %DYNAMIC_METADATA(other:a)%"),
		}},
		clusters: []cluster{upstreamCluster, server.cluster("proc"), other.cluster("other"), {name: "web", endpoints: []string{web.address()}}},
		secrets:  []string{staticToken("token", inline(secret))},
	}.String())
	c := p.client(h1)
	post := func(path, body string, headers ...string) reply {
		return c.do(c.request("POST", path, strings.NewReader(body), headers...))
	}
	logged := func(name string) string { return strings.TrimSpace(p.stdout.waitLine(t, name+" ")) }
	onHeaders := func(response string) func(*procStream) error {
		return procAnswers("request_headers", "request_headers {response {"+response+"}}")
	}
	var got reply

	t.Log("headers")
	changes := "header_mutation {remove_headers: [\"x-drop\", \":path\"] " + procSet("X-Set", "new", ":path", "/moved?a=1", ":method", "PUT", "host", "elsewhere.test", "x-envoy-note", "1") +
		`set_headers {header {key: "x-list" raw_value: "b"} append {value: true}}}`
	s := server.during(t, procAnswers("request_headers", "request_headers {response {"+changes+"}}",
		"response_headers", "response_headers {response {header_mutation {remove_headers: \"x-upstream\" "+procSet(":status", "202", "x-back", "1")+"}}}"),
		func() { got = c.get("/plain", "Host", "api.test", "X-Drop", "1", "X-Set", "old", "X-List", "a") })
	wantEqual(t, "messages", s.kinds(), "request_headers response_headers")
	asked := procHeaders(s.seen[0].GetRequestHeaders().GetHeaders())
	wantEqual(t, "request", fmt.Sprintln(asked[":method"], asked[":scheme"], asked[":authority"], asked[":path"], asked["x-set"], asked["x-key"]), "GET http api.test /plain old \n")
	wantEqual(t, "status", procHeaders(s.seen[1].GetResponseHeaders().GetHeaders())[":status"], "200")
	up := u.last(t)
	wantEqual(t, "upstream's request", fmt.Sprintln(up.Method, up.Host, up.RequestURI, up.Header["X-Set"], up.Header["X-List"], up.Header["X-Drop"], up.Header["X-Envoy-Note"]), "GET api.test /moved?a=1 [new] [a b] [] []\n")
	wantEqual(t, "its credential", up.Header.Get("X-Key"), secret)
	wantEqual(t, "response", fmt.Sprint(got.status, got.header["X-Back"], got.header["X-Upstream"]), "202 [1] []")
	wantEqual(t, "rejected", p.stat("http.in.ext_proc.plain.rejected_header_mutations"), 4)
	s = server.during(t, onHeaders(changes), func() { c.get("/picky", "X-Aa", "1", "X-Ab", "1").want(t, 200, "") })
	wantEqual(t, "forwarded", fmt.Sprint(s.kinds(), procHeaders(s.seen[0].GetRequestHeaders().GetHeaders())), "request_headersmap[x-aa:1]")
	up = u.last(t)
	wantEqual(t, "upstream's request", fmt.Sprintln(up.Method, up.Host, up.Header["X-Envoy-Note"], up.Header["X-Key"]), "PUT elsewhere.test [1] []\n")
	server.during(t, onHeaders(changes), func() { c.get("/system").want(t, 200, "") })
	wantEqual(t, "without changes to pseudo-headers", u.last(t).RequestURI+" "+u.last(t).Header.Get("X-Set"), "/system new")
	server.during(t, onHeaders("header_mutation {"+procSet("x-ok", "1")+"}"), func() { c.get("/strict").want(t, 200, "") })
	server.during(t, onHeaders("header_mutation {"+procSet("x-no", "1")+"}"), func() { c.get("/strict").want(t, 502, "") })
	server.during(t, onHeaders("header_mutation {"+procSet("x-a", "1\r\nx-b: 2")+"}"), func() { c.get("/open").want(t, 500, "") })

	t.Log("routes")
	tier := "header_mutation {" + procSet("x-tier", "gold") + "}"
	server.during(t, onHeaders(tier), func() { c.get("/plain").want(t, 200, "") })
	server.during(t, onHeaders(tier), func() { c.get("/clear").want(t, 200, "rerouted") })
	server.during(t, onHeaders(tier+" clear_route_cache: true"), func() { c.get("/plain").want(t, 200, "rerouted") })
	server.during(t, onHeaders(tier+" clear_route_cache: true"), func() { c.get("/retain").want(t, 200, "") })
	started := p.stat("http.in.ext_proc.plain.streams_started")
	c.get("/off", "Host", "merged").want(t, 200, "")
	wantEqual(t, "streams on a route without the filter", p.stat("http.in.ext_proc.plain.streams_started"), started)
	note := func(namespace, key string) string {
		return fmt.Sprintf(`fields {key: %q value {struct_value {fields {key: %q value {string_value: "set"}}}}}`, namespace, key)
	}
	s = other.during(t, procAnswers("response_headers", "response_headers {} dynamic_metadata {"+note("notes", "a")+"}"),
		func() { c.get("/own", "Host", "merged", "X-Case", "own").want(t, 200, "") })
	wantEqual(t, "merged overrides", fmt.Sprint(s.kinds(), s.metadata["x-a"], s.metadata["x-b"]), "response_headers[host] [route]")
	wantEqual(t, "log", logged("own"), "own via_upstream set - -")
	down := func(s *procStream) error { s.next(); return status.Error(codes.Unavailable, "gone away") }
	other.during(t, down, func() { c.get("/own").want(t, 200, "") })

	t.Log("whole bodies")
	server.during(t, onHeaders(`status: CONTINUE_AND_REPLACE body_mutation {body: "made"} header_mutation {`+procSet(":method", "POST")+"}"), func() { c.get("/plain").want(t, 200, "made") })
	wantEqual(t, "method", u.last(t).Method, "POST")
	s = server.during(t, procAnswers("request_headers", `request_headers {response {status: CONTINUE_AND_REPLACE}}`,
		"response_headers", `response_headers {response {status: CONTINUE_AND_REPLACE body_mutation {body: "other"}}}`), func() { post("/buffered", "hello").want(t, 200, "other") })
	wantEqual(t, "messages", s.kinds(), "request_headers response_headers")
	server.during(t, procAnswers("request_body", `request_body {response {body_mutation {body: "hi"} header_mutation {`+procSet("content-length", "2", "x-late", "1")+"}}}"),
		func() { post("/buffered", "hello").want(t, 200, "hi") })
	wantEqual(t, "headers set with the body", fmt.Sprint(u.last(t).Header["Content-Length"], u.last(t).Header["X-Late"]), "[2] [1]")
	server.during(t, procAnswers("request_body", `request_body {response {body_mutation {body: "hi"}}}`), func() { post("/buffered", "hello").want(t, 500, "") })
	server.during(t, procAnswers("request_body", `request_body {response {body_mutation {clear_body: true}}}`), func() { post("/open", "hello").want(t, 200, "") })
	server.during(t, procShout, func() { post("/length", "hello").want(t, 200, "HELLO") })
	wantEqual(t, "kept length", u.last(t).Header.Get("Content-Length"), "5")
	server.during(t, procShout, func() { post("/google", "hello").want(t, 200, "HELLO") })
	wantEqual(t, "dropped length", u.last(t).Header.Get("Content-Length"), "")

	t.Log("mode overrides")
	wider := procAnswers("request_headers", "request_headers {} mode_override {request_body_mode: BUFFERED response_header_mode: SKIP}")
	for path, want := range map[string]string{"/modes": "request_headers request_body", "/limited": "request_headers response_headers", "/plain": "request_headers response_headers"} {
		wantEqual(t, path, server.during(t, wider, func() { post(path, "hello").want(t, 200, "hello") }).kinds(), want)
	}
	s = server.during(t, procAnswers("request_headers", "request_headers {} mode_override {response_header_mode: SKIP}"), func() { c.get("/limited") })
	wantEqual(t, "a listed mode", s.kinds(), "request_headers")
	server.during(t, func(s *procStream) error {
		s.next()
		s.say("mode_override {request_body_mode: FULL_DUPLEX_STREAMED request_trailer_mode: SEND response_header_mode: SKIP}")
		s.next()
		s.say("request_headers {}")
		s.say(`request_body {response {body_mutation {streamed_response {body: "bye" end_of_stream: true}}}}`)
		return procSilent(s)
	}, func() { post("/modes", "hello").want(t, 200, "bye") })

	t.Log("immediate responses")
	const denial = `immediate_response {status {code: Unauthorized} body: "{}" details: "no entry" grpc_status {status: 9} headers {set_headers {header {key: "content-type" raw_value: "application/json"}}}}`
	before := len(u.seen())
	server.during(t, procAnswers("request_headers", denial), func() { got = c.get("/plain", "X-Case", "denied") })
	wantEqual(t, "reply", fmt.Sprintln(got.status, got.body, got.header["Content-Type"]), "401 {} [application/json]\n")
	wantEqual(t, "log", logged("denied"), "denied no_entry - - -")
	server.during(t, procAnswers("request_headers", denial), func() { got = c.get("/plain", "Content-Type", "application/grpc") })
	wantEqual(t, "gRPC status", got.header.Get("Grpc-Status"), "9")
	server.during(t, func(s *procStream) error {
		s.next()
		s.say(`streamed_immediate_response {headers_response {headers {headers {key: ":status" raw_value: "201"} headers {key: "x-own" raw_value: "1"}}}}`)
		s.say(`streamed_immediate_response {body_response {body: "one "}}`)
		s.say(`streamed_immediate_response {body_response {body: "two" end_of_stream: true}}`)
		return nil
	}, func() { got = c.get("/plain") })
	wantEqual(t, "streamed reply", fmt.Sprintln(got.status, got.body, got.header["X-Own"]), "201 one two [1]\n")
	server.during(t, func(s *procStream) error {
		s.next()
		s.say(`streamed_immediate_response {headers_response {headers {headers {key: ":status" raw_value: "200"}}}}`)
		s.say(`streamed_immediate_response {body_response {body: "one"}}`)
		s.say(`streamed_immediate_response {trailers_response {headers {key: "x-sum" raw_value: "1"}}}`)
		return nil
	}, func() { got = p.client(h2).get("/plain") })
	wantEqual(t, "streamed reply with trailers", fmt.Sprintln(got.body, got.trailer["X-Sum"]), "one [1]\n")
	wantEqual(t, "requests upstream", len(u.seen()), before)
	server.during(t, procAnswers("response_headers", denial), func() { c.get("/plain").want(t, 401, "{}") })
	server.during(t, procAnswers("response_body", denial), func() { post("/buffered", "hello").want(t, 401, "{}") })
	server.during(t, procAnswers("request_headers", denial), func() { c.get("/deaf").want(t, 200, "") })

	t.Log("attributes and metadata")
	noted := procAnswers("request_headers", "request_headers {} dynamic_metadata {"+note("notes", "a")+note("other", "a")+"}",
		"response_body", "response_body {} dynamic_metadata {"+note("notes", "b")+"}")
	s = server.during(t, noted, func() { post("/meta", "hello", "X-Case", "meta").want(t, 200, "hello") })
	wantEqual(t, "log", logged("meta"), "meta via_upstream set set -")
	attributes := s.seen[0].GetAttributes()["envoy.filters.http.ext_proc"].AsMap()
	wantEqual(t, "request attributes", fmt.Sprint(attributes["request.path"], " ", attributes["connection.mtls"]), "/meta false")
	wantContains(t, "headers as an attribute", fmt.Sprint(attributes["request.headers"]), "x-case:meta")
	wantNoSecret(t, "the first message", s.seen[0].String())
	wantEqual(t, "response attributes", fmt.Sprint(s.seen[1].GetAttributes()["envoy.filters.http.ext_proc"].AsMap()), "map[response.code:200]")
	wantEqual(t, "cluster metadata", fmt.Sprint(s.seen[0].GetMetadataContext().GetFilterMetadata()["owner"].AsMap()), "map[team:pay]")
	wantEqual(t, "dynamic metadata", fmt.Sprint(s.seen[1].GetMetadataContext().GetFilterMetadata()["notes"].AsMap()), "map[a:set]")
	other.during(t, noted, func() {
		server.during(t, procShout, func() { post("/two", "hello", "X-Case", "both").want(t, 200, "HELLO") })
	})
	wantEqual(t, "log", logged("both"), "both via_upstream set set -")

	t.Log("an observer")
	s = server.during(t, procSilent, func() { post("/watch", "hello").want(t, 200, "hello") })
	wantEqual(t, "observed", fmt.Sprintln(s.kinds(), s.body("request_body"), s.body("response_body"), s.seen[0].GetObservabilityMode()),
		"request_headers request_body response_headers response_body hello hello true\n")

	// This observer never ends its stream. The request lasts until it has been seen.
	linger := func(path string) (stream context.Context) {
		from, to := io.Pipe()
		opened := make(chan context.Context, 1)
		server.use(func(s *procStream) error {
			opened <- s.stream.Context()
			_ = to.Close()
			<-s.stream.Context().Done()
			return nil
		})
		c.do(c.request("POST", path, from)).want(t, 200, "")
		return receive(t, "the stream", opened)
	}
	patient, hasty := linger("/watch"), linger("/glance")
	receive(t, "the reset", server.ended)
	wantEqual(t, "the earlier and the later stream", fmt.Sprint(patient.Err(), hasty.Err()), "<nil> context canceled")

	t.Log("failures")
	server.during(t, down, func() { c.get("/plain", "X-Case", "down").want(t, 500, "") })
	wantEqual(t, "log", logged("down"), "down ext_proc_error_gRPC_error_14{gone_away} - - -")
	server.during(t, func(s *procStream) error { s.next(); s.say("request_headers {}"); return down(s) }, func() { post("/open", "hello").want(t, 200, "hello") })
	server.during(t, procAnswers("request_headers", "response_body {}"), func() { c.get("/plain").want(t, 500, "") })
	server.during(t, procAnswers("request_headers", "response_body {}"), func() { c.get("/open").want(t, 200, "") })
	// Nothing waits for this stream, which may be given up before the server has seen it.
	other.use(procSilent)
	c.get("/hasty", "X-Case", "slow").want(t, 504, "")
	wantEqual(t, "log", logged("slow"), "slow ext_proc_error_per-message_timeout_exceeded - - -")
	server.during(t, func(s *procStream) error {
		s.next()
		s.say("override_message_timeout {nanos: 1000000}")
		return procSilent(s)
	},
		func() { c.get("/timed").want(t, 504, "") })
	var refusedOnce atomic.Bool
	server.during(t, func(s *procStream) error {
		if !refusedOnce.Swap(true) {
			return down(s)
		}
		return procShout(s)
	}, func() { post("/again", "hello").want(t, 200, "HELLO") })
	wantEqual(t, "what the second stream was sent", receive(t, "its end", server.ended).body("request_body"), "hello")

	t.Log("an HTTP processor")
	got = c.get("/web")
	wantEqual(t, "its changes", u.last(t).Header.Get("X-Web")+" "+got.header.Get("X-Web"), "/process+ /process+")
	c.get("/web", "X-Break", "1").want(t, 500, "")

	for name, want := range map[string]int{
		"open.failure_mode_allowed": 2, "open.streams_failed": 1, "open.spurious_msgs_received": 1, "hasty.message_timeouts": 1,
		"retain.clear_route_cache_disabled": 1, "retain.stream_msgs_sent": 2, "retain.stream_msgs_received": 2, "retain.streams_closed": 1,
		"web.http_not_ok_resp_received": 1, "timed.override_message_timeout_received": 1,
	} {
		wantEqual(t, name, p.stat("http.in.ext_proc."+name), want)
	}
}

func TestExtProcAsAnUpstreamFilterRunsForEachAttempt(t *testing.T) {
	t.Parallel()
	server, secret := startProc(t), newSecret()
	var first sync.Once
	u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		first.Do(func() { w.WriteHeader(http.StatusServiceUnavailable) })
		calloutEcho(w, r)
	})
	c := u.cluster(h2)
	c.fields = "metadata: {filter_metadata: {owner: {team: pay}}}"
	const team = "xds.cluster_metadata.filter_metadata['owner']['team']"
	c.filters = []string{injector("{name: token}"), extension("proc", procType, procService, procPatient, fmt.Sprintf("request_attributes: [%q]", team),
		"processing_mode: {request_body_mode: BUFFERED, response_header_mode: SKIP}")}
	p := startProxy(t, bootstrap{
		listeners: []listener{{routes: []string{"{match: {prefix: /}, route: {cluster: up, retry_policy: {retry_on: 5xx}}}"}}},
		clusters:  []cluster{c, server.cluster("proc")},
		secrets:   []string{staticToken("token", inline(secret))},
	}.String())
	client := p.client(h1)
	server.use(procAnswers("request_body", `request_body {response {body_mutation {body: "HELLO"} clear_route_cache: true}}`))
	client.do(client.request("POST", "/", strings.NewReader("hello"))).want(t, 200, "HELLO")
	for range 2 {
		s := receive(t, "an attempt's stream", server.ended)
		wantEqual(t, "body", s.body("request_body"), "hello")
		wantEqual(t, "attribute", s.seen[0].GetAttributes()["envoy.filters.http.ext_proc"].AsMap()[team], "pay")
		wantNoSecret(t, "the headers", s.seen[0].String())
	}
	wantEqual(t, "credential", u.last(t).Header.Get("Authorization"), secret)
	wantEqual(t, "ignored", p.stat("cluster.up.ext_proc.clear_route_cache_upstream_ignored"), 2)
	server.during(t, procAnswers("request_headers", `immediate_response {status {code: ServiceUnavailable} body: "no"}`), func() { client.get("/").want(t, 503, "no") })
	wantEqual(t, "requests upstream", len(u.seen()), 2)
}

func TestExtProcSeesTheBytesOfATunnel(t *testing.T) {
	t.Parallel()
	server := startProc(t)
	u := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		conn, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
		_, _ = io.Copy(conn, buffered)
	})
	modes := []string{"BUFFERED", "FULL_DUPLEX_STREAMED"}
	p := startProxy(t, gateway(listener{
		filters: []string{procFilter(modes[0], procBodies(modes[0])), procFilter(modes[1], procBodies(modes[1]))},
		routes:  calloutRoutes(modes...), manager: "upgrade_configs: [{upgrade_type: websocket}]",
	}, u.cluster(h1), server.cluster("proc")))
	for _, mode := range modes {
		s := server.during(t, procShout, func() {
			conn := dialRaw(t, p.address("in")).send("GET /" + mode + " HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
			wantEqual(t, "status", conn.reply().status, 101)
			wantEqual(t, "echo", must(conn.send("one\n").reader.ReadString('\n'))(t), "ONE\n")
			_ = conn.Close()
		})
		wantEqual(t, "what the server saw", s.body("request_body")+s.body("response_body"), "one\nONE\n")
	}
}
