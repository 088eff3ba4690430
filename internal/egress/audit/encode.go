package audit

import (
	"encoding/json"
	"fmt"
	"strconv"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// AppendTo adds the line and its newline to text, as its tags have it. It is written out
// because there is a line for every request, and reflection would be most of the gate's cost.
func (l *Line) AppendTo(text []byte) []byte {
	text = append(l.Time.AppendFormat(append(text, `{"time":"`...), time.RFC3339Nano), '"')
	text = appendOptional(text, `,"caller":`, l.Caller)
	text = appendOptional(text, `,"client":`, l.Client)
	text = appendString(append(text, `,"method":`...), l.Method)
	text = appendOptional(text, `,"scheme":`, l.Scheme)
	text = appendOptional(text, `,"destination":`, l.Destination)
	text = appendOptional(text, `,"path":`, l.Path)
	text = appendOptional(text, `,"upstream":`, l.Upstream)
	text = appendOptional(text, `,"rule":`, l.Rule)
	text = appendString(append(text, `,"decision":`...), string(l.Decision))
	text = appendOptional(text, `,"reason":`, string(l.Reason))
	text = appendOptional(text, `,"detail":`, l.Detail)
	if len(l.Credentials) > 0 {
		text = append(text, `,"credentials":[`...)
		for _, name := range l.Credentials {
			text = append(appendString(text, name), ',')
		}
		text[len(text)-1] = ']'
	}
	text = strconv.AppendInt(append(text, `,"status":`...), int64(l.Status), 10)
	return append(appendOptional(text, `,"fix":`, l.Fix), "}\n"...)
}

func appendOptional(text []byte, label, value string) []byte {
	if value == "" {
		return text
	}
	return appendString(append(text, label...), value)
}

func appendString(text []byte, value string) []byte {
	for i := range len(value) {
		if c := value[i]; c < ' ' || c > '~' || c == '"' || c == '\\' || c == '<' || c == '>' || c == '&' {
			return appendEscaped(text, value)
		}
	}
	return append(append(append(text, '"'), value...), '"')
}

// appendEscaped also escapes what JSON allows in a string, and a terminal may obey.
func appendEscaped(text []byte, value string) []byte {
	encoded, _ := json.Marshal(value) // Every string can be encoded.
	for _, r := range string(encoded) {
		if unicode.IsPrint(r) {
			text = utf8.AppendRune(text, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			text = fmt.Appendf(text, `\u%04x`, unit)
		}
	}
	return text
}
