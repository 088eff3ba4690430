package stats

import (
	"strconv"
	"strings"
	"time"
	"unique"

	"github.com/sendling/sendling/internal/cel"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/series"
)

// plan is the metrics of one occasion.
type plan struct {
	groups   []*group
	registry *registry
	// logs knows where clients send tokens.
	logs *accesslog.Sinks
}

// group is metrics that have the same labels.
type group struct {
	// shape is equal for the groups of all filters that can share their rows.
	shape   unique.Handle[string]
	metrics []metric
	kept    labelSet
	// dimensions names, in order, the labels that expressions give.
	dimensions []string
	// life is how long an idle series stays, or zero if none is configured.
	life time.Duration
}

// record counts something that is over.
func (p *plan) record(l *labels, in *format.Input, measured *amounts) {
	for _, g := range p.groups {
		row := p.hold(g, l, in)
		for i := range g.metrics {
			m := &g.metrics[i]
			amount := measured[m.quantity]
			if m.value != nil {
				// As in Istio, what is no whole number counts as zero.
				if parsed, err := strconv.ParseUint(p.evaluate(m.value, in), 10, 63); err == nil {
					amount = parsed
				} else {
					amount = 0
				}
			}
			row.Stats.instruments[i].record(m, amount)
		}
		row.Release()
	}
}

func (p *plan) hold(g *group, l *labels, in *format.Input) *series.Row[row] {
	k := key{shape: g.shape, labels: *l}
	k.keepOnly(g.kept)
	if len(g.dimensions) > 0 {
		var computed strings.Builder
		for _, name := range g.dimensions {
			computed.WriteString(validText(clip(p.evaluate(g.metrics[0].dimensions[name], in))))
			computed.WriteString(terminator)
		}
		k.computed = computed.String()
	}
	return p.registry.hold(g, &k)
}

// evaluate hides what an access log would, since anyone who scrapes reads the result.
func (p *plan) evaluate(expression *cel.Expression, in *format.Input) string {
	if expression == nil {
		return unknown
	}
	input := in.CEL()
	input.Redact = p.logs.Tokens().Redact
	value, err := expression.Eval(input)
	if err != nil {
		return unknown
	}
	return value.String()
}

// tally counts something that lasts, under the labels that it was opened with.
type tally struct {
	groups []*group
	rows   []*series.Row[row]
}

// open returns a tally whose series stay until it is closed.
func (p *plan) open(l *labels, in *format.Input) *tally {
	t := &tally{groups: p.groups}
	for _, g := range p.groups {
		t.rows = append(t.rows, p.hold(g, l, in))
	}
	return t
}

func (t *tally) add(measured *amounts) {
	for i, g := range t.groups {
		for j := range g.metrics {
			if m := &g.metrics[j]; measured[m.quantity] > 0 {
				t.rows[i].Stats.instruments[j].record(m, measured[m.quantity])
			}
		}
	}
}

func (t *tally) close() {
	for _, row := range t.rows {
		row.Release()
	}
}
