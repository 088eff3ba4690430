package jwtauthn

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-jose/go-jose/v4"
)

const (
	missing       = "Jwt is missing"
	badSignature  = "Jwt verification fails"
	expired       = "Jwt is expired"
	unknownIssuer = "Jwt issuer is not configured"
	wrongAudience = "Audiences in Jwt are not allowed"
	noMatchingKey = "Jwks doesn't have key to match kid or alg from Jwt"
	noKeys        = "Jwks remote fetch is failed"
	badFormat     = "Jwt is not in the form of Header.Payload.Signature with two dots and 3 sections"
)

func signersOfEveryAlgorithm() map[string]signer {
	rsaKey, secret := must(rsa.GenerateKey(rand.Reader, 2048)), newSigner("").key
	_, edKey, _ := ed25519.GenerateKey(rand.Reader)
	signers := make(map[string]signer)
	for algorithms, key := range map[string]crypto.PrivateKey{
		"RS256 RS384 RS512 PS256 PS384 PS512": rsaKey,
		"HS256 HS384 HS512":                   secret,
		"ES256":                               must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)),
		"ES384":                               must(ecdsa.GenerateKey(elliptic.P384(), rand.Reader)),
		"ES512":                               must(ecdsa.GenerateKey(elliptic.P521(), rand.Reader)),
		"EdDSA":                               edKey,
	} {
		for alg := range strings.FieldsSeq(algorithms) {
			signers[alg] = signer{alg, alg, key}
		}
	}
	return signers
}

func TestEveryAlgorithm(t *testing.T) {
	ours, strangers := signersOfEveryAlgorithm(), signersOfEveryAlgorithm()
	for alg, s := range ours {
		t.Run(alg, func(t *testing.T) {
			g := start(t, oneProvider(localKeys(slices.Collect(maps.Values(ours))...)))
			token := s.sign(`{"sub":"ann"}`)
			g.want(passes, get("/", bearer(token)))
			g.want(passes, get("/", bearer(signer{alg, "", s.key}.sign(`{}`))))
			g.want(badSignature, get("/", bearer(strangers[alg].sign(`{}`))))
			g.want(badSignature, get("/", bearer(strings.Replace(token, encode(`{"sub":"ann"}`), encode(`{"sub":"bob"}`), 1))))
			g.want(noMatchingKey, get("/", bearer(signer{alg, "other", s.key}.sign(`{}`))))
		})
	}
	t.Run("a key serves its own type and curve only", func(t *testing.T) {
		g := start(t, oneProvider(localKeys(ours["RS256"], ours["ES256"], ours["EdDSA"])))
		publicKey := must(x509.MarshalPKIXPublicKey(ours["RS256"].key.(crypto.Signer).Public()))
		g.want(noMatchingKey, get("/", bearer(signer{"HS256", "RS256", publicKey}.sign(`{}`))))
		g.want(noMatchingKey, get("/", bearer(signer{"ES384", "ES256", ours["ES384"].key}.sign(`{}`))))
		g.want("Jwt ED25519 signature is wrong length", get("/", bearer(encode(`{"alg":"EdDSA"}`)+".e30.c2ln")))
	})
}

func TestMalformedTokens(t *testing.T) {
	s := newSigner("k")
	withHeader := func(header string) string { return encode(header) + ".e30.c2ln" }
	header := encode(`{"alg":"HS256"}`)
	for _, tt := range []struct{ token, want string }{
		{"a.b", badFormat},
		{"a..c", badFormat},
		{"a.b.c.d", badFormat},
		{encode(`{"alg":"none"}`) + ".e30.", badFormat},
		{"a*b.e30.c2ln", "Jwt header is an invalid Base64url encoded"},
		{withHeader(`[]`), "Jwt header is an invalid JSON"},
		{withHeader(`{"alg":1}`), "Jwt header [alg] field is required and must be a string"},
		{withHeader(`{"alg":"none"}`), "Jwt header [alg] is not supported"},
		{withHeader(`{"alg":"hs256"}`), "Jwt header [alg] is not supported"},
		{withHeader(`{"alg":"HS256","kid":1}`), "Jwt header [kid] field is not a string"},
		{header + ".e3\r\n0.c2ln", "Jwt payload is an invalid Base64url encoded"},
		{s.sign(`null`), "Jwt payload is an invalid JSON"},
		{s.sign(`{"sub":"a","sub":"b"}`), "Jwt payload is an invalid JSON"},
		{s.sign(`{"a":` + strings.Repeat("[", 1000) + strings.Repeat("]", 1000) + `}`), "Jwt payload is an invalid JSON"},
		{s.sign(`{"iss":null,"sub":1}`), "Jwt payload [iss] field is not a string"},
		{s.sign(`{"sub":1}`), "Jwt payload [sub] field is not a string"},
		{s.sign(`{"jti":1}`), "Jwt payload [jti] field is not a string"},
		{s.sign(`{"iat":"1"}`), "Jwt payload [iat] field is not an integer"},
		{s.sign(`{"nbf":-1}`), "Jwt payload [nbf] field is not a positive 64 bit integer"},
		{s.sign(`{"exp":"never"}`), "Jwt payload [exp] field is not an integer"},
		{s.sign(`{"exp":1e30}`), "Jwt payload [exp] field is not a positive 64 bit integer"},
		{s.sign(`{"aud":["a",1]}`), "Jwt payload [aud] field is not a string or string list"},
		{header + ".e30.c*ln", "Jwt signature is an invalid Base64url encoded"},
		{s.signWith(new(jose.SignerOptions).WithCritical("x").WithHeader("x", 1), `{}`), badSignature},
		{s.sign(`{}`) + "=", passes},
	} {
		t.Run(tt.want, func(t *testing.T) { start(t, oneProvider(localKeys(s))).want(tt.want, get("/", bearer(tt.token))) })
	}
}

