package runtimekeys_test

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
)

type fixture struct {
	*runtimekeys.Store
	t         *testing.T
	services  extension.Services
	stats     stats.Store
	bootstrap *compile.Resource
}

// configure takes the list of layers, in YAML.
func configure(t *testing.T, layers string) *fixture {
	t.Helper()
	cfg := &bootstrapv3.LayeredRuntime{}
	doc, err := document.Decode("r.yaml", []byte("layers: "+layers), cfg)
	if err != nil || doc.Err() != nil {
		t.Fatal(err, doc)
	}
	f := &fixture{Store: runtimekeys.New(), t: t}
	f.services.Env = compile.Env{Log: slog.New(slog.DiscardHandler), Runtime: f.Store}
	if f.services.Checker, err = support.NewChecker(runtimekeys.Tables()); err != nil {
		t.Fatal(err)
	}
	client := xds.NewClient(xds.Options{Log: f.services.Env.Log, Stats: f.stats.Root()})
	t.Cleanup(client.Close)
	f.bootstrap, _ = f.services.Open("", cfg)
	f.Configure(runtimekeys.Context{
		Scope: f.bootstrap.Scope(), Discovery: client, Stats: f.stats.Root(),
		Admit: func(kind, name string, msg proto.Message, build func(compile.Scope)) (*compile.Resource, error) {
			return f.services.Admit(kind, name, msg, func(ctx extension.Context) { build(ctx.Scope) })
		},
	}, cfg)
	return f
}

func (f *fixture) modify(changes map[string]string) {
	f.t.Helper()
	if err := f.Modify(changes); err != nil {
		f.t.Fatal(err)
	}
}

func TestValuesAreReadAsEnvoyReadsThem(t *testing.T) {
	// The fallbacks are 7, 0.5 and 30000 millionths.
	for text, want := range map[string]string{
		`25`:             "25 25 250000",
		`"25"`:           "25 25 250000",
		`2.9`:            "2 2.9 20000",
		`0`:              "0 0 0",
		`-1`:             "7 -1 30000",
		`5000000000`:     "5000000000 5e+09 1000000",
		`1e30`:           "7 1e+30 30000",
		`true`:           "7 0.5 30000",
		`NaN`:            "7 0.5 30000",
		`many`:           "7 0.5 30000",
		`{}`:             "7 0.5 0",
		`{numerator: 4}`: "7 0.5 40000",
		`{numerator: 4, denominator: TEN_THOUSAND}`:  "7 0.5 400",
		`{numerator: 2000000, denominator: MILLION}`: "7 0.5 1000000",
		`{numerator: 4, denominator: DOZEN}`:         "7 0.5 30000",
		`{numerator: 4, other: 1}`:                   "7 0.5 30000",
	} {
		static, admin := configure(t, "[{name: s, static_layer: {a: {b: "+text+"}}}]"), configure(t, "[]")
		admin.modify(map[string]string{"a.b": text})
		for _, f := range []*fixture{static, admin} {
			s := f.bootstrap.Scope()
			fraction := &corev3.RuntimeFractionalPercent{RuntimeKey: "a.b", DefaultValue: &typev3.FractionalPercent{Numerator: 3}}
			got := fmt.Sprint(runtimekeys.Uint(s, "a.b", 7).Load(), runtimekeys.Float(s, "a.b", 0.5).Load(), runtimekeys.Fraction(s, fraction).Load())
			if got != want {
				t.Errorf("%s in layer %s is read as %s, want %s", text, f.Page().Layers, got, want)
			}
		}
	}
}

