package jwks

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/json"
	"github.com/golang-jwt/jwt/v5"
)

// family returns the start of the names of the algorithms that a key is for. A private key has none.
func family(material crypto.PublicKey) string {
	switch k := material.(type) {
	case *rsa.PublicKey:
		return "[RP]S"
	case *ecdsa.PublicKey:
		return fmt.Sprint("ES", min(k.Params().BitSize, 512))
	case ed25519.PublicKey:
		return "EdDSA"
	case []byte:
		return "HS"
	}
	return "$"
}

func FuzzParse(f *testing.F) {
	rsaKey := must(rsa.GenerateKey(rand.Reader, minRSABits))
	edKey, _, _ := ed25519.GenerateKey(rand.Reader)
	keys := []string{
		marshalKey(&rsaKey.PublicKey, "PS256"), marshalKey(rsaKey, ""), marshalKey(edKey, "EdDSA"), marshalKey([]byte("shared"), ""),
		marshalKey(&must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)).PublicKey, "ES256"),
		marshalKey(&must(ecdsa.GenerateKey(elliptic.P521(), rand.Reader)).PublicKey, ""),
		`{"kty":"oct","kid":"a","k":"+/8=","x5c":["?"]}`, `{"kty":"OKP","crv":"Ed25519","x":"AQ"}`,
		`{"kty":"OKP","crv":"Ed25519","x":"AQ` + strings.Repeat("A", 41) + `"}`,
	}
	for _, key := range keys {
		f.Add(document(key))
	}
	f.Add(append([]byte("\ufeff"), document(keys[2], "7", keys[3])...))
	f.Add([]byte(`{"jwks_uri":"https://idp.test/keys"}`))
	// Under a degenerate key, such as an Ed25519 point of small order, these verify for many texts.
	forgeries := [][]byte{nil, {1}, make([]byte, 64), append([]byte{1}, make([]byte, 63)...), make([]byte, minRSABits/8)}
	encoded := regexp.MustCompile(`[\w-]{20}`)
	f.Fuzz(func(t *testing.T, text []byte) {
		set, err := Parse(text, nil)
		if err != nil {
			for _, piece := range encoded.FindAll(text, -1) {
				if strings.Contains(err.Error(), string(piece)) {
					t.Errorf("%q quotes the key set", err)
				}
			}
			return
		}
		if len(set.keys) == 0 {
			t.Fatal("a set without keys was accepted")
		}
		for _, k := range set.keys {
			for _, alg := range k.algorithms {
				if fits, _ := regexp.MatchString("^"+family(k.material), alg); !fits {
					t.Fatalf("a %T serves %s", k.material, alg)
				}
			}
			for i, forgery := range forgeries {
				if jwt.GetSigningMethod(k.algorithms[0]).Verify(fmt.Sprint(i), forgery, k.material) == nil {
					t.Errorf("%x is a signature under %v", forgery, k.material)
				}
			}
		}
		if listed := must(listKeys(text)); len(listed) == 1 {
			wantAsJoseReads(t, listed[0], set.keys[0])
		}
	})
}

func wantAsJoseReads(t *testing.T, raw json.RawMessage, got key) {
	var strict jose.JSONWebKey
	if strict.UnmarshalJSON(raw) != nil {
		return
	}
	if _, shared := strict.Key.([]byte); !shared {
		strict = strict.Public()
	}
	if got.id != strict.KeyID || marshalKey(got.material, "") != marshalKey(strict.Key, "") {
		t.Errorf("read %q, %v, where go-jose reads %q, %v", got.id, got.material, strict.KeyID, strict.Key)
	}
}
