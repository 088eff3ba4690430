package document

import (
	"bytes"
	"encoding/binary"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// toUTF8 undoes what editors do to a file: byte order marks, UTF-16 and other line endings.
func toUTF8(data []byte) ([]byte, *unreadable) {
	const fix = "save the file as UTF-8"
	var order binary.ByteOrder
	switch {
	case bytes.HasPrefix(data, []byte{0xff, 0xfe}):
		order = binary.LittleEndian
	case bytes.HasPrefix(data, []byte{0xfe, 0xff}):
		order = binary.BigEndian
	}
	if order != nil {
		if len(data)%2 != 0 {
			return nil, &unreadable{cause: "it is UTF-16 that ends in the middle of a character", fix: fix}
		}
		units := make([]uint16, len(data)/2)
		for i := range units {
			units[i] = order.Uint16(data[2*i:])
		}
		data = []byte(string(utf16.Decode(units)))
	}
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	data = bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n"))
	data = bytes.ReplaceAll(data, []byte("\r"), []byte("\n"))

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
