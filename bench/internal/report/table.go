package report

import (
	"fmt"
	"slices"
	"strings"
)

const (
	startMarker = "<!-- The benchmark writes from here. -->\n"
	endMarker   = "<!-- The benchmark writes to here. -->\n"
	image       = "![Sendling's cost as a multiple of the cheaper of HAProxy and nginx](images/performance.svg)\n"
)

// Splice returns page with the chart and the table of results between its markers.
func Splice(page string, results []Result) (string, error) {
	before, rest, _ := strings.Cut(page, startMarker)
	_, after, found := strings.Cut(rest, endMarker)
	if !found {
		return "", fmt.Errorf("there is no place for the table; add the lines %q and %q", startMarker, endMarker)
	}
	return before + startMarker + "\n" + image + "\n" + table(results) + "\n" + setups(results) + "\n" + endMarker + after, nil
}

// outcome is how the published binary did in one row.
type outcome struct {
	Result
	subject Series
	// judged is what the target is about: the subject's figures, or their ratios to base's.
	judged summary
	base   Series
}

func (r row) outcome(results []Result) (o outcome, measured bool) {
	i := slices.IndexFunc(results, func(result Result) bool { return result.Row == r.id })
	if i < 0 {
		return o, false
	}
	o.Result = results[i]
	o.subject, _ = o.Result.subject()
	values := o.subject.Values
	if r.kind != absolute {
		if o.base, measured = o.Result.base(o.subject); !measured {
			return o, false
		}
		values = ratios(values, o.base.Values)
	}
	o.judged = summarize(values)
	return o, true
}

func table(results []Result) string {
	text := "| Work | Target | Sendling | Quartiles | Met | Beside it |\n|---|---|---|---|---|---|\n"
	for _, r := range rows() {
		cells := []string{"not measured", "", "", ""}
		if o, measured := r.outcome(results); measured {
			cells = r.cells(o)
		}
		text += fmt.Sprintf("| %s | %s | %s |\n", r.work, r.targetText(), strings.Join(cells, " | "))
	}
	return text
}

func (r row) cells(o outcome) []string {
	amount := func(s Series) string { return figure(summarize(s.Values).median) + " " + r.unit }
	ours := "**" + figure(o.judged.median) + r.suffix() + "**"
	if r.kind != absolute {
		ours += " (" + amount(o.subject) + ")"
	}
	spread := "one run"
	if len(o.subject.Values) > 1 {
		spread = figure(o.judged.low) + " to " + figure(o.judged.high)
	}
	var beside []string
	for _, s := range o.Series {
		if s.Role == Peer || s.Role == Reference || s.Name == o.subject.Against {
			beside = append(beside, strings.TrimPrefix(s.Name, o.subject.Name+" ")+" "+amount(s))
		}
	}
	if r.kind != absolute && r.limit > 0 {
		// A cost that comes in few rounds, such as collecting a large heap, does not move a median.
		if overall := mean(o.subject.Values) / mean(o.base.Values); overall > 1.1*o.judged.median {
			beside = append(beside, figure(overall)+"× by the means")
		}
	}
	if o.subject.Note != "" {
		beside = append(beside, o.subject.Note)
	}
	return []string{ours, spread, r.verdict(o.judged), strings.Join(beside, "; ")}
}

func (r row) verdict(judged summary) string {
	switch {
	case r.limit == 0:
		return ""
	case judged.high <= r.limit:
		return "yes"
	case judged.median <= r.limit:
		return "yes, narrowly"
	default:
		return "**no**"
	}
}

// setups says where the results come from, row by row if they differ in that.
func setups(results []Result) (text string) {
	var distinct []string
	measured := make(map[string][]string)
	for _, result := range results {
		if measured[result.Setup] == nil {
			distinct = append(distinct, result.Setup)
		}
		measured[result.Setup] = append(measured[result.Setup], "`"+result.Row+"`")
	}
	if len(distinct) == 1 {
		return "Measured on " + distinct[0] + ".\n"
	}
	for _, setup := range distinct {
		text += "- " + strings.Join(measured[setup], ", ") + ": " + setup + ".\n"
	}
	return text
}
