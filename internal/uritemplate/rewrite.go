package uritemplate

import (
	"errors"
	"fmt"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	rewritev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/path/rewrite/uri_template/v3"

	"github.com/sendling/sendling/internal/compile"
)

// Rewrite makes a new path out of the variables of a [Template].
type Rewrite struct {
	from *Template
	// to is in the form that package regexp expands.
	to string
}

// CompileRewrite compiles an extension that holds a UriTemplateRewriteConfig.
func (t *Template) CompileRewrite(s compile.Scope, extension *corev3.TypedExtensionConfig) Rewrite {
	var cfg rewritev3.UriTemplateRewriteConfig
	if s = s.Field("typed_config"); !compile.Unpack(s, extension.GetTypedConfig(), &cfg) || t == nil {
		return Rewrite{}
	}
	to, err := t.parseRewrite(cfg.GetPathTemplateRewrite())
	if err != nil {
		s.Field("path_template_rewrite").Fail(err.Error(), "write it as in /v2/{name}, with the variables of the route's path_template")
	}
	return Rewrite{from: t, to: to}
}

func (t *Template) parseRewrite(text string) (string, error) {
	if !strings.HasPrefix(text, "/") || strings.Contains(text, "//") {
		return "", errors.New(`the path must start with "/", and cannot hold "//"`)
	}
	var to strings.Builder
	for {
		literal, rest, opened := strings.Cut(text, "{")
		if !consistsOf(literal, segmentPunctuation+"/") {
			return "", fmt.Errorf("%q cannot be part of a path", literal)
		}
		to.WriteString(strings.ReplaceAll(literal, "$", "$$"))
		if !opened {
			return to.String(), nil
		}
		name, rest, closed := strings.Cut(rest, "}")
		if !closed {
			return "", errors.New(`a "{" is not closed`)
		}
		if t.re.SubexpIndex(name) < 0 {
			return "", fmt.Errorf("the route's template has no variable %q", name)
		}
		to.WriteString("${" + name + "}")
		text = rest
	}
}

// Apply takes a path without its query. It returns false if that does not fit the template.
func (r Rewrite) Apply(path string) (string, bool) {
	groups := r.from.re.FindStringSubmatchIndex(path)
	if groups == nil {
		return "", false
	}
	return string(r.from.re.ExpandString(nil, r.to, path, groups)), true
}
