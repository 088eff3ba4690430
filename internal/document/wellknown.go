package document

import (
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
)

// hasOwnForm reports whether JSON writes the type as something other than its fields.
func hasOwnForm(message protoreflect.MessageDescriptor) bool {
	switch message.ParentFile().Path() {
	case "google/protobuf/any.proto", "google/protobuf/struct.proto", "google/protobuf/wrappers.proto",
		"google/protobuf/duration.proto", "google/protobuf/timestamp.proto", "google/protobuf/field_mask.proto":
		return true
	}
	return false
}

// decodeWellKnown decodes the types that have a form of their own. If special is false,
// node is to be read as the message's fields.
func (d *Document) decodeWellKnown(path compile.Path, node *yaml.Node, msg protoreflect.Message) (ok, special bool) {
	if !hasOwnForm(msg.Descriptor()) {
		return false, false
	}
	switch into := msg.Interface().(type) {
	case *anypb.Any:
		return d.decodeAny(path, node, into), true
	case *structpb.Value:
		proto.Merge(into, toValue(node))
		return true, true
	case *structpb.ListValue:
		into.Values = toValues(elements(node))
		return true, true
	case *structpb.Struct:
		if node.Kind != yaml.MappingNode {
			d.fail(path, "a mapping is expected, but this is "+describe(node), `write "key: value" entries`)
			return false, true
		}
		into.Fields = toFields(node)
		return true, true
	}
	if node.Kind == yaml.MappingNode {
		return false, false // as in {seconds: 1} or {value: 3}
	}
	if field := msg.Descriptor().Fields().ByName("value"); field != nil {
		value, ok := d.decodeScalar(path, node, field)
		if ok {
			msg.Set(field, value)
		}
		return ok, true
	}
	return d.decodeFormatted(path, node, msg), true
}

// decodeFormatted decodes a Duration, Timestamp or FieldMask from its text.
func (d *Document) decodeFormatted(path compile.Path, node *yaml.Node, msg protoreflect.Message) bool {
	_, text := classify(node)
	if protojson.Unmarshal([]byte(strconv.Quote(text)), msg.Interface()) == nil {
		return true
	}
	switch msg.Descriptor().Name() {
	case "Duration":
		d.fail(path, `a duration must be a number of seconds followed by "s"`, durationFix(text))
	case "Timestamp":
		d.fail(path, "the value is not a time", "write it like 2026-01-02T03:04:05Z")
	default:
		d.fail(path, "the value is not a field mask", "write camelCase paths with commas between them")
	}
	return false
}

// decodeOwnDuration reads 5m and its like.
func decodeOwnDuration(node *yaml.Node, field protoreflect.FieldDescriptor, msg protoreflect.Message) bool {
	into, ok := msg.Interface().(*durationpb.Duration)
	if !ok || !isOwn(field) {
		return false
	}
	duration, err := time.ParseDuration(resolve(node).Value)
	if err == nil {
		proto.Merge(into, durationpb.New(duration))
	}
	return err == nil
}

func durationFix(text string) string {
	text = strings.ToLower(strings.ReplaceAll(text, " ", ""))
	if isDecimal(text) {
		text += "s"
	}
	if meant, err := time.ParseDuration(text); err == nil {
		return "write " + strconv.FormatFloat(meant.Seconds(), 'f', -1, 64) + "s"
	}
	return "write it like 5s or 0.25s"
}

// DecodeValue reads text as one YAML value, and reports whether it is one.
func DecodeValue(text string) (*structpb.Value, bool) {
	if checkTextValues([]byte(text), maxWeight) != nil {
		return nil, false
	}
	documents, err := parseYAML([]byte(text))
	if err != nil {
		return nil, false
	}
	root, failure := onlyDocument(documents)
	if failure != nil || (&inspection{maxWeight}).inspect(root, 0) != nil {
		return nil, false
	}
	return toValue(root), true
}

func toValue(node *yaml.Node) *structpb.Value {
	node = resolve(node)
	switch k, text := classify(node); k {
	case nullKind:
		return structpb.NewNullValue()
	case boolKind:
		return structpb.NewBoolValue(text == "true")
	case listKind:
		return structpb.NewListValue(&structpb.ListValue{Values: toValues(node.Content)})
	case mappingKind:
		return structpb.NewStructValue(&structpb.Struct{Fields: toFields(node)})
	default:
		if number, ok := parseFloat(text, 64); ok && k == numberKind {
			return structpb.NewNumberValue(number)
		}
		return structpb.NewStringValue(text)
	}
}

func toValues(nodes []*yaml.Node) []*structpb.Value {
	values := make([]*structpb.Value, len(nodes))
	for i, node := range nodes {
		values[i] = toValue(node)
	}
	return values
}

func toFields(mapping *yaml.Node) map[string]*structpb.Value {
	fields := make(map[string]*structpb.Value)
	for _, e := range entries(mapping) {
		fields[e.key] = toValue(e.value)
	}
	return fields
}
