package format

import (
	"bytes"
	"encoding/json"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"
)

// compileMetadata compiles METADATA(DYNAMIC:NAMESPACE:KEY…).
func compileMetadata(c call) reader {
	var ok bool
	if c.argument, ok = strings.CutPrefix(c.argument, "DYNAMIC:"); !ok {
		c.fail("is supported for dynamic metadata only", "write %METADATA(DYNAMIC:namespace:key)%")
		return nil
	}
	return compileDynamicMetadata(c)
}

// compileDynamicMetadata compiles NAMESPACE:KEY…, or the older ["NAMESPACE", "KEY"…].
func compileDynamicMetadata(c call) reader {
	var path []string
	if json.Unmarshal([]byte(c.argument), &path) != nil {
		path = strings.Split(c.argument, ":")
	}
	if len(path) == 0 || path[0] == "" {
		c.fail("names no namespace", "write %DYNAMIC_METADATA(namespace:key)%")
		return nil
	}
	return func(in Input) value {
		found := findMetadata(in.Info.Metadata, path)
		if found == nil && in.Info.Conn != nil {
			found = findMetadata(in.Info.Conn.Metadata, path)
		}
		return fromProto(found)
	}
}

func findMetadata(namespaces map[string]*structpb.Struct, path []string) (found *structpb.Value) {
	object := namespaces[path[0]]
	if object != nil && len(path) == 1 {
		return structpb.NewStructValue(object)
	}
	for _, key := range path[1:] {
		found = object.GetFields()[key]
		object = found.GetStructValue()
	}
	return found
}

func fromProto(v *structpb.Value) value {
	switch kind := v.GetKind().(type) {
	case nil, *structpb.Value_NullValue:
		return value{}
	case *structpb.Value_StringValue:
		return text(kind.StringValue)
	}
	return asJSON(v)
}

func asJSON(v *structpb.Value) value {
	// Unlike protojson, encoding/json gives the same bytes every time.
	var encoded bytes.Buffer
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	if encoder.Encode(v.AsInterface()) != nil {
		return value{}
	}
	return value{kind: jsonKind, text: strings.TrimSuffix(encoded.String(), "\n")}
}
