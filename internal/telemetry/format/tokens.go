package format

import (
	"net/url"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/message"
)

// TokenPlaces names the headers, in lower case, and the query parameters in which clients
// send tokens. The standard ones are implied, even by a nil pointer.
type TokenPlaces struct{ Headers, Params []string }

func (p *TokenPlaces) hasHeader(name string) bool {
	return name == "authorization" || name == "proxy-authorization" || p != nil && slices.Contains(p.Headers, name)
}

// Redact returns a header's value as a log may show it.
func (p *TokenPlaces) Redact(header, value string) string {
	if p.hasHeader(header) {
		return message.Redacted
	}
	return p.redactQuery(value)
}

// standardParam carries a bearer token in a query (RFC 6750, section 2.3).
const standardParam = "access_token"

func (p *TokenPlaces) hasParam(name string) bool {
	if decoded, err := url.PathUnescape(name); err == nil {
		name = decoded
	}
	return strings.EqualFold(name, standardParam) || p != nil && slices.Contains(p.Params, name)
}

// redactQuery hides every token in the query or fragment of a path or URL.
func (p *TokenPlaces) redactQuery(target string) string {
	start := strings.IndexAny(target, "?#")
	if start < 0 {
		return target
	}
	var redacted strings.Builder
	copied := 0
	for start++; start < len(target); {
		length := strings.IndexAny(target[start:], "&#")
		if length < 0 {
			length = len(target) - start
		}
		if name, _, ok := strings.Cut(target[start:start+length], "="); ok && p.hasParam(name) {
			redacted.WriteString(target[copied : start+len(name)+1])
			redacted.WriteString(message.Redacted)
			copied = start + length
		}
		start += length + 1
	}
	if copied == 0 {
		return target
	}
	redacted.WriteString(target[copied:])
	return redacted.String()
}
