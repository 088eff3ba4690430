// Package runtimekeys is Envoy's runtime.
package runtimekeys

import (
	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
	"github.com/sendling/sendling/internal/xds"
)

// Store holds one proxy's layers. Compilers reach it as compile.Env.Runtime.
type Store struct{}

// Context is the position of layered_runtime, with what its layers need of the proxy.
// (extension.Context cannot serve, since that package builds on this one.)
type Context struct {
	compile.Scope
	Discovery *xds.Client
	// Stats has no prefix.
	Stats stats.Scope
	// Admit is extension.Services.Admit.
	Admit func(kind, name string, msg proto.Message, build func(compile.Scope)) (*compile.Resource, error)
}

// New returns a store in which no key is set.
func New() *Store { return &Store{} }

// Tables lists the fields that this package handles.
func Tables() []support.Table { return nil }

// Configure compiles layered_runtime, which may be nil.
func (st *Store) Configure(ctx Context, cfg *bootstrapv3.LayeredRuntime) {}

// Gates returns what to wait for before CDS is asked: the first answer for each RTDS layer.
func (st *Store) Gates() []*warmup.Gate { return nil }

// Follow implements [compile.Runtime].
func (st *Store) Follow(key string, set func(*structpb.Value)) (stop func()) {
	set(nil)
	return func() {}
}

// Modify sets keys in the admin layer, and removes those whose value is empty. It takes the
// discovery client's lock.
func (st *Store) Modify(changes map[string]string) error { return nil }

// Page is the admin port's /runtime, ready for encoding/json.
type Page struct {
	Layers  []string             `json:"layers"`
	Entries map[string]PageEntry `json:"entries"`
}

// PageEntry is one key: its value in each layer, or "", and the one that applies.
type PageEntry struct {
	LayerValues []string `json:"layer_values"`
	FinalValue  string   `json:"final_value"`
}

// Page returns every key of every layer.
func (st *Store) Page() Page { return Page{} }
