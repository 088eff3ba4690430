package secret

import (
	"strings"
	"time"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret/renewal"
	"github.com/sendling/sendling/internal/secret/tokentext"
)

// Token is a credential that can be a header's value. It prints as [redacted].
type Token struct {
	redacted
	// value is a pointer because fmt calls no method of an unexported field, and would print a string.
	value   *string
	expires time.Time
}

// NewToken returns a token that is good until expires. The zero time is never.
func NewToken(value string, expires time.Time) *Token {
	return &Token{value: &value, expires: expires}
}

// Value returns the secret itself.
func (t *Token) Value() string { return *t.value }

func (t *Token) expired() bool { return renewal.Passed(t.expires) }

// statedExpiry is for messages. A JWT's claim does not stop the token from being used.
func (t *Token) statedExpiry() time.Time {
	if t.expires.IsZero() {
		return tokentext.Expiry(t.Value())
	}
	return t.expires
}

const unfitToken = "the token has a line break or a control character within it, so it cannot be a header's value"

type tokenKind struct{}

func (tokenKind) Noun() string  { return "token" }
func (tokenKind) Field() string { return "generic_secret" }

func (tokenKind) Equal(a, b *Token) bool { return a.Value() == b.Value() && a.expires.Equal(b.expires) }

// Build returns nil, and no problem, for an empty token.
func (tokenKind) Build(s compile.Scope, in *inputs, secret *tlsv3.Secret) *Token {
	if len(secret.GetGenericSecret().GetSecrets()) > 0 {
		s.Field("secrets").Fail("this field is not supported for a token", "give each value a secret of its own, in generic_secret.secret")
		return nil
	}
	var value string
	if source := secret.GetGenericSecret().GetSecret(); source.GetSpecifier() != nil {
		data, ok := in.read(s.Field("secret"), source)
		if !ok {
			return nil
		}
		value = tokentext.Trim(data)
	}
	switch {
	case value == "":
		s.Field("secret").Warn("the token is empty, and so counts as missing")
		return nil
	case !httpguts.ValidHeaderFieldValue(value):
		s.Field("secret").Fail(unfitToken, "give the token alone, as text on one line (base64 -w0 does not wrap)")
		return nil
	case isQuoted(value):
		s.Field("secret").Warn("the token has quotes around it, which are sent as a part of it; remove them unless they belong to it")
	}
	return NewToken(value, time.Time{})
}

// isQuoted spots what jq without -r, echo in cmd.exe, and word processors leave.
func isQuoted(value string) bool {
	const quotes = `"'“”„‘’`
	return strings.TrimLeft(value, quotes) != value && strings.TrimRight(value, quotes) != value
}
