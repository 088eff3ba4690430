package oauth2_test

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/injected_credentials/oauth2/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"go.uber.org/goleak"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/fetch/fetchtest"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/secret/oauth2"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const basicClient = `client_credentials{client_id:"app" client_secret{name:"cs"}} `

type tokenRequest struct {
	at                    time.Time
	target, auth, form    string
	accept, contentType   string
	authIsMarkedAsASecret bool
}

type fixture struct {
	*testing.T
	deps  oauth2.Deps
	stats stats.Store

	mu       sync.Mutex
	answer   message.HandlerFunc
	requests []tokenRequest
}

func newFixture(t *testing.T, clientSecretSource string) *fixture {
	f := &fixture{T: t}
	clusters := fetchtest.Clusters{"idp": f.serve}
	log := slog.New(slog.DiscardHandler)
	files := filewatch.New(log)
	t.Cleanup(files.Close)
	store := secret.NewStore(secret.Options{Log: log, Stats: f.stats.Root(), Files: files})
	t.Cleanup(store.Close)
	store.Define(compiletest.NewResource(t).Scope(),
		compiletest.Parse(t, &tlsv3.Secret{}, `name:"cs" generic_secret{secret{`+clientSecretSource+`}}`))
	f.deps = oauth2.Deps{Secrets: store, Clusters: clusters, Stats: f.stats.Root()}
	f.issue("first", 100)
	return f
}

func run(t *testing.T, test func(f *fixture)) {
	synctest.Test(t, func(t *testing.T) { test(newFixture(t, `inline_string:"s3&cret"`)) })
}

func (f *fixture) serve(req *message.Request) (*message.Response, error) {
	form, err := message.ReadAll(req.Body, 1<<10)
	if err != nil {
		return nil, err
	}
	f.mu.Lock()
	f.requests = append(f.requests, tokenRequest{
		time.Now(), req.Method + " " + req.Authority + req.Path, req.Header.Get("authorization"), string(form),
		req.Header.Get("accept"), req.Header.Get("content-type"), req.Header.IsCredential("authorization"),
	})
	answer := f.answer
	f.mu.Unlock()
	return answer(req)
}

func (f *fixture) answerWith(answer message.HandlerFunc) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.answer = answer
}

func (f *fixture) issue(token string, seconds int) {
	f.answerWith(func(*message.Request) (*message.Response, error) {
		return fetchtest.Reply(200, fmt.Sprintf(`{"access_token":%q,"token_type":"bearer","expires_in":%d}`, token, seconds))
	})
}

func refuseConnection(*message.Request) (*message.Response, error) {
	return nil, errors.New("connection refused")
}

func (f *fixture) seen() []tokenRequest {
	synctest.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.requests)
}

func (f *fixture) compile(config string) (*secret.Handle[secret.Token], *compile.Resource) {
	resource := compiletest.NewResource(f)
	config += ` token_endpoint{uri:"https://idp.test/token" cluster:"idp" timeout{seconds:30}}`
	return oauth2.Compile(resource.Scope(), f.deps, compiletest.Parse(f, &oauth2v3.OAuth2{}, config)), resource
}

func (f *fixture) start(config string) (*secret.Handle[secret.Token], *compile.Resource) {
	handle, resource := f.compile(config)
	compiletest.Start(f, resource)
	f.deps.Secrets.Start()
	return handle, resource
}

func valueOf(handle *secret.Handle[secret.Token]) string {
	if token, ok := handle.Load(); ok {
		return token.Value()
	}
	return ""
}

func (f *fixture) wantToken(handle *secret.Handle[secret.Token], want string) {
	f.Helper()
	synctest.Wait()
	if got := valueOf(handle); got != want {
		f.Errorf("token = %q, want %q", got, want)
	}
}

func (f *fixture) count(name string) uint64 { return f.stats.Root().Counter("oauth2." + name).Value() }

func TestRequestForm(t *testing.T) {
	for _, tt := range []struct{ config, auth, form string }{
		{basicClient, "Basic YXBwOnMzJTI2Y3JldA==", "grant_type=client_credentials"},
		{`client_credentials{client_id:"app" client_secret{name:"cs"} auth_type:URL_ENCODED_BODY}
			scopes:["a","b"] endpoint_params{name:"audience" value:"https://api"}`, "",
			"audience=https%3A%2F%2Fapi&client_id=app&client_secret=s3%26cret&grant_type=client_credentials&scope=a+b"},
		{`client_credentials{client_id:"app" auth_type:TLS_CLIENT_AUTH}`, "", "client_id=app&grant_type=client_credentials"},
	} {
		run(t, func(f *fixture) {
			handle, _ := f.start(tt.config)
			f.wantToken(handle, "first")
			want := tokenRequest{time.Now(), "POST idp.test/token", tt.auth, tt.form,
				"application/json", "application/x-www-form-urlencoded", tt.auth != ""}
			if got := f.seen(); !slices.Equal(got, []tokenRequest{want}) || f.count("token_requested") != 1 || f.count("token_fetched") != 1 {
				f.Errorf("requests = %+v, want only %+v, and it counted", got, want)
			}
		})
	}
}

