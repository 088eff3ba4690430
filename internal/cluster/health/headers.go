package health

import (
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// headerEdits are what configuration does to the headers of a check's request.
type headerEdits struct {
	remove []string
	add    []addition
}

type addition struct {
	name      string
	value     *format.Template
	action    corev3.HeaderValueOption_HeaderAppendAction
	keepEmpty bool
}

// compileRemovals takes the list's position, as does compileAdditions.
func compileRemovals(s compile.Scope, names []string) (lowered []string) {
	for i, name := range names {
		lowered = append(lowered, editableName(s.Index(i), name))
	}
	return lowered
}

func compileAdditions(s compile.Scope, list []*corev3.HeaderValueOption) (additions []addition) {
	for i, cfg := range list {
		additions = append(additions, compileAddition(s.Index(i), cfg))
	}
	return additions
}

func compileAddition(s compile.Scope, cfg *corev3.HeaderValueOption) addition {
	at, text := s.Field("header"), cfg.GetHeader().GetValue()
	a := addition{
		name:      editableName(at.Field("key"), cfg.GetHeader().GetKey()),
		value:     format.Compile(at.Field("value"), text),
		action:    cfg.GetAppendAction(),
		keepEmpty: cfg.GetKeepEmptyValue(),
	}
	if !httpguts.ValidHeaderFieldValue(text) {
		at.Field("value").Fail("the value has a line break or another control character", "remove it")
	}
	if a.name != "host" && codec.IsFramingField(a.name) {
		s.Warn("the proxy writes " + a.name + " itself, so this value is never sent; reuse_connection: false closes connections")
	}
	if legacy := cfg.GetAppend(); legacy != nil {
		if a.action != corev3.HeaderValueOption_APPEND_IF_EXISTS_OR_ADD {
			s.Field("append").Fail("append and append_action are both set", "keep append_action alone")
		} else if !legacy.GetValue() {
			a.action = corev3.HeaderValueOption_OVERWRITE_IF_EXISTS_OR_ADD
		}
	}
	return a
}

func editableName(s compile.Scope, name string) string {
	if strings.HasPrefix(name, ":") || strings.EqualFold(name, "host") {
		s.Failf("use the check's own field, such as host, authority or path", "header %q cannot be added or removed", name)
		return name
	}
	return compile.HeaderName(s, name)
}

// apply removes, overwrites and then appends. As on a route, additions do not see each other.
func (e *headerEdits) apply(req *message.Request) {
	for _, name := range e.remove {
		req.Header.Del(name)
	}
	var overwritten, appended []message.Field
	for _, a := range e.add {
		field, ok := a.evaluate(req)
		switch {
		case !ok:
		case a.action == corev3.HeaderValueOption_OVERWRITE_IF_EXISTS, a.action == corev3.HeaderValueOption_OVERWRITE_IF_EXISTS_OR_ADD:
			overwritten = append(overwritten, field)
		default:
			appended = append(appended, field)
		}
	}
	for _, field := range overwritten {
		req.Header.SetField(field)
	}
	for _, field := range appended {
		// A server reads only the first line of this one.
		if agent, ok := req.Header.Lookup("user-agent"); ok && field.Name == "user-agent" {
			field.Value = agent + "," + field.Value
			req.Header.Del(field.Name)
		}
		req.Header.AddField(field)
	}
}

func (a *addition) evaluate(req *message.Request) (field message.Field, ok bool) {
	if present := req.Header.Has(a.name); (a.action == corev3.HeaderValueOption_ADD_IF_ABSENT && present) ||
		(a.action == corev3.HeaderValueOption_OVERWRITE_IF_EXISTS && !present) {
		return field, false
	}
	value, credential := a.value.Header(format.Input{Request: req, Info: req.Info})
	field = message.Field{Name: a.name, Value: strings.Trim(value, " \t")}
	if credential {
		field.Secrecy = message.Credential
	}
	return field, field.Value != "" || a.keepEmpty
}
