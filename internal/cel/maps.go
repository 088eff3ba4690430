package cel

import (
	"maps"
	"reflect"
	"slices"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
)

// lazyMap is a CEL map with text keys, which copies nothing unless it is used as a whole.
type lazyMap struct {
	// find returns nil for a missing key, which keys may list nonetheless.
	find func(key string) ref.Val
	keys func() []string
}

var _ traits.Mapper = (*lazyMap)(nil)

func (m *lazyMap) Find(key ref.Val) (ref.Val, bool) {
	text, ok := key.(types.String)
	if !ok {
		return nil, false
	}
	value := m.find(string(text))
	return value, value != nil
}

func (m *lazyMap) Get(key ref.Val) ref.Val {
	if value, found := m.Find(key); found {
		return value
	}
	return types.NewErr("no such key")
}

func (m *lazyMap) Contains(key ref.Val) ref.Val {
	_, found := m.Find(key)
	return types.Bool(found)
}

func (m *lazyMap) whole() traits.Mapper {
	entries := make(map[ref.Val]ref.Val)
	for _, key := range slices.Compact(slices.Sorted(slices.Values(m.keys()))) {
		if value := m.find(key); value != nil {
			entries[types.String(key)] = value
		}
	}
	return types.NewRefValMap(types.DefaultTypeAdapter, entries)
}

func (*lazyMap) Type() ref.Type                                { return types.MapType }
func (m *lazyMap) Size() ref.Val                               { return m.whole().Size() }
func (m *lazyMap) Iterator() traits.Iterator                   { return m.whole().Iterator() }
func (m *lazyMap) Equal(other ref.Val) ref.Val                 { return m.whole().Equal(other) }
func (m *lazyMap) Value() any                                  { return m.whole().Value() }
func (m *lazyMap) ConvertToType(t ref.Type) ref.Val            { return m.whole().ConvertToType(t) }
func (m *lazyMap) ConvertToNative(t reflect.Type) (any, error) { return m.whole().ConvertToNative(t) }

func namespaces(metadata map[string]*structpb.Struct) ref.Val {
	return &lazyMap{
		find: func(namespace string) ref.Val {
			if metadata[namespace] == nil {
				return nil
			}
			return types.NewJSONStruct(types.DefaultTypeAdapter, metadata[namespace])
		},
		keys: func() []string { return slices.Collect(maps.Keys(metadata)) },
	}
}

// metadataValue has the shape of Envoy's Metadata message.
func metadataValue(metadata map[string]*structpb.Struct) ref.Val {
	return types.NewRefValMap(types.DefaultTypeAdapter, map[ref.Val]ref.Val{types.String("filter_metadata"): namespaces(metadata)})
}

// messageValue returns a message as a map, which spares registering its type and all that it imports.
func messageValue(msg proto.Message) ref.Val {
	var fields structpb.Struct
	encoded, err := protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true}.Marshal(msg)
	if err != nil || protojson.Unmarshal(encoded, &fields) != nil {
		return nil
	}
	return types.NewJSONStruct(types.DefaultTypeAdapter, &fields)
}
