package web

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/source/sourcetest"
)

const (
	asserted = "&client_assertion_type=urn:ietf:params:oauth:client-assertion-type:jwt-bearer&client_assertion="
	exchange = "grant_type=urn:ietf:params:oauth:grant-type:token-exchange"
	typeURN  = "urn:ietf:params:oauth:token-type:"
)

func TestGrants(t *testing.T) {
	basic := "Basic " + base64.StdEncoding.EncodeToString([]byte("a%3Ab:hunter2+%3A%2B%26%C3%A9"))
	for _, tt := range []struct{ config, form, authorization string }{
		{`oauth2: {url: URL, client: {id: "a:b", secret: {env: PASSWORD}}, scopes: [r, w], params: {audience: api}}`,
			"grant_type=client_credentials&scope=r w&audience=api", basic},
		{`oauth2: {url: URL, client: {id: a, secret: {env: PASSWORD}, secret_in_body: true}}`,
			"grant_type=client_credentials&client_id=a&client_secret=" + url.QueryEscape(password), ""},
		{`oauth2: {url: URL, client: {id: a, assertion: {env: TOKEN}}}`, "grant_type=client_credentials&client_id=a" + asserted + "hunter2", ""},
		{`jwt_bearer: {url: URL, assertion: {env: TOKEN}, client: {id: "a:b", secret: {env: PASSWORD}}}`,
			"grant_type=urn:ietf:params:oauth:grant-type:jwt-bearer&assertion=hunter2", basic},
		{`token_exchange: {url: URL, subject_token: {env: TOKEN}}`, exchange + "&subject_token=hunter2&subject_token_type=" + typeURN + "jwt", ""},
		{`token_exchange: {url: URL, subject_token: {env: TOKEN}, subject_token_type: "urn:x", actor_token: {env: TOKEN}, actor_token_type: id_token,
		   requested_token_type: access_token, audience: a, resource: r, scopes: [s], client: {id: c}}`,
			exchange + "&subject_token=hunter2&subject_token_type=urn:x&actor_token=hunter2&actor_token_type=" + typeURN + "id_token" +
				"&requested_token_type=" + typeURN + "access_token&audience=a&resource=r&scope=s&client_id=c", ""},
	} {
		endpoint := tokenEndpoint(t, hourlyJSON, tt.form, tt.authorization, nil)
		wantHourly(t, bench().Start(t, strings.NewReplacer("URL", `"`+endpoint+`"`, "\n\t\t", "").Replace(tt.config)))
	}
}

func TestPrivateKeyJWTFollowsItsKey(t *testing.T) {
	_, edwards, _ := ed25519.GenerateKey(rand.Reader)
	for algorithm, key := range map[string]crypto.Signer{
		"RS256": must(rsa.GenerateKey(rand.Reader, 2048))(t), "EdDSA": edwards, "ES256": must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t),
		"ES384": must(ecdsa.GenerateKey(elliptic.P384(), rand.Reader))(t), "ES512": must(ecdsa.GenerateKey(elliptic.P521(), rand.Reader))(t),
	} {
		forms := make(chan url.Values, 1000)
		endpoint := tokenEndpoint(t, hourlyJSON, "grant_type=client_credentials&client_id=a"+asserted+"*", "", func(form url.Values) { forms <- form })
		feed := bench("KEY", keyPEM(t, key)).Start(t, `{refresh: 0.1s, oauth2: {url: "`+endpoint+`", client: {id: a, private_key_jwt: {key: {env: KEY}, key_id: k}}}}`)
		wantHourly(t, feed)
		header, first := verify(t, (<-forms).Get("client_assertion"), algorithm, key.Public(), 5*time.Minute)
		wantSame(t, "kid", header.KeyID, "k")
		wantSame(t, "the claims", first, claims{Iss: "a", Sub: "a", Aud: endpoint, Jti: first.Jti})
		_, second := verify(t, (<-forms).Get("client_assertion"), algorithm, key.Public(), 5*time.Minute)
		wantSame(t, "jti is used again", first.Jti == second.Jti, false)
	}
}

