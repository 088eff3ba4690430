package jwks

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/go-jose/go-jose/v4"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func marshalKey(material crypto.PublicKey, alg string) string {
	return string(must(jose.JSONWebKey{Key: material, Algorithm: alg}.MarshalJSON()))
}

func document(keys ...string) []byte { return []byte(`{"keys":[` + strings.Join(keys, ",") + `]}`) }

func usableWith(set *Set) string {
	all := strings.Fields("HS256 HS384 HS512 RS256 RS384 RS512 PS256 PS384 PS512 ES256 ES384 ES512 EdDSA none")
	return strings.Join(slices.DeleteFunc(all, func(alg string) bool { return len(slices.Collect(set.Candidates(alg, ""))) == 0 }), " ")
}

func TestKeysServeOnlyTheirOwnAlgorithms(t *testing.T) {
	const allRSA = "RS256 RS384 RS512 PS256 PS384 PS512"
	rsaKey := must(rsa.GenerateKey(rand.Reader, 2048))
	p384 := must(ecdsa.GenerateKey(elliptic.P384(), rand.Reader))
	edKey, _, _ := ed25519.GenerateKey(rand.Reader)
	modulus, raw := base64.StdEncoding.EncodeToString(rsaKey.N.Bytes()), base64.RawURLEncoding.EncodeToString
	var shortPoint []byte // half of all P-521 coordinates start with a zero byte
	for len(shortPoint) == 0 || shortPoint[1] != 0 {
		shortPoint = must(must(ecdsa.GenerateKey(elliptic.P521(), rand.Reader)).PublicKey.Bytes())
	}
	tests := []struct{ name, key, want string }{
		{"RSA", marshalKey(&rsaKey.PublicKey, ""), allRSA},
		{"the longest RSA", fmt.Sprintf(`{"kty":"RSA","n":%q,"e":"AQAB"}`, raw(slices.Repeat([]byte{0xff}, maxRSABits/8))), allRSA},
		{"RSA with alg", marshalKey(&rsaKey.PublicKey, "PS512"), "PS512"},
		{"RSA with its private half", marshalKey(rsaKey, ""), allRSA},
		{"EC", marshalKey(&p384.PublicKey, ""), "ES384"},
		{"Ed25519", marshalKey(edKey, ""), "EdDSA"},
		{"oct", marshalKey([]byte("shared"), ""), "HS256 HS384 HS512"},
		{"standard base64, broken x5c", fmt.Sprintf(`{"kty":"RSA","n":%q,"e":"AQAB","x5c":["?"],"x5t":"?"}`, modulus), allRSA},
		{"EC without crv", strings.Replace(marshalKey(&p384.PublicKey, "ES384"), `"crv":"P-384",`, "", 1), "ES384"},
		{"EC, x short and y long", fmt.Sprintf(`{"kty":"EC","crv":"P-521","x":%q,"y":%q}`,
			raw(shortPoint[2:67]), raw(append([]byte{0}, shortPoint[67:]...))), "ES512"},

		{"RSA for encryption", marshalKey(&rsaKey.PublicKey, "RSA-OAEP"), ""},
		{"RSA labelled as HMAC", marshalKey(&rsaKey.PublicKey, "HS256"), ""},
		{"RSA too short", fmt.Sprintf(`{"kty":"RSA","n":%q,"e":"AQAB"}`, raw(rsaKey.N.Bytes()[:64])), ""},
		{"RSA too long", fmt.Sprintf(`{"kty":"RSA","n":%q,"e":"AQAB"}`, raw(slices.Repeat([]byte{0xff}, maxRSABits/8+1))), ""},
		{"RSA with the exponent 1", fmt.Sprintf(`{"kty":"RSA","n":%q,"e":"AQ"}`, modulus), ""},
		{"alg of another curve", marshalKey(&p384.PublicKey, "ES256"), ""},
		{"point off the curve", `{"kty":"EC","crv":"P-256","x":"AQ","y":"AQ"}`, ""},
		{"empty secret", `{"kty":"oct","k":"=="}`, ""},
		{"unknown type", `{"kty":"future"}`, ""},
		{"not an object", `7`, ""},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			set, err := parseSet(document(tt.key), nil)
			if tt.want == "" {
				if err == nil {
					t.Fatalf("key is usable with %s, want it skipped", usableWith(set))
				}
				tt.want = "EdDSA"
				set, err = parseSet(document(tt.key, marshalKey(edKey, "")), nil)
			}
			if err != nil {
				t.Fatal(err)
			}
			if got := usableWith(set); got != tt.want {
				t.Errorf("usable with %q, want %q", got, tt.want)
			}
		})
	}
}

func TestTooManyKeys(t *testing.T) {
	keys := slices.Repeat([]string{marshalKey([]byte("shared"), "")}, maxKeys+1)
	if _, err := parseSet(document(keys[1:]...), nil); err != nil {
		t.Error(err)
	}
	if _, err := parseSet(document(keys...), nil); err == nil || !strings.Contains(err.Error(), "1025 keys") {
		t.Errorf("one key too many gave %v", err)
	}
}

func TestDocumentWithoutKeys(t *testing.T) {
	for text, want := range map[string]string{
		``:                                     "is empty",
		`<html>`:                               "not valid JSON at line 1",
		"{\"keys\": [\n{},\n]}":                "not valid JSON at line 3",
		`-----BEGIN PUBLIC KEY-----`:           "is PEM",
		`{"jwks_uri":"https://idp.test/keys"}`: "discovery document",
		`{"keys":{}}`:                          "not a JSON object",
		`{"kty":"oct","k":"c2Vj"}`:             "a single key",
		`{"keys":[]}`:                          "is empty",
		`{"keys":[{"kty":"rsa"}]}`:             `keys[0] needs a "kty"`,
		`{"keys":[{"kty":"RSA"}]}`:             "keys[0] is not a valid",
	} {
		if set, err := parseSet([]byte(text), nil); set != nil || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("parseSet(%s) = %v, %v; want an error with %q", text, set, err, want)
		}
	}
}

func TestKeyIDsAreComparedOnlyWhenBothHaveOne(t *testing.T) {
	set := must(parseSet([]byte(keySet("a", "b", "")), nil))
	for kid, want := range map[string]int{"a": 2, "other": 1, "": 3} {
		if got := len(slices.Collect(set.Candidates("HS256", kid))); got != want {
			t.Errorf("kid %q has %d candidates, want %d", kid, got, want)
		}
	}
}

func TestDocumentSavedOnWindows(t *testing.T) {
	utf16 := []byte{0xff, 0xfe}
	for _, c := range []byte(keySet("a")) {
		utf16 = append(utf16, c, 0)
	}
	for encoding, saved := range map[string][]byte{"UTF-8 with a mark": []byte("\ufeff" + keySet("a")), "UTF-16": utf16} {
		if set, err := parseSet(saved, nil); err != nil || !set.Has("a") {
			t.Errorf("%s: the key was not read: %v", encoding, err)
		}
	}
}
