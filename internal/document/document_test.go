package document_test

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
)

const (
	sourceURL = "type.googleapis.com/envoy.config.core.v3.DataSource"
	secret    = "hunter2"
)

func inAny(fields string) string { return "transport_socket: {typed_config: {" + fields + "}}" }

func inSource(fields string) string { return inAny(`"@type": ` + sourceURL + ", " + fields) }

func inUTF16(order binary.AppendByteOrder, text string) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func TestLenientForms(t *testing.T) {
	const packedBytes = `"transportSocket": {"typedConfig": {"@type": "` + sourceURL + `", "inlineBytes": "+/8="}}`
	tests := []struct{ name, file, text, wantJSON string }{
		{"enum in any case", "c.yaml", "type: strict_dns\nlbPolicy: 1", `"type": "STRICT_DNS", "lbPolicy": "LEAST_REQUEST"`},
		{"list of one", "c.yaml", "filters: {name: a}", `"filters": [{"name": "a"}]`},
		{"nested lists and null", "c.yaml", "filters: [[{name: a}], null]", `"filters": [{"name": "a"}, {}]`},
		{"objects for scalars", "c.yaml", "connect_timeout: {seconds: 1, nanos: 5}\nmax_requests_per_connection: {value: 3}",
			`"connectTimeout": "1.000000005s", "maxRequestsPerConnection": 3`},
		{"booleans", "c.yaml", "respect_dns_ttl: Yes\nuse_tcp_for_dns_lookups: \"true\"", `"respectDnsTtl": true, "useTcpForDnsLookups": true`},
		{"numbers", "c.yaml", "max_requests_per_connection: 0644\nper_connection_buffer_limit_bytes: '1e3'",
			`"maxRequestsPerConnection": 420, "perConnectionBufferLimitBytes": 1000`},
		{"floats and wide integers are text", "c.yaml", "name: 0.5\nmetadata: {filter_metadata: {m: {a: 0.5, b: 0x100000000, c: 1, on: [off, ~]}}}",
			`"name": "0.5", "metadata": {"filterMetadata": {"m": {"a": "0.5", "b": "4294967296", "c": 1, "on": [false, null]}}}`},
		{"JSON numbers stay numbers", "c.json", `{"metadata": {"filter_metadata": {"m": {"a": 0.5}}}}`, `"metadata": {"filterMetadata": {"m": {"a": 0.5}}}`},
		{"anchors and merges", "c.yaml", "!ignore a: &a {name: a, alt_stat_name: b}\n<<: *a\nname: c", `"name": "c", "altStatName": "b"`},
		{"last duplicate wins", "c.yaml", "filters: {name: a}\nfilters: {name: b}\naltStatName: a\nalt_stat_name: b", `"filters": [{"name": "b"}], "altStatName": "b"`},
		{"null is unset", "c.yaml", "name: a\nconnect_timeout:\nfilters:", `"name": "a"`},
		{"URL-safe base64", "c.yaml", inSource("inline_bytes: -_8"), packedBytes},
		{"TypedStruct", "c.yaml", inAny(`"@type": x/xds.type.v3.TypedStruct, typeUrl: ` + sourceURL + ", value: {inline_bytes: +/8=}"), packedBytes},
		{"well-known type in Any", "c.yaml", inAny(`"@type": x/google.protobuf.Duration, value: 1s`),
			`"transportSocket": {"typedConfig": {"@type": "x/google.protobuf.Duration", "value": "1s"}}`},
		{"BOM and CRLF", "c.yaml", "\ufeffname: |\r\n  a\r\n", `"name": "a\n"`},
		{"UTF-16LE", "c.yaml", inUTF16(binary.LittleEndian, "name: é"), `"name": "é"`},
		{"UTF-16BE", "c.json", inUTF16(binary.BigEndian, `{"name": "é"}`), `"name": "é"`},
		{"JSON tabs and escapes", "c.yaml", "{\n\t\"name\":\t\"\\/\\ud83d\\ude00\"\n}", `"name": "/😀"`},
		{"JSON with a trailing comma", "c.json", `{"name": "a",}`, `"name": "a"`},
		{"document markers", "c.yaml", "---\nname: a\n---\n", `"name": "a"`},
		{"curly quotes within text", "c.yaml", "name: it’s “a”", `"name": "it’s “a”"`},
		{"binary", "c.pb", "\x0a\x01a", `"name": "a"`},
		{"text format", "c.pb_text", `name: "a"`, `"name": "a"`},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			got, want := &clusterv3.Cluster{}, &clusterv3.Cluster{}
			if err := protojson.Unmarshal([]byte("{"+tt.wantJSON+"}"), want); err != nil {
				t.Fatal(err)
			}
			if complaints := decode(tt.file, tt.text, got); complaints != nil || !proto.Equal(got, want) {
				t.Errorf("got %v with %q, want %v", got, complaints, want)
			}
		})
	}
}

func decode(file, text string, into proto.Message) []string {
	doc, err := document.Decode(file, []byte(text), into)
	if err == nil {
		err = doc.Err()
	}
	if err == nil {
		return nil
	}
	return strings.Split(err.Error(), "\n")
}

