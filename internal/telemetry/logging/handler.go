package logging

import (
	"context"
	"io"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unicode/utf8"
)

const componentKey = "component"

// NewHandler returns a handler that writes each record as one line, with one Write:
//
//	[2026-01-02 03:04:05.678][info][component] message key=value
//
// The component is the attribute of that name, and "main" without one.
func NewHandler(w io.Writer, level slog.Leveler) slog.Handler {
	return &handler{out: &output{w: w}, level: level, fields: fields{component: "main"}}
}

type handler struct {
	out    *output
	level  slog.Leveler
	group  string // the prefix of keys, such as "tls."
	fields fields
}

// output is shared by a handler and those derived from it.
type output struct {
	mu sync.Mutex
	w  io.Writer
}

func (h *handler) Enabled(_ context.Context, level slog.Level) bool { return level >= h.level.Level() }

func (h *handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	derived := *h
	for _, attr := range attrs {
		derived.fields.add(h.group, attr)
	}
	// With no spare capacity, records that append to the text never share memory.
	derived.fields.text = slices.Clip(derived.fields.text)
	return &derived
}

func (h *handler) WithGroup(name string) slog.Handler {
	derived := *h
	derived.group = subgroup(h.group, name)
	return &derived
}

func (h *handler) Handle(_ context.Context, record slog.Record) error {
	all := h.fields
	record.Attrs(func(attr slog.Attr) bool {
		all.add(h.group, attr)
		return true
	})

	line := make([]byte, 0, 64+len(record.Message)+len(all.text))
	if !record.Time.IsZero() {
		line = record.Time.AppendFormat(line, "[2006-01-02 15:04:05.000]")
	}
	line = append(line, "["+levelName(record.Level)+"]["...)
	line = append(appendEscaped(line, all.component), "] "...)
	line = appendEscaped(line, record.Message)
	line = append(append(line, all.text...), '\n')

	h.out.mu.Lock()
	defer h.out.mu.Unlock()
	_, err := h.out.w.Write(line)
	return err
}

// fields are attributes, ready to be written.
type fields struct {
	component string
	text      []byte
}

func (f *fields) add(group string, attr slog.Attr) {
	attr.Value = attr.Value.Resolve()
	switch {
	case attr.Equal(slog.Attr{}):
	case attr.Value.Kind() == slog.KindGroup:
		for _, member := range attr.Value.Group() {
			f.add(subgroup(group, attr.Key), member)
		}
	case group == "" && attr.Key == componentKey:
		f.component = attr.Value.String()
	default:
		f.text = appendWord(append(f.text, ' '), group+attr.Key)
		f.text = appendWord(append(f.text, '='), attr.Value.String())
	}
}

func subgroup(group, name string) string {
	if name == "" {
		return group
	}
	return group + name + "."
}

// appendWord quotes text that could otherwise pass for further attributes.
func appendWord(line []byte, text string) []byte {
	if text == "" || strings.ContainsAny(text, ` ="`) || strings.ContainsFunc(text, needsEscape) {
		return strconv.AppendQuote(line, text)
	}
	return append(line, text...)
}

// appendEscaped keeps text from starting a line of its own or steering a terminal.
func appendEscaped(line []byte, text string) []byte {
	for _, r := range text {
		if needsEscape(r) {
			quoted := strconv.QuoteRuneToASCII(r)
			line = append(line, quoted[1:len(quoted)-1]...)
		} else {
			line = utf8.AppendRune(line, r)
		}
	}
	return line
}

func needsEscape(r rune) bool { return r == utf8.RuneError || !strconv.IsPrint(r) }
