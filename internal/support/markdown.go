package support

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sendling/sendling/internal/support/spelling"
)

// WriteMarkdown lists the fields that are accepted, in one table for each protobuf package,
// under a third-level heading.
func (c *Checker) WriteMarkdown(w io.Writer) error {
	rows := make(map[protoreflect.FullName]string)
	for _, name := range slices.Sorted(maps.Keys(c.tables)) {
		table, _ := c.table(name)
		pkg := table.message.ParentFile().Package()
		rows[pkg] += fmt.Sprintf("| %s | %s | %s |\n",
			strings.TrimPrefix(string(name), string(pkg)+"."), table.markdownCell(honoured), table.markdownCell(harmless))
	}
	var page strings.Builder
	page.WriteString("A type or field that is not listed is refused.\n")
	for _, pkg := range slices.Sorted(maps.Keys(rows)) {
		fmt.Fprintf(&page, "\n### %s\n\n| Message | Honoured | Harmless, and left out |\n|---|---|---|\n%s", pkg, rows[pkg])
	}
	_, err := io.WriteString(w, page.String())
	return err
}

// markdownCell gives one line to each group of fields that share the verdict and its reason.
func (t Table) markdownCell(v verdict) string {
	namesByReason := make(map[string][]string)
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
		namesByReason[r.text] = append(namesByReason[r.text], shown)
	}
	var lines []string
	for _, reason := range slices.Sorted(maps.Keys(namesByReason)) {
		line := strings.Join(namesByReason[reason], ", ")
		if reason != "" {
			line += ": " + strings.NewReplacer("<", `\<`, "*", `\*`, "|", `\|`).Replace(reason)
		}
		lines = append(lines, line)
	}
	return strings.Join(lines, "<br>")
}
