package support

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support/spelling"
)

const (
	removeFix = "remove it; docs/compatibility.md lists what is supported"
	// maxDepth bounds messages packed in each other, which protobuf's own limit does not see.
	maxDepth = 100
)

// walk is one call of [Checker.Check].
type walk struct {
	tables map[protoreflect.FullName]Table
	// failed holds what is refused already, and so needs no second complaint.
	failed map[compile.Path]bool
}

// position is where the walk stands.
type position struct {
	compile.Scope
	// parent is the message that has this value in one of its fields.
	parent protoreflect.Message
	// guarded is true at or below a message that decides who gets in or who is trusted.
	guarded bool
	depth   int
}

func (p position) at(s compile.Scope) position {
	p.Scope = s
	return p
}

func (w *walk) fail(s compile.Scope, cause, fix string) {
	if !w.failed[s.Path()] {
		w.failed[s.Path()] = true
		s.Fail(cause, fix)
	}
}

// checkRoot checks a message that no enclosing message's validation rules reach.
func (w *walk) checkRoot(p position, msg protoreflect.Message) {
	w.checkMessage(p, msg)
	w.validate(p.Scope, msg)
}

func (w *walk) checkMessage(p position, msg protoreflect.Message) {
	if p.depth++; p.depth > maxDepth {
		w.fail(p.Scope, fmt.Sprintf("messages are nested more than %d deep", maxDepth), "flatten the configuration")
		return
	}
	name := msg.Descriptor().FullName()
	p.guarded = p.guarded || guardsAccess(name)
	switch value := msg.Interface().(type) {
	case *anypb.Any:
		w.checkAny(p, value)
	case *durationpb.Duration:
		w.checkDuration(p.Scope, value)
	default:
		if table, ok := w.tables[name]; ok {
			w.checkFields(p, table, msg)
		} else if !isWellKnown(name) {
			w.refuseType(p, name)
			return
		}
	}
	w.checkUnknownFields(p, msg.GetUnknown())
}

func (w *walk) checkFields(p position, table Table, msg protoreflect.Message) {
	p.parent = msg
	fields := msg.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		r := table.fields[field.Name()]
		// An enum that is left out still has a value, which may be one that is not honoured.
		hasDefault := len(r.values) > 0 && !field.HasPresence() && !field.IsList()
		if !msg.Has(field) && !hasDefault {
			continue
		}
		s := p.Field(string(field.Name()))
		switch r.verdict {
		case honoured:
			w.checkField(p.at(s), field, r, msg.Get(field))
		case harmless:
			s.Harmless(r.text)
		case refused:
			w.fail(s, "this field is not supported", table.fix(field))
		}
	}
}

func (w *walk) checkField(p position, field protoreflect.FieldDescriptor, r rule, value protoreflect.Value) {
	switch {
	case field.IsList():
		for i := range value.List().Len() {
			w.checkValue(p.at(p.Index(i)), field, r, value.List().Get(i))
		}
	case field.IsMap():
		for _, key := range sortedKeys(value.Map()) {
			w.checkValue(p.at(p.Key(key.String())), field.MapValue(), r, value.Map().Get(key))
		}
	default:
		w.checkValue(p, field, r, value)
	}
}

func (w *walk) checkValue(p position, field protoreflect.FieldDescriptor, r rule, value protoreflect.Value) {
	switch {
	case field.Message() != nil:
		w.checkMessage(p, value.Message())
	case field.Enum() != nil:
		w.checkEnum(p.Scope, field.Enum(), r.values, value.Enum())
	}
}

func (w *walk) checkEnum(s compile.Scope, enum protoreflect.EnumDescriptor, only []string, number protoreflect.EnumNumber) {
	value := enum.Values().ByNumber(number)
	isValue := func(name string) bool { return enum.Values().ByName(protoreflect.Name(name)).Number() == number }
	if value != nil && (len(only) == 0 || slices.ContainsFunc(only, isValue)) {
		return
	}
	if len(only) == 0 {
		for i := range enum.Values().Len() {
			only = append(only, string(enum.Values().Get(i).Name()))
		}
	}
	name := strconv.Itoa(int(number))
	if value != nil {
		name = string(value.Name())
	}
	if number == 0 {
		name += ", the default,"
	}
	w.fail(s, "value "+name+" is not supported", "use "+spelling.Alternatives(only))
}

