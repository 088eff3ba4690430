package support

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/support/spelling"
)

// WriteMarkdown writes what becomes of every field, under a third-level heading for
// each message type.
func (c *Checker) WriteMarkdown(w io.Writer) error {
	var sections []string
	for _, name := range slices.Sorted(maps.Keys(c.tables)) {
		sections = append(sections, fmt.Sprintf("### %s\n\n%s", name, c.tables[name].markdown()))
	}
	_, err := io.WriteString(w, strings.Join(sections, "\n"))
	return err
}

// markdown gives one line to each group of fields that share a verdict and its text.
func (t Table) markdown() string {
	if t.message.Fields().Len() == 0 {
		return "It has no fields.\n"
	}
	return t.markdownLines("Honoured", honoured) + t.markdownLines("Harmless", harmless) + t.markdownLines("Refused", refused)
}

func (t Table) markdownLines(title string, v verdict) string {
	namesByText := make(map[string][]string)
	for i := range t.message.Fields().Len() {
		name := t.message.Fields().Get(i).Name()
		r := t.fields[name]
		if r.verdict != v {
			continue
		}
		shown := "`" + string(name) + "`"
		if len(r.values) > 0 {
			shown += " (only " + spelling.Alternatives(r.values) + ")"
		}
		namesByText[r.text] = append(namesByText[r.text], shown)
	}
	var lines strings.Builder
	for _, text := range slices.Sorted(maps.Keys(namesByText)) {
		fmt.Fprintf(&lines, "- **%s:** %s", title, strings.Join(namesByText[text], ", "))
		if text != "" {
			fmt.Fprintf(&lines, " (%s)", strings.NewReplacer("<", `\<`, "*", `\*`).Replace(text))
		}
		lines.WriteByte('\n')
	}
	return lines.String()
}
