package statefulsession

import (
	"encoding/base64"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/message"
)

func encode(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }

// decode returns "" for what is not base64.
func decode(encoded string) string {
	text, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return ""
	}
	return string(text)
}

// header is the name of one that holds the address alone.
type header string

func (h header) take(req *message.Request) (string, bool) {
	return decode(req.Header.Get(string(h))), true
}

func (h header) give(resp *message.Response, address string, moved bool) {
	if moved {
		resp.Header.Set(string(h), encode(address))
	}
}

// envelope is the name of the upstream's own session header, to which the address is added on
// the way out, and from which it is removed on the way in.
type envelope string

// upstreamValue marks the part that the upstream wrote.
const upstreamValue = "UV:"

func (e envelope) take(req *message.Request) (string, bool) {
	address, rest, _ := strings.Cut(req.Header.Get(string(e)), ";")
	for part := range strings.SplitSeq(rest, ";") {
		if encoded, ok := strings.CutPrefix(part, upstreamValue); ok {
			// The client wrote these bytes, and no codec has seen them.
			original := decode(encoded)
			if original == "" || !httpguts.ValidHeaderFieldValue(original) {
				break
			}
			req.Header.Set(string(e), original)
			return decode(address), true
		}
	}
	return "", true
}

func (e envelope) give(resp *message.Response, address string, _ bool) {
	if values := slices.Collect(resp.Header.Values(string(e))); len(values) == 1 {
		resp.Header.Set(string(e), encode(address)+";"+upstreamValue+encode(values[0]))
	}
}
