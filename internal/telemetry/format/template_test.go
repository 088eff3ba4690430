package format_test

import (
	"crypto/tls"
	"encoding/json"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

type addressedConn struct {
	net.Conn
	local, remote net.Addr
}

func (c addressedConn) LocalAddr() net.Addr  { return c.local }
func (c addressedConn) RemoteAddr() net.Addr { return c.remote }

type namedRoute struct{ message.Route }

func (namedRoute) Name() string                          { return "pay" }
func (namedRoute) Metadata() map[string]*structpb.Struct { return nil }
func (namedRoute) VirtualHostName() string               { return "shop" }

func tcpAddr(text string) net.Addr { return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(text)) }

// exchange returns a finished request with everything known about it.
func exchange() format.Input {
	start := time.Date(2026, time.January, 2, 15, 4, 5, 67_890_123, time.UTC)
	info := &message.Info{
		Start: start, Protocol: message.HTTP2, Route: namedRoute{}, Details: "via upstream",
		Flags: message.UpstreamConnectionFailure | message.UpstreamRetryLimitExceeded,
		Conn: &message.Conn{
			Conn: addressedConn{local: tcpAddr("[::ffff:10.0.0.1]:443"), remote: tcpAddr("[2001:db8::7]:5000")},
			ID:   42,
			TLS:  &tls.ConnectionState{ServerName: "shop.test", Version: tls.VersionTLS13, CipherSuite: tls.TLS_AES_128_GCM_SHA256},
		},
		Upstream: message.UpstreamInfo{
			Cluster: "billing", Host: "10.0.0.9:8443", Hostname: "billing.test", LocalAddr: tcpAddr("10.0.0.1:6000"),
			Protocol: message.HTTP11, TransportFailure: "no route", Attempts: 2, Answered: start.Add(30 * time.Millisecond),
		},
	}
	info.BytesReceived.Store(11)
	info.BytesSent.Store(22)
	claims, _ := structpb.NewValue(map[string]any{"sub": "a&b", "n": 3, "roles": []any{"x", true}})
	info.SetMetadata("jwt", "claims", claims)

	req := &message.Request{Method: "POST", Authority: "shop.test", Path: "/v2/pay?to=a%20b", Info: info}
	req.Header.Add("x-envoy-original-path", "/pay?id=1")
	req.Header.Add("x-request-id", "r-1")
	req.Header.Add("content-type", "application/grpc")
	req.Header.Add("accept", "a")
	req.Header.Add("accept", "b")
	req.Header.Add("authorization", "Bearer theirs")
	req.Header.Add("proxy-authorization", "Basic theirs")
	req.Header.AddField(message.Field{Name: "x-api-key", Value: "ours", Secrecy: message.Credential})
	resp := &message.Response{Status: 200}
	resp.Header.Add("server", "up")
	trailer := new(message.Header)
	trailer.Add("grpc-status", "3")
	return format.Input{Request: req, Response: resp, Trailer: trailer, Info: info, End: start.Add(45 * time.Millisecond)}
}

func mustCompile(t testing.TB, text string) *format.Template {
	t.Helper()
	resource := compiletest.NewResource(t)
	template := format.Compile(resource.Scope(), text)
	compiletest.Start(t, resource)
	return template
}

func wantLog(t *testing.T, text string, in format.Input, want string) {
	t.Helper()
	if got := string(mustCompile(t, text).Append(nil, in)); got != want {
		t.Errorf("%s = %q, want %q", text, got, want)
	}
}

