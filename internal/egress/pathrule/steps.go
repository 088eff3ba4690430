package pathrule

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/sendling/sendling/internal/urlpath"
)

// steps are what servers are known to do to a path. Each keeps the leading slash.
var steps = [...]func(string) string{
	decodeAll,
	func(path string) string { return decode(path, func(c byte) bool { return !isSeparator(c) }) },
	func(path string) string { return decode(path, isSeparator) },
	func(path string) string { return decode(path, func(c byte) bool { return c == '/' }) },
	func(path string) string { return decode(path, func(c byte) bool { return c == '.' }) },
	decodeUTF16,
	func(path string) string { return strings.ReplaceAll(path, `\`, "/") },
	urlpath.MergeSlashes,
	urlpath.ResolveDots,
	dropParameters,
	dropAuthority,
	cutAt(";"),
	cutAt("?"),
	cutAt("#"),
	cutAt("\x00"),
	trimSegments,
	dropControls,
	foldToASCII,
	func(path string) string { return strings.ToValidUTF8(path, "") },
}

// isPlain reports whether no step would change path.
func isPlain(path string) bool {
	for i := range len(path) {
		if c := path[i]; c <= ' ' || c > '~' || c == '%' || c == '\\' || c == ';' || c == '#' {
			return false
		}
	}
	return !strings.Contains(path, "//") && !urlpath.HasDotSegment(path)
}

func isSeparator(c byte) bool { return c == '/' || c == '\\' }

func decodeAll(path string) string { return decode(path, func(byte) bool { return true }) }

// decode undoes the escapes of the wanted bytes, and leaves a malformed one as it is.
func decode(path string, wanted func(byte) bool) string {
	if !strings.Contains(path, "%") {
		return path
	}
	out := make([]byte, 0, len(path))
	for i := 0; i < len(path); i++ {
		c := path[i]
		if c == '%' {
			if value, ok := hexAt(path, i+1, 2); ok && wanted(byte(value)) {
				c, i = byte(value), i+2
			}
		}
		out = append(out, c)
	}
	return string(out)
}

// decodeUTF16 undoes %u002e, as IIS does.
func decodeUTF16(path string) string {
	if !strings.Contains(path, "%u") && !strings.Contains(path, "%U") {
		return path
	}
	out := make([]byte, 0, len(path))
	for i := 0; i < len(path); i++ {
		if strings.HasPrefix(path[i:], "%u") || strings.HasPrefix(path[i:], "%U") {
			if value, ok := hexAt(path, i+2, 4); ok {
				out, i = utf8.AppendRune(out, rune(value)), i+5
				continue
			}
		}
		out = append(out, path[i])
	}
	return string(out)
}

func hexAt(text string, start, digits int) (uint64, bool) {
	if start+digits > len(text) || strings.Trim(text[start:start+digits], "0123456789abcdefABCDEF") != "" {
		return 0, false
	}
	value, err := strconv.ParseUint(text[start:start+digits], 16, 16)
	return value, err == nil
}

func escapeUnprintable(path string) string {
	var out []byte
	for _, c := range []byte(path) {
		if c <= ' ' || c > '~' {
			out = fmt.Appendf(out, "%%%02X", c)
		} else {
			out = append(out, c)
		}
	}
	return string(out)
}

// dropParameters makes .. of ..;x, as servlet containers do.
func dropParameters(path string) string {
	if !strings.Contains(path, ";") {
		return path
	}
	return mapSegments(path, cutAt(";"))
}

// dropAuthority reads //host/path as a URL parser does.
func dropAuthority(path string) string {
	if !strings.HasPrefix(path, "//") {
		return path
	}
	_, rest, _ := strings.Cut(strings.TrimLeft(path, "/"), "/")
	return "/" + rest
}

func cutAt(end string) func(string) string {
	return func(path string) string {
		before, _, _ := strings.Cut(path, end)
		return before
	}
}

func trimSegments(path string) string {
	if !strings.ContainsFunc(path, unicode.IsSpace) {
		return path
	}
	return mapSegments(path, strings.TrimSpace)
}

// dropControls covers the tabs and line breaks that URL parsers skip.
func dropControls(path string) string {
	if !strings.ContainsFunc(path, func(r rune) bool { return r < ' ' }) {
		return path
	}
	out := make([]byte, 0, len(path))
	for _, c := range []byte(path) {
		if c >= ' ' {
			out = append(out, c)
		}
	}
	return string(out)
}

func mapSegments(path string, change func(string) string) string {
	segments := strings.Split(path, "/")
	for i, segment := range segments {
		segments[i] = change(segment)
	}
	return strings.Join(segments, "/")
}

// foldToASCII reads overlong UTF-8, and the characters that Unicode normalisation or a Windows
// code page turns into punctuation that matters in a path.
func foldToASCII(path string) string {
	if !strings.ContainsFunc(path, func(r rune) bool { return r >= utf8.RuneSelf }) {
		return path
	}
	var out strings.Builder
	for path != "" {
		r, size := decodeLaxly(path)
		if ascii := punctuationFor(r); ascii != "" {
			out.WriteString(ascii)
		} else if r < utf8.RuneSelf {
			out.WriteRune(r)
		} else {
			out.WriteString(path[:size])
		}
		path = path[size:]
	}
	return out.String()
}

// decodeLaxly checks neither that a sequence is the shortest nor that its later bytes are marked as such.
func decodeLaxly(text string) (r rune, size int) {
	if r, size = utf8.DecodeRuneInString(text); r != utf8.RuneError || size > 1 {
		return r, size
	}
	for size = 0; text[0]&(0x80>>size) != 0; {
		size++
	}
	if size < 2 || size > 6 || size > len(text) {
		return utf8.RuneError, 1
	}
	r = rune(text[0] & (0x7f >> size))
	for _, c := range []byte(text[1:size]) {
		r = r<<6 | rune(c&0x3f)
	}
	if r >= utf8.RuneSelf {
		return utf8.RuneError, 1
	}
	return r, size
}

func punctuationFor(r rune) string {
	switch r {
	case '\uff0e', '\ufe52', '\u2024':
		return "."
	case '\u2025', '\ufe30':
		return ".."
	case '\uff0f', '\u2215', '\u2044':
		return "/"
	case '\uff3c', '\ufe68', '\u2216':
		return `\`
	case '\uff05', '\ufe6a':
		return "%"
	case '\uff1b', '\ufe54', '\u037e':
		return ";"
	}
	return ""
}
