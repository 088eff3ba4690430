package credentialinjector

import (
	"encoding/base64"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/message"
)

// maxSwaps keeps a request full of placeholders from growing without bound.
const maxSwaps = 4

// swapper replaces the placeholders of one request.
type swapper struct {
	text, secret string
	swaps        int
}

func (s *swapper) swap(in string) (out string, swapped bool) {
	n := min(strings.Count(in, s.text), maxSwaps-s.swaps)
	s.swaps += n
	return strings.Replace(in, s.text, s.secret, n), n > 0
}

type headerPlaceholder struct{ name, text string }

func (f headerPlaceholder) place(req *message.Request) place {
	for value := range req.Header.Values(f.name) {
		if strings.Contains(value, f.text) || strings.Contains(decodeBasic(value), f.text) {
			return vacant
		}
	}
	return absent
}

func (f headerPlaceholder) bind(secrets values) (injection, string) {
	return func(req *message.Request) {
		swapper := swapper{text: f.text, secret: secrets[mainPart]}
		fields := req.Header.Fields()
		for i, field := range fields {
			if field.Name != f.name {
				continue
			}
			value, swapped := swapper.swap(decodeBasic(field.Value))
			if swapped {
				value = "Basic " + base64.StdEncoding.EncodeToString([]byte(value))
			} else if encoded, isBasic := cutBasic(field.Value); !isBasic || encoded == f.text {
				// Among other base64, a later filter could encode the secret anew, in a spelling that nobody looks for.
				value, swapped = swapper.swap(field.Value)
			}
			if swapped {
				fields[i] = message.Field{Name: f.name, Value: value, Secrecy: message.Credential}
			}
		}
	}, ""
}

func cutBasic(value string) (encoded string, isBasic bool) {
	scheme, encoded, _ := strings.Cut(value, " ")
	return strings.TrimSpace(encoded), strings.EqualFold(scheme, "basic")
}

// decodeBasic returns "user:password", or "" if value is not Basic credentials.
func decodeBasic(value string) string {
	encoded, isBasic := cutBasic(value)
	if !isBasic {
		return ""
	}
	decoded, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(encoded, "="))
	if err != nil {
		return ""
	}
	return string(decoded)
}

type queryPlaceholder struct {
	name parameter
	text string
}

func (f queryPlaceholder) isIn(pair string) bool {
	_, value, _ := strings.Cut(pair, "=")
	return f.name.names(pair) && strings.Contains(unescape(value), f.text)
}

func (f queryPlaceholder) place(req *message.Request) place {
	if slices.ContainsFunc(parseTarget(req.Path).pairs, f.isIn) {
		return vacant
	}
	return absent
}

func (f queryPlaceholder) bind(secrets values) (injection, string) {
	edit := func(t *target) {
		swapper := swapper{text: f.text, secret: secrets[mainPart]}
		for i, pair := range t.pairs {
			if f.isIn(pair) {
				name, value, _ := strings.Cut(pair, "=")
				value, _ = swapper.swap(unescape(value))
				t.pairs[i] = name + "=" + escape(value)
			}
		}
	}
	return func(req *message.Request) { editOnSending(req, edit) }, escape(secrets[mainPart])
}
