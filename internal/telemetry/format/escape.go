package format

import (
	"html"
	"strings"
	"unicode"
	"unicode/utf8"
)

// escaping is a way to keep a value from breaking out of its place in a log.
type escaping uint8

const (
	forText escaping = iota
	// forJSON is for the inside of a JSON string.
	forJSON
	// The rest are for the text of a reply, whose literals are the configuration's own business.
	forPlainBody
	forMarkupBody
	forJSONBody
)

// appendLiteral appends text that the configuration gave.
func (e escaping) appendLiteral(dst []byte, literal string) []byte {
	if e != forJSON {
		return append(dst, literal...)
	}
	return appendEscaped(dst, literal, e)
}

func (e escaping) appendValue(dst []byte, v value) []byte {
	switch {
	case e < forPlainBody:
	case e == forPlainBody, v.kind == bodyKind, e == forJSONBody && v.kind == jsonKind:
		return v.appendRaw(dst)
	case e == forMarkupBody:
		return append(dst, html.EscapeString(string(v.appendRaw(nil)))...)
	default:
		e = forJSON
	}
	switch v.kind {
	case numberKind:
		return v.appendRaw(dst)
	case timeKind:
		var room [64]byte
		return appendEscaped(dst, string(v.appendRaw(room[:0])), e)
	}
	return appendEscaped(dst, v.text, e)
}

const hexDigits = "0123456789abcdef"

func appendEscaped(dst []byte, s string, e escaping) []byte {
	clean := 0
	for i := 0; i < len(s); {
		if c := s[i]; ' ' <= c && c <= '~' && (e == forText || c != '"' && c != '\\') {
			i++
			continue
		}
		r, size := utf8.DecodeRuneInString(s[i:])
		if size > 1 && !unicode.IsControl(r) && r != '\u2028' && r != '\u2029' {
			i += size
			continue
		}
		dst = append(dst, s[clean:i]...)
		if e == forJSON {
			dst = appendJSONEscape(dst, r)
		} else {
			for j := i; j < i+size; j++ {
				dst = append(dst, '\\', 'x', hexDigits[s[j]>>4], hexDigits[s[j]&15])
			}
		}
		i += size
		clean = i
	}
	return append(dst, s[clean:]...)
}

func appendJSONEscape(dst []byte, r rune) []byte {
	if r == '"' || r == '\\' {
		return append(dst, '\\', byte(r))
	}
	return append(dst, '\\', 'u', hexDigits[r>>12&15], hexDigits[r>>8&15], hexDigits[r>>4&15], hexDigits[r&15])
}

// headerSafe returns s as a valid field value: without control characters, and without
// the white space at its ends that HTTP/2 forbids.
func headerSafe(s string) string {
	var cleaned []byte
	for i := range len(s) {
		if c := s[i]; c < ' ' && c != '\t' || c == 0x7f {
			if cleaned == nil {
				cleaned = []byte(s)
			}
			cleaned[i] = ' '
		}
	}
	if cleaned != nil {
		s = string(cleaned)
	}
	return strings.Trim(s, " \t")
}
