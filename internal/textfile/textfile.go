// Package textfile undoes what editors and shells do to text files, and writes public ones.
package textfile

import (
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode returns data as UTF-8 without a byte order mark. Windows tools write those, and
// PowerShell's ">" writes UTF-16. Data with no mark is returned as it is.
func Decode(data []byte) []byte {
	decoded, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return data
	}
	return decoded
}
