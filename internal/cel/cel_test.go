package cel_test

import (
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/netip"
	"net/url"
	"strings"
	"testing"
	"time"

	xdstypev3 "github.com/cncf/xds/go/xds/type/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/cel"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
)

type secured struct{ state *tls.ConnectionState }

func (s secured) ConnectionState() tls.ConnectionState { return *s.state }

func exchange(t *testing.T) cel.Input {
	address := func(text string) net.Addr { return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(text)) }
	req := message.NewRequest(t.Context(), "POST", "api.test", "/a/b?x=1")
	req.Header.Add("x-list", "1")
	req.Header.Add("x-list", "2")
	req.Header.Add("x-raw", "\xff")
	req.Header.AddField(message.Field{Name: "x-key", Value: "hunter2", Secrecy: message.Credential})
	info := req.Info
	info.Start, info.Protocol, info.Flags = time.Date(2020, 1, 2, 3, 4, 5, 0, time.UTC), message.HTTP2, message.NoHealthyUpstream
	info.Conn = &message.Conn{
		ID: 7, Local: address("127.0.0.2:443"), Remote: address("127.0.0.3:5000"), ServerName: "API.test", ChainName: "main",
		TLS: &tls.ConnectionState{Version: tls.VersionTLS13, PeerCertificates: []*x509.Certificate{
			{DNSNames: []string{"a.test", "b.test"}, URIs: []*url.URL{{Scheme: "spiffe", Host: "td", Path: "/w"}}},
		}},
	}
	info.SetMetadata("ns", "tier", structpb.NewStringValue("gold"))
	info.State = message.State{{Key: "plain", Value: "v"}, {Key: "made", Value: "hunter2", Secret: true}}
	info.Upstream = message.UpstreamInfo{Cluster: "c", Host: "127.0.0.4:80", Attempts: 2, HostMetadata: info.Metadata, TLS: secured{info.Conn.TLS}}
	info.BytesReceived.Store(5)
	var trailer message.Header
	trailer.Add("grpc-status", "5")
	return cel.Input{Request: req, Response: message.NewResponse(404), Trailer: &trailer, End: info.Start.Add(1500 * time.Microsecond)}
}

func compileText(t *testing.T, text string) *cel.Expression {
	t.Helper()
	resource := compiletest.NewResource(t)
	all := &corev3.CelExpressionConfig{EnableStringConversion: true, EnableStringConcat: true, EnableStringFunctions: true}
	e := cel.CompileText(resource.Scope(), text, cel.Options{Config: all, Node: &corev3.Node{Id: "n1"}})
	compiletest.Start(t, resource)
	return e
}

func TestValues(t *testing.T) {
	for text, want := range map[string]string{
		`[request.path, request.url_path, request.query, request.host, request.method]`: `["/a/b?x=1","/a/b","x=1","api.test","POST"]`,
		`[request.protocol, request['size'], request.headers['X-List']]`:                `["HTTP/2",5,"1,2"]`,
		`[has(request.referer), has(request.host), 'x-list' in request.headers]`:        `[false,true,true]`,
		`request.headers`:  `{":authority":"api.test",":method":"POST",":path":"/a/b?x=1","x-key":"[redacted]","x-list":"1,2","x-raw":"!"}`,
		`request.time`:     "2020-01-02T03:04:05+00:00",
		`request.duration`: "1.5ms",
		`[response.code, response.flags, response.grpc_status, response.trailers['grpc-status']]`: `[404,2,5,"5"]`,
		`[source.address, source.port, destination.address, destination.port]`:                    `["127.0.0.3:5000",5000,"127.0.0.2:443",443]`,
		`[connection.id, connection.mtls, connection.requested_server_name]`:                      `[7,true,"api.test"]`,
		`[connection.tls_version, connection.uri_san_peer_certificate]`:                           `["TLSv1.3","spiffe://td/w"]`,
		`[upstream.address, upstream.port, upstream.request_attempt_count > 1]`:                   `["127.0.0.4:80",80,true]`,
		`[upstream.tls_version, upstream.dns_san_peer_certificate]`:                               `["TLSv1.3","a.test"]`,
		`[xds.node.id, xds.cluster_name, xds.filter_chain_name]`:                                  `["n1","c","main"]`,
		`xds.upstream_host_metadata.filter_metadata['ns']['tier']`:                                "gold",
		`metadata.filter_metadata.ns.tier`:                                                        "gold",
		`[filter_state['plain'] == b'v', filter_state.made]`:                                      `[true,"[redacted]"]`,
		`request.headers['x-key'].upperAscii() + string(response.code)`:                           "[REDACTED]404",
		`request.host.matches('^api') ? -1 : 1`:                                                   "-1",
		`re.extract(request.host, '(.+)\\.(.)', '\\2-\\1')`:                                       "t-api",
		`[re.capture(request.host, '(.+)\\.test'), re.captureN('ab', '(?P<x>.)(.)')]`:             `["api",{"2":"b","x":"a"}]`,
	} {
		got, err := compileText(t, text).Eval(exchange(t))
		if err != nil || got.String() != want {
			t.Errorf("%s is %s (%v), want %s", text, got, err, want)
		}
	}
}

