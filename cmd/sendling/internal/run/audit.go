package run

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"go.yaml.in/yaml/v3"

	"github.com/sendling/sendling/internal/egress/audit"
)

// mostLearned bounds what a command can make us remember.
const mostLearned = 10_000

// auditor takes the proxy's audit lines.
type auditor struct {
	console *console
	// json is nil if the lines are not kept.
	json *os.File

	mu      sync.Mutex
	partial []byte
	failed  bool
	// learned is nil unless the entry for every host is ours.
	learned map[entry]bool
}

// entry is an unlisted destination that the command asked for.
type entry struct {
	destination string
	// refused is true if its address is one that the file must allow.
	refused bool
}

func openAudit(where string, console *console, learns bool) (a *auditor, err error) {
	a = &auditor{console: console}
	if learns {
		a.learned = make(map[entry]bool)
	}
	if where == "stderr" {
		a.json = os.Stderr
	} else if where != "" {
		if a.json, err = os.OpenFile(where, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err != nil {
			return nil, fmt.Errorf("cannot keep the audit lines: %w; name a writable file", err)
		}
	}
	return a, nil
}

func (a *auditor) close() {
	if a.json != nil && a.json != os.Stderr {
		_ = a.json.Close()
	}
}

func (a *auditor) Write(p []byte) (int, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.partial = append(a.partial, p...)
	whole := a.partial[:bytes.LastIndexByte(a.partial, '\n')+1]
	if a.json != nil {
		if _, err := a.json.Write(whole); err != nil && !a.failed {
			a.failed = true
			a.console.say("warning: audit lines are being lost: %v", err)
		}
	}
	for text := range bytes.Lines(whole) {
		if line, ok := audit.Parse(text); ok {
			a.learn(line)
			a.explain(line)
		}
	}
	a.partial = slices.Delete(a.partial, 0, len(whole))
	return len(p), nil
}

func (a *auditor) explain(line audit.Line) {
	// Some clients, such as git, send their password only once they are asked for it.
	if a.json == os.Stderr || line.Reason == "" || line.Reason == audit.Abandoned || line.Reason == audit.Unauthenticated {
		return
	}
	outcome, fix := "refused", ""
	if line.Decision == audit.Allow {
		outcome = "could not send"
	}
	if line.Fix != "" {
		fix = "; fix: " + onOneLine(line.Fix)
	}
	request := strings.TrimSpace(line.Method + " " + line.Destination + line.Path)
	a.console.say("%s %s: %s%s", outcome, cmp.Or(request, "a request"), strings.TrimSuffix(cmp.Or(line.Detail, string(line.Reason)), "."), fix)
}

// onOneLine returns YAML in its flow style, or the words of a comment.
func onOneLine(fix string) string {
	var document yaml.Node
	if yaml.Unmarshal([]byte(fix), &document) == nil && len(document.Content) == 1 {
		document.Content[0].Style = yaml.FlowStyle
		if text, err := yaml.Marshal(document.Content[0]); err == nil {
			fix = "add " + strings.TrimSuffix(strings.TrimPrefix(string(text), "{"), "}\n")
		}
	}
	return strings.Join(strings.Fields(strings.TrimPrefix(fix, "#")), " ")
}

func (a *auditor) learn(line audit.Line) {
	refused := line.Reason == audit.AddressRefused
	if a.learned == nil || line.Upstream != everyHost || len(a.learned) >= mostLearned || line.Decision == audit.Deny && !refused {
		return
	}
	a.learned[entry{destination: line.Destination, refused: refused}] = true
}

func (a *auditor) printLearned(file string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.learned) == 0 {
		a.console.say("the command asked for no host that %s does not list", file)
		return
	}
	var texts []string
	for e := range a.learned {
		texts = append(texts, e.yaml())
	}
	slices.Sort(texts)
	if len(a.learned) == mostLearned {
		a.console.say("warning: only the first %d hosts were noted; --audit keeps them all", mostLearned)
	}
	a.console.say("the command asked for these hosts; add those that it should reach to %s", file)
	_, _ = io.WriteString(a.console.to, "upstreams:\n"+strings.Join(texts, ""))
}

func (e entry) yaml() string {
	host := strconv.Quote(strings.TrimSuffix(e.destination, ":443"))
	if e.refused {
		return "  # - host: " + host + "  # refused, since its address is not public\n"
	}
	return "  - host: " + host + "\n"
}
