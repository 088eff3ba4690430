package jwks

import (
	"encoding/base64"
	"errors"
	"strings"
)

// errPlaceholder is why a key that istiod sends in place of those it could not fetch is never used.
var errPlaceholder = errors.New("is istiod's placeholder for keys that it could not fetch")

// isPlaceholder knows each of istiod's placeholders by how its modulus starts. Anyone can
// sign for the older two: the private half of one was published, and the other is no product of large primes.
func isPlaceholder(m members) bool {
	const (
		current   = "0xObjM0UvS_oaazjpEYlAbwctEJ4L8pH"
		published = "vqS7RN4b34i3_5YyhygtBe33gI6GK_0l"
		// The oldest is this text and the key set's URI.
		oldest = "Error-IstiodFailedToFetchJwksUri-"
	)
	if m.Type != "RSA" {
		return false
	}
	modulus, _ := base64.RawURLEncoding.DecodeString(m.N)
	text := strings.TrimLeft(string(modulus), "\x00")
	encoded := base64.RawURLEncoding.EncodeToString([]byte(text))
	return strings.HasPrefix(encoded, current) || strings.HasPrefix(encoded, published) || strings.HasPrefix(text, oldest)
}
