package format

import (
	"bytes"
	"encoding/json"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"
)

// namespaces is filter_metadata.
type namespaces = map[string]*structpb.Struct

func routeMetadata(in Input) namespaces {
	if in.Info.Route == nil {
		return nil
	}
	return in.Info.Route.Metadata()
}

func virtualHostMetadata(in Input) namespaces {
	if route, ok := in.Info.Route.(interface{ VirtualHostMetadata() namespaces }); ok {
		return route.VirtualHostMetadata()
	}
	return nil
}

func clusterMetadata(in Input) namespaces { return in.Info.Upstream.ClusterMetadata }
func hostMetadata(in Input) namespaces    { return in.Info.Upstream.HostMetadata }

// compileMetadata compiles METADATA(KIND:NAMESPACE:KEY…).
func compileMetadata(c call) reader {
	var kind string
	switch kind, c.argument, _ = strings.Cut(c.argument, ":"); kind {
	case "DYNAMIC":
		return compileDynamicMetadata(c)
	case "ROUTE":
		return metadataCommand(routeMetadata)(c)
	case "CLUSTER":
		return metadataCommand(clusterMetadata)(c)
	case "UPSTREAM_HOST":
		return metadataCommand(hostMetadata)(c)
	case "VIRTUAL_HOST":
		return metadataCommand(virtualHostMetadata)(c)
	case "LISTENER", "LISTENER_FILTER_CHAIN":
		return c.unrecorded(kind)
	}
	c.fail("has an unknown kind of metadata", "write DYNAMIC, ROUTE, VIRTUAL_HOST, CLUSTER or UPSTREAM_HOST, as in %METADATA(DYNAMIC:namespace:key)%")
	return nil
}

// metadataPath reads NAMESPACE:KEY…, or the older ["NAMESPACE", "KEY"…].
func metadataPath(c call) (path []string) {
	if json.Unmarshal([]byte(c.argument), &path) != nil {
		path = strings.Split(c.argument, ":")
	}
	if len(path) == 0 || path[0] == "" {
		c.fail("names no namespace", "write it as in %DYNAMIC_METADATA(namespace:key)%")
		return []string{""}
	}
	return path
}

func metadataCommand(source func(Input) namespaces) func(call) reader {
	return func(c call) reader {
		path := metadataPath(c)
		return func(in Input) value { return fromProto(findMetadata(source(in), path)) }
	}
}

func compileDynamicMetadata(c call) reader {
	path := metadataPath(c)
	return func(in Input) value {
		found := findMetadata(in.Info.Metadata, path)
		if found == nil && in.Info.Conn != nil {
			found = findMetadata(in.Info.Conn.Metadata, path)
		}
		return fromProto(found)
	}
}

func findMetadata(all namespaces, path []string) (found *structpb.Value) {
	object := all[path[0]]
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
