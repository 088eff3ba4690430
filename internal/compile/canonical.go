package compile

import (
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"
)

// Canonicalise rewrites every Any in msg in one fixed encoding. proto.Equal compares an
// Any by its bytes, and a sender may write the same map in a new order each time, which
// would make an unchanged resource look changed.
func Canonicalise(msg proto.Message) {
	// The walk refuses what is nested deeper.
	const maxDepth = 100
	canonicalise(msg.ProtoReflect(), maxDepth)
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
