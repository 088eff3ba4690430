package document_test

import (
	"encoding/binary"
	"strings"
	"testing"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/document"
)

func FuzzDecode(f *testing.F) {
	for _, seed := range []string{
		inSource("inline_bytes: YQ"), `{"filters": [{"name": "a"}, null]}`, "<<: [&a {name: b}, *a]\nconnect_timeout: 1s",
		"type: strict_dns\nlbPolicy: 1\nrespect_dns_ttl: Yes\nmax_requests_per_connection: 0644\ndns_refresh_rate: {seconds: 1, nanos: 5}",
		"name: |\n  a\n   b\nmetadata:\n  filter_metadata:\n    m: {a: 0.5, b: !!str 1, on: [off, ~, '', \"\\t\"]}\n",
		`{"name": "\u00e9\n", "type": "EDS", "connectTimeout": "1.5s", "perConnectionBufferLimitBytes": 1e3, "respectDnsTtl": true}`,
		`{"metadata": {"filterMetadata": {"m": {"a": [1, "1", null, {}]}}}, "commonLbConfig": {"healthyPanicThreshold": {"value": 0.5}}}`,
		`{"transportSocket": {"typedConfig": {"@type": "` + sourceURL + `", "inlineBytes": "+/8="}}}`,
		inUTF16(binary.LittleEndian, "name: a\r\n"), `name: "a" connect_timeout { seconds: 1 }`, "\x0a\x01a\x22\x02\x08\x01",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for _, file := range []string{"c.yaml", "c.json", "c.pb_text", "c.pb"} {
			cluster := new(clusterv3.Cluster)
			if complaints := decode(file, text, cluster); complaints != nil {
				if !strings.HasPrefix(complaints[0], file+":") {
					t.Errorf("%q names no place", complaints[0])
				}
				continue
			}
			wire, err := proto.Marshal(cluster)
			if err != nil {
				t.Fatalf("%s: an invalid message was accepted: %v", file, err)
			}
			if again := new(clusterv3.Cluster); len(wire) > 0 && (decode("c.pb", string(wire), again) != nil || !proto.Equal(again, cluster)) {
				t.Errorf("%s: in binary, %v comes back as %v", file, cluster, again)
			}
			if strict := new(clusterv3.Cluster); file == "c.json" && protojson.Unmarshal([]byte(text), strict) == nil {
				wantAsProtoJSONReads(t, cluster, strict)
			}
		}
	})
}

func wantAsProtoJSONReads(t *testing.T, got, strict *clusterv3.Cluster) {
	// Decoding unwraps a TypedStruct, so the strict reading is given the same treatment.
	wire, _ := proto.Marshal(strict)
	want := new(clusterv3.Cluster)
	_, _ = document.Decode("c.pb", wire, want)
	// As text, since the bytes in an Any have no one order.
	if protojson.Format(got) != protojson.Format(want) {
		t.Errorf("read %v, where protojson reads %v", got, want)
	}
}
