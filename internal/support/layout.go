package support

import (
	"reflect"
	"strconv"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
)

// layout finds the fields that are set in a generated message by looking at its struct.
// Protobuf's Range is several times slower, since it wraps each unset field in a value too.
type layout struct {
	// goType is nil if only Range can tell what is set.
	goType reflect.Type
	slots  []slot
}

// slot is a field of the struct, which holds either one field of the message or a oneof.
type slot struct {
	index int
	field protoreflect.FieldDescriptor
	oneof protoreflect.OneofDescriptor
	// signedZero is true of floats, where -0 is set though reflect calls it zero.
	signedZero bool
}

// layoutOf returns the zero layout unless the struct's exported fields account for all of the message's.
func layoutOf(goType reflect.Type, message protoreflect.MessageDescriptor) layout {
	if goType.Kind() != reflect.Pointer || goType.Elem().Kind() != reflect.Struct || message.ExtensionRanges().Len() > 0 {
		return layout{}
	}
	l, covered := layout{goType: goType}, 0
	for i := range goType.Elem().NumField() {
		member := goType.Elem().Field(i)
		if !member.IsExported() {
			continue
		}
		if oneof := message.Oneofs().ByName(protoreflect.Name(member.Tag.Get("protobuf_oneof"))); oneof != nil {
			l.slots, covered = append(l.slots, slot{index: i, oneof: oneof}), covered+oneof.Fields().Len()
		} else if field := message.Fields().ByNumber(numberIn(member.Tag.Get("protobuf"))); field != nil {
			signedZero := field.Kind() == protoreflect.FloatKind || field.Kind() == protoreflect.DoubleKind
			l.slots, covered = append(l.slots, slot{index: i, field: field, signedZero: signedZero}), covered+1
		}
	}
	if covered != message.Fields().Len() {
		return layout{}
	}
	return l
}

// numberIn reads a tag such as "bytes,4,opt,name=address". It returns 0, which no field has, for any other.
func numberIn(tag string) protoreflect.FieldNumber {
	_, rest, _ := strings.Cut(tag, ",")
	digits, _, _ := strings.Cut(rest, ",")
	number, _ := strconv.ParseInt(digits, 10, 32)
	return protoreflect.FieldNumber(number)
}

// appendSet appends the fields that msg.Range would visit, in any order.
func (l layout) appendSet(fields []setField, msg protoreflect.Message) []setField {
	pointer := reflect.ValueOf(msg.Interface())
	if pointer.Type() != l.goType || pointer.IsNil() {
		return appendRanged(fields, msg)
	}
	members := pointer.Elem()
	for i := range l.slots {
		s := &l.slots[i]
		if !s.signedZero && members.Field(s.index).IsZero() {
			continue
		}
		field := s.field
		if s.oneof != nil {
			field = msg.WhichOneof(s.oneof)
		} else if !msg.Has(field) {
			continue
		}
		if field != nil {
			fields = append(fields, setField{field, msg.Get(field)})
		}
	}
	return fields
}

func appendRanged(fields []setField, msg protoreflect.Message) []setField {
	for field, value := range msg.Range {
		fields = append(fields, setField{field, value})
	}
	return fields
}
