package format_test

import (
	"encoding/json"
	"log/slog"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// The format is the operator's, and said is what a client put wherever it could.
func FuzzTemplate(f *testing.F) {
	for _, text := range []string{
		"%REQ(user-agent):9% %%", "%REQ(nope?x-api-key):40% %REQ(authorization)%", "%RESP(server)% %TRAILER(grpc-status)% %GRPC_STATUS(NUMBER)%",
		"%PATH(WQ:PATH):6% %QUERY_PARAM(q)% %REQ_WITHOUT_QUERY(:PATH)%", "%START_TIME(%E3S %3f %Y/%m/%dT%H:%M:%S%z %s)% %EMIT_TIME_LOCAL%",
		"%DYNAMIC_METADATA(jwt):7%", `%DYNAMIC_METADATA(["jwt", "said"])%`, "%METADATA(DYNAMIC:jwt:claims)% %FILTER_STATE(a:PLAIN)%",
		"%CEL(request.headers['user-agent'] + request.headers['x-api-key']):50%", "%TYPED_CEL(request.headers)%",
		"%COMMON_DURATION(DS_RX_BEG:US_RX_BEG:us)% %RESPONSE_CODE_DETAILS(ALLOW_WHITESPACES)%", "%ENVIRONMENT(A)% %REQUESTED_SERVER_NAME%",
		"%DOWNSTREAM_REMOTE_ADDRESS% %DOWNSTREAM_PEER_CERT_V_END(%Y)% %UPSTREAM_METADATA(a:b)%",
	} {
		f.Add(text, "a\n\"?access_token=1%0a\xff\u2028")
	}
	const credential = "Qz7-injected"
	env := compile.Env{Log: slog.New(slog.DiscardHandler), LookupEnv: func(string) (string, bool) { return "", false }}
	f.Fuzz(func(t *testing.T, text, said string) {
		in := exchange()
		in.Request.Path, in.Info.Conn.TLS.ServerName = "/p?q="+said, said
		in.Request.Header.Set("user-agent", said)
		in.Request.Header.SetField(message.Field{Name: "x-api-key", Value: credential, Secrecy: message.Credential})
		in.Response.Header.Set("server", said)
		in.Info.SetMetadata("jwt", "said", structpb.NewStringValue(said))
		resource := compile.NewResource(env, "")
		defer resource.Release()
		template := format.Compile(resource.Scope(), text)
		layout := format.CompileJSON(resource.Scope(), &structpb.Struct{Fields: map[string]*structpb.Value{said: structpb.NewStringValue(text)}}, format.Options{})
		shows := func(output string) bool {
			return strings.Contains(output, credential) && !strings.Contains(text+said, "Qz7")
		}

		if value, marked := template.Header(in); !httpguts.ValidHeaderFieldValue(value) || shows(value) && !marked {
			t.Errorf("header = %q, marked as a credential: %t", value, marked)
		}
		isPlain := func(s string) bool { return utf8.ValidString(s) && !strings.ContainsFunc(s, unicode.IsControl) }
		if line := string(template.Append(nil, in)); shows(line) || isPlain(text) && !isPlain(line) {
			t.Errorf("line = %q", line)
		}
		line, ended := strings.CutSuffix(string(layout.Append(nil, in)), "\n")
		var object map[string]json.RawMessage
		if err := json.Unmarshal([]byte(line), &object); err != nil || len(object) > 1 || !ended || strings.ContainsAny(line, "\r\n") || shows(line) {
			t.Errorf("JSON line = %q, %v", line, err)
		}

		escaped := format.Compile(resource.Scope(), strings.ReplaceAll(said, "%", "%%"))
		if literal, ok := escaped.Constant(); !ok || literal != said {
			t.Errorf("with its percent signs doubled, %q is %q", said, literal)
		}
	})
}
