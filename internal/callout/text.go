package callout

import (
	"strings"
	"unicode/utf8"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/structpb"
)

// Text returns text with "!" for each byte that is not UTF-8. A message with such a string
// cannot be encoded, and a client that can fail a call gets past a filter that fails open.
func Text(text string) string {
	if utf8.ValidString(text) {
		return text
	}
	var clean strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if r == utf8.RuneError && size == 1 {
			r = '!'
		}
		clean.WriteRune(r)
		text = text[size:]
	}
	return clean.String()
}

// Metadata returns copies of the named namespaces, each from the first source that has it.
// Their strings have been through [Text].
func Metadata(namespaces []string, sources ...map[string]*structpb.Struct) *corev3.Metadata {
	picked := new(corev3.Metadata)
	for _, name := range namespaces {
		for _, source := range sources {
			if found := source[name]; found != nil {
				if picked.FilterMetadata == nil {
					picked.FilterMetadata = make(map[string]*structpb.Struct, len(namespaces))
				}
				picked.FilterMetadata[name] = cleanStruct(found)
				break
			}
		}
	}
	return picked
}

func cleanStruct(s *structpb.Struct) *structpb.Struct {
	clean := &structpb.Struct{Fields: make(map[string]*structpb.Value, len(s.GetFields()))}
	for key, value := range s.GetFields() {
		clean.Fields[Text(key)] = cleanValue(value)
	}
	return clean
}

func cleanValue(value *structpb.Value) *structpb.Value {
	switch kind := value.GetKind().(type) {
	case *structpb.Value_StringValue:
		return structpb.NewStringValue(Text(kind.StringValue))
	case *structpb.Value_StructValue:
		return structpb.NewStructValue(cleanStruct(kind.StructValue))
	case *structpb.Value_ListValue:
		list := new(structpb.ListValue)
		for _, member := range kind.ListValue.GetValues() {
			list.Values = append(list.Values, cleanValue(member))
		}
		return structpb.NewListValue(list)
	}
	return value
}
