package compile

import (
	"strconv"
	"strings"
)

// Path names a field, as in `filter_chains[0].filters[1].typed_config.providers["a"]`.
// The fields of an Any follow its name directly, as they do in YAML.
type Path string

// Field appends a field's name.
func (p Path) Field(name string) Path {
	if p == "" {
		return Path(name)
	}
	return p + "." + Path(name)
}

// Index appends a list index.
func (p Path) Index(i int) Path { return p + "[" + Path(strconv.Itoa(i)) + "]" }

// Key appends a map key.
func (p Path) Key(key string) Path { return p + Path("["+strconv.Quote(key)+"]") }

// Within reports whether p is outer or lies below it.
func (p Path) Within(outer Path) bool {
	rest, ok := strings.CutPrefix(string(p), string(outer))
	return ok && (outer == "" || rest == "" || rest[0] == '.' || rest[0] == '[')
}

// Problem is a reason to refuse a resource.
type Problem struct {
	Path       Path
	Cause, Fix string
}

func (p *Problem) Error() string { return string(p.Path) + ": " + p.Cause + "; " + p.Fix }

// Note is a remark about a field that refuses nothing.
type Note struct {
	Path Path
	Text string
	// Harmless is true if the field is left out, and false if it only earns a warning.
	Harmless bool
}