func TestCommands(t *testing.T) {
	// bare is for an Info that holds nothing.
	tests := []struct{ text, want, bare string }{
		{"%COMMON_DURATION(DS_RX_BEG:US_RX_BEG)% %COMMON_DURATION(US_RX_BEG:DS_TX_END:us)% %COMMON_DURATION(DS_TX_END:DS_RX_BEG)%", "30 15000 -", "- - -"},
		{"%RESPONSE_HEADERS_BYTES% %RESPONSE_TRAILERS_BYTES%", "18 12", "0 0"},
		{"%ACCESS_LOG_TYPE%", "DownstreamEnd", "TcpConnectionEnd"},
		{"%CEL(request.method):3%", "POS", "-"},
		{"100%% sure", "100% sure", "100% sure"},
		{"%REQ(:METHOD)% %REQUEST_HEADER(Host)% %REQ(accept)%", "POST shop.test a,b", "- - -"},
		{"%REQ(nope?:PATH)% %REQ(x-request-id?:path)% %REQ(:path):5% %REQ(nope):0%", "/v2/pay?to=a%20b r-1 /v2/p -", "- - - -"},
		{"%RESP(SERVER)% %RESPONSE_HEADER(:status)% %TRAILER(grpc-status)% %RESPONSE_TRAILER(nope)%", "up 200 3 -", "- - - -"},
		{"%PATH% %PATH(NQ)% %PATH(NQ:PATH)% %PATH(WQ:ORIG):6%", "/pay?id=1 /pay /v2/pay /pay?i", "- - - -"},
		{"%REQ_WITHOUT_QUERY(:PATH)% %QUERY_PARAM(to)% %QUERY_PARAM(t)%", "/v2/pay a b -", "- - -"},
		{"%PROTOCOL% %UPSTREAM_PROTOCOL% %RESPONSE_CODE%", "HTTP/2 HTTP/1.1 200", "- - 0"},
		{"%RESPONSE_CODE_DETAILS% %RESPONSE_CODE_DETAILS(ALLOW_WHITESPACES)% %CONNECTION_TERMINATION_DETAILS%", "via_upstream via upstream -", "- - -"},
		{"%RESPONSE_FLAGS% %RESPONSE_FLAGS_LONG%", "UF,URX UpstreamConnectionFailure,UpstreamRetryLimitExceeded", "- -"},
		{"%GRPC_STATUS% %GRPC_STATUS(SNAKE_STRING)% %GRPC_STATUS(NUMBER)% %GRPC_STATUS_NUMBER%", "InvalidArgument INVALID_ARGUMENT 3 3", "- - - -"},
		{"%BYTES_RECEIVED% %BYTES_SENT% %RESPONSE_DURATION% %RESPONSE_TX_DURATION%", "11 22 30 15", "0 0 - -"},
		{"%ROUTE_NAME% %VIRTUAL_HOST_NAME% %CONNECTION_ID% %STREAM_ID%", "pay shop 42 r-1", "- - - -"},
		{"%UPSTREAM_HOST% %UPSTREAM_HOST_NAME% %UPSTREAM_HOST_NAME_WITHOUT_PORT%", "10.0.0.9:8443 billing.test billing.test", "- - -"},
		{"%UPSTREAM_CLUSTER% %UPSTREAM_CLUSTER_RAW% %UPSTREAM_TRANSPORT_FAILURE_REASON% %UPSTREAM_REQUEST_ATTEMPT_COUNT%", "billing billing no_route 2", "- - - 0"},
		{"%UPSTREAM_LOCAL_ADDRESS% %UPSTREAM_REMOTE_ADDRESS_WITHOUT_PORT% %UPSTREAM_REMOTE_PORT%", "10.0.0.1:6000 10.0.0.9 8443", "- - -"},
		{"%DOWNSTREAM_REMOTE_ADDRESS% %DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT% %DOWNSTREAM_LOCAL_ADDRESS% %DOWNSTREAM_DIRECT_LOCAL_PORT%", "[2001:db8::7]:5000 2001:db8::7 10.0.0.1:443 443", "- - - -"},
		{"%REQUESTED_SERVER_NAME% %DOWNSTREAM_TLS_VERSION% %DOWNSTREAM_TLS_CIPHER%", "shop.test TLSv1.3 TLS_AES_128_GCM_SHA256", "- - -"},
		{"%DOWNSTREAM_PEER_SUBJECT% %DOWNSTREAM_LOCAL_URI_SAN% %DOWNSTREAM_PEER_CERT_V_END% %DOWNSTREAM_PEER_CHAIN_SERIALS%", "- - - -", "- - - -"},
		{"%DYNAMIC_METADATA(jwt)%", `{"claims":{"n":3,"roles":["x",true],"sub":"a&b"}}`, "-"},
		{`%DYNAMIC_METADATA(jwt:claims:sub)% %DYNAMIC_METADATA(["jwt", "claims", "n"])% %METADATA(DYNAMIC:jwt:claims:sub:deeper)%`, "a&b 3 -", "- - -"},
	}
	for _, tt := range tests {
		wantLog(t, tt.text, exchange(), tt.want)
		wantLog(t, tt.text, format.Input{Info: new(message.Info)}, tt.bare)
	}
	hostname, _ := os.Hostname()
	wantLog(t, "%HOSTNAME%", exchange(), hostname)
}

func TestTimes(t *testing.T) {
	for text, want := range map[string]string{
		"%START_TIME% %DURATION%":                  "2026-01-02T15:04:05.067Z 45",
		"%EMIT_TIME%":                              "2026-01-02T15:04:05.112Z",
		"%START_TIME(%Y/%m/%dT%H:%M:%S%z)%":        "2026/01/02T15:04:05+0000",
		"%START_TIME(%s.%3f|%6f|%f)%":              "1767366245.067|067890|067890123",
		"%START_TIME(%d/%b/%y %I%p day %j 100%%)%": "02/Jan/26 03PM day 002 100%",
		"%START_TIME(%FT%R:%E3S%Ez Monday 2006)%":  "2026-01-02T15:04:05.067+00:00 Monday 2006",
		"%START_TIME:10%":                          "2026-01-02",
	} {
		wantLog(t, text, exchange(), want)
	}
}

