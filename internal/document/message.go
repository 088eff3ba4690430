package document

import (
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support/spelling"
)

// decodeMessage reports false if node is of no use at all for msg.
func (d *Document) decodeMessage(path compile.Path, node *yaml.Node, msg protoreflect.Message) bool {
	if ok, special := d.decodeWellKnown(path, node, msg); special {
		return ok
	}
	if node.Kind != yaml.MappingNode {
		d.fail(path, "a mapping is expected, but this is "+describe(node), mappingFix(msg.Descriptor()))
		return false
	}
	d.decodeFields(path, entries(node), msg)
	return true
}

func mappingFix(message protoreflect.MessageDescriptor) string {
	const shown = 5
	names := fieldNames(message)
	if len(names) == 0 {
		return "write {}"
	}
	return `write "name: value" fields such as ` + spelling.Alternatives(names[:min(len(names), shown)])
}

func (d *Document) decodeFields(path compile.Path, list []entry, msg protoreflect.Message) {
	defer d.guard(msg)()
	fields := msg.Descriptor().Fields()
	for i, e := range list {
		if field := fields.ByJSONName(e.key); field != nil {
			list[i].key = string(field.Name())
		}
	}
	for i, e := range keepLast(list) {
		field := fields.ByName(protoreflect.Name(e.key))
		if field == nil {
			d.judgeUnknownField(path, i, e, msg)
			continue
		}
		at := path.Field(e.key)
		d.mark(at, e.line)
		if isBlankInSource(e.value, field) {
			d.fail(at, "it is empty", "fill it in, or remove it to get the default")
			continue
		}
		if isNull(e.value) && (field.IsList() || !holdsNull(field)) {
			continue
		}
		if oneof := field.ContainingOneof(); oneof != nil && msg.WhichOneof(oneof) != nil {
			d.fail(at, fmt.Sprintf("%s and %s cannot both be set", msg.WhichOneof(oneof).Name(), field.Name()), "remove one of them")
			continue
		}
		d.decodeField(at, e.value, msg, field)
	}
}

func (d *Document) decodeField(path compile.Path, node *yaml.Node, msg protoreflect.Message, field protoreflect.FieldDescriptor) {
	switch {
	case field.IsMap():
		d.decodeMap(path, node, field, msg.Mutable(field).Map())
	case field.IsList():
		d.decodeList(path, node, field, msg.Mutable(field).List())
	default:
		if value, ok := d.decodeValue(path, node, field, msg.NewField(field)); ok {
			msg.Set(field, value)
		}
	}
}

// decodeList flattens nested lists, and takes any other node as a list of one.
func (d *Document) decodeList(path compile.Path, node *yaml.Node, field protoreflect.FieldDescriptor, list protoreflect.List) {
	for _, element := range elements(node) {
		if resolve(element).Kind == yaml.SequenceNode && !holdsNull(field) {
			d.decodeList(path, element, field, list)
			continue
		}
		at := path.Index(list.Len())
		d.mark(at, element.Line)
		// A bad element keeps its place, so that those after it keep their paths.
		value, _ := d.decodeValue(at, resolve(element), field, list.NewElement())
		list.Append(value)
	}
}

func (d *Document) decodeMap(path compile.Path, node *yaml.Node, field protoreflect.FieldDescriptor, into protoreflect.Map) {
	if node.Kind != yaml.MappingNode {
		d.fail(path, "a mapping is expected, but this is "+describe(node), `write "key: value" entries, with no "-" before them`)
		return
	}
	for _, e := range entries(node) {
		at := path.Key(e.key)
		d.mark(at, e.line)
		if key, ok := d.decodeScalar(at, textNode(e.key), field.MapKey()); ok {
			value, _ := d.decodeValue(at, e.value, field.MapValue(), into.NewValue())
			into.Set(key.MapKey(), value)
		}
	}
}

// decodeValue decodes one value of field's type, starting from blank. What it returns is
// of that type even if ok is false.
func (d *Document) decodeValue(path compile.Path, node *yaml.Node, field protoreflect.FieldDescriptor, blank protoreflect.Value) (value protoreflect.Value, ok bool) {
	switch {
	case isNull(node) && !holdsNull(field):
		return blank, true
	case field.Message() != nil:
		if decodeOwnDuration(node, field, blank.Message()) {
			return blank, true
		}
		return blank, d.decodeMessage(path, node, blank.Message())
	}
	if scalar := resolve(node); isOwn(field) && field.Kind() == protoreflect.StringKind && scalar.Kind == yaml.ScalarNode {
		// A port or an id needs no quotes.
		node = textNode(scalar.Value)
	}
	if value, ok = d.decodeScalar(path, node, field); !ok {
		return blank, false
	}
	return value, true
}

// isOwn reports whether a field is Sendling's, which may be written in ways that Envoy would refuse.
func isOwn(field protoreflect.FieldDescriptor) bool {
	return strings.HasPrefix(string(field.FullName()), "sendling.")
}

// isBlankInSource reports whether a field of a secret's source was written with nothing in it.
// Taken for absent, a list of scopes or repositories would give a token that can do more.
func isBlankInSource(node *yaml.Node, field protoreflect.FieldDescriptor) bool {
	if field.ParentFile().Package() != "sendling.secrets.v1" || field.ContainingMessage().Name() == "Sources" {
		return false
	}
	node = resolve(node)
	return isNull(node) || (field.IsList() || field.IsMap()) && node.Kind != yaml.ScalarNode && len(node.Content) == 0
}

// holdsNull reports whether the field takes any JSON value as it is, null and lists included.
func holdsNull(field protoreflect.FieldDescriptor) bool {
	return field.Message() != nil && field.Message().FullName() == "google.protobuf.Value"
}

func fieldNames(message protoreflect.MessageDescriptor) []string {
	names := make([]string, message.Fields().Len())
	for i := range names {
		names[i] = string(message.Fields().Get(i).Name())
	}
	return names
}
