package web

import (
	"crypto"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"

	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/sourcetest"
)

const (
	// password needs escaping in a form. No message may quote it.
	password   = "hunter2 :+&é"
	hourlyJSON = `{"access_token": "issued", "token_type": "bearer", "expires_in": 3600}`
)

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func wantSame[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter") {
		t.Errorf("got %v, want %q", err, want)
	}
}

// wantHourly waits for the token of hourlyJSON.
func wantHourly(t *testing.T, feed *source.Feed) {
	t.Helper()
	value := sourcetest.Next(t, feed, nil)
	if left := time.Until(value.Expires()); value.Text() != "issued" || left > time.Hour || left < 58*time.Minute {
		t.Errorf("got %q, with %v left", value.Text(), left)
	}
}

// bench has the variables PASSWORD and TOKEN, and any other pairs of a name and a value.
func bench(env ...string) sourcetest.Bench {
	b := sourcetest.Bench{Drivers: Drivers(), Env: map[string]string{"PASSWORD": password, "TOKEN": "hunter2"}}
	for pair := range slices.Chunk(env, 2) {
		b.Env[pair[0]] = pair[1]
	}
	return b
}

func serve(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

// wantRequest checks the method and target, and pairs of a header's name and value.
func wantRequest(t *testing.T, r *http.Request, line string, headers ...string) {
	t.Helper()
	wantSame(t, "the request", r.Method+" "+r.RequestURI, line)
	for pair := range slices.Chunk(headers, 2) {
		wantSame(t, pair[0], r.Header.Get(pair[0]), pair[1])
	}
}

// expecting returns the URL of a server that wants one request and has one reply.
func expecting(t *testing.T, reply, line string, headers ...string) string {
	return serve(t, func(w http.ResponseWriter, r *http.Request) {
		wantRequest(t, r, line, headers...)
		_, _ = io.WriteString(w, reply)
	})
}

// tokenEndpoint wants exactly the form, in which * is any value, and hands each request to seen.
func tokenEndpoint(t *testing.T, reply, form, authorization string, seen func(url.Values)) string {
	want := must(url.ParseQuery(form))(t)
	return serve(t, func(w http.ResponseWriter, r *http.Request) {
		wantRequest(t, r, "POST /token", "Content-Type", "application/x-www-form-urlencoded", "Authorization", authorization)
		wantSame(t, "the form's error", r.ParseForm(), nil)
		got := maps.Clone(r.PostForm)
		for name := range got {
			if want.Get(name) == "*" {
				got.Set(name, "*")
			}
		}
		wantSame(t, "the form", got, want)
		if seen != nil {
			seen(r.PostForm)
		}
		_, _ = io.WriteString(w, reply)
	}) + "/token"
}

func keyPEM(t *testing.T, key crypto.Signer) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(key))(t)}))
}

type claims struct {
	Iss, Sub, Aud, Jti, Scope string
	TargetAudience            string `json:"target_audience"`
	Iat, Exp                  int64
}

// verify checks a JWT with another library than signed it. It checks and then clears the times.
func verify(t *testing.T, token, algorithm string, key crypto.PublicKey, life time.Duration) (header jose.Header, got claims) {
	t.Helper()
	signed, err := jose.ParseSignedCompact(token, []jose.SignatureAlgorithm{jose.SignatureAlgorithm(algorithm)})
	if err != nil {
		t.Error(err)
		return header, got
	}
	payload, err := signed.Verify(key)
	if err != nil || json.Unmarshal(payload, &got) != nil {
		t.Errorf("the signature (%v) or the claims (%s) are wrong", err, payload)
	}
	if now := time.Now().Unix(); got.Iat > now-60 || got.Exp <= now || got.Exp-got.Iat != int64(life.Seconds()) {
		t.Errorf("iat is %d and exp is %d, at %d", got.Iat, got.Exp, now)
	}
	got.Iat, got.Exp = 0, 0
	return signed.Signatures[0].Header, got
}
