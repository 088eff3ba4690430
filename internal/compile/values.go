package compile

import (
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// Duration returns d, or fallback if it is unset.
func Duration(d *durationpb.Duration, fallback time.Duration) time.Duration {
	if d == nil {
		return fallback
	}
	return d.AsDuration()
}

// Uint32 returns v, or fallback if it is unset.
func Uint32(v *wrapperspb.UInt32Value, fallback uint32) uint32 {
	if v == nil {
		return fallback
	}
	return v.GetValue()
}

// Bool returns v, or fallback if it is unset.
func Bool(v *wrapperspb.BoolValue, fallback bool) bool {
	if v == nil {
		return fallback
	}
	return v.GetValue()
}

// Without returns a shallow copy of msg that lacks the named fields.
func Without[Message proto.Message](msg Message, fields ...protoreflect.Name) Message {
	rest := msg.ProtoReflect().New()
	for field, value := range msg.ProtoReflect().Range {
		if !slices.Contains(fields, field.Name()) {
			rest.Set(field, value)
		}
	}
	rest.SetUnknown(msg.ProtoReflect().GetUnknown())
	return rest.Interface().(Message)
}
