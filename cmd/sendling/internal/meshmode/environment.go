package meshmode

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/support/spelling"
	"github.com/sendling/sendling/internal/textfile"
)

// environment reads variables, and carries on after a mistake. It quotes no value, since any may be a secret.
type environment struct {
	values   map[string]string
	asked    map[string]bool
	problems []error
	notes    []string
}

// setting is a value, and the name of the variable or flag that gives it.
type setting struct{ Name, Value string }

func (s setting) or(fallback string) setting { return setting{s.Name, cmp.Or(s.Value, fallback)} }

func newEnvironment(environ []string) *environment {
	e := &environment{values: make(map[string]string), asked: make(map[string]bool)}
	// Of two with one name, os.LookupEnv gives the first.
	for _, entry := range slices.Backward(environ) {
		name, value, _ := strings.Cut(entry, "=")
		// A file of variables leaves its carriage returns and spaces in them. Several lines keep their indentation.
		if trimmed := textfile.Trim(value); !strings.Contains(trimmed, "\n") {
			value = trimmed
		}
		e.values[name] = value
	}
	return e
}

func (e *environment) fail(name, cause, fix string) {
	e.problems = append(e.problems, fmt.Errorf("%s: %s; %s", printable(name), cause, fix))
}

func (e *environment) note(name, text string) { e.notes = append(e.notes, printable(name)+": "+text) }

// text takes an empty variable for one that is not set.
func (e *environment) text(name string) string {
	e.asked[name] = true
	return e.values[name]
}

func (e *environment) isEmpty(name string) bool {
	value, set := e.values[name]
	return set && value == ""
}

// first returns the first that is set, or else the last.
func (e *environment) first(names ...string) (s setting) {
	for _, name := range names {
		if s = (setting{name, e.text(name)}); s.Value != "" {
			break
		}
	}
	return s
}

// withPrefix returns the names in order.
func (e *environment) withPrefix(prefix string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(e.values)), func(name string) bool { return !strings.HasPrefix(name, prefix) })
}

func (e *environment) boolean(name string, fallback bool) bool {
	value, err := strconv.ParseBool(cmp.Or(e.text(name), strconv.FormatBool(fallback)))
	if err != nil {
		e.fail(name, "this is neither true nor false", "write one of those")
		return fallback
	}
	return value
}

// number returns zero if the variable is not set.
func (e *environment) number(name string, least, most uint32) uint32 {
	text, base := e.text(name), 10
	if text == "" {
		return 0
	}
	if digits, hexadecimal := strings.CutPrefix(text, "0x"); hexadecimal {
		text, base = digits, 16
	}
	value, err := strconv.ParseUint(text, base, 32)
	if err != nil || uint32(value) < least || uint32(value) > most {
		e.fail(name, "this is not a number in range", fmt.Sprintf("write one from %d to %d", least, most))
		return 0
	}
	return uint32(value)
}

// duration returns zero if the variable is not set. As in ztunnel, it also takes days, and seconds without a unit.
func (e *environment) duration(name string, least time.Duration) time.Duration {
	text := strings.ReplaceAll(e.text(name), " ", "")
	if text == "" {
		return 0
	}
	if _, err := strconv.ParseUint(text, 10, 32); err == nil {
		text += "s"
	}
	days, rest, _ := strings.Cut(text, "d")
	if count, err := strconv.ParseUint(days, 10, 16); err == nil {
		text = fmt.Sprint(count*24, "h", rest)
	}
	value, err := time.ParseDuration(text)
	switch {
	case err != nil:
		e.fail(name, "this is not a length of time", "write it like 30s, 5m or 24h")
	case value < least:
		e.fail(name, "this is too short", fmt.Sprint("give at least ", least))
	}
	return value
}

// header is one whose value a variable holds.
type header struct {
	Key, Variable string
	// Plain says that Value is no secret, and may stand in the bootstrap.
	Plain bool
	Value string
}

// headers returns those of the variables with a prefix, in lower case.
func (e *environment) headers(prefix string) (all []header) {
	for _, name := range e.withPrefix(prefix) {
		key, value := strings.ToLower(name[len(prefix):]), strings.TrimSpace(e.text(name))
		switch {
		case key == "" || strings.Trim(key, "abcdefghijklmnopqrstuvwxyz0123456789-_.") != "":
			e.fail(name, "what follows "+prefix+" is not a header's name", "use letters, digits, hyphens and underscores")
		case !httpguts.ValidHeaderFieldValue(value):
			e.fail(name, "this cannot be a header's value", "remove control characters")
		default:
			all = append(all, header{Key: key, Variable: name, Plain: value == ""})
		}
	}
	return all
}

// noteUnknown comes last, and catches misspellings of our own variables.
func (e *environment) noteUnknown() {
	for _, name := range e.withPrefix("SENDLING_") {
		if e.asked[name] {
			continue
		}
		text := "there is no such setting"
		if near, ok := spelling.Nearest(name, slices.Sorted(maps.Keys(e.asked))); ok {
			text += "; did you mean " + near + "?"
		}
		e.note(name, text)
	}
}

// idle notes each of the variables that is set.
func (e *environment) idle(why string, names ...string) {
	for _, name := range names {
		if e.text(name) != "" {
			e.note(name, "it has no effect, as "+why)
		}
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// printable keeps a name to one line, and to what can stand in a comment.
func printable(name string) string {
	return strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' || r == '"' || r == '#' {
			return '?'
		}
		return r
	}, name)
}
