package oauth2

import (
	"testing"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

func TestALinkShowsNoInjectedCredential(t *testing.T) {
	t.Parallel()
	resource := compile.NewResource(compile.Env{}, "")
	template := format.Compile(resource.Scope(), "https://%FILTER_STATE(site:PLAIN)%/?header=%REQ(x-key)%&state=%FILTER_STATE(made:PLAIN)%")
	if problems := resource.Problems(); len(problems) > 0 {
		t.Fatal(problems)
	}
	req := message.NewRequest(t.Context(), "GET", "app.test", "/")
	req.Header.SetField(message.Field{Name: "x-key", Value: "injected", Secrecy: message.Credential})
	req.Info.State = message.State{{Key: "site", Value: "app.test"}, {Key: "made", Value: "injected", Secret: true}}

	if got, want := render(template, req), "https://app.test/?header=&state="; got != want {
		t.Errorf("the link is %q, want %q", got, want)
	}
	if req.Header.Get("x-key") != "injected" || len(req.Info.State) != 2 {
		t.Error("the request has lost its credential")
	}
}
