package source

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode"

	"google.golang.org/protobuf/proto"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret/renewal"
	"github.com/sendling/sendling/internal/support/spelling"
)

// Set is the named sources of one configuration. Once compiled, it is safe for concurrent use.
type Set struct {
	pool      *Pool
	at        compile.Scope
	directory string
	configs   map[string]*secretsv1.Source
	named     map[string]*running
	// chain lists the names that are being compiled, outermost first.
	chain []string
}

// Compile compiles sources by name, at s, the position of their map. They start with s and
// stop when it is released. Relative paths start at directory.
func (p *Pool) Compile(s compile.Scope, sources map[string]*secretsv1.Source, directory string) *Set {
	set := &Set{pool: p, at: s, directory: directory, configs: sources, named: make(map[string]*running)}
	for _, name := range set.Names() {
		if name == "" || strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsGraphic(r) || unicode.IsSpace(r) }) {
			s.Key(name).Fail("this cannot be a secret's name", "use a name without white space or control characters")
		}
		set.compileNamed(name)
	}
	return set
}

// Names returns the names in order.
func (set *Set) Names() []string { return slices.Sorted(maps.Keys(set.configs)) }

// Lookup returns the named source, or nil.
func (set *Set) Lookup(name string) *Feed {
	if r := set.named[name]; r != nil {
		return r.Feed
	}
	return nil
}

// Optional reports whether nothing should wait for the named source.
func (set *Set) Optional(name string) bool { return set.configs[name].GetOptional() }

// Inline compiles a source that has no name, and may refer to those that do. It starts with s
// and stops when that is released. Logs and statistics call it label. It never returns nil.
func (set *Set) Inline(s compile.Scope, label string, cfg *secretsv1.Source) *Feed {
	return set.nested(s, label, cfg, false).Feed
}

// InlineBundle is Inline for a CA bundle, which may be given as PEM text.
func (set *Set) InlineBundle(s compile.Scope, label string, cfg *secretsv1.Source) *Feed {
	return set.asBundle(s, set.nested(s, label, cfg, false)).Feed
}

// Context returns the position s for something that has sources as inputs without being one.
// They start with s and stop when that is released, and their labels start with label.
func (set *Set) Context(s compile.Scope, label string) Context {
	return Context{s, &definition{set: set, owner: s, label: label}}
}

func (set *Set) compileNamed(name string) *running {
	if set.named[name] == nil {
		set.chain = append(set.chain, name)
		set.named[name] = set.compile(set.at.Key(name), name, set.configs[name], set.Optional(name))
		set.chain = set.chain[:len(set.chain)-1]
	}
	return set.named[name]
}

func (set *Set) nested(s compile.Scope, label string, cfg *secretsv1.Source, mayLack bool) *running {
	if cfg.GetOptional() {
		s.Field("optional").Fail("only a named source can be optional", "remove it")
	}
	return set.compile(s, label, cfg, mayLack)
}

func (set *Set) compile(s compile.Scope, label string, cfg *secretsv1.Source, mayLack bool) *running {
	msg := cfg.ProtoReflect()
	member := msg.WhichOneof(msg.Descriptor().Oneofs().ByName("kind"))
	if member == nil {
		s.Fail("no source is given", "say where it comes from, as in {file: token}, {env: TOKEN} or {from: NAME}")
		return faulty(label)
	}
	at := s.Field(string(member.Name()))
	if name, ok := cfg.GetKind().(*secretsv1.Source_From); ok {
		refreshInterval(s, cfg, Plan{})
		return set.refer(at, name.From)
	}
	driver, ok := set.pool.drivers[member.Name()]
	if !ok {
		at.Fail("this kind of source is not available here",
			"use another; sds can only be a named secret of a short file, and a bootstrap has sds_config for it")
		return faulty(label)
	}
	d := &definition{set: set, owner: s, label: label, mayLack: mayLack}
	plan := driver.plan(Context{at, d}, msg.Get(member))
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(compile.Without(cfg, "optional"))
	if err != nil {
		s.Fail(err.Error(), "write its text in UTF-8")
	}
	if plan.Gives == "" || slices.ContainsFunc(d.inputs, (*running).isFaulty) {
		return faulty(label)
	}
	r := set.candidate(label, string(member.Name()), encoded, plan, d.inputs)
	r.interval, r.through = refreshInterval(s, cfg, plan), slices.Compact(slices.Sorted(slices.Values(d.through)))
	return set.pool.share(s, r)
}

func (set *Set) candidate(label, driver string, definition []byte, plan Plan, inputs []*running) *running {
	identity := fmt.Appendf(nil, "%q %q %q %q", label, driver, set.directory, definition)
	for _, input := range inputs {
		identity = append(identity, input.key[:]...)
	}
	feed := &Feed{name: label, kind: plan.Gives, err: errPending}
	return &running{Feed: feed, key: sha256.Sum256(identity), plan: plan, inputs: inputs}
}

// faulty stands in for a source whose problem has been reported.
func faulty(label string) *running { return &running{Feed: &Feed{name: label, err: errPending}} }

func (r *running) isFaulty() bool { return r.kind == "" }

func (set *Set) refer(s compile.Scope, name string) *running {
	if _, ok := set.configs[name]; !ok {
		fix := "define it under secrets"
		if near, ok := spelling.Nearest(name, set.Names()); ok {
			fix = fmt.Sprintf("did you mean %q?", near)
		}
		s.Failf(fix, "no source is named %q", name)
		return faulty(name)
	}
	if i := slices.Index(set.chain, name); i >= 0 {
		s.Failf("let one of them start from a file, a variable or a metadata server",
			"sources need each other: %s -> %s", strings.Join(set.chain[i:], " -> "), name)
		return faulty(name)
	}
	r := set.compileNamed(name)
	if !r.isFaulty() {
		set.pool.mu.Lock()
		defer set.pool.mu.Unlock()
		set.pool.hold(s, r)
	}
	return r
}

func refreshInterval(s compile.Scope, cfg *secretsv1.Source, plan Plan) time.Duration {
	interval := cfg.GetRefresh().AsDuration()
	switch {
	case cfg.GetRefresh() == nil:
	case plan.Fetch == nil:
		s.Field("refresh").Fail("this kind of source is not fetched on a schedule", "remove it, or move it to the source that is fetched")
	case interval < renewal.ShortestInterval:
		s.Field("refresh").Failf("give a longer time, such as 5m", "it must be at least %v", renewal.ShortestInterval)
	}
	return max(interval, 0)
}

// asBundle returns r if it gives a bundle, and else a source that makes one of it.
func (set *Set) asBundle(s compile.Scope, r *running) *running {
	if r.isFaulty() || r.kind == Bundle {
		return r
	}
	plan := bundleOf(s, r)
	if plan.Gives == "" {
		return faulty(r.name)
	}
	return set.pool.share(s, set.candidate(r.name+".ca_bundle", "ca_bundle", nil, plan, []*running{r}))
}
