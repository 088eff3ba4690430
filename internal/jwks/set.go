package jwks

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rsa"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"iter"
	"math/big"
	"slices"
	"strings"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/json"

	"github.com/sendling/sendling/internal/textfile"
)

const (
	// minRSABits is the least that crypto/rsa verifies with, and maxRSABits the most that crypto/tls does.
	minRSABits, maxRSABits = 1024, 8192
	// maxKeys bounds the signatures that a token without a key ID has checked.
	maxKeys = 1024
)

// Set is an immutable key set with at least one key.
type Set struct {
	keys []key
	// digest is that of the document, so that an unchanged one keeps its Set.
	digest [sha256.Size]byte
}

type key struct {
	id         string
	algorithms []string
	material   crypto.PublicKey
}

// Has reports whether a key has this ID.
func (s *Set) Has(kid string) bool {
	return slices.ContainsFunc(s.keys, func(k key) bool { return k.id == kid })
}

// Candidates yields the keys that may have signed a token with this header, in the forms
// that golang-jwt takes. IDs are compared only when both the token and the key have one.
func (s *Set) Candidates(alg, kid string) iter.Seq[crypto.PublicKey] {
	return func(yield func(crypto.PublicKey) bool) {
		for _, k := range s.keys {
			if (kid == "" || k.id == "" || k.id == kid) && slices.Contains(k.algorithms, alg) && !yield(k.material) {
				return
			}
		}
	}
}

// parseSet skips the keys that it cannot use, and returns previous, which may be nil, if
// that came from the same document. Its errors quote nothing, since a key may be a secret.
func parseSet(document []byte, previous *Set) (*Set, error) {
	set := &Set{digest: sha256.Sum256(document)}
	if previous != nil && previous.digest == set.digest {
		return previous, nil
	}
	listed, err := listKeys(document)
	if err != nil {
		return nil, err
	}
	if len(listed) > maxKeys {
		return nil, fmt.Errorf("the key set has %d keys, and at most %d are read; remove those that no longer sign", len(listed), maxKeys)
	}
	var firstProblem error
	for i, raw := range listed {
		if k, err := parseKey(raw); err == nil {
			set.keys = append(set.keys, k)
		} else if firstProblem == nil {
			firstProblem = fmt.Errorf("keys[%d] %w", i, err)
		}
	}
	switch {
	case len(set.keys) > 0:
		return set, nil
	case firstProblem != nil:
		return nil, fmt.Errorf("the key set has no usable key: %w", firstProblem)
	}
	return nil, errors.New("the key set is empty")
}

func listKeys(document []byte) ([]json.RawMessage, error) {
	document = textfile.Decode(document)
	var listed struct {
		Keys []json.RawMessage `json:"keys"`
		// These two tell what was given in a key set's place.
		Type    string `json:"kty"`
		KeysURI string `json:"jwks_uri"`
	}
	err := json.Unmarshal(document, &listed)
	syntax, malformed := errors.AsType[*json.SyntaxError](err)
	switch text := bytes.TrimSpace(document); {
	case err == nil && listed.Keys != nil:
		return listed.Keys, nil
	case len(text) == 0:
		return nil, errors.New("the key set is empty")
	case bytes.HasPrefix(text, []byte("-----BEGIN ")):
		return nil, errors.New("the key set is PEM, not JSON")
	case malformed:
		line := 1 + bytes.Count(document[:min(int(syntax.Offset), len(document))], []byte("\n"))
		return nil, fmt.Errorf("the key set is not valid JSON at line %d", line)
	case listed.KeysURI != "":
		return nil, errors.New(`this is an OpenID discovery document, whose "jwks_uri" says where the key set is`)
	case listed.Type != "":
		return nil, errors.New(`this is a single key, not a list of "keys"`)
	}
	return nil, errors.New(`the key set is not a JSON object with a list of "keys"`)
}

// members are the parts of a JWK that verifying needs. Leaving out the rest keeps a broken
// certificate chain or thumbprint from spoiling a good key, and drops private halves.
type members struct {
	Type      string `json:"kty"`
	ID        string `json:"kid,omitempty"`
	Algorithm string `json:"alg,omitempty"`
	Curve     string `json:"crv,omitempty"`
	N         string `json:"n,omitempty"`
	E         string `json:"e,omitempty"`
	X         string `json:"x,omitempty"`
	Y         string `json:"y,omitempty"`
	K         string `json:"k,omitempty"`
}

