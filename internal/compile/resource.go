// Package compile is what every compiler of configuration works with: a position to
// report problems at, and a resource whose life decides that of what was built for it.
//
// Compilers report and carry on, so that one run shows every problem. They must
// therefore survive invalid input; what they return for it is never used.
package compile

import (
	"log/slog"
	"slices"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/warmup"
)

// Env is what compilers may use of the world around the proxy.
type Env struct {
	Log *slog.Logger
	// LookupEnv reads an environment variable.
	LookupEnv func(name string) (string, bool)
	// Runtime is nil if no key is ever set. Compilers use it through package runtimekeys.
	Runtime Runtime

	// subject passes from a resource to its parts.
	subject string
}

// Runtime holds the values that an operator can change without changing a resource.
type Runtime interface {
	// Follow calls set with the value of each key, or nil where it has none: at once, and
	// then whenever any of them changes, until stop is called.
	Follow(keys []string, set func([]*structpb.Value)) (stop func())
}

// Resource gathers the outcome of compiling one listener, cluster or secret.
// Compiling does no network I/O and starts nothing: that waits for Start.
type Resource struct {
	env      Env
	root     Path
	problems []*Problem
	notes    []Note
	gates    []*warmup.Gate
	starts   []func() error
	releases []func()

	carriesCredential bool
	credentials       []Credential
	needs             []Need
}

// NewResource returns a resource that stands at root in its document.
func NewResource(env Env, root Path) *Resource { return &Resource{env: env, root: root} }

// Scope returns the position of the resource itself.
func (r *Resource) Scope() Scope { return Scope{resource: r, path: r.root} }

// Name says what the resource is, as in `cluster "api"`. It must precede compiling.
func (r *Resource) Name(subject string) { r.env.subject = subject }

// Problems returns the reasons to refuse the resource.
func (r *Resource) Problems() []*Problem { return r.problems }

// Notes returns what was left out, or is unwise, but refuses nothing.
func (r *Resource) Notes() []Note { return r.notes }

// Gates returns what the resource waits for before it is warm.
func (r *Resource) Gates() []*warmup.Gate { return r.gates }

// Credentials returns the secrets that the resource presents or verifies with.
func (r *Resource) Credentials() []Credential { return r.credentials }

// Needs returns the ways by which the resource fetches what it waits for.
func (r *Resource) Needs() []Need { return r.needs }

// Start runs what was left to [Scope.OnStart].
func (r *Resource) Start() error {
	for _, start := range r.starts {
		if err := start(); err != nil {
			return err
		}
	}
	return nil
}

// Release runs what was left to [Scope.OnRelease], last first.
func (r *Resource) Release() {
	for _, release := range slices.Backward(r.releases) {
		release()
	}
	r.starts, r.releases = nil, nil
}
