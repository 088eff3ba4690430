package document

import (
	"encoding/base64"
	"fmt"
	"math"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support/spelling"
)

func (d *Document) decodeScalar(path compile.Path, node *yaml.Node, field protoreflect.FieldDescriptor) (protoreflect.Value, bool) {
	k, text := classify(node)
	switch field.Kind() {
	case protoreflect.StringKind:
		return protoreflect.ValueOfString(text), d.requireText(path, node)
	case protoreflect.BytesKind:
		return d.decodeBytes(path, node)
	case protoreflect.EnumKind:
		return d.decodeEnum(path, node, field.Enum())
	case protoreflect.BoolKind:
		if text == "true" || text == "false" {
			return protoreflect.ValueOfBool(text == "true"), true
		}
		d.fail(path, "a boolean is expected, but this is "+describe(node), "write true or false")
		return protoreflect.Value{}, false
	}
	value, ok, want := parseNumber(text, field.Kind())
	switch {
	case ok:
	case k == numberKind || isDecimal(text):
		d.fail(path, "the number does not fit this field", "write "+want)
	default:
		d.fail(path, "a number is expected, but this is "+describe(node), "write "+want)
	}
	return value, ok
}

func (d *Document) requireText(path compile.Path, node *yaml.Node) bool {
	switch k, _ := classify(node); k {
	case textKind:
		return true
	case listKind, mappingKind:
		d.fail(path, "text is expected, but this is "+describe(node), `write one value, in quotes if it begins with "[" or "{"`)
	default:
		d.fail(path, "text is expected, but without quotes this is "+describe(node), "put quotes around it")
	}
	return false
}

// decodeBytes takes either base64 alphabet, with or without padding and line breaks.
func (d *Document) decodeBytes(path compile.Path, node *yaml.Node) (protoreflect.Value, bool) {
	if !d.requireText(path, node) {
		return protoreflect.Value{}, false
	}
	text := strings.TrimRight(strings.Join(strings.Fields(node.Value), ""), "=")
	encoding := base64.RawStdEncoding
	if strings.ContainsAny(text, "-_") {
		encoding = base64.RawURLEncoding
	}
	data, err := encoding.DecodeString(text)
	if err != nil {
		fix := "encode it in base64"
		if strings.HasSuffix(string(path), "inline_bytes") {
			fix += ", or use inline_string"
		}
		d.fail(path, "the value is not base64", fix)
	}
	return protoreflect.ValueOfBytes(data), err == nil
}

func (d *Document) decodeEnum(path compile.Path, node *yaml.Node, enum protoreflect.EnumDescriptor) (protoreflect.Value, bool) {
	k, text := classify(node)
	if number, err := strconv.ParseInt(text, 10, 32); err == nil {
		return protoreflect.ValueOfEnum(protoreflect.EnumNumber(number)), true
	}
	names := make([]string, enum.Values().Len())
	for i := range names {
		value := enum.Values().Get(i)
		names[i] = string(value.Name())
		if strings.EqualFold(names[i], node.Value) {
			return protoreflect.ValueOfEnum(value.Number()), d.requireText(path, node)
		}
	}
	cause, fix := "unknown value", "use "+spelling.Alternatives(names)
	if k != textKind {
		cause = "a name is expected, but this is " + describe(node)
	} else if nearest, ok := spelling.Nearest(text, names); ok {
		fix = "did you mean " + nearest + "?"
	}
	d.fail(path, cause, fix)
	return protoreflect.Value{}, false
}

// parseNumber also says, as want, what a field of this kind takes.
func parseNumber(text string, kind protoreflect.Kind) (value protoreflect.Value, ok bool, want string) {
	switch kind {
	case protoreflect.DoubleKind:
		f, ok := parseFloat(text, 64)
		return protoreflect.ValueOfFloat64(f), ok, "a number such as 0.5"
	case protoreflect.FloatKind:
		f, ok := parseFloat(text, 32)
		return protoreflect.ValueOfFloat32(float32(f)), ok, "a number such as 0.5"
	case protoreflect.Int32Kind, protoreflect.Sint32Kind, protoreflect.Sfixed32Kind:
		n, err := strconv.ParseInt(wholeNumber(text), 10, 32)
		return protoreflect.ValueOfInt32(int32(n)), err == nil, wholeRange(math.MinInt32, math.MaxInt32)
	case protoreflect.Uint32Kind, protoreflect.Fixed32Kind:
		n, err := strconv.ParseUint(wholeNumber(text), 10, 32)
		return protoreflect.ValueOfUint32(uint32(n)), err == nil, wholeRange(0, math.MaxUint32)
	case protoreflect.Uint64Kind, protoreflect.Fixed64Kind:
		n, err := strconv.ParseUint(wholeNumber(text), 10, 64)
		return protoreflect.ValueOfUint64(n), err == nil, wholeRange(0, math.MaxUint64)
	}
	n, err := strconv.ParseInt(wholeNumber(text), 10, 64)
	return protoreflect.ValueOfInt64(n), err == nil, wholeRange(math.MinInt64, math.MaxInt64)
}

func wholeRange(low int64, high uint64) string {
	return fmt.Sprintf("a whole number from %d to %d", low, high)
}

// wholeNumber writes out the likes of 5.0 and 1e3, and leaves other text as it is.
func wholeNumber(text string) string {
	const exact = 1 << 53
	if f, ok := parseFloat(text, 64); ok && strings.ContainsAny(text, ".eE") && math.Abs(f) <= exact {
		return strconv.FormatFloat(f, 'f', -1, 64)
	}
	return text
}

func parseFloat(text string, bits int) (float64, bool) {
	f, err := strconv.ParseFloat(text, bits)
	return f, err == nil && (isDecimal(text) || text == "NaN" || text == "Infinity" || text == "-Infinity")
}

func isDecimal(text string) bool {
	return strings.ContainsAny(text, "0123456789") && strings.Trim(text, "0123456789+-.eE") == ""
}
