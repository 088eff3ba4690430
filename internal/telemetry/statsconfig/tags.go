package statsconfig

import (
	"errors"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
	"sync"

	metricsv3 "github.com/envoyproxy/go-control-plane/envoy/config/metrics/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// tagger turns parts of names into labels. The labels that a statistic is born with stand
// for Envoy's default tags.
type tagger struct {
	allDefaults, customFirst bool
	namedDefaults            []string
	fixed                    []stats.Label
	extractors               []extractor
}

type extractor struct {
	tag string
	// pattern is compiled when statistics are first listed, which some proxies never do.
	pattern func() *regexp.Regexp
}

// compileTags returns nil if the labels stay as they are.
func compileTags(s compile.Scope, cfg *metricsv3.StatsConfig, flagTags []string) func(stats.Identity) stats.Identity {
	t := &tagger{allDefaults: compile.Bool(cfg.GetUseAllDefaultTags(), true), customFirst: cfg.GetAllowDefaultTagOverrides().GetValue()}
	if t.allDefaults && len(cfg.GetStatsTags())+len(flagTags) == 0 {
		return nil
	}
	for _, tag := range flagTags {
		name, value, _ := strings.Cut(tag, ":")
		t.fixed = append(t.fixed, stats.Label{Name: name, Value: value})
	}
	for i, tag := range cfg.GetStatsTags() {
		t.add(s.Index(i), tag)
	}
	return t.relabel
}

func (t *tagger) add(s compile.Scope, cfg *metricsv3.TagSpecifier) {
	_, isFixed := cfg.GetTagValue().(*metricsv3.TagSpecifier_FixedValue)
	switch name := cfg.GetTagName(); {
	case name == "":
		s.Fail("the tag has no name", "set tag_name")
	case isFixed:
		t.fixed = append(t.fixed, stats.Label{Name: name, Value: cfg.GetFixedValue()})
	case cfg.GetRegex() != "":
		if source, ok := translate(s.Field("regex"), cfg.GetRegex()); ok {
			t.extractors = append(t.extractors, extractor{name, sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(source) })})
		}
	case strings.HasPrefix(name, "envoy."):
		t.namedDefaults = append(t.namedDefaults, name)
	default:
		s.Fail("the tag has no value, and is none of Envoy's default tags", "set regex or fixed_value")
	}
}

// translate returns an ECMAScript pattern in RE2's syntax, which has no look-ahead. The one
// that Envoy's documentation teaches, "a dot comes next", is rewritten.
func translate(s compile.Scope, pattern string) (_ string, ok bool) {
	pattern = strings.NewReplacer(`(?=\.).*?\.`, `(?:\..*?)??\.`, `(?=\.)\.`, `\.`).Replace(pattern)
	_, err := syntax.Parse(pattern, syntax.Perl)
	problem, failed := errors.AsType[*syntax.Error](err)
	switch {
	case !failed:
	case slices.Contains([]syntax.ErrorCode{syntax.ErrInvalidPerlOp, syntax.ErrInvalidEscape}, problem.Code):
		s.Harmless("RE2 has no " + problem.Expr + ", so this tag is not extracted")
	default:
		s.Fail("this is not a regular expression: "+problem.Code.String(), "correct it")
	}
	return pattern, !failed
}

// tagging is one statistic on its way to a family and labels.
type tagging struct {
	name   string
	labels []stats.Label
	// removed marks the bytes of name that the family leaves out.
	removed []bool
}

// add lets the first of two tags with one name stand.
func (g *tagging) add(label stats.Label, start, end int) {
	if slices.ContainsFunc(g.labels, func(other stats.Label) bool { return other.Tag() == label.Tag() }) {
		return
	}
	g.labels = append(g.labels, label)
	for i := max(start, 0); i < end; i++ {
		g.removed[i] = true
	}
}

func (t *tagger) relabel(id stats.Identity) stats.Identity {
	if id.Foreign {
		id.Labels = slices.Concat(t.fixed, id.Labels)
		return id
	}
	g := tagging{name: id.Name, removed: make([]bool, len(id.Name))}
	if t.customFirst {
		t.addCustom(&g)
	}
	for _, label := range id.Labels {
		if t.allDefaults || slices.Contains(t.namedDefaults, label.Tag()) {
			start, end := label.Span()
			g.add(label, start, end)
		}
	}
	if !t.customFirst {
		t.addCustom(&g)
	}
	var family []byte
	for i, removed := range g.removed {
		if !removed {
			family = append(family, id.Name[i])
		}
	}
	return stats.Identity{Name: id.Name, Family: string(family), Labels: g.labels}
}

// addCustom removes a pattern's first group from the name. The value is the second, or else the first.
func (t *tagger) addCustom(g *tagging) {
	for _, label := range t.fixed {
		g.add(label, 0, 0)
	}
	for _, e := range t.extractors {
		groups := e.pattern().FindStringSubmatchIndex(g.name)
		if len(groups) < 4 {
			continue
		}
		label, value := stats.Label{Name: e.tag}, groups[2:]
		if len(groups) > 4 {
			value = groups[4:]
		}
		if value[0] >= 0 {
			label.Value = g.name[value[0]:value[1]]
		}
		g.add(label, groups[2], groups[3])
	}
}
