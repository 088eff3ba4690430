// Package pathrule matches a request's path against a pattern that allows it. Servers disagree
// on what a path means, so a path matches only if it does however a server might read it.
package pathrule

import (
	"errors"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/urlpath"
)

// Pattern is a compiled pattern. It is safe for concurrent use.
type Pattern struct {
	text string
	// plain is true if every server reads the pattern alike.
	plain bool
}

// Compile reads a pattern, in which * stands for any text within a segment, and a segment of
// ** for any number of segments, or none. A segment of * alone does not match an empty one.
func Compile(pattern string) (*Pattern, error) {
	switch {
	case !strings.HasPrefix(pattern, "/"):
		return nil, errors.New("the path does not start with a slash; write it as /repos/**, or /** for every path")
	case strings.ContainsAny(pattern, "?#"):
		return nil, errors.New("a rule does not see the query or fragment; remove the ? or # and what follows it")
	case strings.ContainsFunc(pattern, func(r rune) bool { return r <= ' ' || r == 0x7f }):
		return nil, errors.New("the path has white space or a control character; percent-encode it, as %20 for a space")
	}
	for segment := range strings.SplitSeq(pattern, "/") {
		if segment != "**" && strings.Contains(segment, "**") {
			return nil, errors.New("** is only part of a segment; put it between slashes, as in /a/**/b, or use * within a segment")
		}
	}
	err := errors.New("the path has too many encodings; write it as the upstream documents it")
	sound := everyReading(reading{pattern, pattern}, func(r reading) bool {
		switch {
		case strings.Count(r.pattern, "*") > strings.Count(pattern, "*"):
			err = errors.New("the path has an encoded asterisk; write *, which matches that too")
		case urlpath.HasDotSegment(r.pattern):
			err = errors.New("the path has a . or .. segment; write the path that it leads to")
		default:
			return true
		}
		return false
	})
	if !sound {
		return nil, err
	}
	return &Pattern{text: pattern, plain: isPlain(pattern)}, nil
}

// String returns the pattern as it was written.
func (p *Pattern) String() string { return p.text }

// Match reports whether every reading of a path matches. The path is as the client sent it,
// and any query is ignored.
func (p *Pattern) Match(rawPath string) bool {
	path, _, _ := strings.Cut(rawPath, "?")
	switch {
	case !strings.HasPrefix(path, "/"):
		return false
	case p.text == "/**":
		return true
	case p.plain && isPlain(path):
		return reading{p.text, path}.matches()
	}
	return everyReading(reading{p.text, path}, reading.matches)
}

// Suggest returns a narrow pattern that matches a path, for telling a user which rule to add.
// It is ASCII without white space.
func Suggest(rawPath string) string {
	const maxLength = 512
	path, _, _ := strings.Cut(rawPath, "?")
	candidate := escapeUnprintable(path)
	for strings.Contains(candidate, "**") {
		candidate = strings.ReplaceAll(candidate, "**", "*")
	}
	prefix := candidate[:min(len(candidate), maxLength)]
	// A few tries bound the work that a long, odd path can cause.
	for range 8 {
		if len(candidate) <= maxLength {
			if p, err := Compile(candidate); err == nil && p.Match(path) {
				return candidate
			}
		}
		prefix = prefix[:max(strings.LastIndexByte(prefix, '/'), 0)]
		candidate = prefix + "/**"
	}
	return "/**"
}

// reading is what one server makes of a path, and would make of the pattern. Reading both
// alike lets /@scope%2fname allow itself without allowing /@scope/name.
type reading struct{ pattern, path string }

// Work is bounded: a path with more readings than this matches nothing.
const (
	maxReadings     = 1024
	maxReadingBytes = 1 << 20
)

// everyReading reports whether holds is true after any of the steps, in any order and however
// often, since a request may pass through several servers.
func everyReading(first reading, holds func(reading) bool) bool {
	found, size := []reading{first}, 0
	for i := 0; i < len(found); i++ {
		if size += len(found[i].path); i == maxReadings || size > maxReadingBytes || !holds(found[i]) {
			return false
		}
		for _, step := range steps {
			if next := (reading{step(found[i].pattern), step(found[i].path)}); next != found[i] && !slices.Contains(found, next) {
				found = append(found, next)
			}
		}
	}
	return true
}

// matches compares segment by segment. After a mismatch, the latest ** takes one more segment.
func (r reading) matches() bool {
	pattern, path := r.pattern, r.path
	var retry reading
	var canRetry bool
	for path != "" {
		want, restOfPattern := nextSegment(pattern)
		got, restOfPath := nextSegment(path)
		switch {
		case want == "**":
			pattern, retry, canRetry = restOfPattern, reading{restOfPattern, path}, true
		case pattern != "" && matchSegment(decodeAll(want), decodeAll(got)):
			pattern, path = restOfPattern, restOfPath
		case canRetry:
			_, retry.path = nextSegment(retry.path)
			pattern, path = retry.pattern, retry.path
		default:
			return false
		}
	}
	for pattern != "" {
		var want string
		if want, pattern = nextSegment(pattern); want != "**" {
			return false
		}
	}
	return true
}

// nextSegment splits a path that is empty or starts with a slash. So does the rest.
func nextSegment(path string) (segment, rest string) {
	path = strings.TrimPrefix(path, "/")
	if slash := strings.IndexByte(path, '/'); slash >= 0 {
		return path[:slash], path[slash:]
	}
	return path, ""
}

func matchSegment(pattern, text string) bool {
	literal, pattern, wild := strings.Cut(pattern, "*")
	// To most servers /users/ is /users, which /users/* does not allow.
	if !wild || text == "" {
		return !wild && text == literal
	}
	text, ok := strings.CutPrefix(text, literal)
	for ok {
		if literal, pattern, wild = strings.Cut(pattern, "*"); !wild {
			return strings.HasSuffix(text, literal)
		}
		_, text, ok = strings.Cut(text, literal)
	}
	return false
}
