package explain

import (
	"fmt"
	"strings"
	"unicode"
)

// Verdict is what the proxy would do.
type Verdict string

// The verdicts.
const (
	Allowed Verdict = "allowed"
	Refused Verdict = "refused"
	// Undecided depends on something that the file and the question do not hold.
	Undecided Verdict = "undecided"
)

// Answer is a verdict, and the way to it.
type Answer struct {
	Verdict Verdict
	request string
	steps   []step
	// status is that of a refusal, or zero if the connection would be closed.
	status int
	// reason is one line, and advice may be several.
	reason, advice string
	doubts         []string
}

// step is one thing that applies, with its file and line if it has any.
type step struct{ label, text, place string }

func (a *Answer) String() string {
	var text strings.Builder
	line := func(format string, args ...any) { text.WriteString(legible(fmt.Sprintf(format, args...)) + "\n") }
	if a.Verdict == Refused && a.status != 0 {
		line("%s with %d: %s", a.Verdict, a.status, a.request)
	} else {
		line("%s: %s", a.Verdict, a.request)
	}
	row := func(s step) {
		if s.place != "" {
			s.text += "  (" + s.place + ")"
		}
		line("  %-13s %s", s.label, s.text)
	}
	for _, s := range a.steps {
		row(s)
	}
	for _, doubt := range a.doubts {
		row(step{label: "depends on", text: doubt})
	}
	if a.Verdict == Refused {
		row(step{label: "reason", text: a.reason})
		for adviceLine := range strings.Lines("\n" + a.advice) {
			line("%s", strings.TrimSuffix(adviceLine, "\n"))
		}
	}
	return strings.TrimRight(text.String(), "\n") + "\n"
}

// legible keeps a name from adding a line, or from commanding the terminal.
func legible(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsGraphic(r) {
			return '?'
		}
		return r
	}, text)
}
