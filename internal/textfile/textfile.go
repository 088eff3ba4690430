// Package textfile undoes what editors and shells do to text files, and writes public ones.
package textfile

import (
	"bytes"
	"strings"
	"unicode"

	encoding "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode returns data as UTF-8 without a byte order mark. Windows tools write those, and
// PowerShell's ">" writes UTF-16. Data with no mark is returned as it is.
func Decode(data []byte) []byte {
	decoded, _, err := transform.Bytes(encoding.BOMOverride(transform.Nop), data)
	if err != nil {
		return data
	}
	return decoded
}

// Text is [Decode], with every line ending made a line feed.
func Text(data []byte) []byte {
	if data = Decode(data); bytes.IndexByte(data, '\r') < 0 {
		return data
	}
	return bytes.ReplaceAll(bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n")), []byte("\r"), []byte("\n"))
}

// Trim removes from both ends white space, and the characters without width that copying from
// a web page or joining files leaves there.
func Trim(text string) string {
	return strings.TrimFunc(text, func(r rune) bool { return unicode.IsSpace(r) || r > unicode.MaxASCII && unicode.Is(unicode.Cf, r) })
}
