package secret

import (
	"sync"
	"sync/atomic"
	"time"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
)

// Supply keeps a secret fresh outside the store.
type Supply interface {
	// Field is the member of a Secret that it gives. It is empty if its definition was refused.
	Field() string
	// Secret returns the value and its expiry, which may be zero, or why there is none.
	Secret() (*tlsv3.Secret, time.Time, error)
	// Watch calls changed, which must not block, after each change of what Secret returns.
	Watch(changed func()) (stop func())
	// Refresh is [Handle.Refresh] for a token's text.
	Refresh(refused string) <-chan struct{}
}

// offer is a name that a [Supply] stands behind.
type offer struct {
	supply   Supply
	optional bool
	through  []string
}

// Offer lets an SdsSecretConfig without sds_config find supply by name, until s is released. It must
// follow the static secrets, and precede any use of the name. Those who use an earlier offer of the
// name and kind get their values from this one now. through lists the clusters that supply needs.
func (st *Store) Offer(s compile.Scope, name string, supply Supply, optional bool, through ...string) {
	st.mu.Lock()
	defer st.mu.Unlock()
	for id := range st.entries {
		if id.origin == static && id.name == name {
			s.Failf("give each its own name", "a static secret is also named %q", name)
		}
	}
	made := &offer{supply: supply, optional: optional, through: through}
	st.offers[name] = made
	s.OnRelease(func() {
		st.mu.Lock()
		defer st.mu.Unlock()
		if st.offers[name] == made {
			delete(st.offers, name)
		}
	})
	for _, asKey := range []bool{false, true} {
		if held := st.entries[identity{origin: supplied, kind: supply.Field(), name: name, asKey: asKey}]; held != nil {
			held.entry.resupply(made)
		}
	}
}

func (st *Store) offered(name string) (*offer, bool) {
	st.mu.Lock()
	defer st.mu.Unlock()
	found, ok := st.offers[name]
	return found, ok
}

func takeOffer[T Value](st *Store, s compile.Scope, k kind[T], name string, from *offer) *Handle[T] {
	if field := from.supply.Field(); field != k.Field() {
		if field != "" {
			s.Field("name").Failf(wrapping(k.Field()), "source %q gives a %s, and a %s is needed here", name, field, k.Field())
		}
		return &Handle[T]{name: name}
	}
	if !from.optional {
		for _, cluster := range from.through {
			s.Need(cluster)
		}
	}
	e := acquire(st, s, k, identify(supplied, k, name), func(e *entry[T]) bool {
		e.pump = &pump[T]{entry: e}
		e.handle.refresh = func(refused *Token) <-chan struct{} { return e.pump.from.Load().supply.Refresh(refused.Value()) }
		e.own.Scope().OnRelease(func() { e.pump.unwatch() })
		e.resupply(from)
		return true
	})
	if !from.optional {
		e.await(s, fetchBound)
	}
	return &e.handle
}

func wrapping(field string) string {
	switch field {
	case certificateKind{}.Field():
		return "name a source of certificates, such as {certificate: {cert: {file: tls.crt}, key: {file: tls.key}}}"
	case trustKind{}.Field():
		return "name a source of CA bundles, such as {ca_bundle: {file: roots.pem}}"
	}
	return "name a source of text, such as {file: token}"
}

// pump copies a supply's value to an entry.
type pump[T Value] struct {
	*entry[T]
	from    atomic.Pointer[offer]
	unwatch func()
	// order keeps an older value from overtaking a newer one.
	order sync.Mutex
}

// resupply makes from the offer that feeds e. It needs the store's mutex.
func (e *entry[T]) resupply(from *offer) {
	e.handle.optional.Store(from.optional)
	if e.pump.from.Swap(from) != nil {
		e.pump.unwatch()
	}
	e.pump.unwatch = from.supply.Watch(e.pump.update)
	e.pump.update()
}

func (p *pump[T]) update() {
	p.order.Lock()
	defer p.order.Unlock()
	secret, expires, err := p.from.Load().supply.Secret()
	var a *attempt[T]
	if err == nil {
		a = p.try(secret, new(filewatch.Snapshot))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case err != nil:
		p.drop(err.Error())
		p.ready.stall(err.Error())
	case a.failed():
		err = p.explain(a)
		p.ready.giveUp(err.Error())
		p.log.Warn("cannot use what a source gave; the last good value stays in use", "error", err.Error())
	default:
		if token, ok := any(a.value).(*Token); ok && token != nil {
			token.expires = expires
		}
		if p.set(a.value) {
			p.logNotes(a)
		}
	}
}
