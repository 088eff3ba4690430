package oauth2

import (
	"log/slog"
	"net/http"
	"net/url"
	"testing"
	"testing/synctest"
	"time"

	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/oauth2/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/fetch/fetchtest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// hoarder is a client that keeps its cookies past their Max-Age.
type hoarder struct {
	t        *testing.T
	filter   message.Filter
	cookies  map[string]string
	location *url.URL
	calls    int
}

// tokenCluster is all that the filter uses of a proxy's clusters.
type tokenCluster struct {
	fetchtest.Clusters
	otherMethods
}

type otherMethods struct{ extension.Clusters }

func newHoarder(t *testing.T) *hoarder {
	h := &hoarder{t: t, cookies: make(map[string]string)}
	provider := message.HandlerFunc(func(*message.Request) (*message.Response, error) {
		h.calls++
		resp := message.NewResponse(http.StatusOK)
		resp.Body = message.BytesBody([]byte(`{"access_token": "a", "refresh_token": "r", "expires_in": 60}`))
		return resp, nil
	})
	resource, log, root := compiletest.NewResource(t), slog.New(slog.DiscardHandler), new(stats.Store).Root()
	services := &extension.Services{
		Clusters: tokenCluster{Clusters: fetchtest.Clusters{"idp": provider}},
		Secrets:  secret.NewStore(secret.Options{Log: log, Stats: root}),
		LogSinks: accesslog.NewSinks(nil, nil, log, root),
	}
	t.Cleanup(services.Secrets.Close)
	services.Secrets.Define(resource.Scope(), compiletest.Parse(t, new(tlsv3.Secret), `name: "k" generic_secret {secret {inline_string: "key"}}`))
	h.filter = compileFilter(extension.Context{Scope: resource.Scope(), Services: services, Stats: root}, compiletest.Parse(t, new(oauth2v3.OAuth2), `config {
		token_endpoint {cluster: "idp" uri: "idp.test/token"} authorization_endpoint: "https://idp.test/" redirect_uri: "https://app.test/back"
		redirect_path_matcher {path {exact: "/back"}} signout_path {path {exact: "/out"}}
		credentials {client_id: "app" token_secret {name: "k"} hmac_secret {name: "k"}}
		csrf_token_expires_in {seconds: 20} code_verifier_token_expires_in {seconds: 10} default_refresh_token_expires_in {seconds: 600}}`))
	compiletest.Start(t, resource)
	return h
}

// want asks for a path, and checks the reply's details and the number of calls to the provider so far.
func (h *hoarder) want(path, details string, calls int) {
	h.t.Helper()
	req := message.NewRequest(h.t.Context(), http.MethodGet, "app.test", path)
	for name, value := range h.cookies {
		req.Header.Add("cookie", name+"="+value)
	}
	resp, err := h.filter.RoundTrip(req, message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
		return message.LocalReply(req, http.StatusOK, "", "admitted"), nil
	}))
	if err != nil {
		h.t.Fatal(err)
	}
	defer resp.Close()
	if req.Info.Details != details || h.calls != calls {
		h.t.Fatalf("%s gave %s after %d calls, want %s after %d", path, req.Info.Details, h.calls, details, calls)
	}
	h.location, _ = url.Parse(resp.Header.Get("location"))
	for line := range resp.Header.Values("set-cookie") {
		cookie, err := http.ParseSetCookie(line)
		if err != nil {
			h.t.Fatal(err)
		}
		h.cookies[cookie.Name] = cookie.Value
	}
}

func (h *hoarder) beginLogin() (callback string) {
	h.want("/", string(noCredentials), h.calls)
	return "/back?code=c&state=" + h.location.Query().Get("state")
}

func TestLoginEndsWhateverTheClientKeeps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHoarder(t)
		callback := h.beginLogin()
		time.Sleep(10 * time.Second)
		h.want(callback, string(badVerifier), 0)
		time.Sleep(10 * time.Second)
		h.want(callback, string(badState), 0)

		callback = h.beginLogin()
		time.Sleep(9 * time.Second)
		h.want(callback, "oauth.logged_in", 1)
	})
}

func TestSessionEndsWhateverTheClientKeeps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHoarder(t)
		h.want(h.beginLogin(), "oauth.logged_in", 1)
		time.Sleep(59 * time.Second)
		h.want("/", "admitted", 1)
		time.Sleep(time.Second)
		h.want("/", "admitted", 2)
		time.Sleep(599 * time.Second)
		h.want("/", "admitted", 3)
		time.Sleep(600 * time.Second)
		h.want("/", string(noCredentials), 3)
	})
}
