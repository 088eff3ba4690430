package document

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
)

const typeURLPrefix = "type.googleapis.com/"

func (d *Document) decodeAny(path compile.Path, node *yaml.Node, into *anypb.Any) bool {
	const fix = `write "@type": ` + typeURLPrefix + "NAME, with the message's fields beside it"
	if node.Kind != yaml.MappingNode {
		d.fail(path, "a mapping is expected, but this is "+describe(node), fix)
		return false
	}
	url, rest := take(entries(node), "@type")
	switch {
	case url != nil:
		return d.pack(path, url, rest, into)
	case len(rest) > 0:
		d.fail(path, `"@type" is missing`, fix)
		return false
	}
	return true
}

// pack fills into with a message of the type that url names, decoded from fields.
func (d *Document) pack(path compile.Path, url *yaml.Node, fields []entry, into *anypb.Any) bool {
	slash := strings.LastIndexByte(url.Value, '/')
	name := protoreflect.FullName(url.Value[slash+1:])
	switch {
	case !name.IsValid():
		d.fail(path, "the type is not a type URL", "write "+typeURLPrefix+" and the full name of a message")
		return false
	case slash < 0:
		d.fail(path, "the type has no prefix", "put "+typeURLPrefix+" before it")
		return false
	case isTypedStruct(name):
		return d.unwrapTypedStruct(path, fields, into)
	}
	into.TypeUrl = url.Value
	if fuller, needed := fullerType(name, fields); needed {
		name, into.TypeUrl = fuller, typeURLPrefix+string(fuller)
	}
	messageType, err := protoregistry.GlobalTypes.FindMessageByName(name)
	if err != nil {
		// Whether an unsupported type matters depends on where it stands, which the walk knows.
		return true
	}
	msg := messageType.New()
	d.decodePacked(path, fields, msg)
	return d.encode(path, msg.Interface(), into)
}

// fullerType returns our own message for fields that a published Go module's lacks. Two cannot have one name.
func fullerType(name protoreflect.FullName, fields []entry) (fuller protoreflect.FullName, needed bool) {
	if name != "envoy.tcp.metadataexchange.config.MetadataExchange" {
		return "", false
	}
	labels, _ := take(fields, "additional_labels", "additionalLabels")
	return "sendling.istio.LabelledMetadataExchange", labels != nil
}

func (d *Document) encode(path compile.Path, msg proto.Message, into *anypb.Any) bool {
	var err error
	if into.Value, err = (proto.MarshalOptions{Deterministic: true, AllowPartial: true}).Marshal(msg); err != nil {
		d.fail(path, "the value is not a valid "+string(proto.MessageName(msg)), "check that its text is valid Unicode")
	}
	return err == nil
}

func (d *Document) decodePacked(path compile.Path, fields []entry, msg protoreflect.Message) {
	// An Any writes a type that has a form of its own, and perhaps Empty, under "value".
	if !hasOwnForm(msg.Descriptor()) && msg.Descriptor().FullName() != "google.protobuf.Empty" {
		d.decodeFields(path, fields, msg)
		return
	}
	value, rest := take(fields, "value")
	if len(rest) > 0 {
		d.fail(path, "a "+string(msg.Descriptor().FullName())+` has only "@type" and "value"`, `move its contents under "value"`)
	} else if value != nil && !isNull(value) {
		d.decodeMessage(path, value, msg)
	}
}

func isTypedStruct(name protoreflect.FullName) bool {
	return name == "udpa.type.v1.TypedStruct" || name == "xds.type.v3.TypedStruct"
}

// unwrapTypedStruct decodes the message that a TypedStruct describes as if it stood in its place.
func (d *Document) unwrapTypedStruct(path compile.Path, fields []entry, into *anypb.Any) bool {
	url, fields := take(fields, "type_url", "typeUrl")
	value, fields := take(fields, "value")
	if url != nil && !strings.Contains(url.Value, "/") {
		url = textNode(typeURLPrefix + url.Value) // Envoy takes a bare name here.
	}
	switch {
	case len(fields) > 0:
		d.fail(path, "a TypedStruct has only type_url and value", "correct or remove its other fields")
	case url == nil:
		d.fail(path, "a TypedStruct needs a type_url", "set it to "+typeURLPrefix+" and the full name of a message")
	case value == nil || isNull(value):
		return d.pack(path, url, nil, into)
	case value.Kind != yaml.MappingNode:
		d.fail(path, "a TypedStruct's value must be a mapping, but this is "+describe(value), `write "name: value" fields`)
	default:
		return d.pack(path, url, entries(value), into)
	}
	return false
}

// take removes the entries with any of the keys, and returns the last one's value.
func take(list []entry, keys ...string) (value *yaml.Node, rest []entry) {
	for _, e := range list {
		if slices.Contains(keys, e.key) {
			value = e.value
		} else {
			rest = append(rest, e)
		}
	}
	return value, rest
}
