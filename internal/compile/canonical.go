package compile

import (
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"
)

// Canonicalise rewrites every Any in msg in one fixed encoding. proto.Equal compares an
// Any by its bytes, and a sender may write the same map in a new order each time, which
// would make an unchanged resource look changed.
func Canonicalise(msg proto.Message) {
	canonicalise(msg.ProtoReflect(), maxDepth)
}

// maxDepth is that beyond which the walk refuses a message.
const maxDepth = 100

// CanonicaliseDecoded is [Canonicalise] for a message that was decoded from wire, and is
// quicker if that has no Any, as is true of most endpoints and routes.
func CanonicaliseDecoded(wire []byte, msg proto.Message) {
	if mayHoldAny(wire, msg.ProtoReflect().Descriptor(), maxDepth) {
		Canonicalise(msg)
	}
}

// mayHoldAny is true when in doubt.
func mayHoldAny(wire []byte, message protoreflect.MessageDescriptor, depth int) bool {
	if depth == 0 || message.FullName() == "google.protobuf.Any" {
		return true
	}
	for len(wire) > 0 {
		number, kind, size := protowire.ConsumeField(wire)
		if size < 0 || kind == protowire.StartGroupType {
			return true
		}
		if kind == protowire.BytesType {
			field := message.Fields().ByNumber(number)
			if field == nil {
				return true
			}
			_, _, tagSize := protowire.ConsumeTag(wire)
			value, _ := protowire.ConsumeBytes(wire[tagSize:])
			if inner := field.Message(); inner != nil && mayHoldAny(value, inner, depth-1) {
				return true
			}
		}
		wire = wire[size:]
	}
	return false
}

func canonicalise(msg protoreflect.Message, depth int) {
	if depth == 0 {
		return
	}
	if packed, ok := msg.Interface().(*anypb.Any); ok {
		// One that cannot be read is left for the walk to judge.
		if inner, err := packed.UnmarshalNew(); err == nil {
			canonicalise(inner.ProtoReflect(), depth-1)
			if value, err := (proto.MarshalOptions{Deterministic: true}).Marshal(inner); err == nil {
				packed.Value = value
			}
		}
		return
	}
	for field, value := range msg.Range {
		switch {
		case field.IsMap() && field.MapValue().Message() != nil:
			for _, element := range value.Map().Range {
				canonicalise(element.Message(), depth-1)
			}
		case field.IsMap() || field.Message() == nil:
		case field.IsList():
			for i := range value.List().Len() {
				canonicalise(value.List().Get(i).Message(), depth-1)
			}
		default:
			canonicalise(value.Message(), depth-1)
		}
	}
}
