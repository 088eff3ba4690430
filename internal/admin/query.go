package admin

import (
	"cmp"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

// query holds the first value of each parameter.
type query map[string]string

// parseQuery leaves "+", ";" and a stray "%" alone, unlike net/url: launchers put regular
// expressions into the URL unescaped.
func parseQuery(raw string) query {
	q := make(query)
	for pair := range strings.SplitSeq(raw, "&") {
		name, value, _ := strings.Cut(pair, "=")
		if unescaped, err := url.PathUnescape(value); err == nil {
			value = unescaped
		}
		if name != "" && !q.has(name) {
			q[name] = value
		}
	}
	return q
}

func (q query) has(name string) bool {
	_, ok := q[name]
	return ok
}

// allowOnly refuses a parameter that would otherwise be ignored.
func (q query) allowOnly(names ...string) *refusal {
	for _, name := range slices.Sorted(maps.Keys(q)) {
		if !slices.Contains(names, name) {
			return badRequest("parameter %q is not supported; this page takes %s", name, cmp.Or(strings.Join(names, ", "), "none"))
		}
	}
	return nil
}

// pattern compiles a parameter. An absent one gives the empty expression.
func (q query) pattern(name string) (*regexp.Regexp, *refusal) {
	pattern, err := regexp.Compile(q[name])
	if err != nil {
		return nil, badRequest("Invalid re2 regex in %s: %v", name, err)
	}
	return pattern, nil
}
