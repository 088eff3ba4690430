package logging

import (
	"context"
	"io"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

const (
	componentKey  = "component"
	mainComponent = "main"
)

// Handler writes each record as one line, with one Write. A record's component is the
// attribute of that name, and "main" without one.
type Handler struct {
	out    *output
	format Format
	levels *Levels
	level  *slog.LevelVar // that of the component
	group  string         // the prefix of keys, such as "tls."
	fields fields
}

// NewHandler returns a handler with the [DefaultFormat]:
//
//	[2026-01-02 03:04:05.678][info][component] message key=value
func NewHandler(w io.Writer, level slog.Level) *Handler {
	format, _ := ParseFormat(DefaultFormat)
	return format.NewHandler(w, level)
}

// NewHandler returns a handler that writes lines of this format.
func (f Format) NewHandler(w io.Writer, level slog.Level) *Handler {
	levels := newLevels(level)
	return &Handler{out: &output{stream: w}, format: f, levels: levels, level: levels.of(mainComponent), fields: fields{component: mainComponent}}
}

// LevelsOf returns the levels that control log, or nil if its handler is not a [Handler].
func LevelsOf(log *slog.Logger) *Levels {
	if h, ok := log.Handler().(*Handler); ok {
		return h.levels
	}
	return nil
}

// Enabled implements [slog.Handler].
func (h *Handler) Enabled(_ context.Context, level slog.Level) bool { return level >= h.level.Level() }

// WithAttrs implements [slog.Handler].
func (h *Handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	derived := *h
	for _, attr := range attrs {
		derived.fields.add(h.group, attr)
	}
	if derived.fields.component != h.fields.component {
		derived.level = h.levels.of(ownName(derived.fields.component))
	}
	// With no spare capacity, records that append to the text never share memory.
	derived.fields.text = slices.Clip(derived.fields.text)
	return &derived
}

// WithGroup implements [slog.Handler].
func (h *Handler) WithGroup(name string) slog.Handler {
	derived := *h
	derived.group = subgroup(h.group, name)
	return &derived
}

// Handle implements [slog.Handler].
func (h *Handler) Handle(_ context.Context, record slog.Record) error {
	e := &entry{Record: record, fields: h.fields}
	record.Attrs(func(attr slog.Attr) bool {
		e.add(h.group, attr)
		return true
	})
	return h.out.add(h.format.append(make([]byte, 0, 64+len(e.Message)+len(e.text)), e))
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
