package cel

import (
	"encoding/json"
	"strconv"
	"strings"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/protopart"
)

// Value is the result of an expression.
type Value struct{ val ref.Val }

// String prints a scalar as Envoy does, and a map or a list as JSON.
func (v Value) String() string {
	switch val := v.val.(type) {
	case types.String:
		return string(val)
	case types.Bytes:
		return string(val)
	case types.Bool:
		return strconv.FormatBool(bool(val))
	case types.Int:
		return strconv.FormatInt(int64(val), 10)
	case types.Uint:
		return strconv.FormatUint(uint64(val), 10)
	case types.Double:
		return strconv.FormatFloat(float64(val), 'g', 6, 64)
	case types.Duration:
		return strings.Replace(val.String(), "µ", "u", 1)
	case types.Timestamp:
		return val.UTC().Format("2006-01-02T15:04:05.999999999-07:00")
	case traits.Mapper, traits.Lister:
		return compactJSON(v.Proto())
	case ref.Type:
		return val.TypeName()
	}
	return "NULL"
}

// Proto returns the value with its JSON type. Bytes, times and durations become text, in
// which "!" stands for what is not UTF-8.
func (v Value) Proto() *structpb.Value {
	switch val := v.val.(type) {
	case nil, types.Null:
		return structpb.NewNullValue()
	case types.Bool:
		return structpb.NewBoolValue(bool(val))
	case types.Int:
		return structpb.NewNumberValue(float64(val))
	case types.Uint:
		return structpb.NewNumberValue(float64(val))
	case types.Double:
		return structpb.NewNumberValue(float64(val))
	case traits.Mapper:
		fields := make(map[string]*structpb.Value)
		for keys := val.Iterator(); keys.HasNext() == types.True; {
			key := keys.Next()
			fields[protopart.Text(Value{key}.String())] = Value{val.Get(key)}.Proto()
		}
		return structpb.NewStructValue(&structpb.Struct{Fields: fields})
	case traits.Lister:
		var list structpb.ListValue
		for elements := val.Iterator(); elements.HasNext() == types.True; {
			list.Values = append(list.Values, Value{elements.Next()}.Proto())
		}
		return structpb.NewListValue(&list)
	}
	return structpb.NewStringValue(protopart.Text(v.String()))
}

// compactJSON does without protojson, whose spacing varies on purpose.
func compactJSON(value *structpb.Value) string {
	// What came from a structpb.Value always encodes.
	encoded, _ := json.Marshal(value.AsInterface())
	return string(encoded)
}
