package admin

import (
	"slices"
	"strings"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/structpb"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
)

const redacted = "[redacted]"

func redactedCopy[M proto.Message](msg M) M {
	msg = proto.CloneOf(msg)
	if msg.ProtoReflect().IsValid() {
		redact(msg.ProtoReflect(), false)
	}
	return msg
}

// redact removes secrets from msg. As in Envoy, within what is secret, text and bytes
// read "[redacted]" and other scalars are dropped.
func redact(msg protoreflect.Message, secret bool) {
	switch value := msg.Interface().(type) {
	case *anypb.Any:
		redactAny(value, secret)
		return
	case *adminv3.UpdateFailureState:
		redactFailure(value)
		return
	case *secretsv1.Source:
		redactSource(value)
	case typedStruct:
		redactTypedStruct(value, secret)
		return
	case *structpb.Value:
		// A Value with its scalar dropped would not be valid.
		if secret && value.GetStructValue() == nil && value.GetListValue() == nil {
			value.Kind = &structpb.Value_StringValue{StringValue: redacted}
			return
		}
	}
	for field, value := range msg.Range {
		secret := secret || isSecretField(msg, field)
		switch {
		case field.IsList():
			redactList(field, value.List(), secret)
		case field.IsMap():
			for key, entry := range value.Map().Range {
				// Messages under a user's own names, such as providers, are judged by their fields.
				secretKey := isFreeForm(field.MapValue()) && suggestsCredential(key.String())
				if entry, keep := redactValue(field.MapValue(), entry, secret || secretKey); keep {
					value.Map().Set(key, entry)
				} else {
					value.Map().Clear(key)
				}
			}
		default:
			if value, keep := redactValue(field, value, secret); keep {
				msg.Set(field, value)
			} else {
				msg.Clear(field)
			}
		}
	}
}

func redactList(field protoreflect.FieldDescriptor, list protoreflect.List, secret bool) {
	for i := range list.Len() {
		element := list.Get(i)
		if field.Name() == "initial_metadata" && field.Message() != nil && !secret {
			redactHeaderValue(element.Message())
		}
		element, keep := redactValue(field, element, secret)
		if !keep {
			list.Truncate(0)
			return
		}
		list.Set(i, element)
	}
}

// redactHeaderValue hides a header's value and keeps its name.
func redactHeaderValue(header protoreflect.Message) {
	for field, value := range header.Range {
		if field.Name() != "key" && isText(field) && !field.IsList() {
			value, _ = redactValue(field, value, true)
			header.Set(field, value)
		}
	}
}

func redactValue(field protoreflect.FieldDescriptor, value protoreflect.Value, secret bool) (result protoreflect.Value, keep bool) {
	switch field.Kind() {
	case protoreflect.MessageKind, protoreflect.GroupKind:
		redact(value.Message(), secret)
		return value, true
	case protoreflect.StringKind:
		if secret || looksLikeCredential(value.String()) {
			return protoreflect.ValueOfString(redacted), true
		}
		name, text := string(field.Name()), strings.ToValidUTF8(value.String(), "\ufffd")
		return protoreflect.ValueOfString(redactURIs(text, strings.HasSuffix(name, "uri") || strings.HasSuffix(name, "url"))), true
	case protoreflect.BytesKind:
		if secret || looksLikeCredential(string(value.Bytes())) {
			return protoreflect.ValueOfBytes([]byte(redacted)), true
		}
	}
	return value, !secret
}

// redactSource hides what a source passes on to its server or program, whatever that is named.
func redactSource(source *secretsv1.Source) {
	if run := source.GetCommand().GetRun(); len(run) > 0 {
		copy(run[1:], slices.Repeat([]string{redacted}, len(run)))
	}
	for _, value := range source.ProtoReflect().Range {
		kind, ok := value.Interface().(protoreflect.Message)
		if !ok {
			continue
		}
		for field, value := range kind.Range {
			switch name := field.Name(); {
			case name == "url" && isText(field):
				if base, _, hasQuery := strings.Cut(value.String(), "?"); hasQuery {
					kind.Set(field, protoreflect.ValueOfString(base+"?"+redacted))
				}
			case name == "headers" || name == "params":
				for key := range value.Map().Range {
					value.Map().Set(key, protoreflect.ValueOfString(redacted))
				}
			}
		}
	}
}

// redactAny empties an Any that it cannot read, as there is no telling what that holds.
func redactAny(packed *anypb.Any, secret bool) {
	msg, err := packed.UnmarshalNew()
	packed.Value = nil
	if err != nil {
		return
	}
	redact(msg.ProtoReflect(), secret)
	if data, err := proto.Marshal(msg); err == nil {
		packed.Value = data
	}
}

// redactFailure also leaves out a rejected resource that JSON cannot express, such as one
// with a duration out of range, which would otherwise take the whole dump with it.
func redactFailure(failure *adminv3.UpdateFailureState) {
	failure.Details = redactProse(failure.GetDetails())
	if packed := failure.GetFailedConfiguration(); packed != nil {
		redactAny(packed, false)
		if _, err := jsonOptions().Marshal(packed); err != nil {
			failure.FailedConfiguration = nil
		}
	}
}

// typedStruct is either of the TypedStruct messages: a type's name, and its fields as JSON.
type typedStruct interface {
	GetTypeUrl() string
	GetValue() *structpb.Struct
}

// redactTypedStruct judges the fields as those of the named type, and hides them all if they are not.
func redactTypedStruct(wrapper typedStruct, secret bool) {
	fields := wrapper.GetValue()
	if fields == nil {
		return
	}
	if known, err := protoregistry.GlobalTypes.FindMessageByURL(wrapper.GetTypeUrl()); err == nil {
		if msg := known.New(); convertByJSON(fields, msg.Interface()) {
			redact(msg, secret)
			if clean := new(structpb.Struct); convertByJSON(msg.Interface(), clean) {
				fields.Fields = clean.GetFields()
				return
			}
		}
	}
	redact(fields.ProtoReflect(), true)
}

func convertByJSON(from, to proto.Message) bool {
	text, err := jsonOptions().Marshal(from)
	return err == nil && protojson.Unmarshal(text, to) == nil
}
