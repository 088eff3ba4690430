package document_test

import (
	"fmt"
	"strings"
	"testing"

	udpav1 "github.com/cncf/xds/go/udpa/type/v1"
	xdstypev3 "github.com/cncf/xds/go/xds/type/v3"
	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/support"
)

const (
	pipeURL = "type.googleapis.com/envoy.config.core.v3.Pipe"
	tlsURL  = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext"
)

func encode(t *testing.T, msg proto.Message) []byte {
	t.Helper()
	data, err := proto.Marshal(msg)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func pack(t *testing.T, msg proto.Message) *anypb.Any {
	return &anypb.Any{TypeUrl: "type.googleapis.com/" + string(proto.MessageName(msg)), Value: encode(t, msg)}
}

func typedStruct(t *testing.T, url, fields string) *xdstypev3.TypedStruct {
	t.Helper()
	value := &structpb.Struct{}
	if err := protojson.Unmarshal([]byte(fields), value); err != nil {
		t.Fatal(err)
	}
	return &xdstypev3.TypedStruct{TypeUrl: url, Value: value}
}

// buried returns a cluster with msg in an Any, in an Any, in a map.
func buried(t *testing.T, msg proto.Message) *clusterv3.Cluster {
	return &clusterv3.Cluster{TypedExtensionProtocolOptions: map[string]*anypb.Any{
		"a": pack(t, &corev3.TypedExtensionConfig{TypedConfig: pack(t, msg)}),
	}}
}

func TestUnwrapTypedStructs(t *testing.T) {
	pipe := &corev3.Pipe{Path: "0.5", Mode: 4_000_000_000}
	wrapped := typedStruct(t, pipeURL, `{"path": "0.5", "mode": 4000000000}`)
	withUnknown := &corev3.Pipe{}
	support.AddUnknownField(withUnknown.ProtoReflect(), "colour")
	tests := []struct {
		name       string
		from, want proto.Message
	}{
		{"none", pipe, pipe},
		{"xds", wrapped, pipe},
		{"udpa", &udpav1.TypedStruct{TypeUrl: pipeURL, Value: wrapped.GetValue()}, pipe},
		{"bare name and no value", &xdstypev3.TypedStruct{TypeUrl: "envoy.config.core.v3.Pipe"}, &corev3.Pipe{}},
		{"one in another", typedStruct(t, "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig",
			`{"typed_config": {"@type": "x/udpa.type.v1.TypedStruct", "type_url": "`+pipeURL+`"}}`),
			&corev3.TypedExtensionConfig{TypedConfig: &anypb.Any{TypeUrl: pipeURL}}},
		{"unknown field is kept for the checker", typedStruct(t, pipeURL, `{"colour": "`+secret+`"}`), withUnknown},
	}
	for _, tt := range tests {
		got, want := buried(t, tt.from), buried(t, tt.want)
		if err := document.UnwrapTypedStructs(got); err != nil || !proto.Equal(got, want) {
			t.Errorf("%s: got %v, %v, want %v", tt.name, got, err, want)
		}
	}

	got := &clusterv3.Cluster{}
	if complaints := decode("c.pb", string(encode(t, buried(t, wrapped))), got); complaints != nil || !proto.Equal(got, buried(t, pipe)) {
		t.Errorf("binary file: got %v with %q", got, complaints)
	}
}

func TestUnwrapRefuses(t *testing.T) {
	var deep proto.Message = typedStruct(t, pipeURL, "{}")
	for range 40 {
		deep = &corev3.TypedExtensionConfig{TypedConfig: pack(t, deep)}
	}
	for want, msg := range map[string]proto.Message{
		`typed_extension_protocol_options["a"].typed_config.mode: a number is expected`: typedStruct(t, pipeURL, `{"mode": "`+secret+`"}`),
		"colour: unknown field, and here that could change who is trusted":              typedStruct(t, tlsURL, `{"colour": 1}`),
		"a TypedStruct needs a type_url":                                                &xdstypev3.TypedStruct{},
		"packed in each other more than":                                                deep,
	} {
		if err := document.UnwrapTypedStructs(buried(t, msg)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), secret) {
			t.Errorf("error = %v, want %q and no secret", err, want)
		}
	}
}

func TestUnknownFieldsInFiles(t *testing.T) {
	withField99 := func(msg proto.Message) string {
		msg.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 99, protowire.VarintType), 1))
		return string(encode(t, buried(t, msg)))
	}
	tests := []struct {
		file, text, want string
		guarded          bool
	}{
		{"c.yaml", "name: a\ncolour: b", "c.yaml:2: colour: unknown field", false},
		{"c.yaml", inAny(`"@type": ` + tlsURL + ", common_tls_context: {tls_certificates: {private_key: {colour: b}}}"), "colour: unknown field", true},
		{"c.pb", withField99(&corev3.Pipe{}), "typed_config: there are unknown fields, numbered 99", false},
		{"c.pb", withField99(&tlsv3.UpstreamTlsContext{}), "numbered 99", true},
	}
	for _, tt := range tests {
		if got := decode(tt.file, tt.text, &clusterv3.Cluster{}); len(got) != 1 || !strings.Contains(got[0], tt.want) {
			t.Errorf("by default: got %q, want %q", got, tt.want)
		}
		doc, err := document.Decode(tt.file, []byte(tt.text), &clusterv3.Cluster{}, document.AllowUnknownFields)
		if err != nil {
			t.Fatal(err)
		}
		if (doc.Err() != nil) != tt.guarded || strings.Contains(fmt.Sprint(doc.Warnings()), tt.want) == tt.guarded {
			t.Errorf("%q when allowed: error %v, warnings %q", tt.want, doc.Err(), doc.Warnings())
		}
	}
}

func TestLargeResponses(t *testing.T) {
	response := func(size int, fields string) []byte {
		return []byte(`{"name": "` + strings.Repeat("x", size) + `",` + "\n" + `"transportSocket": {` + fields + "}}")
	}
	const wrapped = `"typedConfig": {"@type": "x/udpa.type.v1.TypedStruct", "typeUrl": "` + pipeURL + `"}`
	got := &clusterv3.Cluster{}
	doc, err := document.Decode("r.json", response(compile.MaxFileSize, wrapped), got, document.FromServer)
	if err != nil || doc.Err() != nil || got.GetTransportSocket().GetTypedConfig().GetTypeUrl() != pipeURL {
		t.Errorf("canonical JSON: got %v, %v", got.GetTransportSocket(), err)
	}

	doc, err = document.Decode("r.json", response(2<<20, `"colour": 1, "name": 2`), got, document.FromServer)
	if err != nil {
		t.Fatal(err)
	}
	if len(doc.Problems()) != 1 || !strings.HasPrefix(doc.Err().Error(), "r.json:2: transport_socket.name: text is expected") {
		t.Errorf("error = %v, want one on line 2", doc.Err())
	}
	if unknown := support.DescribeUnknownFields(got.GetTransportSocket().ProtoReflect().GetUnknown()); !strings.HasSuffix(unknown, `named "colour"`) {
		t.Errorf("kept for the checker: %s", unknown)
	}
}
