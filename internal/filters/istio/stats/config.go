package stats

import (
	"fmt"
	"maps"
	"slices"
	"time"
	"unique"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	statspb "istio.io/api/envoy/extensions/stats"

	"github.com/sendling/sendling/internal/cel"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const defaultGrace = 5 * time.Minute

// planner applies a configuration to the standard metrics. Nothing in it is worth refusing a listener for.
type planner struct {
	metrics  []metric
	life     time.Duration
	registry *registry
	logs     *accesslog.Sinks
	node     *corev3.Node
	// compiled is by source text, since istiod repeats an override for each metric.
	compiled map[string]*cel.Expression
}

func compilePlans(ctx extension.Context, cfg *statspb.PluginConfig) *planner {
	p := &planner{
		metrics: standardMetrics(), life: ctx.StatsEviction, registry: registryOf(ctx), logs: ctx.LogSinks, node: ctx.Node,
		compiled: make(map[string]*cel.Expression),
	}
	if rotation := cfg.GetRotationInterval().AsDuration(); rotation > 0 {
		p.life = max(rotation, rotation+compile.Duration(cfg.GetGracefulDeletionInterval(), defaultGrace))
	}
	for i, definition := range cfg.GetDefinitions() {
		p.define(ctx.Scope.Field("definitions").Index(i), definition)
	}
	for i, override := range cfg.GetMetrics() {
		p.override(ctx.Scope.Field("metrics").Index(i), override)
	}
	p.registry.join(ctx.Scope, p.life)
	return p
}

func (p *planner) define(s compile.Scope, cfg *statspb.MetricDefinition) {
	const consequence = "this metric is left out"
	switch name := stats.PrometheusName(cfg.GetName()); {
	case name == "":
		s.Warn(consequence + ": it has no name; set name")
	case name == buildMetric || slices.ContainsFunc(p.metrics, func(m metric) bool { return m.name == name }):
		s.Field("name").Warn(fmt.Sprintf("%s: there is already a metric %q; choose another name", consequence, name))
	default:
		if value := p.expression(s.Field("value"), cfg.GetValue(), consequence); value != nil {
			p.metrics = append(p.metrics, metric{name: name, kind: cfg.GetType(), occasion: perEnd, value: value})
		}
	}
}

func (p *planner) override(s compile.Scope, cfg *statspb.MetricConfig) {
	selected := p.metrics
	if name := stats.PrometheusName(cfg.GetName()); name != "" {
		i := slices.IndexFunc(p.metrics, func(m metric) bool { return m.name == name })
		if i < 0 {
			s.Field("name").Warn(fmt.Sprintf(
				"this override is left out: there is no metric %q; write a name without istio_, such as requests_total", cfg.GetName()))
			return
		}
		selected = p.metrics[i : i+1]
	}
	for i := range selected {
		m := &selected[i]
		m.dropped = m.dropped || cfg.GetDrop()
		for _, tag := range cfg.GetTagsToRemove() {
			m.remove(stats.PrometheusName(tag))
		}
	}
	for _, tag := range slices.Sorted(maps.Keys(cfg.GetDimensions())) {
		name := stats.PrometheusName(tag)
		expression := p.expression(s.Field("dimensions").Key(tag), cfg.GetDimensions()[tag], `this label is always "unknown"`)
		for i := range selected {
			if m := &selected[i]; m.canHave(name) {
				if m.remove(name); m.dimensions == nil {
					m.dimensions = make(map[string]*cel.Expression)
				}
				m.dimensions[name] = expression
			}
		}
	}
}

func (m *metric) remove(label string) {
	m.kept &^= labelNamed(label)
	delete(m.dimensions, label)
}

// expression returns nil for one that does not compile.
func (p *planner) expression(s compile.Scope, text, consequence string) *cel.Expression {
	expression, seen := p.compiled[text]
	if !seen {
		s.Tolerate(consequence, func() {
			expression = cel.CompileText(s, text, cel.Options{Node: p.node, Config: &corev3.CelExpressionConfig{
				EnableStringConversion: true, EnableStringConcat: true, EnableStringFunctions: true,
			}})
		})
		p.compiled[text] = expression
	}
	return expression
}

// plan puts the metrics that have the same labels together, so that one look-up serves them all.
func (p *planner) plan(on occasion) plan {
	result := plan{registry: p.registry, logs: p.logs}
	for _, m := range p.metrics {
		if m.occasion != on || m.dropped {
			continue
		}
		i := slices.IndexFunc(result.groups, func(g *group) bool {
			return g.kept == m.kept && maps.Equal(g.metrics[0].dimensions, m.dimensions)
		})
		if i < 0 {
			i = len(result.groups)
			result.groups = append(result.groups, &group{kept: m.kept, dimensions: slices.Sorted(maps.Keys(m.dimensions)), life: p.life})
		}
		result.groups[i].metrics = append(result.groups[i].metrics, m)
	}
	for _, g := range result.groups {
		shape := fmt.Sprintf("%d %d %q", g.life, g.kept, g.dimensions)
		for _, m := range g.metrics {
			shape += " " + m.name + ":" + m.kind.String()
		}
		g.shape = unique.Make(shape)
	}
	return result
}
