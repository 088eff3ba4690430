package web

import (
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/fetch/fetchtest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/connection"
	"github.com/sendling/sendling/internal/source/sourcetest"
)

func TestAURLWithHeaders(t *testing.T) {
	url := expecting(t, `{"value": "issued", "expires_in": 3600}`, "GET /id?audience=a", "Authorization", "Bearer hunter2", "X-Flavor", "plain", "X-Key", password)
	wantHourly(t, bench().Start(t, `url: {url: "`+url+`/id?audience=a", bearer: {env: TOKEN}, headers: {x-flavor: plain}, secret_headers: {x-key: {env: PASSWORD}}}`))
}

func TestABareReply(t *testing.T) {
	for reply, want := range map[string]string{"a+b/c=\n": "a+b/c=", "-----BEGIN X-----\nAA\n-----END X-----\n": "-----BEGIN X-----\nAA\n-----END X-----"} {
		value := sourcetest.Next(t, bench().Start(t, `url: {url: "`+expecting(t, reply, "GET /")+`"}`), nil)
		wantSame(t, "the token", value.Text(), want)
	}
}

func TestRepliesThatAreNoToken(t *testing.T) {
	for _, tt := range []struct {
		status                  int
		contentType, body, want string
	}{
		{200, "text/plain", "<html>hunter2</html>", "may be an error page"},
		{200, "text/html", "Maintenance", "may be an error page"},
		{200, "text/plain", "Not Found", "may be an error page"},
		{200, "text/plain", "", "may be an error page"},
		{200, "application/json", "null", "may be an error page"},
		{200, "text/plain", `{"token": "hunter2`, "not a JSON object"},
		{200, "", `{"error": "slow_down", "value": "x"}`, "status 200 and error slow_down"},
		{200, "", `{"token": "hunter2", "expires_in": 0}`, "had expired"},
		{302, "", "hunter2", "redirects are not followed"},
		{401, "", `{"error": "invalid_client", "error_description": "hunter2"}`, "status 401 and error invalid_client"},
		{401, "", `{"error": "bad_secret_hunter"}`, "status 401"},
		{500, "", "hunter2", "status 500"},
	} {
		url := serve(t, func(w http.ResponseWriter, r *http.Request) {
			wantRequest(t, r, "GET /?key=hunter3")
			w.Header().Set("Content-Type", tt.contentType)
			w.Header().Set("Location", "/elsewhere")
			w.WriteHeader(tt.status)
			_, _ = io.WriteString(w, tt.body)
		})
		wantError(t, sourcetest.Lack(t, bench().Start(t, `url: {url: "`+url+`/?key=hunter3", bearer: {env: TOKEN}}`)), tt.want)
	}
}

func TestRetryAfterAndALifeThatCountsFromTheRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		b, start := bench(), time.Now()
		b.Clusters = fetchtest.Clusters{"idp": func(req *message.Request) (*message.Response, error) {
			wantSame(t, "the target", req.Authority+req.Path, "idp.test/token?a=b")
			wantSame(t, "the token is marked", req.Header.IsCredential("authorization"), true)
			if calls.Add(1) == 1 {
				resp := message.NewResponse(http.StatusTooManyRequests)
				resp.Header.Add("retry-after", "20")
				return resp, nil
			}
			time.Sleep(5 * time.Second)
			return fetchtest.Reply(http.StatusOK, hourlyJSON)
		}}
		feed := b.Start(t, `url: {url: "http://idp.test/token?a=b", bearer: {env: TOKEN}, connection: {cluster: idp}}`)
		wantSame(t, "the expiry", sourcetest.Next(t, feed, nil).Expires().Sub(start), time.Hour+20*time.Second)
		wantSame(t, "calls", calls.Load(), 2)
	})
}

func hostOf(url string) string { return strings.TrimPrefix(url, "http://") }

func TestGoogle(t *testing.T) {
	const accounts = "GET /computeMetadata/v1/instance/service-accounts/"
	url := expecting(t, hourlyJSON, accounts+"default/token?scopes=a%2Cb", "Metadata-Flavor", "Google")
	wantHourly(t, bench("GCE_METADATA_HOST", hostOf(url)).Start(t, `google: {scopes: [a, b]}`))

	expires := time.Unix(time.Now().Unix()+600, 0)
	idToken := "e30." + base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"exp":%d}`, expires.Unix())) + ".c2ln"
	url = serve(t, func(w http.ResponseWriter, r *http.Request) {
		wantRequest(t, r, accounts+"sa@p.test/identity?audience=https%3A%2F%2Fa&format=full", "Metadata-Flavor", "Google")
		w.Header().Set("Content-Type", "text/html")
		_, _ = io.WriteString(w, idToken)
	})
	value := sourcetest.Next(t, bench().Start(t, `google: {audience: "https://a", service_account: sa@p.test, host: "`+hostOf(url)+`"}`), nil)
	wantSame(t, "the token", value.Text(), idToken)
	wantSame(t, "the expiry", value.Expires(), expires)
}

func TestAzure(t *testing.T) {
	reply := fmt.Sprintf(`{"access_token": "issued", "expires_in": "86400", "expires_on": "%d"}`, time.Now().Unix()+3600)
	url := expecting(t, reply, "GET /metadata/identity/oauth2/token?api-version=2018-02-01&msi_res_id=i&resource=r", "Metadata", "true")
	wantHourly(t, bench().Start(t, `azure: {resource: r, resource_id: i, host: "`+hostOf(url)+`"}`))

	url = expecting(t, reply, "GET /msi/token?api-version=2019-08-01&principal_id=o&resource=r", "X-IDENTITY-HEADER", "hunter2")
	wantHourly(t, bench("IDENTITY_ENDPOINT", url+"/msi/token", "IDENTITY_HEADER", "hunter2").Start(t, `azure: {resource: r, object_id: o}`))
}

// These are only built, and never called.
func TestDefaultAddresses(t *testing.T) {
	s := compile.NewResource(compile.Env{LookupEnv: func(string) (string, bool) { return "", false }}, "").Scope()
	google, _ := googleRequest(s, nil)
	wantSame(t, "google", google.URL.String(), "http://metadata.google.internal/computeMetadata/v1/instance/service-accounts/default/token")
	azure, _ := azureRequest(s, &secretsv1.Azure{Resource: "r"})
	wantSame(t, "azure", azure.URL.String(), "http://169.254.169.254/metadata/identity/oauth2/token?api-version=2018-02-01&resource=r")
	conn := connection.New(connection.Settings{})
	wantSame(t, "github_app", gitHubEndpoint(s, conn, &secretsv1.GitHubApp{InstallationId: 7}).String(), "https://api.github.com/app/installations/7/access_tokens")
	wantSame(t, "google_service_account", must((&serviceAccount{conn: conn}).endpoint(keyFile{}))(t).String(), "https://oauth2.googleapis.com/token")
}

func TestOnlyAnOptionalClientCertificateMayBeMissing(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, hourlyJSON) }))
	t.Cleanup(server.Close)
	b := bench("CA", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	start := func(optional bool) *source.Feed {
		return must(b.Compile(t, fmt.Sprintf(`
identity: {certificate: {cert: {file: absent.pem}}, optional: %t}
it: {url: {url: %q, connection: {ca: {env: CA}, client_certificate: {from: identity}}}}`, optional, server.URL)))(t).Lookup("it")
	}
	wantHourly(t, start(true))
	wantError(t, sourcetest.Lack(t, start(false)), `source "identity" has no value`)
}