func TestLaterLayersWin(t *testing.T) {
	f := configure(t, "[{name: base, static_layer: {a: 1, b: 1}}, {name: op, admin_layer: {}}, {name: top, static_layer: {b: 3}}]")
	user := compile.NewResource(f.services.Env, "")
	values := runtimekeys.Uints(user.Scope(), []string{"a", "b", "c"}, []uint64{9, 9, 9})
	expect := func(overridden int64, want ...uint64) {
		t.Helper()
		if got := values.Load(); !slices.Equal(got, want) {
			t.Errorf("values = %v, want %v", got, want)
		}
		if got := f.stats.Root().Gauge("runtime.admin_overrides_active").Value(); got != overridden {
			t.Errorf("admin_overrides_active = %d, want %d", got, overridden)
		}
	}
	expect(0, 1, 3, 9)
	f.modify(map[string]string{"a": "2", "b": "2"})
	expect(1, 2, 3, 9)

	page, err := json.Marshal(f.Page())
	const want = `{"layers":["base","op","top"],"entries":{"a":{"layer_values":["1","2",""],"final_value":"2"},` +
		`"b":{"layer_values":["1","2","3"],"final_value":"3"}}}`
	if err != nil || string(page) != want {
		t.Errorf("page = %s, %v, want %s", page, err, want)
	}

	if err := f.Modify(map[string]string{"a": "5", "c": "{"}); err == nil || !strings.Contains(err.Error(), `["c"]: the text is not a YAML value`) {
		t.Errorf("bad YAML: error = %v", err)
	}
	expect(1, 2, 3, 9)
	f.modify(map[string]string{"a": "", "b": ""})
	expect(0, 1, 3, 9)
	user.Release()
	f.modify(map[string]string{"c": "4"})
	expect(1, 1, 3, 9)
}

func TestModifyNeedsAnAdminLayer(t *testing.T) {
	err := configure(t, "[{name: a, static_layer: {}}]").Modify(map[string]string{"a": "1"})
	if err == nil || !strings.Contains(err.Error(), "there is no admin layer") {
		t.Errorf("error = %v", err)
	}
}

func TestProblems(t *testing.T) {
	for layers, want := range map[string]string{
		"[{name: a, static_layer: {}}, {name: a, admin_layer: {}}]": "layers[1].name: another layer has this name",
		"[{name: a, admin_layer: {}}, {name: b, admin_layer: {}}]":  "layers[1].admin_layer: there is already",
		"[{name: a, static_layer: {x: {z: [1]}}}]":                  `static_layer["x.z"]: the value is empty or a list`,
		"[{name: a, disk_layer: {}}]":                               "disk_layer: no folder is named",
		"[{name: a, rtds_layer: {name: a}}]":                        "rtds_layer: no source is given",
		"[{name: a, rtds_layer: {}}]":                               "rtds_layer.name: no resource is named",
	} {
		compiletest.WantProblem(t, configure(t, layers).bootstrap, want)
	}
}

func TestADiskLayerIsBoundedAsAWhole(t *testing.T) {
	root := t.TempDir()
	write := func(name string, size int) {
		// A comment, so that no time goes into reading it as a value.
		if err := os.WriteFile(filepath.Join(root, name), []byte(strings.Repeat("#", size)), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	layers := fmt.Sprintf("[{name: a, disk_layer: {symlink_root: %q}}]", root)
	write("a", 8<<20)
	write("b", 8<<20)
	if problems := configure(t, layers).bootstrap.Problems(); len(problems) > 0 {
		t.Errorf("at the limit: %v", problems)
	}
	write("c", 1)
	compiletest.WantProblem(t, configure(t, layers).bootstrap, "hold more than 16 MiB together")
}

func TestKeysThatOnlyEnvoyActsOnAreNoted(t *testing.T) {
	f := configure(t, `[{name: a, static_layer: {mine: 1, overload: {global_downstream_max_connections: 5, premature_reset_total_stream_count: 5}, re2.max_program_size.error_level: 9}},
		{name: op, admin_layer: {}}]`)
	var got []string
	for _, note := range f.bootstrap.Notes() {
		got = append(got, fmt.Sprint(strings.TrimPrefix(string(note.Path), "layers[0].static_layer"), " ", note.Harmless))
	}
	if want := []string{`["overload.premature_reset_total_stream_count"] false`, `["re2.max_program_size.error_level"] true`}; !slices.Equal(got, want) {
		t.Errorf("notes = %q, want %q", got, want)
	}

	f.modify(map[string]string{"envoy.reloadable_features.a": "false"})
	f.modify(map[string]string{"mine": "2"})
	if notes := f.services.Notes.List(); len(notes) != 1 || !strings.Contains(notes[0], "envoy.reloadable_features.a") {
		t.Errorf("notes = %q, want one on the feature", notes)
	}
	f.modify(map[string]string{"envoy.reloadable_features.a": ""})
	if notes := f.services.Notes.List(); len(notes) != 0 {
		t.Errorf("notes = %q after the key was removed", notes)
	}
}
