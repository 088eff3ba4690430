// Package support sees that no configuration is ignored silently. Beside each compiler
// stands a [Table] for each message that it reads, and one walk refuses every field
// that is set and that no table accounts for.
package support

import (
	"reflect"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// Table says what becomes of each field of one message type. A type has one table,
// wherever it is used; a compiler refuses by hand what does not apply in its place.
//
// The walk descends into honoured fields only, and into the message inside an Any.
type Table struct {
	message protoreflect.MessageDescriptor
	goType  reflect.Type
	// clauses are the rules as they were written. [Table.indexed] works out the rest from them.
	clauses []clause

	fields map[protoreflect.Name]rule
	// defaulted holds the enum fields that, when left out, have a value that may not be honoured.
	defaulted    []protoreflect.FieldDescriptor
	guardsAccess bool
	layout       layout
}

type clause struct {
	rule
	fields []string
}

type verdict uint8

const (
	refused verdict = iota
	honoured
	harmless
)

type rule struct {
	verdict verdict
	// text is a harmless field's reason, or a refused field's fix.
	text string
	// values, if any, are the only enum values that are honoured.
	values []string
	// shallow keeps the walk out of an honoured field's value.
	shallow bool
}

// Honour starts the table of msg's type with the fields that its compiler acts on.
func Honour(msg proto.Message, fields ...string) Table {
	return Table{message: msg.ProtoReflect().Descriptor(), goType: reflect.TypeOf(msg)}.with(rule{verdict: honoured}, fields)
}

// Only honours an enum field for the named values, and refuses the others.
func (t Table) Only(field string, values ...string) Table {
	return t.with(rule{verdict: honoured, values: values}, []string{field})
}

// BestEffort honours telemetry that must not keep a proxy from starting. The walk does not
// descend into these fields: their compiler checks them, and warns of what it leaves out.
func (t Table) BestEffort(fields ...string) Table {
	return t.with(rule{verdict: honoured, shallow: true}, fields)
}

// Harmless accepts fields that are left out. That is for tuning and telemetry alone: never
// for what changes who gets in, where a request goes, what it carries or how TLS is verified.
func (t Table) Harmless(reason string, fields ...string) Table {
	return t.with(rule{verdict: harmless, text: reason}, fields)
}

// Refused gives fields, which are refused like any that are not listed, a better fix
// than removing them.
func (t Table) Refused(fix string, fields ...string) Table {
	return t.with(rule{verdict: refused, text: fix}, fields)
}

func (t Table) with(r rule, fields []string) Table {
	t.clauses = append(slices.Clip(t.clauses), clause{r, fields})
	return t
}

// indexed readies t for use. That waits for a message of its type, since asking for a
// message's fields decodes the descriptor of its whole file, and most are never needed.
func (t Table) indexed() Table {
	t.fields, t.guardsAccess = make(map[protoreflect.Name]rule), GuardsAccess(t.message.FullName())
	t.layout = layoutOf(t.goType, t.message)
	for _, c := range t.clauses {
		for _, field := range c.fields {
			name := protoreflect.Name(field)
			t.fields[name] = c.rule
			if c.values == nil {
				continue
			}
			if f := t.message.Fields().ByName(name); f != nil && !f.HasPresence() && !f.IsList() {
				t.defaulted = append(t.defaulted, f)
			}
		}
	}
	return t
}
