package secret

import (
	"context"
	"errors"
	"fmt"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/userpath"
)

// kind is what differs between tokens, certificates and validation contexts.
type kind[T Value] interface {
	// Noun is the kind's name for users, and Field its member of a Secret.
	Noun() string
	Field() string
	// Build makes a value, or reports at s, the position of that member, why it cannot.
	// It reads every source even after a problem, so that all the files are watched.
	Build(s compile.Scope, in *inputs, secret *tlsv3.Secret) *T
	Equal(a, b *T) bool
}

// definition is a Secret, whose files may give it one value after another.
type definition struct {
	secret  *tlsv3.Secret
	version string
	// unfollow is nil unless its files are being followed.
	unfollow context.CancelFunc
}

func (d *definition) retire() {
	if d != nil && d.unfollow != nil {
		d.unfollow()
	}
}

// inputs reads a definition's data sources, and remembers what there is to watch.
type inputs struct {
	files       *filewatch.Snapshot
	directories []string
	// agent is nil unless the proxy stands in for pilot-agent.
	agent *agent
}

func (in *inputs) watch(directory *corev3.WatchedDirectory) {
	if path := directory.GetPath(); path != "" {
		in.directories = append(in.directories, path)
	}
}

func (in *inputs) read(s compile.Scope, source *corev3.DataSource) (data []byte, ok bool) {
	name := source.GetFilename()
	if name == "" {
		return compile.DataSource(s, source)
	}
	if userpath.IsPasted(name) {
		s.Field("filename").Fail("it holds a file's content, not its name", "use inline_string")
		return nil, false
	}
	in.watch(source.GetWatchedDirectory())
	data, err := in.files.Read(name)
	if err != nil {
		s.Field("filename").Fail(err.Error(), "name a readable file; a relative path starts at the working directory")
	}
	return data, err == nil
}

// attempt is the outcome of building a definition once.
type attempt[T Value] struct {
	inputs
	value *T
	// report has paths that start inside the Secret's member.
	report *compile.Resource
}

func (e *entry[T]) try(secret *tlsv3.Secret, files *filewatch.Snapshot) *attempt[T] {
	a := &attempt[T]{inputs: inputs{files: files, agent: e.store.agent}, report: compile.NewResource(e.env, "")}
	if a.value = e.kind.Build(a.report.Scope(), &a.inputs, secret); a.value != nil {
		e.handle.vet(a.report, a.value)
	}
	return a
}

func (a *attempt[T]) failed() bool { return len(a.report.Problems()) > 0 }

// reportAt repeats the problems and warnings at s, the position of the Secret's member.
func (a *attempt[T]) reportAt(s compile.Scope) {
	for _, problem := range a.report.Problems() {
		below(s, problem.Path).Fail(problem.Cause, problem.Fix)
	}
	for _, note := range a.report.Notes() {
		below(s, note.Path).Warn(note.Text)
	}
}

func below(s compile.Scope, path compile.Path) compile.Scope {
	if path == "" {
		return s
	}
	return s.Field(string(path))
}

// explain returns the problems of a failed attempt as one error.
func (e *entry[T]) explain(a *attempt[T]) error {
	whole := compile.NewResource(e.env, "")
	a.reportAt(whole.Scope().Field(e.kind.Field()))
	return e.refusal(whole)
}

// refusal returns the problems found in a Secret as one error, or nil.
func (e *entry[T]) refusal(report *compile.Resource) error {
	var errs []error
	for _, problem := range report.Problems() {
		errs = append(errs, fmt.Errorf("secret %q: %w", e.handle.name, problem))
	}
	return errors.Join(errs...)
}

// adopt makes d the current definition, and a's value the secret's. The caller holds mu.
func (e *entry[T]) adopt(d *definition, a *attempt[T]) (changed bool) {
	if d != e.current {
		e.current.retire()
		if d != e.candidate {
			e.candidate.retire()
		}
		e.current, e.candidate = d, nil
	}
	e.files = a.files
	return e.set(a.value)
}

func (e *entry[T]) lastRead() *filewatch.Snapshot {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.files
}

// adoptAtRunTime is adopt where there is no configuration to attach warnings to.
func (e *entry[T]) adoptAtRunTime(d *definition, a *attempt[T]) {
	if e.adopt(d, a) {
		e.logNotes(a)
	}
}

func (e *entry[T]) logNotes(a *attempt[T]) {
	for _, note := range a.report.Notes() {
		e.log.Warn("secret may not be as intended", "field", string(note.Path), "reason", note.Text)
	}
}

// follow rebuilds d whenever its files differ from those that a read. The caller holds mu.
func (e *entry[T]) follow(d *definition, a *attempt[T]) {
	if a.files.Len() == 0 {
		return
	}
	target := filewatch.Target{Seen: a.files, Failed: a.failed(), Directories: a.directories}
	ctx, cancel := context.WithCancel(e.ctx)
	d.unfollow = cancel
	e.store.tasks.Spawn(ctx, func(ctx context.Context) {
		e.store.files.Follow(ctx, target, func(files *filewatch.Snapshot) bool { return e.reload(ctx, d, files) })
	})
}

func (e *entry[T]) reload(ctx context.Context, d *definition, files *filewatch.Snapshot) (ok bool) {
	a := e.try(d.secret, files)
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case ctx.Err() != nil:
		// d was retired meanwhile.
	case a.failed():
		err := e.explain(a)
		e.recordFailure(d.version, err)
		e.ready.stall(err.Error())
		e.stats.Counter("key_rotation_failed").Inc()
		e.log.Warn("cannot reload a secret's files; the last good value stays in use, and they are tried again", "error", err.Error())
	default:
		e.adoptAtRunTime(d, a)
	}
	return !a.failed()
}
