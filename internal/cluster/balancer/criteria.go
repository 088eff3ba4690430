package balancer

import (
	"encoding/binary"
	"maps"
	"math"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"
)

// Namespace is the filter metadata that holds a host's labels and a request's criteria.
const Namespace = "envoy.lb"

// criteria are the labels that a request asks for, sorted by key.
type criteria []criterion

type criterion struct {
	key   string
	value *structpb.Value
}

// overlaid returns c, which it may change, with the fields of layer in place of its own.
func (c criteria) overlaid(layer *structpb.Struct) criteria {
	for key, value := range layer.GetFields() {
		i, found := slices.BinarySearchFunc(c, key, func(one criterion, key string) int { return strings.Compare(one.key, key) })
		if !found {
			c = append(c, criterion{})
			copy(c[i+1:], c[i:])
		}
		c[i] = criterion{key, value}
	}
	return c
}

// narrowed returns a copy of c with only the given keys.
func (c criteria) narrowed(keys []string) (kept criteria) {
	for _, one := range c {
		if slices.Contains(keys, one.key) {
			kept = append(kept, one)
		}
	}
	return kept
}

func (c criteria) hasJust(sortedKeys []string) bool {
	return slices.EqualFunc(c, sortedKeys, func(one criterion, key string) bool { return one.key == key })
}

// appendName adds what the subset of these labels is known by.
func (c criteria) appendName(name []byte) []byte {
	for _, one := range c {
		name = appendText(name, one.key)
		// Strings are the rule, and this way leaves name on the caller's stack.
		if text, ok := one.value.GetKind().(*structpb.Value_StringValue); ok {
			name = appendText(append(name, 's'), text.StringValue)
		} else {
			name = append(name, appendValue(nil, one.value)...)
		}
	}
	return name
}

func appendText(name []byte, text string) []byte {
	return append(binary.AppendUvarint(name, uint64(len(text))), text...)
}

// appendValue writes equal values alike, and no value as the start of another.
func appendValue(name []byte, value *structpb.Value) []byte {
	switch kind := value.GetKind().(type) {
	case *structpb.Value_StringValue:
		return appendText(append(name, 's'), kind.StringValue)
	case *structpb.Value_NumberValue:
		return binary.BigEndian.AppendUint64(append(name, 'n'), math.Float64bits(kind.NumberValue))
	case *structpb.Value_BoolValue:
		if kind.BoolValue {
			return append(name, 't')
		}
		return append(name, 'f')
	case *structpb.Value_ListValue:
		name = append(name, '[')
		for _, item := range kind.ListValue.GetValues() {
			name = appendValue(name, item)
		}
		return append(name, ']')
	case *structpb.Value_StructValue:
		fields := kind.StructValue.GetFields()
		name = append(name, '{')
		for _, key := range slices.Sorted(maps.Keys(fields)) {
			name = appendValue(appendText(append(name, ':'), key), fields[key])
		}
		return append(name, '}')
	}
	return append(name, '0')
}
