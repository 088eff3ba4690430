package manager

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/sendling/sendling/internal/urlpath"
)

var slashUnescaper = strings.NewReplacer("%2F", "/", "%2f", "/", "%5C", `\`, "%5c", `\`)

func unescapeSlashes(path string) string {
	if !strings.Contains(path, "%") {
		return path
	}
	return slashUnescaper.Replace(path)
}

// canonicalPath normalises an absolute path as RFC 3986 and browsers do: unreserved
// characters are decoded, backslashes become slashes, and dot segments are resolved.
// It fails on a NUL, encoded or not.
func canonicalPath(path string) (string, bool) {
	if strings.ContainsFunc(path, func(r rune) bool { return r == '%' || r == '\\' || r > '~' || mustEscape(byte(r)) }) {
		var ok bool
		if path, ok = normaliseEscapes(path); !ok {
			return "", false
		}
	}
	if strings.Contains(path, "/.") {
		path = urlpath.ResolveDots(path)
	}
	return path, true
}

func normaliseEscapes(path string) (string, bool) {
	out := make([]byte, 0, len(path))
	for i := 0; i < len(path); i++ {
		switch c := path[i]; {
		case c == 0:
			return "", false
		case c == '\\':
			out = append(out, '/')
		case mustEscape(c):
			out = fmt.Appendf(out, "%%%02X", c)
		case c != '%':
			out = append(out, c)
		default:
			decoded, err := strconv.ParseUint(path[i+1:min(i+3, len(path))], 16, 8)
			switch {
			case err != nil || i+2 >= len(path):
				// Left bare, it could form a new escape with what is decoded after it.
				out = append(out, "%25"...)
				continue
			case decoded == 0:
				return "", false
			case isUnreserved(byte(decoded)):
				out = append(out, byte(decoded))
			default:
				out = append(out, path[i:i+3]...)
			}
			i += 2
		}
	}
	return string(out), true
}

func isUnreserved(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || strings.IndexByte("-._~", c) >= 0
}

func mustEscape(c byte) bool { return c <= ' ' || c > '~' || strings.IndexByte("\"<>^`{|}", c) >= 0 }
