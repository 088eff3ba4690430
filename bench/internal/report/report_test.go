package report

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

func TestQuantile(t *testing.T) {
	for _, tt := range []struct {
		values  []float64
		q, want float64
	}{
		{[]float64{7}, 0.99, 7},
		{[]float64{9, 1, 5}, 0.5, 5},
		{[]float64{4, 1, 3, 2}, 0.5, 2.5},
		{[]float64{4, 1, 3, 2}, 0.25, 1.75},
		{[]float64{4, 1, 3, 2}, 1, 4},
	} {
		if got := Quantile(tt.values, tt.q); got != tt.want {
			t.Errorf("Quantile(%v, %v) = %v, want %v", tt.values, tt.q, got, tt.want)
		}
	}
}

func ours(values ...float64) Series { return Series{Name: "Sendling", Role: Subject, Values: values} }

func peer(name string, values ...float64) Series {
	return Series{Name: name, Role: Peer, Values: values}
}

func TestRowsOfTheTable(t *testing.T) {
	scrubbing := ours(10, 10, 40)
	scrubbing.Against = "Sendling without"
	for name, tt := range map[string]struct {
		result Result
		want   string
	}{
		"drift cancels, and the cheaper peer is the base": {
			Result{Row: "h1", Series: []Series{ours(9, 18, 36), peer("A", 20, 40, 30), peer("B", 10, 20, 40), {Name: "C", Role: Reference, Values: []float64{1, 1, 1}}}},
			"| 1× | **0.90×** (18.0 µs) | 0.90 to 0.90 | yes | A 30.0 µs; B 20.0 µs; C 1.00 µs |",
		},
		"a miss":         {Result{Row: "jwt", Series: []Series{ours(6), peer("A", 10)}}, "| 0.5× | **0.60×** (6.00 µs) | one run | **no** | A 10.0 µs |"},
		"a narrow pass":  {Result{Row: "memory-short", Series: []Series{ours(38, 39, 45)}}, "| 40 MiB | **39.0 MiB** | 38.5 to 42.0 | yes, narrowly |  |"},
		"no target":      {Result{Row: "tcp", Series: []Series{ours(300), peer("A", 100)}}, "| none | **3.00×** (300 µs) | one run |  | A 100 µs |"},
		"no peer to use": {Result{Row: "grpc", Series: []Series{ours(0.1)}}, "| gRPC, CPU a call | 1× | not measured |"},
		"a rare cost, against the binary's own baseline": {
			Result{Row: "egress", Series: []Series{
				{Name: "Other without", Role: Baseline, Values: []float64{1, 1, 1}}, scrubbing, {Name: "Sendling without", Role: Baseline, Values: []float64{10, 10, 10}},
			}},
			"| **1.00×** (10.0 µs) | 1.00 to 2.50 | yes, narrowly | without 10.0 µs; 2.00× by the means |",
		},
	} {
		if got := table([]Result{tt.result}); !strings.Contains(got, tt.want) {
			t.Errorf("%s: want %q in:\n%s", name, tt.want, got)
		}
	}
}

func TestSpliceReplacesOnlyItsOwn(t *testing.T) {
	results := []Result{{Row: "apply", Setup: "this", Series: []Series{ours(1)}}, {Row: "proxytest", Setup: "that", Series: []Series{ours(1)}}}
	page, err := Splice("above\n"+startMarker+"stale\n"+endMarker+"below\n", results)
	if err != nil || !strings.HasPrefix(page, "above\n"+startMarker) || !strings.HasSuffix(page, endMarker+"below\n") ||
		strings.Contains(page, "stale") || !strings.Contains(page, "- `apply`: this.\n- `proxytest`: that.\n") {
		t.Errorf("got %v and:\n%s", err, page)
	}
	if _, err := Splice(endMarker+startMarker, results); err == nil {
		t.Error("markers in the wrong order were taken")
	}
}

func TestSaveReplacesOneRow(t *testing.T) {
	path := filepath.Join(t.TempDir(), "results.jsonl")
	results := []Result{{Row: "h1", Series: []Series{ours(1)}}, {Row: "h2", Series: []Series{ours(2)}}, {Row: "h1", Series: []Series{ours(3)}}}
	for _, result := range results {
		if err := Save(path, result); err != nil {
			t.Fatal(err)
		}
	}
	if got, err := Load(path); err != nil || !reflect.DeepEqual(got, []Result{results[2], results[1]}) {
		t.Errorf("Load = %v, %v", got, err)
	}
	for _, broken := range []string{"{", `{"row":"h1"}`, `{"series":[{"role":"subject","values":[1,2]},{"role":"peer","values":[1]}]}`} {
		if err := os.WriteFile(path, []byte(broken), 0o600); err != nil {
			t.Fatal(err)
		}
		if err := Save(path, results[0]); err == nil {
			t.Errorf("%s was overwritten", broken)
		}
	}
}

func TestChartPlacesRatios(t *testing.T) {
	chart := Chart([]Result{{Row: "h1", Series: []Series{ours(20), peer("A", 10), {Name: "<B>", Role: Reference, Values: []float64{990}}}}})
	var svg struct {
		Dots []struct {
			X float64 `xml:"cx,attr"`
		} `xml:"circle"`
	}
	if err := xml.Unmarshal([]byte(chart), &svg); err != nil {
		t.Fatal(err)
	}
	// After the legend's two come a ratio that is off the scale, and one that is in its middle.
	if len(svg.Dots) != 4 || svg.Dots[2].X != plotRight || svg.Dots[3].X != (plotLeft+plotRight)/2 {
		t.Errorf("dots at %v", svg.Dots)
	}
}
