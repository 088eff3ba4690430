package compile

import (
	"fmt"
	"log/slog"
	"slices"

	"github.com/sendling/sendling/internal/warmup"
)

// Scope is the position of one field in a resource that is being compiled.
type Scope struct {
	resource *Resource
	// The position is path, and then field unless that is empty. They are joined on demand, since
	// most fields that a compiler descends into are unset and need no report.
	path  Path
	field string
}

// Field descends into a field, by its name in the .proto file.
func (s Scope) Field(name string) Scope { return Scope{s.resource, s.Path(), name} }

// Index descends into an element of a list.
func (s Scope) Index(i int) Scope { return Scope{resource: s.resource, path: s.Path().Index(i)} }

// Key descends into an entry of a map.
func (s Scope) Key(key string) Scope { return Scope{resource: s.resource, path: s.Path().Key(key)} }

// Path returns the position.
func (s Scope) Path() Path {
	if s.field == "" {
		return s.path
	}
	return s.path.Field(s.field)
}

// Subject returns what [Resource.Name] was given, if anything.
func (s Scope) Subject() string { return s.resource.env.subject }

// Log returns the proxy's logger.
func (s Scope) Log() *slog.Logger { return s.resource.env.Log }

// LookupEnv reads an environment variable.
func (s Scope) LookupEnv(name string) (string, bool) { return s.resource.env.LookupEnv(name) }

// Runtime returns the proxy's runtime, which may be nil.
func (s Scope) Runtime() Runtime { return s.resource.env.Runtime }

// Fail refuses the resource, saying what is wrong here and what to do about it. Neither
// text may quote a secret.
func (s Scope) Fail(cause, fix string) {
	s.resource.problems = append(s.resource.problems, &Problem{Path: s.Path(), Cause: cause, Fix: fix})
}

// Failf is Fail with a formatted cause, which therefore comes last.
func (s Scope) Failf(fix, causeFormat string, args ...any) {
	s.Fail(fmt.Sprintf(causeFormat, args...), fix)
}

// Harmless records that this field is left out, and why that changes nothing that matters.
func (s Scope) Harmless(reason string) {
	s.resource.notes = append(s.resource.notes, Note{Path: s.Path(), Text: reason, Harmless: true})
}

// Warn records that this field is honoured but probably not what was meant.
func (s Scope) Warn(text string) {
	s.resource.notes = append(s.resource.notes, Note{Path: s.Path(), Text: text})
}

// Await keeps the resource warming until the gate is settled.
func (s Scope) Await(gate *warmup.Gate) {
	if !slices.Contains(s.resource.gates, gate) {
		s.resource.gates = append(s.resource.gates, gate)
	}
}

// MarkCredential records that the resource adds a credential to requests.
func (s Scope) MarkCredential() { s.resource.carriesCredential = true }

// CarriesCredential reports whether anything compiled so far called MarkCredential.
func (s Scope) CarriesCredential() bool { return s.resource.carriesCredential }

// OnStart runs start if the resource is accepted, and never when only validating.
func (s Scope) OnStart(start func() error) { s.resource.starts = append(s.resource.starts, start) }

// OnRelease runs release when the resource is discarded, whether or not it was started.
func (s Scope) OnRelease(release func()) {
	s.resource.releases = append(s.resource.releases, release)
}

// Tolerate is for telemetry, which is not worth refusing a resource for. If build reports
// problems, each becomes a warning that starts with consequence, what build added to the
// resource is released, and the result is false: the caller must not use what was built.
func (s Scope) Tolerate(consequence string, build func()) bool {
	r, before := s.resource, *s.resource
	build()
	problems := r.problems[len(before.problems):]
	if len(problems) == 0 {
		return true
	}
	for _, release := range slices.Backward(r.releases[len(before.releases):]) {
		release()
	}
	*r = before
	for _, p := range problems {
		r.notes = append(r.notes, Note{Path: p.Path, Text: consequence + ": " + p.Cause + "; " + p.Fix})
	}
	return false
}