func (w *walk) checkDuration(s compile.Scope, d *durationpb.Duration) {
	switch {
	case d.GetSeconds() < 0 || d.GetNanos() < 0:
		w.fail(s, "the duration is negative", "write 0s or more")
	case !d.IsValid():
		w.fail(s, "the duration is out of range", "keep it below 10000 years, and nanos below 1000000000")
	}
}

func (w *walk) checkAny(p position, packed *anypb.Any) {
	if packed.GetTypeUrl() == "" {
		return // Only the compiler knows which types belong here.
	}
	name := protoreflect.FullName(compile.TypeName(packed))
	if _, ok := w.tables[name]; !ok && !isWellKnown(name) {
		w.refuseType(p, name)
		return
	}
	msg, err := packed.UnmarshalNew()
	if err != nil {
		w.fail(p.Scope, "the value is not a valid "+string(name), "check what produced it")
		return
	}
	w.checkRoot(p, msg.ProtoReflect())
}

func (w *walk) refuseType(p position, name protoreflect.FullName) {
	fix := removeFix
	if p.parent != nil {
		if optional := p.parent.Descriptor().Fields().ByName("is_optional"); optional != nil && optional.Kind() == protoreflect.BoolKind {
			if p.parent.Get(optional).Bool() {
				return // The compiler skips it, with a warning.
			}
			fix = "remove it or set is_optional: true"
		}
	}
	if guardsAccess(name) {
		fix = "it may decide who gets in, so do not just remove it; docs/compatibility.md lists what is supported"
	}
	known := make([]string, 0, len(w.tables))
	for tableName := range w.tables {
		known = append(known, string(tableName))
	}
	slices.Sort(known)
	if nearest, ok := spelling.Nearest(string(name), known); ok {
		fix = "did you mean " + nearest + "? If not, " + fix
	}
	shown := string(name)
	if !name.IsValid() {
		shown = strconv.Quote(shown)
	}
	w.fail(p.Scope, "type "+shown+" is not supported", fix)
}

// checkUnknownFields judges fields that are newer than our protos.
func (w *walk) checkUnknownFields(p position, raw protoreflect.RawFields) {
	var numbers []string
	for len(raw) > 0 {
		number, _, size := protowire.ConsumeField(raw)
		if size < 0 {
			break
		}
		raw = raw[size:]
		numbers = append(numbers, strconv.Itoa(int(number)))
	}
	if len(numbers) == 0 {
		return
	}
	cause := "there are unknown fields, numbered " + strings.Join(slices.Compact(numbers), ", ")
	if p.guarded {
		w.fail(p.Scope, cause+", and here they could change who is trusted", "have the sender leave them out, or upgrade Sendling")
	} else {
		p.Warn(cause + ", which are ignored")
	}
}

// fix says what to do about a refused field.
func (t Table) fix(field protoreflect.FieldDescriptor) string {
	if text := t.fields[field.Name()].text; text != "" {
		return text
	}
	if oneof := field.ContainingOneof(); oneof != nil {
		if others := t.honouredMembers(oneof); len(others) > 0 {
			return "use " + spelling.Alternatives(others) + " instead"
		}
	}
	return removeFix
}

func (t Table) honouredMembers(oneof protoreflect.OneofDescriptor) (names []string) {
	for i := range oneof.Fields().Len() {
		if name := oneof.Fields().Get(i).Name(); t.fields[name].verdict == honoured {
			names = append(names, string(name))
		}
	}
	return names
}

func isWellKnown(name protoreflect.FullName) bool {
	return name.Parent() == "google.protobuf" && name.IsValid()
}

// guardsAccess reports whether the type belongs to TLS, RBAC or authentication. It goes
// by the package's name, so that a new extension is covered without being listed.
func guardsAccess(name protoreflect.FullName) bool {
	for part := range strings.SplitSeq(string(name.Parent()), ".") {
		if part == "tls" || part == "rbac" || strings.Contains(part, "auth") || strings.Contains(part, "credential") {
			return true
		}
	}
	return false
}

func sortedKeys(m protoreflect.Map) []protoreflect.MapKey {
	keys := make([]protoreflect.MapKey, 0, m.Len())
	for key := range m.Range {
		keys = append(keys, key)
	}
	slices.SortFunc(keys, func(a, b protoreflect.MapKey) int { return cmp.Compare(a.String(), b.String()) })
	return keys
}
