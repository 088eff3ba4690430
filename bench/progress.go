package main

import (
	"fmt"
	"io"
	"os"
	"time"
)

// progress is one line that is rewritten on a terminal, and a line now and then elsewhere.
type progress struct {
	out          io.Writer
	terminal     bool
	began, shown time.Time
	// heading names the scenario.
	heading, shownHeading string
}

func newProgress(out *os.File) *progress {
	info, err := out.Stat()
	terminal := err == nil && info.Mode()&os.ModeCharDevice != 0 && os.Getenv("TERM") != "dumb"
	return &progress{out: out, terminal: terminal, began: time.Now()}
}

func (p *progress) show(format string, args ...any) {
	line := fmt.Sprintf("%v %s: %s", time.Since(p.began).Truncate(time.Second), p.heading, fmt.Sprintf(format, args...))
	if p.terminal {
		// A line that wraps cannot be rewritten.
		fmt.Fprintf(p.out, "\r\x1b[K%.79s", line)
	} else if p.heading != p.shownHeading || time.Since(p.shown) > 10*time.Second {
		fmt.Fprintln(p.out, line)
		p.shown, p.shownHeading = time.Now(), p.heading
	}
}

// clear makes way for other output.
func (p *progress) clear() {
	if p.terminal {
		fmt.Fprint(p.out, "\r\x1b[K")
	}
}
