package run

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret/tokentext"
	"github.com/sendling/sendling/internal/shortfile"
)

// shortestEmbedded is the length from which a secret is looked for within other text. A shorter
// one may be there by chance.
const shortestEmbedded = 8

// mask puts placeholders where secrets are.
type mask struct {
	byVariable, byValue map[string]string
	embedded            *strings.Replacer
}

func newMask(cfg *configuration, environ environment) *mask {
	m := &mask{byVariable: make(map[string]string), byValue: make(map[string]string)}
	for _, i := range cfg.inventory.of(secretVariable, publicVariable, secretFile) {
		placeholder, value := shortfile.Placeholder(i.owner), ""
		if i.isValue {
			placeholder = cmp.Or(cfg.inventory.placeholders[i.owner], placeholder)
		}
		// Of several secrets with one variable, the one whose placeholder an entry swaps comes first.
		_, isSwapped := cfg.inventory.placeholders[i.owner]
		note := func(table map[string]string, key string) {
			if key != "" && (table[key] == "" || isSwapped && i.isValue) {
				table[key] = placeholder
			}
		}
		if i.kind != secretFile {
			note(m.byVariable, foldName(i.where))
			value, _ = environ.lookup(i.where)
		} else if isRegular(i.where) {
			text, _ := compile.ReadFile(i.where)
			value = tokentext.Trim(text)
		}
		if i.kind != publicVariable {
			note(m.byValue, tokentext.Trim([]byte(value)))
		}
	}
	var pairs []string
	for _, value := range slices.SortedFunc(maps.Keys(m.byValue), func(a, b string) int { return len(b) - len(a) }) {
		if len(value) >= shortestEmbedded {
			pairs = append(pairs, value, m.byValue[value])
		}
	}
	m.embedded = strings.NewReplacer(pairs...)
	return m
}

func (m *mask) within(text string) string { return m.embedded.Replace(text) }

func (m *mask) environment(original environment) environment {
	masked := make(environment, 0, len(original))
	for _, variable := range original {
		name, value, _ := strings.Cut(variable, "=")
		masked = append(masked, name+"="+cmp.Or(m.byVariable[foldName(name)], m.byValue[strings.TrimSpace(value)], m.within(value)))
	}
	return masked
}
