// Package headeredit adds and removes headers as Envoy's HeaderValueOption and HeaderMutation
// lists say.
package headeredit

import (
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// Edits is what one place in the configuration, such as a virtual host, does to a request
// or a response. The zero value does nothing.
type Edits struct {
	remove []string
	add    []addition
}

// Advice is what to tell a user who tries to edit a header that the proxy owns.
type Advice struct {
	// Reserved is for Host and the pseudo-headers, and Framing for those such as Connection.
	Reserved, Framing string
}

type addition struct {
	name string
	// template is nil if the value is constant.
	template  *format.Template
	constant  string
	action    corev3.HeaderValueOption_HeaderAppendAction
	keepEmpty bool
	oneLine   bool
}

// Remove compiles a list of headers to remove. s is the list's position.
func (e *Edits) Remove(s compile.Scope, names []string, advice Advice) {
	for i, name := range names {
		e.remove = append(e.remove, editableName(s.Index(i), name, advice))
	}
}

// Add compiles a list of headers to add. s is the list's position.
func (e *Edits) Add(s compile.Scope, options []*corev3.HeaderValueOption, advice Advice) {
	for i, option := range options {
		e.add = append(e.add, compileAddition(s.Index(i), option, advice))
	}
}

func compileAddition(s compile.Scope, cfg *corev3.HeaderValueOption, advice Advice) addition {
	a := addition{
		name:      editableName(s.Field("header").Field("key"), cfg.GetHeader().GetKey(), advice),
		action:    cfg.GetAppendAction(),
		keepEmpty: cfg.GetKeepEmptyValue(),
	}
	a.oneLine = isOneLine(a.name)
	if a.name != "host" && codec.IsFramingField(a.name) {
		s.Warn("the proxy writes " + a.name + " itself for each hop, so this value is never sent; " + advice.Framing)
	}
	if legacy := cfg.GetAppend(); legacy != nil {
		if a.action != corev3.HeaderValueOption_APPEND_IF_EXISTS_OR_ADD {
			s.Field("append").Fail("append and append_action are both set", "keep append_action alone")
		} else if !legacy.GetValue() {
			a.action = corev3.HeaderValueOption_OVERWRITE_IF_EXISTS_OR_ADD
		}
	}
	at, text := s.Field("header").Field("value"), cfg.GetHeader().GetValue()
	if !httpguts.ValidHeaderFieldValue(text) {
		at.Fail("the value has a line break or another control character", `remove it; in YAML, ">-" and "|-" leave out the last line break`)
	}
	a.template = format.Compile(at, text)
	if constant, ok := a.template.Constant(); ok {
		a.template, a.constant = nil, TrimSpace(constant)
	}
	return a
}

func editableName(s compile.Scope, name string, advice Advice) string {
	if strings.HasPrefix(name, ":") || strings.EqualFold(name, "host") {
		s.Failf(advice.Reserved, "header %q cannot be added or removed", name)
		return name
	}
	return compile.HeaderName(s, name)
}

// Apply removes, overwrites and then appends. Every value and every condition is worked
// out before any header is added, so the additions do not see each other.
func (e *Edits) Apply(header *message.Header, in format.Input) {
	for _, name := range e.remove {
		header.Del(name)
	}
	type change struct {
		*addition
		field message.Field
	}
	changes := make([]change, 0, 8)
	for i := range e.add {
		if field, ok := e.add[i].evaluate(header, in); ok {
			changes = append(changes, change{&e.add[i], field})
		}
	}
	for _, c := range changes {
		if c.overwrites() {
			header.SetField(c.field)
		}
	}
	for _, c := range changes {
		if !c.overwrites() {
			c.write(header, c.field)
		}
	}
}

func (a *addition) write(header *message.Header, field message.Field) {
	switch {
	case a.overwrites():
		header.SetField(field)
	case a.oneLine:
		AppendToLine(header, field)
	default:
		header.AddField(field)
	}
}

func (a *addition) overwrites() bool {
	return a.action == corev3.HeaderValueOption_OVERWRITE_IF_EXISTS || a.action == corev3.HeaderValueOption_OVERWRITE_IF_EXISTS_OR_ADD
}

func (a *addition) evaluate(header *message.Header, in format.Input) (field message.Field, ok bool) {
	if (a.action == corev3.HeaderValueOption_ADD_IF_ABSENT && header.Has(a.name)) ||
		(a.action == corev3.HeaderValueOption_OVERWRITE_IF_EXISTS && !header.Has(a.name)) {
		return field, false
	}
	field = message.Field{Name: a.name, Value: a.constant}
	if a.template != nil {
		value, credential := a.template.Header(in)
		field.Value = TrimSpace(value)
		if credential {
			if in.Response != nil {
				return message.Field{}, false // The client must never see a credential.
			}
			field.Secrecy = message.Credential
		}
	}
	return field, field.Value != "" || a.keepEmpty
}

// AppendToLine joins field to the values that are there. The line is as secret as any part of it.
func AppendToLine(header *message.Header, field message.Field) {
	if existing, _ := header.Joined(field.Name); existing != "" {
		if field.Value != "" {
			existing += ","
		}
		field.Value = existing + field.Value
	}
	for _, other := range header.Fields() {
		if other.Name == field.Name {
			field.Secrecy = max(field.Secrecy, other.Secrecy)
		}
	}
	header.SetField(field)
}

// isOneLine reports whether Envoy appends to the header with a comma rather than a second
// line. A peer that reads only the first line would otherwise miss the configured value.
func isOneLine(name string) bool {
	switch name {
	case "accept", "accept-encoding", "authorization", "cache-control", "content-encoding", "content-type",
		"date", "etag", "location", "origin", "referer", "server", "user-agent", "vary", "via",
		"x-forwarded-client-cert", "x-forwarded-for", "x-forwarded-host", "x-forwarded-port", "x-forwarded-proto", "x-request-id":
		return true
	}
	return false
}

// TrimSpace removes what HTTP/2 forbids at the ends of a value.
func TrimSpace(value string) string { return strings.Trim(value, " \t") }
