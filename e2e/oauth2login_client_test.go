package e2e

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	josejwt "github.com/go-jose/go-jose/v4/jwt"
)

func loginPEM(t *testing.T, key crypto.Signer) string {
	return inline(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(key))(t)}))
}

func TestLoginClientAuthentication(t *testing.T) {
	t.Parallel()
	s, ca := newLoginSite(t), newCA(t, "idp")
	mutual := startTLSUpstream(t, serverTLS(issue(t, ca, "idp.test"), ca), s.idp.serve)
	more := bootstrap{clusters: []cluster{{name: "mutual", endpoints: []string{mutual.address()},
		tls: "common_tls_context: " + mapping(inlineCertificate(issue(t, ca, "app.test")), "validation_context: {trusted_ca: "+inline(ca.PEM())+"}")}}}
	routes := []string{
		s.route(loginConfig{prefix: "/basic", fields: "auth_type: BASIC_AUTH"}),
		s.route(loginConfig{prefix: "/mutual", cluster: "mutual", secrets: "hmac_secret: {name: hmac}", fields: "auth_type: TLS_CLIENT_AUTH"}),
		s.route(loginConfig{prefix: "/retry", fields: "retry_policy: {num_retries: 2, retry_back_off: {base_interval: 0.002s}}"}),
	}
	rsaKey := must(rsa.GenerateKey(rand.Reader, 2048))(t)
	keys := map[string]crypto.Signer{"RS256": rsaKey, "RS384": rsaKey, "RS512": rsaKey}
	for algorithm, curve := range map[string]elliptic.Curve{"ES256": elliptic.P256(), "ES384": elliptic.P384(), "ES512": elliptic.P521()} {
		keys[algorithm] = must(ecdsa.GenerateKey(curve, rand.Reader))(t)
	}
	keyID := newSecret()
	for algorithm, key := range keys {
		secret, settings := staticToken(algorithm, loginPEM(t, key)), ""
		if algorithm != "RS256" {
			secret = fmt.Sprintf("{name: %s, generic_secret: {secrets: {private_key: %s, key_id: %s}}}", algorithm, loginPEM(t, key), inline(keyID+"\n"))
			settings = ", private_key_jwt_config: {assertion_lifetime: 90s, assertion_audience: issuer, signing_algorithm: " + algorithm + "}"
		}
		more.secrets = append(more.secrets, secret)
		routes = append(routes, s.route(loginConfig{prefix: "/" + algorithm,
			secrets: "hmac_secret: {name: hmac}, token_secret: {name: " + algorithm + "}", fields: "auth_type: PRIVATE_KEY_JWT" + settings}))
	}
	s.start(t, listener{routes: routes}, more)
	// forBothGrants calls check after a login, and after a refresh.
	forBothGrants := func(path string, check func()) {
		b := s.browser(t)
		for _, grant := range []string{"authorization_code", "refresh_token"} {
			b.get(path).want(t, 200, "ok")
			wantEqual(t, "grant_type", s.idp.lastCall().PostForm.Get("grant_type"), grant)
			wantEqual(t, "client_secret in the body", s.idp.lastCall().PostForm.Has("client_secret"), false)
			check()
			b.outliveAccessToken()
		}
	}

	forBothGrants("/basic/", func() {
		user, password, _ := s.idp.lastCall().BasicAuth()
		wantEqual(t, "Basic", user+" "+password, "app "+s.clientSecret)
	})
	forBothGrants("/mutual/", func() {
		call := s.idp.lastCall()
		wantEqual(t, "client", call.PostForm.Get("client_id")+" "+call.TLS.PeerCertificates[0].Subject.CommonName, "app app.test")
	})
	used := make(map[string]bool)
	for algorithm, key := range keys {
		forBothGrants("/"+algorithm+"/", func() {
			form := s.idp.lastCall().PostForm
			wantEqual(t, "type", form.Get("client_assertion_type"), "urn:ietf:params:oauth:client-assertion-type:jwt-bearer")
			token := must(josejwt.ParseSigned(form.Get("client_assertion"), []jose.SignatureAlgorithm{jose.SignatureAlgorithm(algorithm)}))(t)
			var claims josejwt.Claims
			wantEqual(t, "verifying "+algorithm, token.Claims(key.Public(), &claims), nil)
			want := fmt.Sprint("app app [issuer] ", 90*time.Second, " ", keyID)
			if algorithm == "RS256" {
				want = "app app [https://idp.test/token] 1m0s "
			}
			wantEqual(t, "claims", fmt.Sprintf("%s %s %s %s %s",
				claims.Issuer, claims.Subject, claims.Audience, claims.Expiry.Time().Sub(claims.IssuedAt.Time()), token.Headers[0].KeyID), want)
			wantEqual(t, "jti used before", used[claims.ID], false)
			used[claims.ID] = true
		})
	}

	for _, tt := range []struct {
		path            string
		outages, status int
	}{{"/retry/", 2, 200}, {"/retry/", 3, 401}, {"/basic/", 1, 401}} {
		s.idp.change(func() { s.idp.outages = tt.outages })
		wantEqual(t, fmt.Sprint(tt.path, " after outages: ", tt.outages), s.browser(t).get(tt.path).status, tt.status)
	}
}

