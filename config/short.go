package config

import (
	"errors"
	"path/filepath"
	"slices"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/shortfile"
)

// shortFile is what a bootstrap keeps of the short file that it was compiled from.
type shortFile struct {
	doc      *document.Document
	compiled *shortfile.Compiled
	report   *compile.Resource
}

// IsShortFile reports whether the bootstrap was compiled from a short file.
func (b *Bootstrap) IsShortFile() bool { return b.short != nil }

// readShortFile allows no unknown field, whatever src says: a misspelt rule would let everything through.
func (b *Bootstrap) readShortFile(src Source, input document.Input) error {
	file := new(egressv1.File)
	doc, err := input.Decode(file)
	if err != nil {
		return err
	}
	written := func(path compile.Path) bool { return doc.Enclosing(path) == path }
	b.short = &shortFile{doc: doc, report: compile.NewResource(compile.Env{}, "")}
	shortfile.RefuseBlanks(b.short.report.Scope(), file, written)
	if src.EditShortFile != nil {
		src.EditShortFile(file)
	}
	directory, err := compile.Absolute(filepath.Dir(src.Path))
	if err != nil {
		return err
	}
	b.short.compiled = shortfile.Compile(b.short.report.Scope(), file, directory)
	b.message, b.layers = b.short.compiled.Bootstrap, []layer{{doc: doc}}
	return nil
}

func (f *shortFile) locate(path compile.Path) string {
	if path == "" {
		return f.doc.Place(path)
	}
	return f.doc.Place(path) + ": " + string(path)
}

func (f *shortFile) warnings() (all []string) {
	for _, note := range f.report.Notes() {
		all = append(all, f.locate(note.Path)+": "+note.Text)
	}
	return all
}

// repeatedKeys are errors here. With one "-" left out, a host would get its neighbour's credential.
func (f *shortFile) repeatedKeys() (errs []error) {
	for _, text := range f.doc.Warnings() {
		errs = append(errs, errors.New(text+`, or begin a new entry with "-"`))
	}
	return errs
}

// problems returns the file's own, and then those found in the bootstrap, each at its origin.
// The bootstrap of a faulty file has faults that merely follow, so of its problems only those
// of the secrets are kept then.
func (f *shortFile) problems(inBootstrap []*compile.Problem) []*compile.Problem {
	all := slices.Clone(f.report.Problems())
	faulty := len(all)+len(f.doc.Problems()) > 0
	for _, problem := range inBootstrap {
		if origin := f.compiled.Origin(problem.Path); !faulty || origin.Within("secrets") {
			all = append(all, &compile.Problem{Path: origin, Cause: problem.Cause, Fix: problem.Fix})
		}
	}
	return all
}