func TestRefreshAtAboutHalfOfTheLife(t *testing.T) {
	run(t, func(f *fixture) {
		f.start(basicClient)
		time.Sleep(10 * time.Minute)
		requests, gaps := f.seen(), make(map[time.Duration]bool)
		for i := range requests[1:] {
			gap := requests[i+1].at.Sub(requests[i].at)
			if gaps[gap] = true; gap < 45*time.Second || gap > 55*time.Second {
				f.Errorf("refreshed after %v of 100s", gap)
			}
		}
		if len(gaps) < 2 {
			f.Errorf("gaps = %v, want them to differ", gaps)
		}
	})
}

func TestProviderIsDownAtRenewal(t *testing.T) {
	run(t, func(f *fixture) {
		f.issue("first", 4)
		handle, _ := f.start(basicClient + "token_fetch_retry_interval{seconds:3}")
		f.wantToken(handle, "first")
		f.answerWith(refuseConnection)
		time.Sleep(4*time.Second - time.Millisecond)
		f.wantToken(handle, "first")
		if attempts := f.count("token_fetch_failed_on_stream_reset"); attempts < 4 || attempts > 8 {
			f.Errorf("%d attempts before expiry, want a few", attempts)
		}
		time.Sleep(time.Millisecond)
		f.wantToken(handle, "")
		time.Sleep(7 * time.Second)
		if requests := f.seen(); requests[len(requests)-1].at.Sub(requests[len(requests)-2].at) != 3*time.Second {
			f.Error("retries after expiry ignore token_fetch_retry_interval")
		}
		f.issue("second", 4)
		time.Sleep(3 * time.Second)
		f.wantToken(handle, "second")
	})
}

func TestLifeIsCountedFromTheRequest(t *testing.T) {
	run(t, func(f *fixture) {
		f.answerWith(func(req *message.Request) (*message.Response, error) {
			f.answerWith(refuseConnection)
			if err := fetchtest.Delay(req, 3*time.Second); err != nil {
				return nil, err
			}
			return fetchtest.Reply(200, `{"access_token":"slow","expires_in":"10"}`)
		})
		handle, _ := f.start(basicClient)
		time.Sleep(9 * time.Second)
		f.wantToken(handle, "slow")
		time.Sleep(time.Second)
		f.wantToken(handle, "")
	})
}

func TestEveryFailureIsRetriedAndQuotesNoReply(t *testing.T) {
	for _, tt := range []struct {
		status              int
		body, counter, want string
	}{
		{401, `{"error":"invalid_client","error_description":"LEAK"}`, "bad_response_code", "status 401 and error invalid_client"},
		{400, `{"error":"bad secret LEAK"}`, "bad_response_code", "status 400"},
		{500, `LEAK`, "bad_response_code", "status 500"},
		{307, `{"access_token":"LEAK","expires_in":60}`, "bad_response_code", "status 307"},
		{201, `{"access_token":"LEAK","expires_in":60}`, "bad_response_code", "status 201"},
		{200, `{"error":"slow_down"}`, "bad_token", "error slow_down"},
		{200, `LEAK`, "bad_token", "not with JSON"},
		{200, `{"access_token":"x","expires_in":"LEAK"}`, "bad_token", "not with JSON"},
		{200, `{"access_token":"LEAK"}`, "bad_token", "no expires_in"},
		{200, `{"access_token":"LEAK","expires_in":-1}`, "bad_token", "had expired"},
		{200, `{"access_token":"LEAK\r\nx: y","expires_in":60}`, "bad_token", "header's value"},
	} {
		run(t, func(f *fixture) {
			f.answerWith(func(*message.Request) (*message.Response, error) {
				resp, err := fetchtest.Reply(tt.status, tt.body)
				resp.Header.Add("location", "https://idp.test/elsewhere")
				return resp, err
			})
			handle, resource := f.start(basicClient)
			f.wantToken(handle, "")
			gate := resource.Gates()[len(resource.Gates())-1]
			if why := gate.String(); !strings.Contains(why, tt.want) || strings.Contains(why, "LEAK") {
				f.Errorf("%s: obstacle = %q, want %q and nothing of the reply", tt.body, why, tt.want)
			}
			if len(f.seen()) != 1 || f.count("token_fetch_failed_on_"+tt.counter) != 1 {
				f.Errorf("%s: %d requests, want one, counted as %s", tt.body, len(f.seen()), tt.counter)
			}
			f.issue("good", 60)
			time.Sleep(100 * time.Millisecond)
			f.wantToken(handle, "good")
		})
	}
}

