package support

import (
	"cmp"
	"math"
	"reflect"
	"slices"
	"testing"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"
)

func agreeWithRange(t *testing.T, l layout, msg protoreflect.Message) {
	t.Helper()
	byNumber := func(a, b setField) int { return cmp.Compare(a.Number(), b.Number()) }
	got, want := l.appendSet(nil, msg), appendRanged(nil, msg)
	slices.SortFunc(got, byNumber)
	slices.SortFunc(want, byNumber)
	if !slices.EqualFunc(got, want, func(a, b setField) bool { return byNumber(a, b) == 0 && a.value.Equal(b.value) }) {
		t.Errorf("%s: found %v, want %v", msg.Descriptor().FullName(), got, want)
	}
}

// someValue returns a value that counts as set.
func someValue(msg protoreflect.Message, field protoreflect.FieldDescriptor) protoreflect.Value {
	value := msg.NewField(field)
	switch {
	case field.IsList():
		value.List().Append(value.List().NewElement())
	case field.IsMap():
		value.Map().Set(field.MapKey().Default().MapKey(), value.Map().NewValue())
	case field.Message() == nil:
		for _, scalar := range []any{true, int32(1), int64(1), uint32(1), uint64(1), float32(1), 1.0, "a", []byte("a"), protoreflect.EnumNumber(1)} {
			if reflect.TypeOf(scalar) == reflect.TypeOf(value.Interface()) {
				return protoreflect.ValueOf(scalar)
			}
		}
	}
	return value
}

func TestALayoutFindsEveryFieldOfEveryType(t *testing.T) {
	for kind := range protoregistry.GlobalTypes.RangeMessages {
		l, fields := layoutOf(reflect.TypeOf(kind.New().Interface()), kind.Descriptor()), kind.Descriptor().Fields()
		agreeWithRange(t, l, kind.Zero())
		for i := range fields.Len() {
			msg, field := kind.New(), fields.Get(i)
			if msg.Set(field, someValue(msg, field)); !msg.Has(field) {
				t.Fatalf("%s was not set", field.FullName())
			}
			agreeWithRange(t, l, msg)
		}
	}
}

func TestALayoutKnowsWhatCountsAsSet(t *testing.T) {
	for _, msg := range []proto.Message{
		&typev3.Percent{Value: math.Copysign(0, -1)},
		&clusterv3.Cluster{HealthChecks: []*corev3.HealthCheck{}},
		&clusterv3.Cluster{ClusterDiscoveryType: &clusterv3.Cluster_Type{}},
		&clusterv3.Cluster{ClusterDiscoveryType: (*clusterv3.Cluster_Type)(nil)},
	} {
		descriptor := msg.ProtoReflect().Descriptor()
		l := layoutOf(reflect.TypeOf(msg), descriptor)
		if l.goType == nil {
			t.Fatalf("%s has no layout", descriptor.FullName())
		}
		agreeWithRange(t, l, msg.ProtoReflect())
		dynamic := dynamicpb.NewMessage(descriptor)
		proto.Merge(dynamic, msg)
		agreeWithRange(t, l, dynamic)
	}
}
