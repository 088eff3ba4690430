package support

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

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
	// maxRepeats bounds the places at which one resource gets the same note: a control
	// plane may set a harmless field on each of 50,000 routes.
	maxRepeats = 10
)

// walk is one call of [Checker.Check].
type walk struct {
	*Checker
	trail
	// pending is a stack of the fields that are set in the messages along the trail.
	pending []setField
	// failed holds what is refused already, and so needs no second complaint.
	failed map[compile.Path]bool
	noted  map[remark]int
	// nearest remembers the supported type that each refused one resembles.
	nearest map[protoreflect.FullName]string
}

// forget readies a finished walk for another, and lets go of the resource.
func (w *walk) forget() {
	w.root = compile.Scope{}
	clear(w.steps[:cap(w.steps)])
	clear(w.pending[:cap(w.pending)])
	clear(w.failed)
	clear(w.noted)
	clear(w.nearest)
}

type setField struct {
	protoreflect.FieldDescriptor
	value protoreflect.Value
}

type remark struct {
	subject protoreflect.FullName
	text    string
}

// position is what a value takes from the messages around it.
type position struct {
	// parent is the message that has this value in one of its fields.
	parent protoreflect.Message
	// guarded is true at or below a message that decides who gets in or who is trusted.
	guarded bool
	depth   int
}

func (w *walk) fail(s compile.Scope, cause, fix string) {
	if !w.failed[s.Path()] {
		w.failed[s.Path()] = true
		s.Fail(cause, fix)
	}
}

func (w *walk) failHere(cause, fix string) { w.fail(w.here(), cause, fix) }

func (w *walk) note(subject protoreflect.Descriptor, text string, record func(compile.Scope, string)) {
	r := remark{subject.FullName(), text}
	w.noted[r]++
	switch count := w.noted[r]; {
	case count < maxRepeats:
		record(w.here(), text)
	case count == maxRepeats:
		record(w.here(), text+" (further places in this resource are not listed)")
	}
}

// checkRoot checks a message that no enclosing message's validation rules reach.
func (w *walk) checkRoot(p position, msg protoreflect.Message) {
	w.checkMessage(p, msg)
	w.validate(msg)
}

func (w *walk) checkMessage(p position, msg protoreflect.Message) {
	if p.depth++; p.depth > maxDepth {
		w.failHere(fmt.Sprintf("messages are nested more than %d deep", maxDepth), "flatten the configuration")
		return
	}
	switch value := msg.Interface().(type) {
	case *anypb.Any:
		w.checkAny(p, value)
	case *durationpb.Duration:
		w.checkDuration(value)
	default:
		name := msg.Descriptor().FullName()
		if table, ok := w.table(name); ok {
			p.guarded = p.guarded || table.guardsAccess
			w.checkFields(p, table, msg)
		} else if !isWellKnown(name) {
			w.refuseType(p, name)
			return
		}
	}
	w.checkUnknownFields(p, msg)
}

func (w *walk) checkFields(p position, table Table, msg protoreflect.Message) {
	p.parent = msg
	start := len(w.pending)
	w.gather(table, msg)
	for _, field := range w.pending[start:] {
		w.enter(field.FieldDescriptor)
		switch r := table.fields[field.Name()]; r.verdict {
		case honoured:
			w.checkField(p, field.FieldDescriptor, r, field.value)
		case harmless:
			w.note(field.FieldDescriptor, r.text, compile.Scope.Harmless)
		case refused:
			w.failHere("this field is not supported", table.fix(field.FieldDescriptor))
		}
		w.leave()
	}
	w.pending = w.pending[:start]
}

// gather adds the fields that have a value to pending, in the order of the .proto file.
func (w *walk) gather(table Table, msg protoreflect.Message) {
	start := len(w.pending)
	w.pending = table.layout.appendSet(w.pending, msg)
	for _, field := range table.defaulted {
		if !msg.Has(field) {
			w.pending = append(w.pending, setField{field, field.Default()})
		}
	}
	slices.SortFunc(w.pending[start:], func(a, b setField) int { return cmp.Compare(a.Index(), b.Index()) })
}

func (w *walk) checkField(p position, field protoreflect.FieldDescriptor, r rule, value protoreflect.Value) {
	switch {
	case r.shallow, field.Message() == nil && field.Enum() == nil:
	case field.IsList():
		for i := range value.List().Len() {
			w.moveTo(i, "")
			w.checkValue(p, field, r, value.List().Get(i))
		}
	case field.IsMap():
		for _, key := range sortedKeys(value.Map()) {
			w.moveTo(0, key.String())
			w.checkValue(p, field.MapValue(), r, value.Map().Get(key))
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
		w.checkEnum(field.Enum(), r.values, value.Enum())
	}
}

func (w *walk) checkEnum(enum protoreflect.EnumDescriptor, only []string, number protoreflect.EnumNumber) {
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
	w.failHere("value "+name+" is not supported", "use "+spelling.Alternatives(only))
}

func (w *walk) checkDuration(d *durationpb.Duration) {
	switch {
	case d.GetSeconds() < 0 || d.GetNanos() < 0:
		w.failHere("the duration is negative", "write 0s or more")
	case !d.IsValid():
		w.failHere("the duration is out of range", "keep it below 10000 years, and nanos below 1000000000")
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
		w.failHere("the value is not a valid "+string(name), "check what produced it")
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
	if GuardsAccess(name) {
		fix = "it may decide who gets in, so do not just remove it; docs/compatibility.md lists what is supported"
	}
	if nearest := w.nearestType(name); nearest != "" {
		fix = "did you mean " + nearest + "? If not, " + fix
	}
	shown := string(name)
	if !name.IsValid() {
		shown = strconv.Quote(shown)
	}
	w.failHere("type "+shown+" is not supported", fix)
}

// nearestType returns the supported type that name is probably a slip for, or "".
func (w *walk) nearestType(name protoreflect.FullName) string {
	nearest, ok := w.nearest[name]
	if !ok {
		if found, isClose := spelling.Nearest(string(name), w.typeNames); isClose {
			nearest = found
		}
		w.nearest[name] = nearest
	}
	return nearest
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

func sortedKeys(m protoreflect.Map) []protoreflect.MapKey {
	keys := make([]protoreflect.MapKey, 0, m.Len())
	for key := range m.Range {
		keys = append(keys, key)
	}
	slices.SortFunc(keys, func(a, b protoreflect.MapKey) int { return cmp.Compare(a.String(), b.String()) })
	return keys
}
