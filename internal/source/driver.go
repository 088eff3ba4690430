package source

import (
	"context"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/userpath"
)

// Driver compiles one member of Source.kind.
type Driver struct {
	field protoreflect.Name
	plan  func(Context, protoreflect.Value) Plan
}

// NewDriver returns the driver of a member that is a message.
func NewDriver[Config proto.Message](field protoreflect.Name, plan func(Context, Config) Plan) Driver {
	return Driver{field, func(c Context, v protoreflect.Value) Plan { return plan(c, v.Message().Interface().(Config)) }}
}

// NewStringDriver returns the driver of a member that is a string.
func NewStringDriver(field protoreflect.Name, plan func(Context, string) Plan) Driver {
	return Driver{field, func(c Context, v protoreflect.Value) Plan { return plan(c, v.String()) }}
}

// Plan is a compiled source. It must hold nothing that needs closing until it runs: one whose
// definition is running already is dropped, so that a reload fetches nothing anew. For the same
// reason, it reads any file when it runs rather than when it is compiled.
type Plan struct {
	Gives Kind
	// HasRoots is true if a certificate comes with its issuer's roots.
	HasRoots bool

	// Fetch gets the value once, within a timeout of its own. It is called on the schedule that
	// all sources share, never twice at once, and not before each input has answered. Its error
	// may be marked with [RetryAfter] or [Gone].
	Fetch func(ctx context.Context) (*Value, error)
	// Follow reports to sink, without a schedule. With Fetch, it runs first and must return.
	// Without, the value outlasts its return.
	Follow func(ctx context.Context, sink Sink)
	// Close, if set, is called once a source that ran has stopped.
	Close func()
}

// Context is a position within one source's definition.
type Context struct {
	compile.Scope
	*definition
}

// definition is a source that is being compiled.
type definition struct {
	set *Set
	// owner holds the inputs, and its path is where the label starts.
	owner  compile.Scope
	label  string
	inputs []*running
	// through lists the clusters without which it could get no value.
	through []string
	mayLack bool
}

// Field descends into a field.
func (c Context) Field(name string) Context { return Context{c.Scope.Field(name), c.definition} }

// Index descends into an element of a list.
func (c Context) Index(i int) Context { return Context{c.Scope.Index(i), c.definition} }

// Key descends into an entry of a map.
func (c Context) Key(key string) Context { return Context{c.Scope.Key(key), c.definition} }

// File returns where a path that the user wrote leads.
func (c Context) File(path string) string {
	return userpath.ResolveOptional(c.set.directory, path)
}

// Files returns the watcher of files.
func (c Context) Files() *filewatch.Watcher { return c.set.pool.opts.Files }

// Clusters returns the proxy's clusters. It is nil in the token server.
func (c Context) Clusters() Clusters { return c.set.pool.opts.Clusters }

// Through records that the source fetches through a cluster.
func (c Context) Through(cluster string) { c.through = append(c.through, cluster) }

// MayLack reports whether the source is part of one that is optional, or has alternatives.
func (c Context) MayLack() bool { return c.mayLack }

// Input compiles the source at c, which must be set, as an input of the one being compiled.
// It never returns nil.
func (c Context) Input(cfg *secretsv1.Source) *Feed {
	label := c.label + string(c.Path()[min(len(c.owner.Path()), len(c.Path())):])
	input := c.set.nested(c.Scope, label, cfg, c.mayLack)
	c.inputs = append(c.inputs, input)
	if !c.Optional(cfg) {
		c.through = append(c.through, input.through...)
	}
	return input.Feed
}

// Optional reports whether cfg refers to a named source that is optional.
func (c Context) Optional(cfg *secretsv1.Source) bool { return c.set.Optional(cfg.GetFrom()) }

// Text is Input for a source that must give text.
func (c Context) Text(cfg *secretsv1.Source) *Feed { return Expect(c.Scope, c.Input(cfg), Text) }

// Certificate is Input for a source that must give a certificate.
func (c Context) Certificate(cfg *secretsv1.Source) *Feed {
	return Expect(c.Scope, c.Input(cfg), Certificate)
}

// Bundle is Input for a CA bundle, which may be given as PEM text.
func (c Context) Bundle(cfg *secretsv1.Source) *Feed {
	c.Input(cfg)
	last := &c.inputs[len(c.inputs)-1]
	*last = c.set.asBundle(c.Scope, *last)
	return (*last).Feed
}

// Expect reports at s a feed that gives something else than is wanted, and returns it.
func Expect(s compile.Scope, feed *Feed, want Kind) *Feed {
	if feed.kind != want && feed.kind != "" {
		s.Failf("use a source such as "+want.example(), "the source gives %s, and %s is needed here", feed.kind, want)
	}
	return feed
}

func (k Kind) example() string {
	switch k {
	case Certificate:
		return "{certificate: {cert: {file: tls.crt}, key: {file: tls.key}}}"
	case Bundle:
		return "{ca_bundle: {file: roots.pem}}"
	}
	return "{file: token}"
}
