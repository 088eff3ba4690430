package jwtauthn

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/sendling/sendling/internal/oidc"
)

func signerOfEachFamily() []signer {
	_, edKey, _ := ed25519.GenerateKey(rand.Reader)
	return []signer{
		newSigner("h"), {"EdDSA", "d", edKey},
		{"ES256", "e", must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))}, {"RS256", "r", must(rsa.GenerateKey(rand.Reader, 1024))},
	}
}

// signAnything takes a header that go-jose would refuse to write.
func (s signer) signAnything(header, payload string) string {
	signed := encode(header) + "." + encode(payload)
	return signed + "." + base64.RawURLEncoding.EncodeToString(must(jwt.GetSigningMethod(s.alg).Sign(signed, s.key)))
}

// mayPass reads a token's two objects with encoding/json, and allows the most that either verifier does.
func mayPass(alg, header, payload string) bool {
	var head, claims map[string]json.RawMessage
	if json.Unmarshal([]byte(header), &head) != nil || json.Unmarshal([]byte(payload), &claims) != nil {
		return false
	}
	text := func(raw json.RawMessage) (s string) { _ = json.Unmarshal(raw, &s); return s }
	seconds := func(raw json.RawMessage) (n float64) { _ = json.Unmarshal(raw, &n); return n }
	audiences := []string{text(claims["aud"])}
	_ = json.Unmarshal(claims["aud"], &audiences)
	now := float64(time.Now().Unix())
	return text(head["alg"]) == alg && head["crit"] == nil && text(claims["iss"]) == "idp" &&
		slices.ContainsFunc(audiences, func(audience string) bool { return canonicalAudience(audience) == "api" }) &&
		seconds(claims["exp"]) > now-2*defaultSkewSeconds && seconds(claims["nbf"]) < now+2*defaultSkewSeconds
}

// FuzzVerify tries both verifiers: this filter, and that of the token server and the forward proxy.
// Each process has keys of its own, so the input is what to sign, and how to tamper with it after.
func FuzzVerify(f *testing.F) {
	const good = `{"iss":"idp","aud":["x","api"],"sub":"ann","nbf":1,"exp":99999999999}`
	issuers, strangers := signerOfEachFamily(), signerOfEachFamily()
	for i, s := range issuers {
		f.Add(uint8(i), `{"alg":"`+s.alg+`","kid":"`+s.kid+`"}`, good, uint16(40*i), uint8(1), "A")
	}
	for _, header := range []string{`{"alg":"none"}`, `{"alg":"HS256","kid":"r"}`, `{"alg":"HS256","crit":["b64"],"b64":false}`, `{"alg":"HS256","alg":"none"}`} {
		f.Add(uint8(0), header, good, uint16(0), uint8(0), ".")
	}
	for _, claims := range []string{`"exp":1.5`, `"exp":99999999999,"nbf":9999999999`, `"exp":99999999999,"nbf":1e19`, `"exp":1e19,"iss":"other"`, `"exp":"99999999999"`, `"exp":99999999999}{`} {
		f.Add(uint8(0), `{"alg":"HS256"}`, `{"iss":"idp","aud":"api",`+claims+`}`, uint16(20), uint8(200), "")
	}

	filter := start(f, oneProvider(`issuer:"idp" audiences:"api" require_expiration:true`+localKeys(issuers...)))
	keys := keySet(issuers...)
	verifier := oidc.NewVerifier("idp", []string{"api"}, oidc.LocalKeys(func() (string, error) { return keys, nil }))
	passed := func(t *testing.T, token string) (by []string) {
		if filter.send(get("/", bearer(token))).status == 200 {
			by = append(by, "jwt_authn")
		}
		if _, err := verifier.Verify(t.Context(), token); err == nil {
			by = append(by, "oidc")
		}
		return by
	}

	f.Fuzz(func(t *testing.T, which uint8, header, payload string, at uint16, dropped uint8, inserted string) {
		issuer, stranger := issuers[int(which)%len(issuers)], strangers[int(which)%len(issuers)]
		token := issuer.signAnything(header, payload)
		switch by := passed(t, token); {
		case len(by) > 0 && !mayPass(issuer.alg, header, payload):
			t.Errorf("%v let in %s with %s", by, header, payload)
		case len(by) < 2 && payload == good && header == `{"alg":"`+issuer.alg+`","kid":"`+issuer.kid+`"}`:
			t.Errorf("only %v let in a good token", by)
		}

		signed := token[:strings.LastIndexByte(token, '.')+1]
		forgeries := []string{stranger.signAnything(header, payload), signed, signer{alg: "HS256", key: []byte{}}.signAnything(header, payload)}
		if private, ok := issuer.key.(crypto.Signer); ok {
			forgeries = append(forgeries, signer{alg: "HS256", key: must(x509.MarshalPKIXPublicKey(private.Public()))}.signAnything(header, payload))
		}
		from := int(at) % len(token)
		// What holds the signed text and the signature is the issuer's token still, however it is spelt.
		tampered := token[:from] + inserted + token[min(len(token), from+int(dropped)):]
		if bare := strings.NewReplacer("\r", "", "\n", "").Replace(tampered); !strings.Contains(bare, token[:len(token)-1]) {
			forgeries = append(forgeries, tampered)
		}
		for _, forgery := range forgeries {
			if by := passed(t, forgery); len(by) > 0 {
				t.Errorf("%v let in %q, though only %q was signed", by, forgery, token)
			}
		}
	})
}
