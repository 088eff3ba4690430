package xds

import (
	"fmt"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
)

func TestAResourceIsEqualHoweverItsMapsWereEncoded(t *testing.T) {
	// Encodings that follow one another are merged, so the keys come in the order given.
	decode := func(keys ...int) proto.Message {
		var inner *anypb.Any
		for _, key := range keys {
			part := compile.Pack(&structpb.Struct{Fields: map[string]*structpb.Value{fmt.Sprint(key): structpb.NewNullValue()}})
			part.Value = append(inner.GetValue(), part.GetValue()...)
			inner = part
		}
		msg, err := ExtensionConfigType().unpack(compile.Pack(&corev3.TypedExtensionConfig{Name: "filter", TypedConfig: inner}))
		if err != nil {
			t.Fatal(err)
		}
		return msg
	}
	if !proto.Equal(decode(1, 2), decode(2, 1)) {
		t.Error("the order of a map's keys makes a difference")
	}
	if proto.Equal(decode(1, 2), decode(1, 3)) {
		t.Error("a map's keys make no difference")
	}
}
