// Package report turns the benchmark's measurements into text, a table and a chart.
package report

import (
	"fmt"
	"io"
	"text/tabwriter"
)

// Role is what a contender's figures are for.
type Role string

// The roles.
const (
	// Subject is a Sendling binary. The first is the one that is published.
	Subject Role = "subject"
	// Peer is a candidate for the base of the ratios. The cheapest is taken.
	Peer Role = "peer"
	// Baseline is a Sendling binary with less to do, as the base of its own ratio.
	Baseline Role = "baseline"
	// Reference is only shown.
	Reference Role = "reference"
)

// Series is one contender's figure in each round.
type Series struct {
	Name string `json:"name"`
	Role Role   `json:"role"`
	// Against names a subject's baseline, if it has one.
	Against string    `json:"against,omitempty"`
	Values  []float64 `json:"values"`
	Note    string    `json:"note,omitempty"`
}

// Result is the measurements for one row of the table.
type Result struct {
	Row string `json:"row"`
	// Setup gives the hardware and the versions.
	Setup  string   `json:"setup"`
	Series []Series `json:"series"`
}

// base returns what s is divided by, if there is anything.
func (r Result) base(s Series) (base Series, found bool) {
	for _, other := range r.Series {
		if other.Role == Baseline && other.Name == s.Against {
			return other, true
		}
		// One peer serves for all rounds, since the lesser of two noisy figures is biased.
		if other.Role == Peer && (!found || summarize(ratios(other.Values, base.Values)).median < 1) {
			base, found = other, true
		}
	}
	return base, found
}

func (r Result) subject() (Series, bool) {
	for _, s := range r.Series {
		if s.Role == Subject {
			return s, true
		}
	}
	return Series{}, false
}

// Print writes every series of a result, for a terminal.
func (r Result) Print(w io.Writer) {
	row := findRow(r.Row)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "%s\t%s\tquartiles\tmean\tratio\tto first binary\ttarget: %s\n", r.Row, row.unit, row.targetText())
	first, _ := r.subject()
	compare := func(s, base Series) string {
		ratio := summarize(ratios(s.Values, base.Values))
		return fmt.Sprintf("%s (%s-%s)", figure(ratio.median), figure(ratio.low), figure(ratio.high))
	}
	for _, s := range r.Series {
		var toBase, toFirst string
		if base, found := r.base(s); found && base.Name != s.Name && row.kind != absolute {
			toBase = compare(s, base)
		}
		if s.Role == Subject && s.Name != first.Name {
			toFirst = compare(s, first)
		}
		own := summarize(s.Values)
		fmt.Fprintf(table, "%s\t%s\t%s-%s\t%s\t%s\t%s\t%s\n", s.Name, figure(own.median), figure(own.low), figure(own.high),
			figure(mean(s.Values)), toBase, toFirst, s.Note)
	}
	_ = table.Flush()
	fmt.Fprintln(w)
}