func TestLoginSecretsRotate(t *testing.T) {
	t.Parallel()
	s, sds := newLoginSite(t), startSDS(t)
	key := loginKey()
	sds.pushToken("sds-hmac", key)
	sds.pushToken("sds-client", s.clientSecret)
	s.start(t, listener{routes: []string{s.route(loginConfig{prefix: "/app",
		secrets: "hmac_secret: " + fromSDS("sds-hmac") + ", token_secret: " + fromSDS("sds-client"),
		fields:  "allow_failed_matcher: [{name: x-optional}]"})}}, bootstrap{clusters: []cluster{sds.cluster()}})
	b := s.browser(t)
	b.get("/app/").want(t, 200, "ok")
	awaitStatus := func(status int) {
		t.Helper()
		eventually(t, fmt.Sprint("status ", status), func() bool { return b.step("/app/").status == status })
	}

	rotated := newSecret()
	for name, value := range map[string]string{"sds-hmac": key, "sds-client": rotated} {
		sds.pushToken(name, "")
		awaitStatus(503)
		b.step("/app/", "X-Optional", "1").want(t, 503, loginRefusal)
		sds.pushToken(name, value)
		awaitStatus(200)
	}
	s.stdout.waitLine(t, "503 oauth.secret_missing")

	// A client secret is a token, so a binary one is a bad update.
	sds.pushToken("sds-client", loginKey())
	eventually(t, "a NACK", func() bool { return sds.rejection.Load() != nil })
	wantContains(t, "the NACK", sds.rejection.Load().(string), "generic_secret.secret: the token has a line break or a control character")

	sds.pushToken("sds-hmac", loginKey())
	awaitStatus(302)
	b.get("/app/").want(t, 200, "ok")
	wantEqual(t, "client_secret", s.idp.lastCall().PostForm.Get("client_secret"), rotated)
}

