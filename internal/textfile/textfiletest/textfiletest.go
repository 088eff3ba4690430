// Package textfiletest writes text as editors and shells do.
package textfiletest

import (
	"encoding/binary"
	"strings"
	"unicode/utf16"
)

// Variants returns, by name, files that must all be read as text is.
func Variants(text string) map[string][]byte {
	windows := strings.ReplaceAll(text, "\n", "\r\n")
	wide := func(order binary.AppendByteOrder) (data []byte) {
		for _, unit := range utf16.Encode([]rune("\ufeff" + windows)) {
			data = order.AppendUint16(data, unit)
		}
		return data
	}
	return map[string][]byte{
		"clean":               []byte(text),
		"a byte order mark":   []byte("\ufeff" + text),
		"CRLF":                []byte(windows),
		"CR":                  []byte(strings.ReplaceAll(text, "\n", "\r")),
		"UTF-16":              wide(binary.LittleEndian),
		"big-endian UTF-16":   wide(binary.BigEndian),
		"trailing spaces":     []byte(strings.ReplaceAll(text, "\n", "  \n")),
		"blank lines":         []byte("\n\n" + text + "\n\n"),
		"no final line break": []byte(strings.TrimSuffix(text, "\n")),
	}
}
