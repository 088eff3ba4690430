package format_test

import (
	"testing"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

func TestFilterState(t *testing.T) {
	in := exchange()
	in.Info.State = message.State{
		{Key: "to", Value: "[::1]:80"},
		{Key: "token", Value: "abc", Secret: true},
		{Key: "path", Value: "/?access_token=abc"},
	}
	wantLog(t, "%FILTER_STATE(to:PLAIN)% %FILTER_STATE(to:TYPED)% %FILTER_STATE(to)%", in, `[::1]:80 "[::1]:80" "[::1]:80"`)
	wantLog(t, "%FILTER_STATE(to:FIELD:ip)% %FILTER_STATE(to:FIELD:port)% %FILTER_STATE(path:FIELD:ip)% %FILTER_STATE(no)%", in, "::1 80 - -")
	wantLog(t, "%FILTER_STATE(token:PLAIN):2% %FILTER_STATE(path:PLAIN)%", in, message.Redacted+" /?access_token="+message.Redacted)
	if text, credential := mustCompile(t, "%FILTER_STATE(token:PLAIN)%").Header(in); text != "abc" || !credential {
		t.Errorf("in a header: %q, credential %v", text, credential)
	}
	for _, text := range []string{"%FILTER_STATE%", "%FILTER_STATE(a:plain)%", "%FILTER_STATE(a:FIELD:x)%"} {
		resource := compiletest.NewResource(t)
		format.Compile(resource.Scope(), text)
		compiletest.WantProblem(t, resource, "needs a key")
	}
}

func TestWhatAListenerLeftOnTheConnection(t *testing.T) {
	in := exchange()
	conn := in.Info.Conn
	conn.TLS, conn.ServerName, conn.Local = nil, "inspected.test", tcpAddr("10.9.9.9:80")
	conn.Metadata = map[string]*structpb.Struct{"jwt": {Fields: map[string]*structpb.Value{
		"claims": structpb.NewStringValue("shadowed"), "other": structpb.NewStringValue("kept"),
	}}}
	wantLog(t, "%DYNAMIC_METADATA(jwt:other)% %DYNAMIC_METADATA(jwt:claims:n)%", in, "kept 3")
	wantLog(t, "%REQUESTED_SERVER_NAME% %DOWNSTREAM_LOCAL_ADDRESS% %DOWNSTREAM_DIRECT_LOCAL_ADDRESS%", in, "inspected.test 10.9.9.9:80 10.0.0.1:443")
}
