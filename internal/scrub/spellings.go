package scrub

import (
	"encoding/base64"
	"fmt"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// spellings returns the ways in which a reply is likely to write secret. Many are the same.
func spellings(secret string) []string {
	// Header names arrive in lower case.
	all := []string{strings.ToLower(secret)}
	for _, text := range append(inBase64(secret), secret) {
		all = append(all, text)
		all = append(all, inJSON(text)...)
		all = append(all, inURL(text)...)
		all = append(all, inHTML(text)...)
	}
	return all
}

// inBase64 returns the characters that secret alone decides, wherever it stands in what is encoded.
func inBase64(secret string) (all []string) {
	for _, encoding := range []*base64.Encoding{base64.RawStdEncoding, base64.RawURLEncoding} {
		for before := range 3 {
			encoded := encoding.EncodeToString(append(make([]byte, before), secret...))
			all = append(all, encoded[(8*before+5)/6:8*(before+len(secret))/6])
		}
	}
	return all
}

func inJSON(text string) []string {
	return []string{
		escapeJSON(text, `"\`, "", ""),              // JavaScript
		escapeJSON(text, `"\`, "", `\u%04x`),        // Python
		escapeJSON(text, `"\/`, "", `\u%04x`),       // PHP
		escapeJSON(text, `"\`, "<>&", ""),           // Go
		escapeJSON(text, `"\`, "<>&='", ""),         // Gson
		escapeJSON(text, `\`, "<>&'+`\"", `\u%04X`), // .NET
	}
}

// escapeJSON puts a backslash before the characters in slashed, and writes those in numbered by
// their number. Given a format for numbers, it also writes so all that is beyond ASCII.
func escapeJSON(text, slashed, numbered, format string) string {
	asciiOnly := format != ""
	if !asciiOnly {
		format = `\u%04x`
	}
	var out []byte
	for _, r := range text {
		switch {
		case r == '\t':
			out = append(out, `\t`...)
		case strings.ContainsRune(slashed, r):
			out = append(out, '\\', byte(r))
		case strings.ContainsRune(numbered, r), asciiOnly && r >= utf8.RuneSelf:
			for _, unit := range utf16.AppendRune(nil, r) {
				out = fmt.Appendf(out, format, unit)
			}
		default:
			out = utf8.AppendRune(out, r)
		}
	}
	return string(out)
}

func inURL(text string) (all []string) {
	// What is left as it is by RFC 3986, Python, JavaScript, forms, PHP, and within a path or a whole URL.
	for _, kept := range []string{"-._~", "-._~/", "-._~!*'()", "-._*", "-._", "-._~$&+=:@", "-._~!*'();/?:@&=+$,#"} {
		for _, format := range []string{"%%%02X", "%%%02x"} {
			escaped := escapeURL(text, kept, format)
			all = append(all, escaped, strings.ReplaceAll(escaped, "%20", "+"))
		}
	}
	return all
}

func escapeURL(text, kept, format string) string {
	var out []byte
	for _, c := range []byte(text) {
		if isAlphanumeric(c) || strings.IndexByte(kept, c) >= 0 {
			out = append(out, c)
		} else {
			out = fmt.Appendf(out, format, c)
		}
	}
	return string(out)
}

func isAlphanumeric(c byte) bool {
	return '0' <= c && c <= '9' || 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z'
}

func inHTML(text string) (all []string) {
	for _, more := range [][]string{
		{},
		{`"`, "&quot;"},
		{`"`, "&quot;", "'", "&apos;"},                // XML
		{`"`, "&quot;", "'", "&#39;"},                 // Ruby, Express
		{`"`, "&quot;", "'", "&#039;"},                // PHP
		{`"`, "&quot;", "'", "&#x27;"},                // Python
		{`"`, "&#34;", "'", "&#39;"},                  // Go, Jinja
		{`"`, "&#34;", "'", "&#39;", "+", "&#43;"},    // Go's templates
		{`"`, "&quot;", "'", "&#x27;", "+", "&#x2B;"}, // .NET
		{`"`, "&quot;", "'", "&#x27;", "`", "&#x60;", "=", "&#x3D;"},               // Handlebars
		{`"`, "&quot;", "'", "&#39;", "`", "&#x60;", "=", "&#x3D;", "/", "&#x2F;"}, // Mustache
	} {
		all = append(all, strings.NewReplacer(append(more, "&", "&amp;", "<", "&lt;", ">", "&gt;")...).Replace(text))
	}
	return all
}
