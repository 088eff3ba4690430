package format_test

import (
	"maps"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tracingv3 "github.com/envoyproxy/go-control-plane/envoy/type/tracing/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/telemetry/format"
)

func TestBodyEscapesForItsContentType(t *testing.T) {
	const text = `text_format: "<%LOCAL_REPLY_BODY%> %REQ(x-who)% %REQ(x-api-key)%" `
	in := exchange()
	in.LocalReplyBody = "<b>\n"
	in.Request.Header.Add("x-who", `<i>"`)
	for cfg, want := range map[string]string{
		text: "text/plain <<b>\n> <i>\" [redacted]",
		text + `content_type: "Text/HTML; charset=UTF-8"`:                                  "Text/HTML; charset=UTF-8 <<b>\n> &lt;i&gt;&#34; [redacted]",
		text + `content_type: "application/problem+json"`:                                  "application/problem+json <<b>\n> <i>\\\" [redacted]",
		`json_format { fields { key: "m" value { string_value: "%LOCAL_REPLY_BODY%" } } }`: `application/json {"m":"<b>\u000a"}` + "\n",
	} {
		resource := compiletest.NewResource(t)
		body := format.CompileBody(resource.Scope(), compiletest.Parse(t, &corev3.SubstitutionFormatString{}, cfg))
		compiletest.Start(t, resource)
		if got := body.ContentType() + " " + string(body.Append(nil, in)); got != want {
			t.Errorf("%s gives %q, want %q", cfg, got, want)
		}
	}
}

func TestTags(t *testing.T) {
	var list []*tracingv3.CustomTag
	for _, cfg := range []string{
		`tag: "literal" literal { value: "a" }`,
		`tag: "claim" metadata { kind { request {} } metadata_key { key: "jwt" path { key: "claims" } path { key: "sub" } } }`,
		`tag: "fallback" metadata { kind { route {} } metadata_key { key: "jwt" path { key: "claims" } } default_value: "d" }`,
		`tag: "format" value: "%RESPONSE_CODE%%REQ(nope)%"`,
		`tag: "secret" request_header { name: "X-Api-Key" }`,
		`tag: "absent" request_header { name: "nope" }`,
	} {
		list = append(list, compiletest.Parse(t, &tracingv3.CustomTag{}, cfg))
	}
	got := maps.Collect(format.CompileTags(compiletest.NewResource(t).Scope(), list).All(exchange()))
	if want := map[string]string{"literal": "a", "claim": "a&b", "fallback": "d", "format": "200", "secret": "[redacted]"}; !maps.Equal(got, want) {
		t.Errorf("tags = %v, want %v", got, want)
	}
}

func TestCELMarksAClientsToken(t *testing.T) {
	for text, secret := range map[string]bool{"%CEL(request.headers['authorization'])%": true, "%CEL(request.method)%": false} {
		if got := mustCompile(t, text).Evaluate(exchange()); got.Secret != secret || got.Text == "[redacted]" {
			t.Errorf("%s = %+v, want its own text and Secret = %v", text, got, secret)
		}
	}
}

func TestBodyShowsNoEnvironmentVariable(t *testing.T) {
	resource := compiletest.NewResource(t)
	format.CompileBody(resource.Scope(), compiletest.Parse(t, &corev3.SubstitutionFormatString{}, `text_format: "%ENVIRONMENT(HOME)%"`))
	compiletest.WantProblem(t, resource, "may hold a secret")
}
