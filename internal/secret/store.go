// Package secret holds tokens, keys, certificates and CA bundles, wherever they come from.
//
// A user gets a [Handle] while its configuration compiles, and loads the current value
// each time that it needs one. Users of one definition share a handle and whatever
// feeds it, until the last of them is released. A bad update changes nothing.
package secret

import (
	"context"
	"log/slog"
	"sync"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/tasks"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
)

// Options are what a [Store] needs of its proxy.
type Options struct {
	Log *slog.Logger
	// Stats is the root scope.
	Stats     stats.Scope
	Discovery *xds.Client
	// Files must be closed after the store.
	Files *filewatch.Watcher
	// Node, if there is one, helps to explain a secret that does not come.
	Node *corev3.Node
}

// Store holds the secrets of one proxy. Like all compiling, getting and releasing a
// handle happens under the discovery client's lock.
type Store struct {
	log     *slog.Logger
	stats   stats.Scope
	files   *filewatch.Watcher
	xds     *xds.Client
	node    *corev3.Node
	checker func() (*support.Checker, error)

	ctx    context.Context
	cancel context.CancelFunc
	tasks  tasks.Group

	mu      sync.Mutex
	entries map[identity]*holding
	offers  map[string]*offer

	// generics is used only while compiling and releasing.
	generics map[string]*staticGeneric
	// agent is nil unless the store acts as Istio's.
	agent *agent
}

// origin is where a secret is defined.
type origin uint8

const (
	inline origin = iota
	static
	discovered
	fetched
	supplied
)

// identity is what defines a secret. Users that agree on it share one.
type identity struct {
	origin     origin
	kind, name string
	// detail tells apart secrets of one name, as by their server.
	detail string
	// asKey tells a generic secret that is read as a [Key] from the same one as a [Token].
	asKey bool
}

func identify[T Value](from origin, k kind[T], name string) identity {
	_, asKey := any(k).(keyKind)
	return identity{origin: from, kind: k.Field(), name: name, asKey: asKey}
}

// key leaves out a fetched token's name, which is only a label.
func (id identity) key() identity {
	if id.origin == fetched {
		id.name = ""
	}
	return id
}

// holding counts the users of an entry, of whichever kind.
type holding struct {
	entry interface {
		status() status
		lastRead() *filewatch.Snapshot
		resupply(*offer)
		close()
	}
	users int
}

// NewStore returns a store that fetches and watches nothing before Start.
func NewStore(opts Options) *Store {
	store := &Store{
		log:   opts.Log,
		stats: opts.Stats,
		files: opts.Files,
		xds:   opts.Discovery,
		node:  opts.Node,
		checker: sync.OnceValues(func() (*support.Checker, error) {
			return support.NewChecker(support.CoreTables(), matcher.Tables(), Tables())
		}),
		entries:  make(map[identity]*holding),
		offers:   make(map[string]*offer),
		generics: make(map[string]*staticGeneric),
	}
	store.ctx, store.cancel = context.WithCancel(context.Background())
	return store
}

// Start begins to fetch and watch. What is acquired later begins at once.
func (st *Store) Start() { st.tasks.Start() }

// Close stops all that the store itself fetches and watches, and waits for that.
// Handles keep their last values.
func (st *Store) Close() {
	st.cancel()
	st.tasks.Close()
}

// Token returns the generic secret that cfg names, which must be fit to be a header's value.
func (st *Store) Token(s compile.Scope, cfg *tlsv3.SdsSecretConfig) *Handle[Token] {
	return named[Token](st, s, tokenKind{}, cfg)
}

// Certificate returns the certificate that cfg names.
func (st *Store) Certificate(s compile.Scope, cfg *tlsv3.SdsSecretConfig) *Handle[Certificate] {
	return named[Certificate](st, s, certificateKind{}, cfg)
}

// Trust returns the validation context that cfg names.
func (st *Store) Trust(s compile.Scope, cfg *tlsv3.SdsSecretConfig) *Handle[Trust] {
	return named[Trust](st, s, trustKind{}, cfg)
}

// InlineCertificate returns a certificate that is written in a TLS context.
func (st *Store) InlineCertificate(s compile.Scope, cfg *tlsv3.TlsCertificate) *Handle[Certificate] {
	return anonymous[Certificate](st, s, certificateKind{}, &tlsv3.Secret{
		Name: inlineName(cfg.GetCertificateChain()),
		Type: &tlsv3.Secret_TlsCertificate{TlsCertificate: cfg},
	})
}

// InlineTrust returns a validation context that is written in a TLS context.
func (st *Store) InlineTrust(s compile.Scope, cfg *tlsv3.CertificateValidationContext) *Handle[Trust] {
	return anonymous[Trust](st, s, trustKind{}, &tlsv3.Secret{
		Name: inlineName(cfg.GetTrustedCa()),
		Type: &tlsv3.Secret_ValidationContext{ValidationContext: cfg},
	})
}

func named[T Value](st *Store, s compile.Scope, k kind[T], cfg *tlsv3.SdsSecretConfig) *Handle[T] {
	if cfg.GetSdsConfig() == nil {
		return lookUp(st, s, k, cfg.GetName())
	}
	if st.agent.answers(cfg) {
		return askAgent(st, s, k, cfg)
	}
	return discover(st, s, k, cfg)
}

// acquire returns the entry of id, held until s is released. A new one is first given to
// feed, and is shared only if that reports true: a faulty definition must fail each of its users.
func acquire[T Value](st *Store, s compile.Scope, k kind[T], id identity, feed func(*entry[T]) bool) *entry[T] {
	st.mu.Lock()
	defer st.mu.Unlock()
	held := st.entries[id.key()]
	if held == nil {
		e := newEntry(st, k, id, compile.Env{Log: st.log, LookupEnv: s.LookupEnv})
		if !feed(e) {
			e.close()
			return e
		}
		held = &holding{entry: e}
		st.entries[id.key()] = held
	}
	held.users++
	s.Use(&held.entry.(*entry[T]).handle)
	s.OnRelease(func() { st.release(id, held) })
	return held.entry.(*entry[T])
}

func (st *Store) release(id identity, held *holding) {
	st.mu.Lock()
	defer st.mu.Unlock()
	if held.users--; held.users == 0 {
		delete(st.entries, id.key())
		held.entry.close()
	}
}
