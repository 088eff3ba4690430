package config

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/blame"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
)

// Err returns the mistakes that reading found, or nil. proxy.Validate returns these and all
// others. Each of the first 100 gets one line, in the order of the file:
//
//	envoy.yaml:42: listener "egress": filter_chains[0].filters[0].name: cause; fix
func (b *Bootstrap) Err() error { return b.report(nil) }

// report takes the joined errors that checking and compiling found, adds those of decoding,
// and leaves out any that merely follow from another.
func (b *Bootstrap) report(found error) error {
	r := report{
		bootstrap: b,
		reported:  make(map[compile.Path]bool),
		faulty:    make(map[compile.Path]bool),
		misread:   make(map[compile.Path]bool),
	}
	for i, l := range b.layers {
		for _, problem := range l.doc.Problems() {
			path := l.toMerged(problem.Path)
			r.add(origin{i, problem.Path}, path, problem)
			r.misread[document.Parent(path)] = true
		}
	}
	problems, others := flatten(found)
	if b.short != nil {
		problems, others = b.short.problems(problems), append(others, b.short.repeatedKeys()...)
	}
	for _, problem := range problems {
		if !r.follows(problem) {
			r.add(b.origin(problem.Path), problem.Path, problem)
		}
	}

	slices.SortStableFunc(r.findings, func(x, y finding) int {
		return cmp.Or(cmp.Compare(x.origin.layer, y.origin.layer), cmp.Compare(x.line, y.line))
	})
	var errs []error
	for _, f := range r.findings[:min(len(r.findings), blame.MostShown+1)] {
		text := b.describe(f.origin, f.path) + ": " + f.problem.Cause + "; " + f.problem.Fix
		errs = append(errs, errors.New(strings.NewReplacer("\n", `\n`, "\r", `\r`).Replace(text)))
	}
	return blame.JoinFirst(append(errs, others...))
}

type report struct {
	bootstrap *Bootstrap
	findings  []finding
	reported  map[compile.Path]bool
	// faulty holds the messages with a reported field, and misread those with a field
	// that could not even be decoded.
	faulty, misread map[compile.Path]bool
}

type finding struct {
	origin  origin
	line    int
	path    compile.Path
	problem *compile.Problem
}

func (r *report) add(o origin, path compile.Path, problem *compile.Problem) {
	r.findings = append(r.findings, finding{o, r.bootstrap.line(o), path, problem})
	r.reported[path] = true
	r.faulty[document.Parent(path)] = true
}

// follows reports whether mending what is already reported may well mend problem too.
func (r *report) follows(problem *compile.Problem) bool {
	for path := problem.Path; path != ""; path = document.Parent(path) {
		if r.reported[path] {
			return true
		}
	}
	written := r.bootstrap.enclosing(problem.Path)
	switch {
	case written != problem.Path:
		// The field is absent, and may be the very one that was misspelt.
		return r.misread[written]
	case strings.Contains(problem.Cause, "required"):
		return r.misread[written]
	}
	// A compiler that says "no address is given" did not see the refused one.
	return strings.HasPrefix(problem.Cause, "no ") && r.faulty[written]
}

// flatten takes joined errors apart.
func flatten(err error) (problems []*compile.Problem, others []error) {
	switch err := err.(type) { //nolint:errorlint // A wrapped problem is kept whole, with its wrapper's words.
	case nil:
	case *compile.Problem:
		problems = append(problems, err)
	case interface{ Unwrap() []error }:
		for _, member := range err.Unwrap() {
			moreProblems, moreOthers := flatten(member)
			problems, others = append(problems, moreProblems...), append(others, moreOthers...)
		}
	default:
		others = append(others, err)
	}
	return problems, others
}
