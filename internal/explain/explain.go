// Package explain says what a configuration would do with a request.
//
// It rehearses the request through the proxy's own connection manager, route tables and
// filters, compiled with stand-ins for every secret and cluster. Nothing is ever started.
package explain

import (
	"cmp"
	"fmt"
	"io"
	"log/slog"
	"regexp"
	"slices"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Config is a bootstrap that is known to be valid.
type Config struct {
	Bootstrap *bootstrapv3.Bootstrap
	// Short is true if it was compiled from a short file, whose words the answer then uses.
	Short bool
	// Locate returns text that starts with the file and line of a field.
	Locate    func(path string) string
	LookupEnv func(name string) (string, bool)
	Registry  *extension.Registry
}

// Explain fails only if the question is at fault.
func Explain(cfg Config, q Question) (*Answer, error) {
	t, err := q.parse()
	if err != nil {
		return nil, err
	}
	// What RBAC may ask and the question does not say is taken both ways.
	best, err := rehearse(cfg, q, t, true)
	if err != nil {
		return nil, err
	}
	worst, err := rehearse(cfg, q, t, false)
	switch {
	case err != nil:
		return nil, err
	case best.Verdict != worst.Verdict:
		best.Verdict = Undecided
		best.doubts = append(best.doubts, "what an RBAC policy asks of the connection's addresses, in CEL, or of claims that were not verified")
	case worst.Verdict == Allowed:
		return worst, nil
	}
	return best, nil
}

// rehearsal is one run of a request.
type rehearsal struct {
	Config
	Answer
	question Question
	target   target
	// lucky takes all that is unknown to RBAC in the request's favour.
	lucky bool
	// unfetchedKeys is true if a JWT filter lacks some of its keys, and so leaves claims unknown.
	unfetchedKeys bool
	ctx           extension.Context
	// reached is the cluster that the latest request was given to.
	reached *dryCluster
}

func rehearse(cfg Config, q Question, t target, lucky bool) (*Answer, error) {
	r := &rehearsal{Config: cfg, question: q, target: t, lucky: lucky, Answer: Answer{Verdict: Allowed, request: t.String()}}
	defer r.assemble()()
	if err := r.run(); err != nil {
		return nil, err
	}
	if len(r.doubts) > 0 {
		r.Verdict = Undecided
	}
	return &r.Answer, nil
}

// assemble makes what filters are compiled with. Their problems are ignored: the configuration
// is valid, so they can only come from what a rehearsal leaves out.
func (r *rehearsal) assemble() (release func()) {
	log, root := slog.New(slog.DiscardHandler), new(stats.Store).Root()
	s := &extension.Services{
		Env:  compile.Env{Log: log, LookupEnv: r.LookupEnv, Runtime: runtimekeys.New()},
		Node: r.Bootstrap.GetNode(), Registry: r.Registry, RootStats: root, Clusters: dryClusters{rehearsal: r},
		Secrets:  secret.NewStore(secret.Options{Log: log, Stats: root}),
		KeySets:  jwks.NewCache(jwks.Options{Log: log, Stats: root, Clusters: dryClusters{rehearsal: r}}),
		LogSinks: accesslog.NewSinks(io.Discard, io.Discard, log, root),
	}
	resource := compile.NewResource(s.Env, "")
	r.ctx = extension.Context{Scope: resource.Scope(), Services: s, Stats: root}
	s.Secrets.Define(r.ctx.Scope, standInSecret())
	return func() {
		resource.Release()
		s.LogSinks.Close()
		s.KeySets.Close()
		s.Secrets.Close()
	}
}

var fileAndLine = regexp.MustCompile(`^(.*?:\d+)(: |$)`)

// note adds a step, unless it is there already. at may be empty.
func (r *rehearsal) note(label string, at compile.Path, format string, args ...any) {
	s := step{label: label, text: fmt.Sprintf(format, args...)}
	if at != "" {
		if found := fileAndLine.FindStringSubmatch(r.Locate(string(at))); found != nil {
			s.place = found[1]
		}
	}
	if !slices.Contains(r.steps, s) {
		r.steps = append(r.steps, s)
	}
}

// noteEnvoy is note for what a short file's author has never heard of.
func (r *rehearsal) noteEnvoy(label string, at compile.Path, format string, args ...any) {
	if !r.Short {
		r.note(label, at, format, args...)
	}
}

// doubt records something that the verdict depends on.
func (r *rehearsal) doubt(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !slices.Contains(r.doubts, text) {
		r.doubts = append(r.doubts, text)
	}
}

func (r *rehearsal) refuse(status int, reason, advice string) {
	r.Verdict, r.status, r.reason, r.advice = Refused, status, reason, advice
}

// title names an element of a list.
func title(name string, index int) string { return cmp.Or(name, fmt.Sprint("number ", index+1)) }