func TestEqualConfigurationsShareAToken(t *testing.T) {
	run(t, func(f *fixture) {
		_, first := f.start(basicClient)
		synctest.Wait()
		f.issue("second", 100)
		shared, second := f.start(basicClient)
		other, third := f.start(basicClient + `scopes:"other"`)
		first.Release()
		f.wantToken(shared, "first")
		f.wantToken(other, "second")
		time.Sleep(time.Minute)
		f.wantToken(shared, "second")
		second.Release()
		third.Release()
		time.Sleep(time.Hour)
		if got := len(f.seen()); got != 4 {
			f.Errorf("%d requests, want two for each token", got)
		}
	})
}

// Files need the real clock. Tokens last a day, so only a change of the secret can explain a new one.
func TestClientSecretArrivesLateAndRotates(t *testing.T) {
	file := filepath.Join(t.TempDir(), "secret")
	write := func(value string) {
		if err := errors.Join(os.WriteFile(file+".new", []byte(value+"\n"), 0o600), os.Rename(file+".new", file)); err != nil {
			t.Fatal(err)
		}
	}
	write("")
	f := newFixture(t, fmt.Sprintf("filename:%q", file))
	f.answerWith(func(req *message.Request) (*message.Response, error) {
		return fetchtest.Reply(200, fmt.Sprintf(`{"access_token":%q,"expires_in":86400}`, req.Header.Get("authorization")))
	})
	handle, _ := f.start(basicClient)
	for _, step := range [][2]string{{"one", "Basic YXBwOm9uZQ=="}, {"two", "Basic YXBwOnR3bw=="}} {
		changed := handle.Changed()
		write(step[0])
		select {
		case <-changed:
		case <-time.After(time.Minute):
		}
		if got := valueOf(handle); got != step[1] {
			t.Fatalf("token = %q, want one fetched with secret %q", got, step[0])
		}
	}
}

func TestNothingIsAskedWithoutAClientSecret(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, `inline_string:"\n"`)
		f.start(basicClient)
		if len(f.seen()) != 0 || f.count("token_fetch_failed_on_client_secret") != 1 {
			t.Errorf("requests = %v, want none, and the failure counted", f.seen())
		}
	})
}

func TestBadConfiguration(t *testing.T) {
	for config, want := range map[string]string{
		`client_credentials{client_id:"app"}`:                    "client_credentials.client_secret: no client secret",
		basicClient + `endpoint_params{name:"client_secret"}`:    `endpoint_params[0].name: parameter "client_secret"`,
		basicClient + `scopes:"a" endpoint_params{name:"scope"}`: `endpoint_params[0].name: parameter "scope"`,
	} {
		_, resource := newFixture(t, `inline_string:"x"`).compile(config)
		compiletest.WantProblem(t, resource, want)
	}
}

func TestEveryUserNeedsTheEndpointAndPresentsOnlyTheToken(t *testing.T) {
	run(t, func(f *fixture) {
		for range 2 {
			handle, resource := f.start(basicClient)
			if needs := resource.Needs(); len(needs) != 1 || needs[0].Cluster != "idp" || needs[0].Secret != handle.Name() {
				f.Errorf("needs = %v", needs)
			}
			if credentials := resource.Credentials(); !slices.Equal(credentials, []compile.Credential{handle}) {
				f.Errorf("credentials = %v", credentials)
			}
		}
	})
}

func TestATokensExpiryIsKnownAfterItIsDropped(t *testing.T) {
	run(t, func(f *fixture) {
		expires := time.Now().Add(100 * time.Second)
		handle, _ := f.start(basicClient)
		f.wantToken(handle, "first")
		f.answerWith(refuseConnection)
		for _, held := range []bool{true, false} {
			if state := handle.State(); state.Kind != compile.TokenCredential || state.Held != held || !state.Expires.Equal(expires) {
				f.Errorf("state = %+v, want held %t and expiry %v", state, held, expires)
			}
			time.Sleep(time.Hour)
		}
	})
}
