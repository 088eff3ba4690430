package admin

import (
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"
)

// applyMask clears every field of msg that no path names, and reports whether all the paths
// fit. A path leads through an Any into the message that it holds.
func applyMask(msg protoreflect.Message, paths []string) bool {
	if packed, ok := msg.Interface().(*anypb.Any); ok {
		return maskAny(packed, paths)
	}
	below := make(map[protoreflect.FieldDescriptor][]string)
	for _, path := range paths {
		name, rest, _ := strings.Cut(path, ".")
		field := msg.Descriptor().Fields().ByName(protoreflect.Name(name))
		if field == nil || rest != "" && (field.Message() == nil || field.Cardinality() == protoreflect.Repeated) {
			return false
		}
		below[field] = append(below[field], rest)
	}
	for field := range msg.Range {
		if below[field] == nil {
			msg.Clear(field)
		}
	}
	for field, rest := range below {
		if !slices.Contains(rest, "") && !applyMask(msg.Get(field).Message(), rest) {
			return false
		}
	}
	return true
}

func maskAny(packed *anypb.Any, paths []string) bool {
	if packed == nil {
		return true
	}
	inner, err := packed.UnmarshalNew()
	if err != nil || !applyMask(inner.ProtoReflect(), paths) {
		return false
	}
	packed.Value, err = proto.Marshal(inner)
	return err == nil
}
