package admin

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

// selection is the statistics that a request asks for.
type selection struct {
	counters   []stats.Entry[stats.Counter]
	gauges     []stats.Entry[stats.Gauge]
	histograms []stats.Entry[stats.Histogram]
	texts      []stats.Entry[stats.Text]
}

func (h *handler) servePrometheus(w http.ResponseWriter, q query) *refusal {
	q["format"] = "prometheus"
	return h.serveStats(w, q)
}

func (h *handler) serveStats(w http.ResponseWriter, q query) *refusal {
	selected, refused := selectStats(h.source.Stats, q)
	if refused != nil {
		return refused
	}
	out := bufio.NewWriter(w)
	defer out.Flush()
	switch q["format"] {
	case "", "text":
		selected.writeText(out)
	case "json":
		w.Header().Set("Content-Type", "application/json")
		selected.writeJSON(out)
	case "prometheus":
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=UTF-8")
		if !q.has("text_readouts") {
			selected.texts = nil
		}
		selected.writePrometheus(out, h.commonLabels())
	default:
		return badRequest("usage: /stats?format=(json|prometheus|text)")
	}
	return nil
}

func selectStats(store *stats.Store, q query) (selection, *refusal) {
	filter, refused := q.pattern("filter")
	if refused = cmp.Or(q.allowOnly("filter", "usedonly", "format", "type", "text_readouts"), refused); refused != nil {
		return selection{}, refused
	}
	kind := cmp.Or(q["type"], "All")
	if !slices.Contains([]string{"All", "Counters", "Gauges", "Histograms", "TextReadouts"}, kind) {
		return selection{}, badRequest("invalid &type= param; use All, Counters, Gauges, Histograms or TextReadouts")
	}
	usedOnly := q.has("usedonly")
	hidden := func(ownKind, name string, used bool) bool {
		return kind != "All" && kind != ownKind || usedOnly && !used || !filter.MatchString(name)
	}
	return selection{
		counters: slices.DeleteFunc(store.Counters(), func(e stats.Entry[stats.Counter]) bool {
			return hidden("Counters", e.Name, e.Stat.Used())
		}),
		gauges: slices.DeleteFunc(store.Gauges(), func(e stats.Entry[stats.Gauge]) bool {
			return hidden("Gauges", e.Name, e.Stat.Used())
		}),
		histograms: slices.DeleteFunc(store.Histograms(), func(e stats.Entry[stats.Histogram]) bool {
			_, count, _ := e.Stat.Snapshot()
			return hidden("Histograms", e.Name, count > 0)
		}),
		texts: slices.DeleteFunc(store.Texts(), func(e stats.Entry[stats.Text]) bool {
			return hidden("TextReadouts", e.Name, e.Stat.Used())
		}),
	}, nil
}

// jsonStat is a counter, a gauge or a text readout, or else all the histograms.
type jsonStat struct {
	Name       string          `json:"name,omitempty"`
	Value      json.RawMessage `json:"value,omitempty"`
	Histograms *jsonHistograms `json:"histograms,omitempty"`
}

type jsonHistograms struct {
	Supported []float64       `json:"supported_quantiles"`
	Computed  []jsonHistogram `json:"computed_quantiles"`
}

type jsonHistogram struct {
	Name   string         `json:"name"`
	Values []jsonQuantile `json:"values"`
}

type jsonQuantile struct {
	// Interval is always null: only a sink has intervals.
	Interval   *float64 `json:"interval"`
	Cumulative *float64 `json:"cumulative"`
}

// scalars returns the text readouts, then the counters and gauges together, sorted by name.
func (s selection) scalars() []jsonStat {
	list := make([]jsonStat, 0, len(s.texts)+len(s.counters)+len(s.gauges))
	for _, e := range s.texts {
		quoted, _ := json.Marshal(e.Stat.Value()) // A string always encodes.
		list = append(list, jsonStat{Name: e.Name, Value: quoted})
	}
	for _, e := range s.counters {
		list = append(list, jsonStat{Name: e.Name, Value: strconv.AppendUint(nil, e.Stat.Value(), 10)})
	}
	for _, e := range s.gauges {
		list = append(list, jsonStat{Name: e.Name, Value: strconv.AppendInt(nil, e.Stat.Value(), 10)})
	}
	slices.SortStableFunc(list[len(s.texts):], func(a, b jsonStat) int { return cmp.Compare(a.Name, b.Name) })
	return list
}

func (s selection) writeText(w io.Writer) {
	for _, stat := range s.scalars() {
		fmt.Fprintf(w, "%s: %s\n", stat.Name, stat.Value)
	}
	for _, e := range s.histograms {
		fmt.Fprintf(w, "%s:", e.Name)
		estimates := estimatePercentiles(e.Stat)
		if estimates == nil {
			fmt.Fprint(w, " No recorded values")
		}
		for i, estimate := range estimates {
			fmt.Fprintf(w, " P%g(nan,%s)", stats.Percentiles()[i], strconv.FormatFloat(estimate, 'f', -1, 32))
		}
		fmt.Fprintln(w)
	}
}

func (s selection) writeJSON(w io.Writer) {
	list := s.scalars()
	if len(s.histograms) > 0 {
		all := &jsonHistograms{Supported: stats.Percentiles()}
		for _, e := range s.histograms {
			values := make([]jsonQuantile, len(all.Supported))
			for i, estimate := range estimatePercentiles(e.Stat) {
				values[i].Cumulative = &estimate
			}
			all.Computed = append(all.Computed, jsonHistogram{e.Name, values})
		}
		list = append(list, jsonStat{Histograms: all})
	}
	// Encoding fails only if the client has gone.
	_ = json.NewEncoder(w).Encode(map[string][]jsonStat{"stats": list})
}

// estimatePercentiles returns nil for a histogram with no observations.
func estimatePercentiles(histogram *stats.Histogram) []float64 {
	buckets, count, _ := histogram.Snapshot()
	return stats.Estimate(buckets, count)
}