func TestClientAddress(t *testing.T) {
	const text = "%DOWNSTREAM_REMOTE_ADDRESS% %DOWNSTREAM_DIRECT_REMOTE_ADDRESS% %DOWNSTREAM_DIRECT_REMOTE_PORT%"
	in := exchange()
	in.Info.ClientIP = netip.MustParseAddr("192.0.2.1")
	wantLog(t, text, in, "192.0.2.1:0 [2001:db8::7]:5000 5000")

	in = exchange()
	in.Info.Conn.Conn = addressedConn{local: &net.UnixAddr{Name: "/run/in.sock"}, remote: &net.UnixAddr{Name: "@"}}
	wantLog(t, text, in, "/run/in.sock /run/in.sock -")
}

func TestGRPCStatusWithoutTrailers(t *testing.T) {
	in := exchange()
	in.Trailer, in.Response.Status = nil, 503
	wantLog(t, "%GRPC_STATUS%", in, "Unavailable")
	in.Response.Header.Add("grpc-status", "99")
	wantLog(t, "%GRPC_STATUS%", in, "99")
	in.Request.Header.Del("content-type")
	wantLog(t, "%GRPC_STATUS%", in, "-")
}

func TestTCPDetails(t *testing.T) {
	in := format.Input{Info: &message.Info{Details: "idle"}}
	wantLog(t, "%CONNECTION_TERMINATION_DETAILS% %RESPONSE_CODE_DETAILS%", in, "idle -")
}

func TestLogsHoldNoSecret(t *testing.T) {
	wantLog(t, "%REQ(x-api-key)% %REQ(nope?Authorization):9% %REQ(proxy-authorization)% %REQ_WITHOUT_QUERY(x-api-key)%",
		exchange(), "[redacted] [redacted] [redacted] [redacted]")

	for path, want := range map[string]string{
		"/a?access_token=s":                    "/a?access_token=[redacted]",
		"/a?x=1&access_token=s&access_token=t": "/a?x=1&access_token=[redacted]&access_token=[redacted]",
		"/a?access%5Ftoken=s&y=2":              "/a?access%5Ftoken=[redacted]&y=2",
		"/a?x=1#access_token=s":                "/a?x=1#access_token=[redacted]",
		"/access_token=1?my_access_token=2&&":  "/access_token=1?my_access_token=2&&",
	} {
		in := exchange()
		in.Request.Path = path
		in.Request.Header.Set("referer", path)
		wantLog(t, "%REQ(:path)% %PATH(WQ:PATH)% %REQ(referer)%", in, want+" "+want+" "+want)
	}

	in := exchange()
	in.Request.Path = "/?access_token=secret"
	wantLog(t, "%QUERY_PARAM(access_token)% %REQ(:path):18%", in, "[redacted] /?access_token=[re")
}

func TestClientCannotForgeALine(t *testing.T) {
	in := exchange()
	in.Request.Header.Set("user-agent", "a\r\nb\x1b[0m\x7f\xff\u0085\u2028é")
	wantLog(t, "%REQ(user-agent)%\n", in, `a\x0d\x0ab\x1b[0m\x7f\xff\xc2\x85\xe2\x80\xa8é`+"\n")
}

func TestHeader(t *testing.T) {
	t.Setenv("FORMAT_TEST_KEY", "k3y\n")
	tests := []struct {
		text, want string
		credential bool
	}{
		{"%REQ(nope)%", "", false},
		{"a%REQ(nope)%b %RESPONSE_CODE%", "ab 200", false},
		{"%REQ(authorization)%", "Bearer theirs", false},
		{"%REQ(x-api-key)%", "ours", true},
		{"Key %REQ(x-api-key):2%", "Key ou", true},
		{"Bearer %ENVIRONMENT(FORMAT_TEST_KEY)%", "Bearer k3y", true},
		{"%ENVIRONMENT(FORMAT_TEST_UNSET)%", "", false},
		{"%QUERY_PARAM(q)%", "a  b: c", false},
		{"<%QUERY_PARAM(q)%>", "<a  b: c >", false},
		{"t=%START_TIME(%s)%", "t=1767366245", false},
	}
	for _, tt := range tests {
		in := exchange()
		in.Request.Path = "/?q=a%0D%0Ab:%20c%00"
		if got, credential := mustCompile(t, tt.text).Header(in); got != tt.want || credential != tt.credential {
			t.Errorf("%s = %q, %v, want %q, %v", tt.text, got, credential, tt.want, tt.credential)
		}
	}
	wantLog(t, "%ENVIRONMENT(FORMAT_TEST_KEY):3%", exchange(), "k3y")
}

