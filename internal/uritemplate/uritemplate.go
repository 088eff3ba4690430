// Package uritemplate matches and rewrites paths by Envoy's URI templates, such as
// /videos/{id}/{file=**}.m3u8.
package uritemplate

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	matchv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/path/match/uri_template/v3"
	rewritev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/path/rewrite/uri_template/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&matchv3.UriTemplateMatchConfig{}, "path_template"),
		support.Honour(&rewritev3.UriTemplateRewriteConfig{}, "path_template_rewrite"),
	}
}

const (
	// segmentPunctuation is what RFC 3986 allows in a segment besides letters and digits.
	segmentPunctuation = `._~%!$&'()+,;:@=*-`
	oneSegment         = `[a-zA-Z0-9` + segmentPunctuation + `]+`
	anySegments        = `[a-zA-Z0-9/` + segmentPunctuation + `]*`

	maxVariables, maxNameLength = 5, 16
)

// Template is a compiled path_template. A nil one, which stands for a refused one, matches nothing.
type Template struct{ re *regexp.Regexp }

// Compile compiles an extension that holds a UriTemplateMatchConfig.
func Compile(s compile.Scope, extension *corev3.TypedExtensionConfig) *Template {
	var cfg matchv3.UriTemplateMatchConfig
	if s = s.Field("typed_config"); !compile.Unpack(s, extension.GetTypedConfig(), &cfg) {
		return nil
	}
	t, err := parse(cfg.GetPathTemplate())
	if err != nil {
		s.Field("path_template").Fail(err.Error(), "write it as in /users/*/files/{name}/{rest=**}.txt")
	}
	return t
}

// Matches reports whether the whole of a path, up to any query or fragment, fits the template.
func (t *Template) Matches(path string) bool {
	if end := strings.IndexAny(path, "?#"); end >= 0 {
		path = path[:end]
	}
	return t != nil && t.re.MatchString(path)
}

// Expression returns the regular expression that the template stands for, or "" if t is nil.
func (t *Template) Expression() string {
	if t == nil {
		return ""
	}
	return t.re.String()
}

// Inclusive returns t with wildcards that take any character, not just those that a path ought to have.
func (t *Template) Inclusive() *Template {
	if t == nil {
		return nil
	}
	return &Template{regexp.MustCompile(strings.NewReplacer(oneSegment, `[^/]+`, anySegments, `(?s:.*)`).Replace(t.re.String()))}
}

// parser turns a template into a regular expression.
type parser struct {
	expression strings.Builder
	names      []string
	// openEnded is true after "**", which no other wildcard may follow.
	openEnded bool
}

func parse(text string) (*Template, error) {
	if !strings.HasPrefix(text, "/") {
		return nil, errors.New(`the template does not start with "/"`)
	}
	var p parser
	for text != "" {
		p.expression.WriteByte('/')
		if text = text[1:]; text == "" {
			break
		}
		var err error
		if text, err = p.segment(text); err != nil {
			return nil, err
		}
		if text != "" && text[0] != '/' {
			if strings.Contains(text, "/") {
				return nil, errors.New("only the last segment can have text after a wildcard or a variable")
			}
			if text, err = p.literal(text); err != nil {
				return nil, err
			}
		}
	}
	re, err := regexp.Compile("^" + p.expression.String() + "$")
	if err != nil {
		return nil, err
	}
	return &Template{re}, nil
}

// segment, like the methods that it calls, reads from the start of text and returns the rest.
func (p *parser) segment(text string) (string, error) {
	if text[0] == '{' {
		return p.variable(text[1:])
	}
	return p.wildcardOrLiteral(text)
}

func (p *parser) wildcardOrLiteral(text string) (string, error) {
	rest, wild := strings.CutPrefix(text, "*")
	switch {
	case !wild:
		return p.literal(text)
	case p.openEnded:
		return "", errors.New(`a wildcard or a variable follows "**"`)
	}
	if rest, p.openEnded = strings.CutPrefix(rest, "*"); p.openEnded {
		p.expression.WriteString(anySegments)
	} else {
		p.expression.WriteString(oneSegment)
	}
	return rest, nil
}

func (p *parser) literal(text string) (string, error) {
	literal, _, _ := strings.Cut(text, "/")
	if literal == "" || !consistsOf(literal, segmentPunctuation) {
		return "", fmt.Errorf("%q cannot be a segment of a path", literal)
	}
	p.expression.WriteString(regexp.QuoteMeta(literal))
	return text[len(literal):], nil
}

func (p *parser) variable(text string) (string, error) {
	inside, rest, closed := strings.Cut(text, "}")
	name, pattern, hasPattern := strings.Cut(inside, "=")
	switch {
	case !closed:
		return "", errors.New(`a "{" is not closed`)
	case name == "" || len(name) > maxNameLength || !isLetter(rune(name[0])) || !consistsOf(name, "_"):
		return "", fmt.Errorf("%q cannot name a variable, which takes a letter and then up to %d letters, digits or underscores", name, maxNameLength-1)
	case slices.Contains(p.names, name):
		return "", fmt.Errorf("variable %q is there twice", name)
	case len(p.names) == maxVariables:
		return "", fmt.Errorf("there are more than %d variables", maxVariables)
	case !hasPattern:
		pattern = "*"
	}
	p.names = append(p.names, name)
	p.expression.WriteString("(?P<" + name + ">")
	for i, part := range strings.Split(pattern, "/") {
		if i > 0 {
			p.expression.WriteByte('/')
		}
		if extra, err := p.wildcardOrLiteral(part); err != nil {
			return "", err
		} else if extra != "" {
			return "", fmt.Errorf("variable %q has text after a wildcard", name)
		}
	}
	p.expression.WriteByte(')')
	return rest, nil
}

func isLetter(r rune) bool { return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' }

// consistsOf reports whether text has only letters, digits and the given punctuation.
func consistsOf(text, punctuation string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool {
		return !isLetter(r) && (r < '0' || r > '9') && !strings.ContainsRune(punctuation, r)
	})
}
