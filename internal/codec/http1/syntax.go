// Package http1 is the proxy's HTTP/1.1 codec, both server and client.
//
// It accepts only messages whose framing is beyond doubt, and derives the framing of what
// it sends afresh, so that no two hops can disagree on where a message ends.
package http1

import (
	"strings"

	"github.com/sendling/sendling/internal/codec"
)

const crlf = "\r\n"

// charClass is a set of the places in which a byte may stand.
type charClass uint8

const (
	inToken charClass = 1 << iota
	inLowerToken
	inHost
	inTarget
	// inSentTarget also has the bytes beyond ASCII, which HTTP/2 lets into a path.
	inSentTarget
)

var charClasses = func() (classes [256]charClass) {
	const digits, lower, upper = "0123456789", "abcdefghijklmnopqrstuvwxyz", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	mark := func(chars string, class charClass) {
		for _, c := range []byte(chars) {
			classes[c] |= class
		}
	}
	mark(digits+lower+"!#$%&'*+-.^_`|~", inToken|inLowerToken)
	mark(upper, inToken)
	mark(digits+lower+upper+"!$%&'()*+,-.:;=[]_~", inHost)
	for c := '!'; c <= '~'; c++ {
		classes[c] |= inTarget | inSentTarget
	}
	for c := 0x80; c <= 0xFF; c++ {
		classes[c] |= inSentTarget
	}
	return classes
}()

func consistsOf[T string | []byte](text T, class charClass) bool {
	for i := range len(text) {
		class &= charClasses[text[i]]
	}
	return class != 0
}

func isToken(text string) bool { return text != "" && consistsOf(text, inToken) }

func isBlank(c byte) bool { return c == ' ' || c == '\t' }

func trimBlanks(text string) string {
	for text != "" && isBlank(text[0]) {
		text = text[1:]
	}
	for text != "" && isBlank(text[len(text)-1]) {
		text = text[:len(text)-1]
	}
	return text
}

// listHas reports whether a comma-separated list holds member, in any case.
func listHas(list, member string) bool {
	for item := range strings.SplitSeq(list, ",") {
		if equalFold(trimBlanks(item), member) {
			return true
		}
	}
	return false
}

// equalFold compares with an ASCII word. The lengths tell a Kelvin sign from a K.
func equalFold(text, word string) bool {
	return len(text) == len(word) && (text == word || strings.EqualFold(text, word))
}

// isKnownMethod reports whether Envoy accepts method without allow_custom_methods.
func isKnownMethod(method string) bool {
	switch method {
	case "GET", "HEAD", "POST", "PUT", "DELETE", "CONNECT", "OPTIONS", "TRACE", "PATCH",
		"ACL", "BIND", "CHECKOUT", "COPY", "LINK", "LOCK", "MERGE", "MKACTIVITY", "MKCALENDAR",
		"MKCOL", "MOVE", "MSEARCH", "NOTIFY", "PROPFIND", "PROPPATCH", "PURGE", "REBIND", "REPORT",
		"SEARCH", "SOURCE", "SUBSCRIBE", "UNBIND", "UNLINK", "UNLOCK", "UNSUBSCRIBE":
		return true
	}
	return false
}

// The breaches that a peer can commit, with Envoy's replies to a client that does.
var (
	errSyntax            = malformed("http1.codec_error")
	errCharacters        = malformed("http1.invalid_characters")
	errURL               = malformed("http1.invalid_url")
	errScheme            = malformed("http1.invalid_scheme")
	errAuthority         = malformed("http.invalid_authority")
	errBodyDisallowed    = malformed("http1.body_disallowed")
	errLengthAndChunked  = malformed("http1.content_length_and_chunked_not_allowed")
	errLengthNotAllowed  = malformed("http1.content_length_not_allowed")
	errChunkedNotAllowed = malformed("http1.transfer_encoding_not_allowed")
	errUnaskedUpgrade    = malformed("http1.unexpected_upgrade")

	errChunkOverhead  = malformed("http1.excessive_chunk_extensions")
	errInterimFlood   = malformed("http1.too_many_1xx_responses")
	errAbsoluteURL    = &codec.BadRequest{Status: 404, Details: "absolute_path_rejected"}
	errHeadersTimeout = &codec.BadRequest{Status: 408, Body: "request header timeout", Details: "request_header_timeout"}
	errHeadersStalled = &codec.BadRequest{Status: 408, Body: "stream timeout", Details: "stream_idle_timeout"}
	errLowVersion     = &codec.BadRequest{Status: 426, Body: "Upgrade Required", Details: "low_version"}
	errTooLarge       = &codec.BadRequest{Status: 431, Body: "Request Header Fields Too Large", Details: "http1.headers_too_large"}
	errTooMany        = &codec.BadRequest{Status: 431, Body: "Request Header Fields Too Large", Details: "http1.too_many_headers"}
	errCoding         = &codec.BadRequest{Status: 501, Body: "Not Implemented", Details: "http1.invalid_transfer_encoding"}
)

func malformed(details string) *codec.BadRequest {
	return &codec.BadRequest{Status: 400, Body: "Bad Request", Details: details}
}