func parseKey(raw []byte) (key, error) {
	var m members
	if json.Unmarshal(raw, &m) != nil {
		return key{}, errors.New("is not an object with strings as its members")
	}
	if !slices.Contains([]string{"RSA", "EC", "OKP", "oct"}, m.Type) {
		return key{}, errors.New(`needs a "kty" of exactly RSA, EC, OKP or oct`)
	}
	if m.normalise(); isPlaceholder(m) {
		return key{}, errPlaceholder
	}
	material := m.material()
	if material == nil {
		return key{}, errors.New("is not a valid RSA, EC, Ed25519 or oct key")
	}
	algorithms := algorithmsFor(material)
	switch {
	case len(algorithms) == 0:
		return key{}, errors.New("is too short, too long, or of a type that signs no JWT")
	case m.Algorithm == "":
	case slices.Contains(algorithms, m.Algorithm):
		algorithms = []string{m.Algorithm}
	default:
		return key{}, errors.New(`has an "alg" that is not a signature algorithm of its type`)
	}
	return key{id: m.ID, algorithms: algorithms, material: material}, nil
}

// material returns nil if the members make no key.
func (m members) material() crypto.PublicKey {
	if m.Type == "RSA" {
		// go-jose stops at 4096 bits, unless that is changed for the whole process.
		modulus, exponent := decodeNumber(m.N), decodeNumber(m.E)
		if modulus.Bit(0) == 0 || exponent.Bit(0) == 0 || exponent.BitLen() < 2 || exponent.BitLen() > 31 {
			return nil
		}
		return &rsa.PublicKey{N: modulus, E: int(exponent.Int64())}
	}
	var jwk jose.JSONWebKey
	if strict, err := json.Marshal(m); err != nil || jwk.UnmarshalJSON(strict) != nil {
		return nil
	}
	return jwk.Key
}

// decodeNumber returns zero for text that is not base64.
func decodeNumber(encoded string) *big.Int {
	number, err := base64.RawURLEncoding.DecodeString(encoded)
	if err != nil {
		return new(big.Int)
	}
	return new(big.Int).SetBytes(number)
}

// algorithmsFor keeps a token from choosing how a key is read, as by making an HMAC
// secret of a public key.
func algorithmsFor(material crypto.PublicKey) []string {
	switch k := material.(type) {
	case *rsa.PublicKey:
		if bits := k.N.BitLen(); bits >= minRSABits && bits <= maxRSABits {
			return []string{"RS256", "RS384", "RS512", "PS256", "PS384", "PS512"}
		}
	case *ecdsa.PublicKey:
		for _, c := range curves {
			if c.name == k.Params().Name {
				return []string{c.algorithm}
			}
		}
	case ed25519.PublicKey:
		return []string{"EdDSA"}
	case []byte:
		if len(k) > 0 {
			return []string{"HS256", "HS384", "HS512"}
		}
	}
	return nil
}

var curves = [...]struct {
	name, algorithm string
	coordinateSize  int
}{{"P-256", "ES256", 32}, {"P-384", "ES384", 48}, {"P-521", "ES512", 66}}

// normalise mends what providers get wrong and Envoy accepts: padded or standard base64,
// a curve left for the algorithm to imply, and coordinates that are not of full width.
func (m *members) normalise() {
	toURLAlphabet := strings.NewReplacer("+", "-", "/", "_")
	for _, encoded := range []*string{&m.N, &m.E, &m.X, &m.Y, &m.K} {
		*encoded = toURLAlphabet.Replace(strings.TrimRight(*encoded, "="))
	}
	if m.Type != "EC" {
		return
	}
	for _, c := range curves {
		if m.Curve == c.name || m.Curve == "" && (m.Algorithm == c.algorithm || m.Algorithm == "") {
			m.Curve, m.X, m.Y = c.name, resize(m.X, c.coordinateSize), resize(m.Y, c.coordinateSize)
			return
		}
	}
}

// resize adds or drops the leading zeros of an encoded number.
func resize(encoded string, size int) string {
	number, err := base64.RawURLEncoding.DecodeString(encoded)
	for len(number) > size && number[0] == 0 {
		number = number[1:]
	}
	if err != nil || len(number) > size {
		return encoded
	}
	return base64.RawURLEncoding.EncodeToString(append(make([]byte, size-len(number)), number...))
}
