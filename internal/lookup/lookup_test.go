package lookup

import (
	"testing"

	metadatav3 "github.com/envoyproxy/go-control-plane/envoy/type/metadata/v3"
	"google.golang.org/protobuf/types/known/structpb"
)

func TestQueries(t *testing.T) {
	const path = "/p?a=%61dmin%&%62=x+y%zz%21&a=second"
	raw, _ := Query(path, "a")
	first, _ := DecodedQuery(path, "a")
	second, _ := DecodedQuery(path, "b")
	for got, want := range map[string]string{
		raw: "%61dmin%", first: "admin%", second: "x+y%zz!",
		WithoutQuery(path, "b"): "/p?a=%61dmin%&a=second", WithoutQuery("/p?a=1", "a"): "/p",
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestMetadataFollowsKeysAndIndexes(t *testing.T) {
	list := structpb.NewListValue(&structpb.ListValue{Values: []*structpb.Value{structpb.NewStringValue("first")}})
	metadata := map[string]*structpb.Struct{"space": {Fields: map[string]*structpb.Value{"list": list}}}
	for index, want := range []string{"first", ""} {
		key := &metadatav3.MetadataKey{Key: "space", Path: []*metadatav3.MetadataKey_PathSegment{
			{Segment: &metadatav3.MetadataKey_PathSegment_Key{Key: "list"}},
			{Segment: &metadatav3.MetadataKey_PathSegment_Index{Index: uint32(index)}},
		}}
		if got := Metadata(metadata, key).GetStringValue(); got != want {
			t.Errorf("element %d = %q, want %q", index, got, want)
		}
	}
}
