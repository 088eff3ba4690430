package secret

import (
	"slices"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
)

// TicketKey is the material that protects TLS session tickets, in Envoy's size.
type TicketKey [80]byte

// TicketKeys lets proxies resume each other's TLS sessions. It prints as [redacted].
type TicketKeys struct {
	redacted
	// keys is a function for the same reason as a [Certificate]'s pair.
	keys func() []TicketKey
}

// Keys returns at least one key. The first seals tickets, and any of them opens one.
func (k *TicketKeys) Keys() []TicketKey { return k.keys() }

// TicketKeys returns the session ticket keys that cfg names.
func (st *Store) TicketKeys(s compile.Scope, cfg *tlsv3.SdsSecretConfig) *Handle[TicketKeys] {
	return named[TicketKeys](st, s, ticketKeysKind{}, cfg)
}

// InlineTicketKeys returns keys that are written in a TLS context.
func (st *Store) InlineTicketKeys(s compile.Scope, cfg *tlsv3.TlsSessionTicketKeys) *Handle[TicketKeys] {
	return anonymous[TicketKeys](st, s, ticketKeysKind{}, &tlsv3.Secret{
		Name: "session_ticket_keys",
		Type: &tlsv3.Secret_SessionTicketKeys{SessionTicketKeys: cfg},
	})
}

type ticketKeysKind struct{}

func (ticketKeysKind) Noun() string                { return "set of ticket keys" }
func (ticketKeysKind) Field() string               { return "session_ticket_keys" }
func (ticketKeysKind) Equal(a, b *TicketKeys) bool { return slices.Equal(a.Keys(), b.Keys()) }

func (ticketKeysKind) Build(s compile.Scope, in *inputs, secret *tlsv3.Secret) *TicketKeys {
	const fix = "make each key with openssl rand 80"
	sources := secret.GetSessionTicketKeys().GetKeys()
	if len(sources) == 0 {
		s.Field("keys").Fail("no key is given", fix)
		return nil
	}
	var keys []TicketKey
	for i, source := range sources {
		at := s.Field("keys").Index(i)
		data, ok := in.read(at, source)
		if !ok {
			return nil
		}
		if len(data) != len(TicketKey{}) {
			at.Failf(fix, "the key has %d bytes, and must have %d", len(data), len(TicketKey{}))
			return nil
		}
		keys = append(keys, TicketKey(data))
	}
	return &TicketKeys{keys: func() []TicketKey { return keys }}
}
