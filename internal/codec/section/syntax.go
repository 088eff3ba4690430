package section

import (
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/codec"
)

func isToken(s string) bool { return httpguts.ValidHeaderFieldName(s) }

func isFieldName(s string) bool {
	for _, c := range []byte(s) {
		if !httpguts.IsTokenRune(rune(c)) || 'A' <= c && c <= 'Z' {
			return false
		}
	}
	return s != ""
}

func isFieldValue(s string) bool {
	if !codec.IsFieldValue(s) {
		return false
	}
	// Of the bytes up to the space, only whitespace is left.
	return s == "" || s[0] > ' ' && s[len(s)-1] > ' '
}

// isPath is given a valid field value, so only whitespace could still end a request line.
func isPath(s string) bool {
	return s == "*" || strings.HasPrefix(s, "/") && strings.IndexByte(s, ' ') < 0 && strings.IndexByte(s, '\t') < 0
}

func isAuthority(s string) bool { return s != "" && httpguts.ValidHostHeader(s) }

func isProtocol(s string) bool {
	name, version, versioned := strings.Cut(s, "/")
	return isToken(name) && (!versioned || isToken(version))
}

func isScheme(s string) bool {
	for i, c := range []byte(s) {
		letter := 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z'
		if !letter && (i == 0 || strings.IndexByte("0123456789+-.", c) < 0) {
			return false
		}
	}
	return s != ""
}

func isDigits(s string) bool {
	return !strings.ContainsFunc(s, func(c rune) bool { return c < '0' || c > '9' })
}

func isASCII(s string) bool {
	return !strings.ContainsFunc(s, func(c rune) bool { return c > 0x7f })
}
