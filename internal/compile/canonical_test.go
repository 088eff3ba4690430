package compile

import (
	"bytes"
	"slices"
	"testing"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

func TestADecodedAnyGetsOneEncodingWhereverItIs(t *testing.T) {
	encode := func(msg proto.Message) []byte {
		wire, err := proto.Marshal(msg)
		if err != nil {
			t.Fatal(err)
		}
		return wire
	}
	region, zone := encode(&corev3.Locality{Region: "r"}), encode(&corev3.Locality{Zone: "z"})
	for place, holding := range map[string]func(*anypb.Any) *clusterv3.Cluster{
		"a map": func(packed *anypb.Any) *clusterv3.Cluster {
			return &clusterv3.Cluster{Name: "a", TypedExtensionProtocolOptions: map[string]*anypb.Any{"b": packed}}
		},
		"a list": func(packed *anypb.Any) *clusterv3.Cluster {
			return &clusterv3.Cluster{Filters: []*clusterv3.Filter{{Name: "a"}, {TypedConfig: packed}}}
		},
		"a oneof": func(packed *anypb.Any) *clusterv3.Cluster {
			return &clusterv3.Cluster{TransportSocket: &corev3.TransportSocket{ConfigType: &corev3.TransportSocket_TypedConfig{TypedConfig: packed}}}
		},
	} {
		// A type's URL needs no slash.
		packed := &anypb.Any{TypeUrl: "envoy.config.core.v3.Locality", Value: slices.Concat(zone, region)}
		msg := holding(packed)
		if CanonicaliseDecoded(encode(msg), msg); !bytes.Equal(packed.GetValue(), slices.Concat(region, zone)) {
			t.Errorf("in %s, the value is %q", place, packed.GetValue())
		}
	}
}
