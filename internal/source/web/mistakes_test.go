package web

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"net/http"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/source/sourcetest"
)

func TestMistakes(t *testing.T) {
	// Should one be accepted after all, it calls nothing but this server.
	root := expecting(t, "", "no request")
	expand := strings.NewReplacer("URL", `url: "`+root+`"`, "HOST", `host: "`+hostOf(root)+`"`, "SECRET", "{env: TOKEN}").Replace
	for config, want := range map[string]string{
		`url: {}`:                                                                          "no URL is given",
		`url: {URL, headers: {host: a}}`:                                                   "follows from the URL",
		`url: {URL, headers: {"a b": c}}`:                                                  "not a header's name",
		`url: {URL, headers: {a: "hunter2\n"}}`:                                            "line break",
		`url: {URL, headers: {authorization: a}, bearer: SECRET}`:                          "sets this header already",
		`url: {URL, json_field: $.a}`:                                                      "not a dotted path",
		`url: {URL, connection: {cluster: a}}`:                                             "the token server has no clusters",
		`url: {URL, connection: {timeout: 0s}}`:                                            "no request could finish",
		`url: {URL, connection: {server_name: "spiffe://a/b"}}`:                            "give its trust bundle",
		`url: {URL, connection: {client_certificate: SECRET}}`:                             "a certificate is needed",
		`google: {HOST, audience: a, scopes: [b]}`:                                         "an ID token has no scopes",
		`google: {host: "` + root + `"}`:                                                   "without a scheme",
		`azure: {HOST}`:                                                                    "resource: it is required",
		`azure: {HOST, resource: r, client_id: a, object_id: b}`:                           "keep one",
		`oauth2: {URL}`:                                                                    "client: it is required",
		`oauth2: {URL, client: {id: a}}`:                                                   "nothing proves who the client is",
		`oauth2: {URL, client: {secret: SECRET}}`:                                          "id: it is required",
		`oauth2: {URL, client: {assertion: SECRET, secret_in_body: true}}`:                 "no secret to send",
		`oauth2: {URL, client: {assertion: SECRET}, params: {grant_type: a}}`:              "sets this parameter already",
		`oauth2: {URL, client: {assertion: SECRET}, params: {client_secret: hunter2}}`:     "use client",
		`oauth2: {URL, client: {id: a, private_key_jwt: {key: SECRET, algorithm: HS256}}}`: "not an algorithm for a private key",
		`jwt_bearer: {URL}`:                                                                "either sign or assertion",
		`jwt_bearer: {URL, sign: {key: SECRET}}`:                                           "issuer: it is required",
		`token_exchange: {URL}`:                                                            "subject_token: no source is given",
		`token_exchange: {URL, subject_token: SECRET, subject_token_type: JWT}`:            "not a token type",
		`token_exchange: {URL, subject_token: SECRET, actor_token_type: jwt}`:              "no actor token",
		`token_exchange: {URL, subject_token: SECRET, params: {subject_token: a}}`:         "sets this parameter already",
		`google_service_account: {URL, key: SECRET}`:                                       "exactly one of scopes and audience",
		`github_app: {URL, app_id: a, key: SECRET}`:                                        "installation_id: it is required",
		`github_app: {URL, key: SECRET, repositories: [a/b]}`:                              "name alone",
		`vault: {URL, path: a, key: k}`:                                                    "either token or login",
		`vault: {URL, path: a/../b, key: k, token: SECRET}`:                                "write it like team/billing",
		`vault: {URL, path: a, key: k, token: SECRET, kv_version: 3}`:                      "write 1 or 2",
		`vault: {URL, path: a, key: k, token: SECRET, kv_version: 1, version: 2}`:          "keeps no versions",
		`vault: {URL, path: a, key: k, login: {jwt: SECRET}}`:                              "role: it is required",
	} {
		_, err := bench().Compile(t, "it: {"+expand(config)+"}")
		wantError(t, err, want)
	}
}

func TestKeysAsPeopleSaveThem(t *testing.T) {
	key := keyPEM(t, must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t))
	url := `url: "` + serve(t, http.NotFound) + `"`
	signed, google := "jwt_bearer: {"+url+", sign: {issuer: a, key: {env: KEY}}}", "google_service_account: {"+url+", scopes: [a], key: {env: KEY}}"
	for _, tt := range []struct{ config, text, want string }{
		{signed, strings.ReplaceAll(key, "\n", "\r"), "status 404"},
		{signed, strings.ReplaceAll(key, "\n", `\n`), "on a line of its own"},
		{signed, key[:len(key)/2], "cut short"},
		{google, "{\n\"client_email\": \"hunter2\",\n}", "not valid JSON at line 3"},
		{google, `{"client_email": "a", "private_key": "hunter2"}`, "private_key: it holds no PEM"},
	} {
		wantError(t, sourcetest.Lack(t, bench("KEY", tt.text).Start(t, tt.config)), tt.want)
	}
}
