package unified

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	xdsmatcherv3 "github.com/cncf/xds/go/xds/type/matcher/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
)

// branches tries the steps that a key leads to, the most specific first, until one decides.
type branches[Action any] func(key string, d Data, kept func(Action)) (Action, Result)

func (c compiler[Action]) tree(s compile.Scope, cfg *xdsmatcherv3.Matcher_MatcherTree) step[Action] {
	read := c.textInput(s.Field("input").Field("typed_config"), cfg.GetInput().GetTypedConfig())
	var follow branches[Action]
	switch {
	case cfg.GetPrefixMatchMap() != nil:
		follow = byPrefix(c.steps(s.Field("prefix_match_map"), cfg.GetPrefixMatchMap()))
	case cfg.GetCustomMatch() != nil:
		follow = c.customTree(s.Field("custom_match").Field("typed_config"), cfg.GetCustomMatch().GetTypedConfig())
	default:
		follow = c.steps(s.Field("exact_match_map"), cfg.GetExactMatchMap()).try
	}
	return func(d Data, kept func(Action)) (none Action, result Result) {
		key, result := read(d)
		if result != Matched {
			return none, result
		}
		return follow(key, d, kept)
	}
}

type stepMap[Action any] map[string]step[Action]

func (m stepMap[Action]) try(key string, d Data, kept func(Action)) (none Action, result Result) {
	if next := m[key]; next != nil {
		return next(d, kept)
	}
	return none, NoMatch
}

func (c compiler[Action]) steps(s compile.Scope, cfg *xdsmatcherv3.Matcher_MatcherTree_MatchMap) stepMap[Action] {
	steps := make(stepMap[Action], len(cfg.GetMap()))
	for _, key := range slices.Sorted(maps.Keys(cfg.GetMap())) {
		steps[key] = c.onMatch(s.Field("map").Key(key), cfg.GetMap()[key])
	}
	return steps
}

func byPrefix[Action any](steps stepMap[Action]) branches[Action] {
	var lengths []int
	for prefix := range steps {
		lengths = append(lengths, len(prefix))
	}
	lengths = longestFirst(lengths)
	return func(key string, d Data, kept func(Action)) (none Action, result Result) {
		for _, length := range lengths {
			if length > len(key) {
				continue
			}
			if action, result := steps.try(key[:length], d, kept); result != NoMatch {
				return action, result
			}
		}
		return none, NoMatch
	}
}

func longestFirst(lengths []int) []int {
	slices.SortFunc(lengths, func(a, b int) int { return b - a })
	return slices.Clone(slices.Compact(lengths))
}

func (c compiler[Action]) customTree(s compile.Scope, packed *anypb.Any) branches[Action] {
	switch cfg := unpack(packed).(type) {
	case *xdsmatcherv3.IPMatcher:
		return c.byAddress(s.Field("range_matchers"), cfg.GetRangeMatchers())
	case *xdsmatcherv3.ServerNameMatcher:
		return c.byDomain(s.Field("domain_matchers"), cfg.GetDomainMatchers())
	}
	s.Failf("use xds.type.matcher.v3.IPMatcher or ServerNameMatcher", "type %q cannot be a tree's custom_match", compile.TypeName(packed))
	return stepMap[Action](nil).try
}

func (c compiler[Action]) byAddress(s compile.Scope, list []*xdsmatcherv3.IPMatcher_IPRangeMatcher) branches[Action] {
	type branch struct {
		then step[Action]
		// exclusive is passed over when a more specific range holds the address.
		exclusive bool
	}
	var ranges rangeTable[branch]
	for i, cfg := range list {
		prefixes := matcher.CompileRanges(s.Index(i).Field("ranges"), cfg.GetRanges())
		ranges.add(prefixes, branch{c.onMatch(s.Index(i).Field("on_match"), cfg.GetOnMatch()), cfg.GetExclusive()})
	}
	return func(key string, d Data, kept func(Action)) (none Action, result Result) {
		addr, err := netip.ParseAddr(key)
		if err != nil {
			return none, NoMatch
		}
		first := true
		for _, length := range ranges.lengths {
			for _, b := range ranges.at(addr, length) {
				if b.exclusive && !first {
					continue
				}
				if action, result := b.then(d, kept); result != NoMatch {
					return action, result
				}
				first = false
			}
		}
		return none, NoMatch
	}
}

// rangeTable finds the values of the ranges that hold an address, with one look-up for each prefix length in use.
type rangeTable[Value any] struct {
	values map[netip.Prefix][]Value
	// lengths has the longest first.
	lengths []int
}

func (t *rangeTable[Value]) add(prefixes []netip.Prefix, value Value) {
	if t.values == nil {
		t.values = make(map[netip.Prefix][]Value)
	}
	for _, prefix := range prefixes {
		t.values[prefix.Masked()] = append(t.values[prefix.Masked()], value)
		t.lengths = append(t.lengths, prefix.Bits())
	}
	t.lengths = longestFirst(t.lengths)
}

func (t *rangeTable[Value]) at(addr netip.Addr, length int) []Value {
	if addr = addr.Unmap(); length > addr.BitLen() {
		return nil
	}
	return t.values[netip.PrefixFrom(addr, length).Masked()]
}

func (c compiler[Action]) byDomain(s compile.Scope, list []*xdsmatcherv3.ServerNameMatcher_DomainMatcher) branches[Action] {
	// A wildcard is kept without its star, so "*" has the empty key.
	exact, wildcards := make(stepMap[Action]), make(stepMap[Action])
	for i, cfg := range list {
		then := c.onMatch(s.Index(i).Field("on_match"), cfg.GetOnMatch())
		for j, domain := range cfg.GetDomains() {
			steps, at := exact, s.Index(i).Field("domains").Index(j)
			name, wild := strings.CutPrefix(domain, "*")
			if wild {
				steps = wildcards
			}
			switch {
			case domain == "" || strings.Contains(name, "*") || wild && name != "" && (name[0] != '.' || name == "."):
				at.Fail("this is not a domain", `write a name, "*.example.com" or "*"`)
			case steps[name] != nil:
				at.Failf("list it once", "domain %q is listed twice", domain)
			}
			steps[name] = then
		}
	}
	return func(key string, d Data, kept func(Action)) (action Action, result Result) {
		if key == "" {
			return action, NoMatch
		}
		action, result = exact.try(key, d, kept)
		for i := 0; i <= len(key) && result == NoMatch; i++ {
			if i == len(key) || key[i] == '.' {
				action, result = wildcards.try(key[i:], d, kept)
			}
		}
		return action, result
	}
}
