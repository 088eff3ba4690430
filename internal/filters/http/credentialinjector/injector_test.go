package credentialinjector

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	injectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/credential_injector/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"go.uber.org/goleak"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/fetch/fetchtest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func source(kind, fields string) string {
	return fmt.Sprintf(" credential{typed_config{[type.googleapis.com/envoy.extensions.http.injected_credentials.%s]{%s}}}", kind, fields)
}

func generic(fields string) string {
	return source("generic.v3.Generic", `credential{name:"api-key"} `+fields)
}

type fixture struct {
	filter   message.Filter
	ctx      extension.Context
	resource *compile.Resource
	stats    stats.Store
	log      bytes.Buffer
}

func newFixture(t *testing.T, config, secretValue string, idp message.HandlerFunc) *fixture {
	f, clusters := new(fixture), fetchtest.Clusters{"idp": idp}
	store := secret.NewStore(secret.Options{Log: slog.New(slog.DiscardHandler), Stats: f.stats.Root()})
	t.Cleanup(store.Close)
	f.resource = compile.NewResource(compile.Env{Log: slog.New(slog.NewTextHandler(&f.log, nil))}, "")
	t.Cleanup(f.resource.Release)
	store.Define(f.resource.Scope(),
		compiletest.Parse(t, &tlsv3.Secret{}, fmt.Sprintf(`name:"api-key" generic_secret{secret{inline_string:%q}}`, secretValue)))
	f.ctx = extension.Context{Scope: f.resource.Scope(), Services: &extension.Services{Secrets: store, Clusters: clusters}, Stats: f.stats.Root()}
	f.filter = compileFilter(f.ctx, compiletest.Parse(t, &injectorv3.CredentialInjector{}, config))
	f.resource.Scope().OnStart(func() error { store.Start(); return nil })
	return f
}

// send returns the headers that reach the upstream, or else the refusal.
func (f *fixture) send(t *testing.T, sent ...message.Field) (arrived []message.Field, refusal string) {
	req := &message.Request{Method: "GET", Info: new(message.Info)}
	for _, field := range sent {
		req.Header.AddField(field)
	}
	resp, err := f.filter.RoundTrip(req, message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
		arrived = req.Header.Fields()
		return message.NewResponse(200), nil
	}))
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Close()
	if resp.Local {
		body, _ := message.ReadAll(resp.Body, 1<<10)
		refusal = fmt.Sprintf("%d %s %s", resp.Status, body, req.Info.Details)
	}
	return arrived, refusal
}

const refused = "401 Failed to inject credential. failed_to_inject_credential"

func ours(name, value string) []message.Field {
	return []message.Field{{Name: name, Value: value, Secrecy: message.Credential}}
}

func TestGeneric(t *testing.T) {
	theirs := []message.Field{{Name: "authorization", Value: "one"}, {Name: "authorization", Value: "two"}}
	tests := []struct {
		name, config, secret string
		sent, want           []message.Field
		refusal, counter     string
	}{
		{"adds no scheme", generic(""), "key", nil, ours("authorization", "key"), "", "injected"},
		{"prefix on a custom header", generic(`header:"X-Gateway-Key" header_value_prefix:"Bearer "`), "key\n",
			nil, ours("x-gateway-key", "Bearer key"), "", "injected"},
		{"keeps the client's", generic(""), "key", theirs, theirs, "", "already_exists"},
		{"keeps the client's without a secret", generic(""), "\n", theirs, theirs, "", "already_exists"},
		{"overwrites every value", "overwrite:true" + generic(""), "key", theirs, ours("authorization", "key"), "", "injected"},
		{"a prefix alone is no credential", generic(`header_value_prefix:"Bearer "`), "\n", nil, nil, refused, "failed"},
		{"nothing to overwrite with", "overwrite:true" + generic(""), "\n", theirs, nil, refused, "failed"},
		{"allowed without", "overwrite:true allow_request_without_credential:true" + generic(""), "\n", theirs, theirs, "", "failed"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			f := newFixture(t, tt.config, tt.secret, nil)
			compiletest.Start(t, f.resource)
			if got, refusal := f.send(t, tt.sent...); !slices.Equal(got, tt.want) || refusal != tt.refusal {
				t.Errorf("upstream saw %v, refusal %q; want %v, %q", got, refusal, tt.want, tt.refusal)
			}
			for _, name := range []string{"injected", "failed", "already_exists"} {
				if got := f.stats.Root().Counter("credential_injector." + name).Value(); (got == 1) != (name == tt.counter) {
					t.Errorf("%s = %d", name, got)
				}
			}
			if !f.resource.Scope().CarriesCredential() {
				t.Error("the resource is not marked as carrying a credential")
			}
		})
	}
}

func TestOAuth2TokenIsUsedUntilItExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var issuing atomic.Pointer[string]
		issuing.Store(new("first"))
		f := newFixture(t, source("oauth2.v3.OAuth2", `token_endpoint{uri:"idp.test/token" cluster:"idp" timeout{seconds:1}}
			client_credentials{client_id:"app" client_secret{name:"api-key"}}`), "s3cret",
			func(*message.Request) (*message.Response, error) {
				if token := issuing.Swap(nil); token != nil {
					return fetchtest.Reply(200, `{"access_token":"`+*token+`","expires_in":4}`)
				}
				return nil, errors.New("connection refused")
			})
		compiletest.Start(t, f.resource)
		after := func(d time.Duration, want []message.Field) {
			t.Helper()
			time.Sleep(d)
			synctest.Wait()
			if got, refusal := f.send(t); !slices.Equal(got, want) || (refusal == refused) != (want == nil) {
				t.Errorf("upstream saw %v, refusal %q; want %v", got, refusal, want)
			}
		}
		after(3*time.Second, ours("authorization", "Bearer first"))
		for range 12 {
			after(time.Second, nil)
		}
		issuing.Store(new("second"))
		after(2*time.Second, ours("authorization", "Bearer second"))

		if log := f.log.String(); strings.Count(log, `secret="oauth2 token of app from idp.test/token"`) != 2 || strings.Contains(log, "first") {
			t.Errorf("log = %s, want two lines in 12 s that name the secret", log)
		}
		if got := f.stats.Root().Counter("credential_injector.oauth2.token_fetched").Value(); got != 2 {
			t.Errorf("token_fetched = %d, want 2", got)
		}
	})
}

func TestInjectingDoesNotAllocate(t *testing.T) {
	f, req := newFixture(t, "overwrite:true"+generic(`header_value_prefix:"Bearer "`), "key", nil), new(message.Request)
	next := message.HandlerFunc(func(*message.Request) (*message.Response, error) { return nil, nil })
	if n := testing.AllocsPerRun(100, func() { _, _ = f.filter.RoundTrip(req, next) }); n != 0 {
		t.Errorf("%v allocations for each request", n)
	}
}

func TestBadConfiguration(t *testing.T) {
	for config, want := range map[string]string{
		generic(`header:"Content-Length"`):      `credential.typed_config.header: header "content-length" frames`,
		generic(`header:":path"`):               "not a valid header name",
		generic(`header_value_prefix:"a\r\nb"`): "header_value_prefix: it cannot start",
		source("generic.v3.Generic", ""):        "credential.typed_config.credential",
		source("oauth2.v3.OAuth2", ""):          "token_endpoint.uri",
		"credential{}":                          "is not a source of credentials",
	} {
		compiletest.WantProblem(t, newFixture(t, config, "key", nil).resource, want)
	}
}

func TestTablesNameRealFields(t *testing.T) {
	if _, err := support.NewChecker(Extension().Tables); err != nil {
		t.Error(err)
	}
}

func TestScrubbedExchangeAllocatesOnlyItsWrappers(t *testing.T) {
	f := newFixture(t, own(key), "a-long-enough-secret", nil)
	compiletest.Start(t, f.resource)
	req, body := &message.Request{Method: "GET", Info: new(message.Info)}, message.BytesBody(nil)
	reply := &message.Response{Status: 200}
	var next message.Handler = message.HandlerFunc(func(*message.Request) (*message.Response, error) { return reply, nil })
	allocations := testing.AllocsPerRun(100, func() {
		req.Header.Reset()
		req.Header.Add("user_agent", "curl")
		req.Interim, reply.Body = func(int, *message.Header) {}, body
		if resp, err := f.filter.RoundTrip(req, next); resp != reply || resp.Body == body {
			t.Fatalf("the reply is not scrubbed: %+v, %v", resp, err)
		}
	})
	if allocations > 2 {
		t.Errorf("%v allocations, want one for interim replies and one for the body", allocations)
	}
}
