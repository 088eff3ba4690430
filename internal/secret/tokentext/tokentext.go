// Package tokentext reads the text of a token.
package tokentext

import (
	"encoding/base64"
	"encoding/json"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/textfile"
)

// Trim returns the token in a file, without what editors and shells put around it.
func Trim(data []byte) string { return textfile.Trim(string(textfile.Decode(data))) }

// Expiry returns a JWT's exp claim, or the zero time if there is none. A scheme such as
// "Bearer " may come first. Nothing is verified, so the result must not let anyone in.
func Expiry(token string) time.Time {
	parts := strings.Split(token, ".")
	if len(parts) != 3 {
		return time.Time{}
	}
	payload, err := base64.RawURLEncoding.DecodeString(strings.TrimRight(parts[1], "="))
	var claims struct {
		Exp float64 `json:"exp"`
	}
	const year10000 = 253402300800
	if err != nil || json.Unmarshal(payload, &claims) != nil || claims.Exp < 1 || claims.Exp >= year10000 {
		return time.Time{}
	}
	return time.Unix(int64(claims.Exp), 0)
}
