package document

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	_ "github.com/cncf/xds/go/udpa/type/v1" // So that the protobuf library's own parsers know it.
	xdstypev3 "github.com/cncf/xds/go/xds/type/v3"
	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
)

// maxPacking bounds Anys within Anys, each level of which is unpacked into a copy.
const maxPacking = 32

// UnwrapTypedStructs rewrites every TypedStruct in msg, however deeply packed, into the Any
// that it stands for. Unknown fields in one are treated as [FromServer] says. After an
// error, msg must not be put to use.
func UnwrapTypedStructs(msg proto.Message) error {
	d := &Document{lines: newLineTable(), fromServer: true, sparse: true}
	d.settleRoot(msg)
	var errs []error
	for _, problem := range d.problems {
		errs = append(errs, problem)
	}
	return errors.Join(errs...)
}

// UnwrapTypedStructsOf is [UnwrapTypedStructs] for a message that was just decoded from encoded.
func UnwrapTypedStructsOf(encoded []byte, msg proto.Message) error {
	if !mayHoldTypedStruct(encoded) {
		return nil
	}
	return UnwrapTypedStructs(msg)
}

// settleRoot does for a message that the protobuf library read what decoding does for text:
// it unwraps TypedStructs and, in a bootstrap, reports unknown fields.
func (d *Document) settleRoot(msg proto.Message) {
	if packed, ok := msg.(*anypb.Any); ok {
		d.settleAny("value", packed, 0)
		return
	}
	if d.fromServer {
		// Encoding a message and searching the bytes is several times faster than reflection.
		if encoded, err := proto.Marshal(msg); err == nil && !mayHoldTypedStruct(encoded) {
			return
		}
	}
	d.settle("", msg.ProtoReflect(), 0)
}

func mayHoldTypedStruct(encoded []byte) bool { return bytes.Contains(encoded, []byte("TypedStruct")) }

func (d *Document) settle(path compile.Path, msg protoreflect.Message, packing int) {
	if packed, ok := msg.Interface().(*anypb.Any); ok {
		d.settleAny(path, packed, packing)
		return
	}
	defer d.guard(msg)()
	if raw := msg.GetUnknown(); len(raw) > 0 && !d.fromServer {
		d.reportUnknown(path, support.DescribeUnknownFields(raw), "write the file with the protos that docs/compatibility.md follows")
		msg.SetUnknown(nil)
	}
	fields := msg.Descriptor().Fields()
	for i := range fields.Len() {
		if field := fields.Get(i); field.Message() != nil && msg.Has(field) {
			d.settleField(path.Field(string(field.Name())), field, msg.Get(field), packing)
		}
	}
}

func (d *Document) settleField(path compile.Path, field protoreflect.FieldDescriptor, value protoreflect.Value, packing int) {
	switch {
	case field.IsList():
		for i := range value.List().Len() {
			d.settle(path.Index(i), value.List().Get(i).Message(), packing)
		}
	case !field.IsMap():
		d.settle(path, value.Message(), packing)
	case field.MapValue().Message() != nil:
		byKey := make(map[string]protoreflect.Message, value.Map().Len())
		for key, entry := range value.Map().Range {
			byKey[key.String()] = entry.Message()
		}
		for _, key := range slices.Sorted(maps.Keys(byKey)) {
			d.settle(path.Key(key), byKey[key], packing)
		}
	}
}

func (d *Document) settleAny(path compile.Path, packed *anypb.Any, packing int) {
	switch {
	case isTypedStruct(packed.MessageName()):
		d.unwrapEncoded(path, packed)
		return
	case d.fromServer && !mayHoldTypedStruct(packed.GetValue()):
		return
	case packing == maxPacking:
		d.fail(path, fmt.Sprintf("messages are packed in each other more than %d deep", maxPacking), "flatten the configuration")
		return
	}
	msg, err := anypb.UnmarshalNew(packed, proto.UnmarshalOptions{RecursionLimit: maxDepth})
	if err != nil {
		return // Whether an unknown or corrupt value matters depends on where it stands, which the walk knows.
	}
	packed.Value = nil // Or each level would hold a copy of all below it.
	d.settle(path, msg.ProtoReflect(), packing+1)
	d.encode(path, msg, packed)
}

func (d *Document) unwrapEncoded(path compile.Path, packed *anypb.Any) {
	var wrapper xdstypev3.TypedStruct // The udpa one has the same fields.
	if proto.Unmarshal(packed.GetValue(), &wrapper) != nil {
		d.fail(path, "the value is not a valid TypedStruct", "check what produced it")
		return
	}
	value := nodeOf(structpb.NewStructValue(wrapper.GetValue()))
	if failure := (&inspection{maxWeight + nodeWeight*len(packed.GetValue())}).inspect(value, 0); failure != nil {
		d.fail(path, failure.cause, failure.fix)
		return
	}
	fields := []entry{{key: "value", value: value}}
	if wrapper.GetTypeUrl() != "" {
		fields = append(fields, entry{key: "type_url", value: textNode(wrapper.GetTypeUrl())})
	}
	packed.Value = nil
	d.unwrapTypedStruct(path, fields, packed)
}

// nodeOf returns the node that the value's JSON would give.
func nodeOf(value *structpb.Value) *yaml.Node {
	node := &yaml.Node{Kind: yaml.ScalarNode}
	switch kind := value.GetKind().(type) {
	case *structpb.Value_StringValue:
		return textNode(kind.StringValue)
	case *structpb.Value_BoolValue:
		node.Value = strconv.FormatBool(kind.BoolValue)
	case *structpb.Value_NumberValue:
		node.Value, node.Tag = strconv.FormatFloat(kind.NumberValue, 'f', -1, 64), jsonNumberTag
	case *structpb.Value_ListValue:
		node.Kind = yaml.SequenceNode
		for _, element := range kind.ListValue.GetValues() {
			node.Content = append(node.Content, nodeOf(element))
		}
	case *structpb.Value_StructValue:
		node.Kind = yaml.MappingNode
		fields := kind.StructValue.GetFields()
		for _, key := range slices.Sorted(maps.Keys(fields)) {
			node.Content = append(node.Content, textNode(key), nodeOf(fields[key]))
		}
	}
	return node
}