func TestMistakes(t *testing.T) {
	bomb := "a0: &a0 [x, x]\n"
	for i := 1; i < 40; i++ {
		bomb += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d]\n", i, i-1)
	}
	const inside = "c.yaml:1: transport_socket.typed_config"
	tests := []struct {
		name, file, text string
		want             []string // the start of each line
	}{
		{"all in one run", "c.yaml", "naem: a\ntype: strict_dsn\nconnect_timeout: 250ms\nalt_stat_name: no\nfilters:\n- a\n- name: [b]", []string{
			"c.yaml:1: naem: unknown field; did you mean name?",
			"c.yaml:2: type: unknown value; did you mean STRICT_DNS?",
			`c.yaml:3: connect_timeout: a duration must be a number of seconds followed by "s"; write 0.25s`,
			"c.yaml:4: alt_stat_name: text is expected, but without quotes this is a boolean; put quotes",
			"c.yaml:6: filters[0]: a mapping is expected, but this is text",
			"c.yaml:7: filters[1].name: text is expected, but this is a list"}},
		{"lines in JSON", "c.json", "{\n\"name\": 1,\n\n\"maxRequestsPerConnection\": -1}", []string{
			"c.json:2: name: text is expected", "c.json:4: max_requests_per_connection: the number does not fit"}},
		{"oneof", "c.yaml", inSource("filename: a, inline_string: " + secret), []string{inside + ".inline_string: filename and inline_string cannot both be set"}},
		{"base64", "c.yaml", inSource("inline_bytes: " + secret + "!"), []string{inside + ".inline_bytes: the value is not base64; encode it in base64, or use inline_string"}},
		{"value read as a key", "c.yaml", inSource("inline_string:" + secret + ", " + secret), []string{
			inside + `.(key 1): unknown field; write "name: value"`, inside + ".(key 2): unknown field"}},
		{"secret in the wrong field", "c.yaml", "type: " + secret + "\nconnect_timeout: " + secret, []string{"c.yaml:1: type: unknown value; use STATIC, ", "c.yaml:2: connect_timeout"}},
		{"no @type", "c.yaml", inAny("a: b"), []string{inside + `: "@type" is missing`}},
		{"no prefix", "c.yaml", inAny(`"@type": a.B`), []string{inside + ": the type has no prefix"}},
		{"empty", "c.yaml", "# nothing\n", []string{"c.yaml: it is empty"}},
		{"not a mapping", "c.yaml", secret, []string{"c.yaml:1: it holds text"}},
		{"two documents", "c.yaml", "name: a\n---\nname: b", []string{"c.yaml:2: a second YAML document"}},
		{"indentation", "c.yaml", "a: 1\nb:\n  c: 1\n  d:\n    e: 1\n   f: 1\ng: 1", []string{"c.yaml:6: invalid YAML"}},
		{"tab", "c.yaml", "a:\n\tb: 1", []string{"c.yaml:2: invalid YAML: found character that cannot start any token; indent with spaces"}},
		{"secret read as an alias", "c.yaml", "a: 1\nname: *" + secret, []string{"c.yaml:2: invalid YAML: an alias names no anchor"}},
		{"JSON syntax", "c.json", "{\n\"a\": 1\n\"" + secret + "\": 2}", []string{"c.json:3: invalid JSON"}},
		{"non-breaking indent", "c.yaml", "a:\n\u00a0\u00a0b: 1", []string{"c.yaml:2: this line has a non-breaking"}},
		{"non-breaking after a colon", "c.yaml", "a: 1\nb:\u00a01\nc: 1", []string{"c.yaml:2: this line has a non-breaking"}},
		{"curly quotes", "c.yaml", "name: “a”", []string{"c.yaml:1: this line has curly quotes"}},
		{"Latin-1", "c.yaml", "a: 1\nname: \xe9", []string{"c.yaml:2: this is not UTF-8"}},
		{"alias bomb", "c.yaml", bomb, []string{"c.yaml:1: there are too many values"}},
		{"alias cycle", "c.yaml", "a: &a [*a]", []string{"c.yaml:1: values are nested more than"}},
		{"too large", "c.yaml", strings.Repeat(" ", compile.MaxFileSize+1), []string{"c.yaml: it is larger than"}},
		{"binary", "c.pb", "name: a", []string{"c.pb: it is not a binary"}},
		{"text format", "c.pb_text", "\n" + secret + ": 1", []string{"c.pb_text:2: the field at column 1 is unknown"}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			got := decode(tt.file, tt.text, &clusterv3.Cluster{})
			if !slices.EqualFunc(got, tt.want, strings.HasPrefix) || strings.Contains(strings.Join(got, ""), secret) {
				t.Errorf("got %q, want %q and no secret", got, tt.want)
			}
		})
	}
}

func TestUnlinkedTypeAndLines(t *testing.T) {
	cluster := &clusterv3.Cluster{}
	doc, err := document.Decode("c.yaml", []byte("name: a\ntypedExtensionProtocolOptions:\n  a.b[:\n    '@type': x/a.B\n    c: d"), cluster)
	if err != nil || doc.Err() != nil {
		t.Fatal(err, doc)
	}
	if got := cluster.GetTypedExtensionProtocolOptions()["a.b["].GetTypeUrl(); got != "x/a.B" {
		t.Errorf("type URL = %q, want it kept", got)
	}
	for path, want := range map[compile.Path]int{
		"filters[0]": 1, `typed_extension_protocol_options["a.b["].c[1]`: 3, `typed_extension_protocol_options["x"]`: 2,
	} {
		if got := doc.Line(path); got != want {
			t.Errorf("Line(%s) = %d, want %d", path, got, want)
		}
	}
}