func TestASignedGrantWithThumbprints(t *testing.T) {
	ca := must(devca.New("ca"))(t)
	leaf := must(ca.Issue(devca.Subject{RSA: true}))(t)
	long, short := sha256.Sum256(leaf.TLS.Leaf.Raw), sha1.Sum(leaf.TLS.Leaf.Raw)
	endpoint := tokenEndpoint(t, hourlyJSON, "grant_type="+jwtBearerGrant+"&assertion=*", "", func(form url.Values) {
		header, got := verify(t, form.Get("assertion"), "PS256", leaf.TLS.Leaf.PublicKey, 5*time.Minute)
		wantSame(t, "the claims", got, claims{Iss: "i", Sub: "s", Aud: "a", Jti: got.Jti})
		wantSame(t, "x5t#S256", fmt.Sprint(header.ExtraHeaders["x5t#S256"]), base64.RawURLEncoding.EncodeToString(long[:]))
		wantSame(t, "x5t", fmt.Sprint(header.ExtraHeaders["x5t"]), base64.RawURLEncoding.EncodeToString(short[:]))
	})
	b := bench("BOTH", string(leaf.CertPEM)+string(leaf.KeyPEM), "CA", string(ca.PEM()))
	signed := func(fields string) string {
		return `jwt_bearer: {url: "` + endpoint + `", sign: {issuer: i, subject: s, audience: a, ` + fields + `}}`
	}
	wantHourly(t, b.Start(t, signed(`key: {env: BOTH}, certificate: {env: BOTH}, algorithm: PS256`)))
	for fields, want := range map[string]string{
		`key: {env: BOTH}, certificate: {env: CA}`: "no certificate for the key",
		`key: {env: BOTH}, algorithm: ES256`:       "cannot sign with ES256",
		`key: {env: TOKEN}`:                        "holds no private key",
	} {
		wantError(t, sourcetest.Lack(t, b.Start(t, signed(fields))), want)
	}
}

func TestAGoogleServiceAccount(t *testing.T) {
	const audience = "https://oauth2.googleapis.com/token"
	key := must(rsa.GenerateKey(rand.Reader, 2048))(t)
	for _, tt := range []struct {
		fields, reply string
		want          claims
	}{
		{`scopes: [a, b], subject: user`, hourlyJSON, claims{Iss: "sa@p.test", Aud: audience, Scope: "a b", Sub: "user"}},
		{`audience: api`, `{"id_token": "issued", "expires_in": 3600}`, claims{Iss: "sa@p.test", Aud: audience, TargetAudience: "api"}},
	} {
		endpoint := tokenEndpoint(t, tt.reply, "grant_type="+jwtBearerGrant+"&assertion=*", "", func(form url.Values) {
			header, got := verify(t, form.Get("assertion"), "RS256", key.Public(), time.Hour)
			wantSame(t, "kid", header.KeyID, "k")
			wantSame(t, "the claims", got, tt.want)
		})
		file := must(json.Marshal(map[string]string{"client_email": "sa@p.test", "private_key": keyPEM(t, key), "private_key_id": "k", "token_uri": endpoint}))(t)
		wantHourly(t, bench("FILE", string(file)).Start(t, `google_service_account: {key: {env: FILE}, `+tt.fields+`}`))
	}
	feed := bench().Start(t, `google_service_account: {key: {env: TOKEN}, scopes: [a], url: "`+serve(t, http.NotFound)+`"}`)
	wantError(t, sourcetest.Lack(t, feed), "not a service account's key file")
}

func TestAGitHubApp(t *testing.T) {
	key := must(rsa.GenerateKey(rand.Reader, 2048))(t)
	root := serve(t, func(w http.ResponseWriter, r *http.Request) {
		wantRequest(t, r, "POST /api/v3/app/installations/7/access_tokens", "Accept", "application/vnd.github+json")
		_, got := verify(t, strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "), "RS256", key.Public(), 10*time.Minute)
		wantSame(t, "the claims", got, claims{Iss: "42"})
		body, _ := io.ReadAll(r.Body)
		wantSame(t, "the body", string(body), `{"repositories":["a"],"repository_ids":[3],"permissions":{"contents":"read"}}`)
		w.WriteHeader(http.StatusCreated)
		_, _ = fmt.Fprintf(w, `{"token": "issued", "expires_at": %q}`, time.Now().Add(time.Hour).Format(time.RFC3339))
	})
	pkcs1 := pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})
	wantHourly(t, bench("KEY", string(pkcs1)).Start(t, `github_app: {url: "`+root+`/api/v3/", app_id: "42", installation_id: 7, key: {env: KEY}, `+
		`repositories: [a], repository_ids: [3], permissions: {contents: read}}`))
}

func TestAFilesTokenIsExchangedAndTheResultUsed(t *testing.T) {
	root := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/sts" {
			_, _ = fmt.Fprintf(w, `{"access_token": "federated-%s"}`, r.PostFormValue("subject_token"))
		} else {
			_, _ = io.WriteString(w, "cloud-"+strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
		}
	})
	b := bench()
	b.Directory = t.TempDir()
	feed := must(b.Compile(t, fmt.Sprintf(`
federated: {token_exchange: {url: "%[1]s/sts", subject_token: {file: token}}}
cloud: {url: {url: "%[1]s/cloud", bearer: {from: federated}}}`, root)))(t).Lookup("cloud")
	wantError(t, sourcetest.Lack(t, feed), `source "federated.token_exchange.subject_token" has no value`)
	for _, token := range []string{"one", "two"} {
		wantSame(t, "writing", os.WriteFile(filepath.Join(b.Directory, "token"), []byte(token+"\n"), 0o600), nil)
		sourcetest.Await(t, feed, "the token for "+token, func() bool {
			value, ok := feed.Load()
			return ok && value.Text() == "cloud-federated-"+token
		})
	}
}
