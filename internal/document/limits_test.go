package document_test

import (
	"fmt"
	"strings"
	"testing"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/textfile/textfiletest"
)

func TestLimitsHoldInEveryFormat(t *testing.T) {
	const many, tooMany, tooDeep = 1<<20 + 1, "it has more than 1048576 values", "nested more than 200 deep"
	binary := func(msg proto.Message) string {
		data, err := proto.Marshal(msg)
		if err != nil {
			t.Fatal(err)
		}
		return string(data)
	}
	nest := func(open, end string, depth int) string {
		return strings.Repeat(open, depth) + strings.Repeat(end, depth)
	}
	deep, packed := new(structpb.Struct), new(anypb.Any)
	for range 100 {
		deep = &structpb.Struct{Fields: map[string]*structpb.Value{"a": structpb.NewStructValue(deep)}}
		packed = compile.Pack(&clusterv3.Filter{TypedConfig: packed})
	}
	filters := strings.Repeat(binary(&clusterv3.Cluster{Filters: []*clusterv3.Filter{{}}}), many)
	hidden := &anypb.Any{TypeUrl: compile.Pack(&clusterv3.Cluster{}).GetTypeUrl(), Value: []byte(filters)}
	for _, tt := range []struct{ file, text, want string }{
		{"flow.yaml", "filters: [" + strings.Repeat("a,", many) + "]", tooMany},
		{"block.yaml", "filters:\n" + strings.Repeat("-\n", many), tooMany},
		{"many.json", `{"filters": [` + strings.Repeat("1,", many) + "1]}", tooMany},
		{"many.pb_text", strings.Repeat("filters{}", many), tooMany},
		{"many.pb", filters, tooMany},
		{"after-a-group.pb", "\xfb\x7f\xfc\x7f" + filters, tooMany},
		{"hidden.pb", binary(&clusterv3.Cluster{Filters: []*clusterv3.Filter{{TypedConfig: hidden}}}), tooMany},
		{"large.yaml", "a:\n  b: 1\n c: 1\n#" + strings.Repeat(" ", many), "in the block that starts here"},
		{"deep.yaml", "filters: " + nest("[", "]", 300), tooDeep},
		{"deep.json", `{"filters": ` + nest("[", "]", 300) + "}", tooDeep},
		{"deeper.json", `{"filters": ` + nest("[", "]", 20_000) + "}", tooDeep},
		{"deep.pb_text", "filters { typed_config {" + nest("[a/envoy.config.cluster.v3.Filter] { typed_config {", "}}", 300) + "}}", tooDeep},
		{"deep.pb", binary(&clusterv3.Cluster{Metadata: &corev3.Metadata{FilterMetadata: map[string]*structpb.Struct{"a": deep}}}), tooDeep},
		{"packed.pb", binary(&clusterv3.Cluster{Filters: []*clusterv3.Filter{{TypedConfig: packed}}}), "packed in each other more than 32 deep"},
	} {
		if got := decode(tt.file, tt.text, &clusterv3.Cluster{}); len(got) != 1 || !strings.Contains(got[0], tt.want) {
			t.Errorf("%s: got %.300q, want %q", tt.file, got, tt.want)
		}
	}
}

func TestALargeResponseInCanonicalJSONHasItsValuesCounted(t *testing.T) {
	text := `{"filters":[` + strings.Repeat("{},", 1<<20) + "{}]}"
	if _, err := document.Decode("r.json", []byte(text), &clusterv3.Cluster{}, document.FromServer); err == nil || !strings.Contains(err.Error(), "it has more than") {
		t.Errorf("error = %v", err)
	}
}

func TestOnlyTheFirstProblemsAreReported(t *testing.T) {
	if got := decode("c.yaml", "filters: ["+strings.Repeat("a,", 200)+"]", &clusterv3.Cluster{}); len(got) != 101 || !strings.Contains(got[100], "more problems") {
		t.Errorf("got %d lines: %.300q", len(got), got)
	}
}

func TestOtherProgramsFiles(t *testing.T) {
	type file struct {
		Name  string
		Ports []int
	}
	for name, read := range map[string]func([]byte, *file) error{"Unmarshal": document.Unmarshal[file], "UnmarshalStrict": document.UnmarshalStrict[file]} {
		for _, text := range []string{"name: é\nports:\n- 1\n", "---\n---\nname: é\nports: [1]\n---\n", "{\n\t\"name\": \"é\",\n\t\"ports\": [1]\n}\n"} {
			for way, data := range textfiletest.Variants(text) {
				var got file
				if err := read(data, &got); err != nil || fmt.Sprint(got) != "{é [1]}" {
					t.Errorf("%s of %q with %s = %v, %v", name, text, way, got, err)
				}
			}
		}
		for text, want := range map[string]string{
			"name: a\nports: " + secret:       "line 2: a key or a value is not of the expected form",
			"name: !!int " + secret:           "does not fit its tag",
			"name: “a”":                       "line 1: this line has curly quotes",
			"ports:\n\u00a0\u00a0- 1":         "line 2: this line has a non-breaking",
			"ports:\n\t- 1":                   "indent with spaces",
			"name: a\nname: b":                "line 2: the key of line 1 comes again",
			"name: a\n---\nname: b":           "line 2: a second YAML document",
			"ports: &a [*a]":                  "nested more than",
			strings.Repeat("name: a\n", 2001): "more than 2000 keys",
		} {
			if err := read([]byte(text), new(file)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), secret[:5]) {
				t.Errorf("%s of %.40q: error = %v, want one with %q", name, text, err, want)
			}
		}
	}
}
