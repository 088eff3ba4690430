package route

import (
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// headerEdits holds the levels that change anything, in the order in which they apply.
type headerEdits []levelEdits

// levelEdits is what one level, such as a virtual host, does to a request or a response.
type levelEdits struct {
	remove []string
	add    []addition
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

func (h headerEdits) apply(header *message.Header, in format.Input) {
	for i := range h {
		h[i].apply(header, in)
	}
}

// apply removes, overwrites and then appends. Every value and every condition is worked
// out before any header is added, so the additions of one level do not see each other.
func (l *levelEdits) apply(header *message.Header, in format.Input) {
	for _, name := range l.remove {
		header.Del(name)
	}
	type change struct {
		*addition
		field message.Field
	}
	changes := make([]change, 0, 8)
	for i := range l.add {
		if field, ok := l.add[i].evaluate(header, in); ok {
			changes = append(changes, change{&l.add[i], field})
		}
	}
	for _, c := range changes {
		if c.overwrites() {
			header.SetField(c.field)
		}
	}
	for _, c := range changes {
		switch {
		case c.overwrites():
		case c.oneLine:
			appendToLine(header, c.field)
		default:
			header.AddField(c.field)
		}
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
		field.Value = trimSpace(value)
		if credential {
			if in.Response != nil {
				return message.Field{}, false // The client must never see a credential.
			}
			field.Secrecy = message.Credential
		}
	}
	return field, field.Value != "" || a.keepEmpty
}

// appendToLine joins field to the values that are there. The line is as secret as any part of it.
func appendToLine(header *message.Header, field message.Field) {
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

// trimSpace removes what HTTP/2 forbids at the ends of a value.
func trimSpace(value string) string { return strings.Trim(value, " \t") }

// compileEdits compiles the two fields of a level whose names start with side: "request" or "response".
func compileEdits(s compile.Scope, side string, add []*corev3.HeaderValueOption, remove []string) headerEdits {
	if len(add) == 0 && len(remove) == 0 {
		return nil
	}
	var edits levelEdits
	for i, name := range remove {
		edits.remove = append(edits.remove, editableName(s.Field(side+"_headers_to_remove").Index(i), name))
	}
	for i, option := range add {
		at := s.Field(side + "_headers_to_add").Index(i)
		if side == "response" {
			refuseEnvironment(at.Field("header").Field("value"), option.GetHeader().GetValue(), "the client would see it")
		}
		edits.add = append(edits.add, compileAddition(at, option))
	}
	return headerEdits{edits}
}

func compileAddition(s compile.Scope, cfg *corev3.HeaderValueOption) addition {
	a := addition{
		name:      editableName(s.Field("header").Field("key"), cfg.GetHeader().GetKey()),
		action:    cfg.GetAppendAction(),
		keepEmpty: cfg.GetKeepEmptyValue(),
	}
	a.oneLine = isOneLine(a.name)
	if a.name != "host" && codec.IsFramingField(a.name) {
		s.Warn("the proxy writes " + a.name + " itself for each hop, so this value is never sent; " +
			"use max_requests_per_connection to close connections, and upgrade_configs to allow upgrades")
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
		a.template, a.constant = nil, trimSpace(constant)
	}
	return a
}

// refuseEnvironment is for a format string whose result may hold no credential, which an
// environment variable counts as.
func refuseEnvironment(s compile.Scope, text, exposure string) {
	if strings.Contains(text, "%ENVIRONMENT(") {
		s.Failf("write the value itself in the configuration", "an environment variable may hold a secret, and %s", exposure)
	}
}

func editableName(s compile.Scope, name string) string {
	if strings.HasPrefix(name, ":") || strings.EqualFold(name, "host") {
		s.Failf("use the route's host_rewrite_literal, prefix_rewrite or regex_rewrite", "header %q cannot be added or removed", name)
		return name
	}
	return compile.HeaderName(s, name)
}