// The filter after login verifies the forwarded token, as Envoy Gateway has it do.
func TestLoginThenJWT(t *testing.T) {
	t.Parallel()
	s, key := newLoginSite(t), []byte(rand.Text()+rand.Text())
	keySet := inline(`{"keys": [{"kty": "oct", "alg": "HS256", "k": "` + base64.RawURLEncoding.EncodeToString(key) + `"}]}`)
	signer := must(jose.NewSigner(jose.SigningKey{Algorithm: jose.HS256, Key: key}, nil))(t)
	token := must(josejwt.Signed(signer).Claims(josejwt.Claims{Subject: "user"}).Serialize())(t)
	provider := func(name, from string) string {
		return name + ": " + mapping("local_jwks: "+keySet, from, "claim_to_headers: [{claim_name: sub, header_name: x-"+name+"}]")
	}
	s.start(t, listener{filters: []string{
		s.filter(loginConfig{fields: "forward_bearer_token: true"}),
		extension("jwt", "filters.http.jwt_authn.v3.JwtAuthentication",
			"providers: "+mapping(provider("access", ""), provider("id", "from_cookies: [IdToken]")),
			"rules: [{match: {prefix: /}, requires: {requires_all: {requirements: [{provider_name: access}, {provider_name: id}]}}}]"),
	}}, bootstrap{})
	wantEqual(t, "status for tokens that do not verify", s.browser(t).get("/").status, 401)
	s.idp.amendReplies(func(reply map[string]any) { reply["access_token"], reply["id_token"] = token, token })
	s.browser(t).get("/").want(t, 200, "ok")
	wantHeaders(t, s.app.last(t).Header, "X-Access", "user", "X-Id", "user")
}

func TestLoginRefusals(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t)
	const unfit = `secret "hmac": generic_secret.secret: the token has a line break or a control character within it`
	var routes, wants []string
	for want, c := range map[string]loginConfig{
		"preserve_authorization_header: forward_bearer_token replaces": {fields: "forward_bearer_token: true, preserve_authorization_header: true"},
		"has a use for Authorization already":                          {fields: "forward_bearer_token: true, forward_id_token: {header: Authorization}"},
		"host cannot carry the ID token":                               {fields: "forward_id_token: {header: Host}"},
		"add openid to auth_scopes":                                    {fields: `end_session_endpoint: "https://idp.test"`},
		"end_session_endpoint: this is not a valid":                    {fields: "auth_scopes: [openid], end_session_endpoint: /logout"},
		`"a.test:443" is not a domain`:                                 {fields: `allowed_redirect_domains: ["a.test:443"]`},
		"redirect_uri: this is not an http or https URL whose host":    {redirectURI: "https://b.test/", fields: "allowed_redirect_domains: [a.test]"},
		"csrf_token_expires_in: a browser would drop":                  {fields: "csrf_token_expires_in: 0s"},
		`is named "BearerToken_0"`:                                     {credentials: "cookie_names: {id_token: BearerToken_0}"},
		"browsers refuse a __Host- cookie":                             {credentials: "cookie_domain: a.test, cookie_names: {id_token: __Host-id}"},
		"token_secret: no secret is given":                             {secrets: "hmac_secret: {name: hmac}"},
		"token_secret.name: " + unfit:                                  {secrets: "hmac_secret: {name: hmac}, token_secret: {name: hmac}"},
		"an HMAC key cannot have named parts":                          {secrets: "hmac_secret: {name: ec}, token_secret: {name: client}"},
		"must be a private key: it holds no":                           {fields: "auth_type: PRIVATE_KEY_JWT"},
		"the private key cannot sign with RS256":                       {secrets: "hmac_secret: {name: hmac}, token_secret: {name: ec}", fields: "auth_type: PRIVATE_KEY_JWT"},
	} {
		c.prefix = fmt.Sprint("/", len(routes))
		routes, wants = append(routes, s.route(c)), append(wants, want)
	}
	filters := []string{extension("login", "filters.http.oauth2.v3.OAuth2", "config: {}"), injector("{name: hmac}")}
	ec := "{name: ec, generic_secret: {secrets: {private_key: " + loginPEM(t, must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t)) + "}}}"
	config := s.complete(listener{filters: filters, routes: routes}, bootstrap{secrets: []string{ec}})
	output, err := sendling(t, "--mode", "validate", "-c", writeFile(t, "envoy.yaml", config)).CombinedOutput()
	if err == nil || strings.Contains(string(output), "panic") {
		t.Fatalf("validation gave %v: %s", err, output)
	}
	wantContains(t, "the errors", string(output), append(wants, "token_endpoint: it is not set", "credential.name: "+unfit)...)
	wantNoSecret(t, "the errors", string(output))
}