func TestConstant(t *testing.T) {
	t.Setenv("FORMAT_TEST_KEY", "k3y")
	for text, want := range map[string]bool{"": true, "50%% off": true, "a%PROTOCOL%": false, "%ENVIRONMENT(FORMAT_TEST_KEY)%": false} {
		got, ok := mustCompile(t, text).Constant()
		if ok != want || ok && got != strings.ReplaceAll(text, "%%", "%") {
			t.Errorf("Constant of %q = %q, %v", text, got, ok)
		}
	}
}

func TestProblems(t *testing.T) {
	for text, want := range map[string]string{
		"50% off":                                "position 3 starts no format command; write %% for a literal percent sign",
		"%REQ(a)":                                "starts no format command",
		"%CEL(request.)%":                        "this is not a CEL expression",
		"%REQUEST_DURATION%":                     "does not record",
		"%COMMON_DURATION(DS_RX_BEG:US_TX_END)%": "needs US_TX_END",
		"%COMMON_DURATION(DS_RX_BEG:DS_TX_END:s)%": "ms, us or ns",
		"%DOWNSTREAM_PEER_NOPE%":                   "%DOWNSTREAM_PEER_NOPE% is unknown",
		"a%2FK3Y%3D":                               "the text between two percent signs is no format command",
		"%PROTOCOL(x)%":                            "takes no argument",
		"%REQ%":                                    "needs a valid header name",
		"%REQ(a?b?c)%":                             "more than one alternative",
		"%PATH(XQ)%":                               "unknown option",
		"%PATH(NQ:X)%":                             "unknown source",
		"%GRPC_STATUS(x)%":                         "unknown argument",
		"%START_TIME(%n)%":                         `unsupported conversion "%n"`,
		"%START_TIME(%)%":                          `unsupported conversion "%"`,
		"%METADATA(NOPE:a)%":                       "unknown kind of metadata",
		"%DYNAMIC_METADATA([])%":                   "names no namespace",
		"%ENVIRONMENT%":                            "names no variable",
		"%PATH:99999999999999999999%":              "too large",
	} {
		resource := compiletest.NewResource(t)
		format.Compile(resource.Scope(), text)
		compiletest.WantProblem(t, resource, want)
	}
}

func TestJSON(t *testing.T) {
	object, err := structpb.NewStruct(map[string]any{
		"code": "%RESPONSE_CODE%", "key": "%REQ(x-api-key)%", "agent": "%REQ(user-agent)%", "none": "%REQ(nope)%",
		`mixed"`: "\"%REQ(nope)%/%BYTES_SENT%\n", "time": "%START_TIME(%s)%", "cut": "%DYNAMIC_METADATA(jwt):4%",
		"nested": map[string]any{"roles": "%DYNAMIC_METADATA(jwt:claims:roles)%", "list": []any{"%REQ(nope)%", 1.5, true}},
		"hollow": map[string]any{"none": "%REQ(nope)%"},
	})
	if err != nil {
		t.Fatal(err)
	}
	const start = `{"agent":"\"\\\u000a\ufffd","code":200,"cut":"{\"cl",`
	for omitEmpty, want := range map[bool]string{
		false: start + `"hollow":{"none":null},"key":"[redacted]","mixed\"":"\"-/22\u000a",` +
			`"nested":{"list":[null,1.5,true],"roles":["x",true]},"none":null,"time":"1767366245"}`,
		true: start + `"key":"[redacted]","mixed\"":"\"/22\u000a",` +
			`"nested":{"list":[1.5,true],"roles":["x",true]},"time":"1767366245"}`,
	} {
		in := exchange()
		in.Request.Header.Set("user-agent", "\"\\\n\xff")
		resource, opts := compiletest.NewResource(t), format.Options{OmitEmpty: omitEmpty}
		layout := format.CompileJSON(resource.Scope(), object, opts)
		compiletest.Start(t, resource)
		if got := layout.Append(nil, in); string(got) != want+"\n" || !json.Valid(got) {
			t.Errorf("%+v:\n got %s\nwant %s", opts, got, want)
		}
	}
}

func TestCommonLineAllocatesNothing(t *testing.T) {
	template := mustCompile(t, `[%START_TIME%] "%REQ(:METHOD)% %PATH% %PROTOCOL%" %RESPONSE_CODE% %DURATION% %UPSTREAM_HOST%`)
	in, line := exchange(), make([]byte, 0, 512)
	if allocs := testing.AllocsPerRun(100, func() { line = template.Append(line[:0], in) }); allocs > 0 {
		t.Errorf("allocations = %v, want none", allocs)
	}
}
