package secret

import (
	"maps"
	"slices"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret/tokentext"
)

// Key is a generic secret byte for byte, which need not be text. It prints as [redacted].
type Key struct {
	redacted
	// content is a function for the same reason as a [Certificate]'s pair.
	content func() (whole string, parts map[string]string)
}

// Bytes returns generic_secret.secret, which is empty if the secret has named parts.
func (k *Key) Bytes() []byte {
	whole, _ := k.content()
	return []byte(whole)
}

// Part returns one of generic_secret.secrets, which is empty if there is none of that name.
func (k *Key) Part(name string) []byte {
	_, parts := k.content()
	return []byte(parts[name])
}

// Key returns the generic secret that cfg names. Users that take the same secret as a
// [Token] judge each update apart from those that take it as a key.
func (st *Store) Key(s compile.Scope, cfg *tlsv3.SdsSecretConfig) *Handle[Key] {
	return named[Key](st, s, keyKind{}, cfg)
}

type keyKind struct{}

func (keyKind) Noun() string  { return "key" }
func (keyKind) Field() string { return tokenKind{}.Field() }

func (keyKind) Equal(a, b *Key) bool {
	wholeA, partsA := a.content()
	wholeB, partsB := b.content()
	return wholeA == wholeB && maps.Equal(partsA, partsB)
}

// Build returns nil, and no problem, for a blank key.
func (keyKind) Build(s compile.Scope, in *inputs, secret *tlsv3.Secret) *Key {
	generic := secret.GetGenericSecret()
	var whole []byte
	sound := true
	if source := generic.GetSecret(); source.GetSpecifier() != nil {
		whole, sound = in.read(s.Field("secret"), source)
	}
	parts := make(map[string]string)
	for _, name := range slices.Sorted(maps.Keys(generic.GetSecrets())) {
		data, ok := in.read(s.Field("secrets").Key(name), generic.GetSecrets()[name])
		parts[name], sound = string(data), sound && ok
	}
	switch {
	case !sound:
		return nil
	case len(parts) > 0 && generic.GetSecret() != nil:
		s.Field("secrets").Fail("secret is set too", "set only one of them")
		return nil
	case len(parts) == 0 && tokentext.Trim(whole) == "":
		s.Field("secret").Warn("the key is empty, and so counts as missing")
		return nil
	}
	text := string(whole)
	return &Key{content: func() (string, map[string]string) { return text, parts }}
}