func TestClaims(t *testing.T) {
	const now = 946684800 // where synctest's clock starts
	at := func(claim string, offset int) string { return fmt.Sprintf(`{%q:%d}`, claim, now+offset) }
	for _, tt := range []struct{ provider, payload, want string }{
		{`issuer:"a"`, `{"iss":"a"}`, passes},
		{`issuer:"a"`, `{"iss":"b","exp":1}`, unknownIssuer},
		{`issuer:"a"`, `{}`, unknownIssuer},
		{``, `{"iss":"b","exp":0}`, passes},
		{``, at("exp", -60), passes},
		{``, at("exp", -61), expired},
		{``, `{"exp":0.5}`, expired},
		{`clock_skew_seconds:5`, at("exp", -6), expired},
		{``, at("nbf", 60), passes},
		{``, at("nbf", 61), "Jwt not yet valid"},
		{`audiences:["x","https://api/"]`, `{"aud":["y","http://api"]}`, passes},
		{`audiences:"api"`, `{"aud":"api2"}`, wrongAudience},
		{`audiences:"api"`, `{}`, wrongAudience},
		{`audiences:"api"`, `{"exp":1}`, expired},
		{`subjects{prefix:"spiffe://a/"}`, `{"sub":"spiffe://a/b"}`, passes},
		{`subjects{prefix:"spiffe://a/"}`, `{"sub":"spiffe://b/b"}`, badSignature},
		{`require_expiration:true`, `{}`, badSignature},
		{`require_expiration:true`, `{"exp":1e19}`, passes},
		{`max_lifetime{seconds:100}`, `{}`, badSignature},
		{`max_lifetime{seconds:100}`, at("exp", 99), passes},
		{`max_lifetime{seconds:100}`, at("exp", 100), badSignature},
	} {
		t.Run(tt.provider+tt.payload, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				if time.Now().Unix() != now {
					t.Fatal("the clock starts elsewhere")
				}
				s := newSigner("k")
				g := start(t, oneProvider(tt.provider+localKeys(s)))
				g.want(tt.want, get("/", bearer(s.sign(tt.payload))))
				if tt.want != passes { // claims are judged before the signature
					g.want(tt.want, get("/", bearer(newSigner("other").sign(tt.payload))))
				}
			})
		})
	}
}

func FuzzTokenOutputsAreHeaderValues(f *testing.F) {
	f.Add(newSigner("k").sign(`{"sub":"ann","a":{"b":[1]}}`))
	f.Add(encode(`{"alg":"ES256"}`) + "." + encode(`{"sub":"a\r\nb","aud":["x"],"exp":1.5}`) + ".c2ln")
	o := outputs{payloadHeader: "p", padPayload: true, claimHeaders: []claimHeader{{"s", []string{"sub"}}, {"b", []string{"a", "b"}}}}
	f.Fuzz(func(t *testing.T, text string) {
		parsed, verdict := parseToken(text)
		if verdict != statusOK {
			return
		}
		for _, field := range o.render(parsed).fields {
			if strings.ContainsAny(field.Value, "\r\n\x00") {
				t.Errorf("%s = %q", field.Name, field.Value)
			}
		}
	})
}
