package extension

import (
	"errors"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
)

type admitted struct {
	subject  string
	resource *compile.Resource
}

// Open starts a resource at path, and refuses whatever in msg no compiler would act on.
func (s *Services) Open(path compile.Path, msg proto.Message) (*compile.Resource, Context) {
	resource := compile.NewResource(s.Env, path)
	s.Checker.Check(resource.Scope(), msg)
	return resource, Context{Scope: resource.Scope(), Services: s, Stats: s.RootStats}
}

// Admit checks a resource that was discovered, has build compile it, and starts it. The
// caller releases it when it is replaced. If it is refused, nothing of it is left, and
// the error gives every reason as `kind "name": path: cause; fix`.
//
// Like all compiling, it runs under the discovery client's lock.
func (s *Services) Admit(kind, name string, msg proto.Message, build func(Context)) (*compile.Resource, error) {
	subject := fmt.Sprintf("%s %q", kind, name)
	resource, ctx := s.Open("", msg)
	resource.Name(subject)
	build(ctx)
	err := describeProblems(subject, resource.Problems())
	if err == nil {
		err = s.start(admitted{subject, resource})
	}
	if err != nil {
		resource.Release()
		return nil, err
	}
	s.Notes.Keep(resource, func(path compile.Path) string { return locate(subject, path) })
	return resource, nil
}

func (s *Services) start(a admitted) error {
	if !s.started {
		s.unstarted = append(s.unstarted, a)
		return nil
	}
	if err := a.resource.Start(); err != nil {
		return fmt.Errorf("%s: %w", a.subject, err)
	}
	return nil
}

// Start starts what was admitted from files while the bootstrap compiled.
func (s *Services) Start() error {
	var errs []error
	s.started = true
	for _, a := range s.unstarted {
		errs = append(errs, s.start(a))
	}
	s.unstarted = nil
	return errors.Join(errs...)
}

// maxProblems bounds the error for a resource that makes one mistake in thousands of routes.
const maxProblems = 20

// describeProblems leaves out those that only follow from one before them.
func describeProblems(subject string, problems []*compile.Problem) error {
	var errs []error
	var reported []compile.Path
	for _, p := range problems {
		if len(errs) == maxProblems {
			return errors.Join(append(errs, fmt.Errorf("%s: there are more problems", subject))...)
		}
		if p.Path != "" && slices.ContainsFunc(reported, p.Path.Within) {
			continue
		}
		if p.Path != "" {
			reported = append(reported, p.Path)
		}
		errs = append(errs, fmt.Errorf("%s: %s; %s", locate(subject, p.Path), p.Cause, p.Fix))
	}
	return errors.Join(errs...)
}

func locate(subject string, path compile.Path) string {
	if path == "" {
		return subject
	}
	return subject + ": " + string(path)
}
