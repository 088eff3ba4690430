// Package runtimekeys is Envoy's runtime: layers of keys, from the bootstrap, from RTDS and
// from the admin port, that override numbers in the configuration while the proxy runs.
//
// A compiler asks for a value by its key and keeps it. The store writes each change into
// that value, so a request looks nothing up.
package runtimekeys

import (
	"maps"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
)

// Store holds one proxy's layers. Compilers reach it as compile.Env.Runtime.
type Store struct {
	// These are set by Configure.
	ctx   Context
	gates []*warmup.Gate
	// admin is nil if no layer is the admin port's.
	admin *layer
	// closed ends the goroutines that follow disk layers.
	closed    chan struct{}
	following sync.WaitGroup

	mu sync.Mutex
	// layers override those before them.
	layers    []*layer
	merged    entries
	followers map[*follower]struct{}
}

type layer struct {
	name string
	// entries is replaced, never changed, under both the store's lock and the discovery client's.
	entries entries
	// noted keeps the notes on an admin, disk or RTDS layer listed. It may be nil.
	noted *compile.Resource
}

// entries are by whole, dotted key.
type entries map[string]entry

type entry struct {
	value *structpb.Value
	text  string
}

type follower struct {
	keys []string
	set  func([]*structpb.Value)
}

// New returns a store with no layers, in which no key is set.
func New() *Store {
	return &Store{followers: make(map[*follower]struct{}), closed: make(chan struct{})}
}

// Gates returns what to wait for before CDS is asked: the first answer for each RTDS layer.
func (st *Store) Gates() []*warmup.Gate { return st.gates }

// Follow implements [compile.Runtime].
func (st *Store) Follow(keys []string, set func([]*structpb.Value)) (stop func()) {
	f := &follower{keys, set}
	st.mu.Lock()
	defer st.mu.Unlock()
	st.followers[f] = struct{}{}
	f.deliver(st.merged)
	return func() {
		st.mu.Lock()
		defer st.mu.Unlock()
		delete(st.followers, f)
	}
}

func (f *follower) deliver(merged entries) {
	values := make([]*structpb.Value, len(f.keys))
	for i, key := range f.keys {
		values[i] = merged[key].value
	}
	f.set(values)
}

func (f *follower) differs(before, after entries) bool {
	for _, key := range f.keys {
		if was, is := before[key].value, after[key].value; was != is && !proto.Equal(was, is) {
			return true
		}
	}
	return false
}

// change runs edit on the layers, and then brings every value up to date.
func (st *Store) change(edit func()) {
	st.mu.Lock()
	defer st.mu.Unlock()
	edit()
	before := st.merged
	st.merged = make(entries, len(before))
	for _, l := range st.layers {
		maps.Copy(st.merged, l.entries)
	}
	for f := range st.followers {
		if f.differs(before, st.merged) {
			f.deliver(st.merged)
		}
	}

	st.stats().Counter("load_success").Inc()
	st.stats().Gauge("num_layers").Set(int64(len(st.layers)))
	st.stats().Gauge("num_keys").Set(int64(len(st.merged)))
	var overridden int64
	if st.admin != nil && len(st.admin.entries) > 0 {
		overridden = 1
	}
	st.stats().Gauge("admin_overrides_active").Set(overridden)
}

func (st *Store) stats() stats.Scope { return st.ctx.Stats.Sub("runtime") }
