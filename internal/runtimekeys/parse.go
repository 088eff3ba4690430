package runtimekeys

import (
	"encoding/json"
	"math"
	"strconv"
	"strings"

	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/types/known/structpb"
)

// parseFloat takes a number, or text that spells one. A boolean is not a number.
func parseFloat(value *structpb.Value) (f float64, ok bool) {
	switch kind := value.GetKind().(type) {
	case *structpb.Value_NumberValue:
		f, ok = kind.NumberValue, true
	case *structpb.Value_StringValue:
		parsed, err := strconv.ParseFloat(strings.TrimSpace(kind.StringValue), 64)
		f, ok = parsed, err == nil
	}
	return f, ok && !math.IsNaN(f) && !math.IsInf(f, 0)
}

// parseUint drops what follows the decimal point.
func parseUint(value *structpb.Value) (uint64, bool) {
	const limit = 1 << 64
	switch f, ok := parseFloat(value); {
	case !ok || f < 0 || f > limit:
		return 0, false
	case f == limit: // The largest numbers round up to it.
		return math.MaxUint64, true
	default:
		return uint64(f), true
	}
}

func parseBool(value *structpb.Value) (uint64, bool) {
	switch kind := value.GetKind().(type) {
	case *structpb.Value_BoolValue:
		return bit(kind.BoolValue), true
	case *structpb.Value_StringValue:
		text := strings.ToLower(strings.TrimSpace(kind.StringValue))
		return bit(text == "true"), text == "true" || text == "false"
	}
	return 0, false
}

func bit(on bool) uint64 {
	if on {
		return 1
	}
	return 0
}

func parseShare(value *structpb.Value) (uint64, bool) {
	if percent, ok := parseUint(value); ok {
		return uint64(shareOf(&typev3.FractionalPercent{Numerator: uint32(min(percent, 100))})), true
	}
	fraction := &typev3.FractionalPercent{}
	for name, field := range value.GetStructValue().GetFields() {
		switch name {
		case "numerator":
			numerator, ok := parseUint(field)
			if !ok {
				return 0, false
			}
			fraction.Numerator = uint32(min(numerator, math.MaxUint32))
		case "denominator":
			number, ok := typev3.FractionalPercent_DenominatorType_value[field.GetStringValue()]
			if !ok {
				return 0, false
			}
			fraction.Denominator = typev3.FractionalPercent_DenominatorType(number)
		default:
			return 0, false
		}
	}
	return uint64(shareOf(fraction)), value.GetStructValue() != nil
}

// spell returns a value as the admin port shows it.
func spell(value *structpb.Value) string {
	if text, isText := value.AsInterface().(string); isText {
		return text
	}
	encoded, _ := json.Marshal(value.AsInterface()) // AsInterface gives nothing that JSON lacks.
	return string(encoded)
}
