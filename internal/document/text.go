package document

import (
	"bytes"
	"strings"
	"unicode/utf8"

	"github.com/sendling/sendling/internal/textfile"
)

// toUTF8 undoes what editors do to a file: byte order marks, UTF-16 and other line endings.
func toUTF8(data []byte) ([]byte, *unreadable) {
	const fix = "save the file as UTF-8"
	data = textfile.Text(data)
	number := 0
	for line := range bytes.Lines(data) {
		if number++; !utf8.Valid(line) || bytes.IndexByte(line, 0) >= 0 {
			return nil, &unreadable{number, "this is not UTF-8 text", fix}
		}
	}
	return data, nil
}

// Web pages and word processors put these in place of spaces and quotes.
const (
	oddSpaces   = "\u00a0\u2007\u202f\u200b\u3000\ufeff"
	curlyQuotes = "“”„‘’"
)

// findLookalike looks in unquoted text for a character that stands where YAML or JSON
// wants a space or a quote, and only resembles one.
func findLookalike(text string, line int) *unreadable {
	previous := ':' // The start of the text is like the start of a value.
	for i, r := range text {
		startsValue := strings.ContainsRune(":-,[{", previous)
		switch {
		case r < utf8.RuneSelf:
		case strings.ContainsRune(oddSpaces, r) && (startsValue || i+utf8.RuneLen(r) == len(text)):
			return &unreadable{line, "this line has a non-breaking or invisible space, as text pasted from a web page may", "replace each with a plain space"}
		case strings.ContainsRune(curlyQuotes, r) && startsValue:
			return &unreadable{line, "this line has curly quotes, as text from a word processor may", `replace them with straight ones (" or '), or put those around them`}
		}
		if r != ' ' && r != '\t' {
			previous = r
		}
	}
	return nil
}
