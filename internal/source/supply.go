package source

import (
	"time"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/secret"
)

// Offer makes each name of the set one that the store's users can ask for.
func (set *Set) Offer(store *secret.Store) {
	for _, name := range set.Names() {
		store.Offer(set.at.Key(name), name, supply{set.Lookup(name)}, set.Optional(name), set.named[name].through...)
	}
}

// supply is a feed as the store sees it.
type supply struct{ *Feed }

func (s supply) Field() string {
	switch s.kind {
	case Text:
		return "generic_secret"
	case Certificate:
		return "tls_certificate"
	case Bundle:
		return "validation_context"
	}
	return ""
}

func (s supply) Secret() (*tlsv3.Secret, time.Time, error) {
	value, err := s.Need()
	if err != nil {
		return nil, time.Time{}, err
	}
	return value.Secret(s.name), value.expires, nil
}