func TestOnlyConditionsSeeSecrets(t *testing.T) {
	in := exchange(t)
	in.Redact = func(_, value string) string { return strings.ReplaceAll(value, "x=1", "x=?") }
	if holds, err := compileText(t, `request.headers['x-key'] == 'hunter2' && request.query == 'x=1'`).Match(in); !holds {
		t.Errorf("a condition was given redacted values: %v", err)
	}
	if got, _ := compileText(t, `[request.path, request.query]`).Eval(in); got.String() != `["/a/b?x=?","x=?"]` {
		t.Errorf("got %s", got)
	}
}

func TestEvaluationErrors(t *testing.T) {
	for _, text := range []string{`request.headers['none'] != 'x'`, `!(request.size > 'x')`, `request.path`, `xds.route_name == ''`} {
		for _, in := range []cel.Input{exchange(t), {}} {
			if holds, err := compileText(t, text).Match(in); holds || err == nil {
				t.Errorf("%s gave %v, %v", text, holds, err)
			}
		}
	}
}

func TestRefusals(t *testing.T) {
	for text, want := range map[string]string{
		`request.path ==`:                     "line 1, column 16",
		`request.pth == '/'`:                  `"request.pth" is not supported`,
		`request['pth'] == '/'`:               `"request.pth" is not supported`,
		`reqest.path == '/'`:                  `"reqest" is not supported`,
		`xds.node.id`:                         "not available here",
		`request.path.begins('/')`:            `function "begins"`,
		`request.path.matches('(')`:           "RE2",
		`re.capture(request.path, '(')`:       "RE2",
		`request.headers.exists(h, h == 'a')`: "cannot loop",
		`string(response.code)`:               "enable_string_conversion",
		`request.host + ':'`:                  "enable_string_concat",
		`request.host.lowerAscii()`:           "enable_string_functions",
	} {
		t.Run(text, func(t *testing.T) {
			resource := compiletest.NewResource(t)
			cel.CompileText(resource.Scope(), text, cel.Options{})
			compiletest.WantProblem(t, resource, want)
		})
	}
}

func TestSyntaxTrees(t *testing.T) {
	// A checker may leave a qualified name as one identifier.
	const tree = `{expr {id: 1 call_expr {function: "_==_" args {id: 2 ident_expr {name: "request.method"}} args {id: 3 const_expr {string_value: "POST"}}}}}`
	for _, form := range []string{"parsed_expr", "checked_expr", "cel_expr_parsed", "cel_expr_checked"} {
		resource := compiletest.NewResource(t)
		e := cel.CompileXDS(resource.Scope(), compiletest.Parse(t, &xdstypev3.CelExpression{}, form+tree), cel.Options{})
		compiletest.Start(t, resource)
		if holds, err := e.Match(exchange(t)); !holds {
			t.Errorf("%s does not hold: %v", form, err)
		}
	}
	for _, broken := range []string{
		``, `call_expr {function: "_==_"}`, `call_expr {function: "_?_:_"}`, `call_expr {function: "_&&_"}`, `call_expr {function: "_[_]"}`,
		`select_expr {field: "a"}`, `const_expr {}`, `struct_expr {entries {}}`,
	} {
		resource := compiletest.NewResource(t)
		cel.CompileXDS(resource.Scope(), compiletest.Parse(t, &xdstypev3.CelExpression{}, "parsed_expr {expr {"+broken+"}}"), cel.Options{})
		compiletest.WantProblem(t, resource, "check what produced it")
	}
}
