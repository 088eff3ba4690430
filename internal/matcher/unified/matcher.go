// Package unified compiles the xDS matcher API: trees and lists of predicates that choose an action.
package unified

import (
	xdsmatcherv3 "github.com/cncf/xds/go/xds/type/matcher/v3"
	legacyv3 "github.com/envoyproxy/go-control-plane/envoy/config/common/matcher/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Place says what a matcher can see and do where it stands.
type Place[Action any] struct {
	// Inputs are those that the caller's [Data] will hold. Any other is refused.
	Inputs Inputs
	// Action compiles an action's typed_config, which is at s.
	Action func(s compile.Scope, packed *anypb.Any) Action
	// Stats is the proxy's root scope.
	Stats stats.Scope
	// Node is CEL's xds.node. It may be nil.
	Node *corev3.Node
	// Keepable tells the actions that may stand under keep_matching. If it is nil, none may.
	Keepable func(Action) bool
	// Cautious tells the actions that are taken when their predicate fails to evaluate, while
	// others are passed over. If it is nil, a CEL expression that fails is just false, as in Envoy.
	Cautious func(Action) bool
}

// Result is how matching ended.
type Result uint8

const (
	// NoMatch means that no action applies.
	NoMatch Result = iota
	// Matched means that one does.
	Matched
	// Pending means that the answer depends on an input that the data does not hold.
	Pending
	// failed is a predicate's evaluation error, which never leaves its list.
	failed
)

// Matcher chooses an action. It is safe for concurrent use.
type Matcher[Action any] struct {
	root step[Action]
	uses Inputs
}

// step is a matcher or an action. It calls kept, unless that is nil, with what it finds under keep_matching.
type step[Action any] func(d Data, kept func(Action)) (Action, Result)

// Match returns the action for d, if there is one.
func (m *Matcher[Action]) Match(d Data) (Action, bool) {
	action, result := m.root(d, nil)
	return action, result == Matched
}

// Evaluate is Match for a caller that may ask again with more data, or that allows
// keep_matching, whose actions go to kept.
func (m *Matcher[Action]) Evaluate(d Data, kept func(Action)) (Action, Result) {
	return m.root(d, kept)
}

// Uses reports whether the matcher reads any of the inputs.
func (m *Matcher[Action]) Uses(inputs Inputs) bool { return m.uses&inputs != 0 }

// Compile returns nil if cfg is nil.
func Compile[Action any](s compile.Scope, cfg *xdsmatcherv3.Matcher, place Place[Action]) *Matcher[Action] {
	if cfg == nil {
		return nil
	}
	c := compiler[Action]{
		place:  &place,
		leaves: &leaves{allowed: place.Inputs, stats: place.Stats, node: place.Node, strict: place.Cautious != nil},
	}
	root := c.matcher(s, cfg)
	return &Matcher[Action]{root: root, uses: c.used}
}

// CompileLegacy is [Compile] for Envoy's own copy of the API, which has the same encoding.
func CompileLegacy[Action any](s compile.Scope, cfg *legacyv3.Matcher, place Place[Action]) *Matcher[Action] {
	if cfg == nil {
		return nil
	}
	var converted xdsmatcherv3.Matcher
	if encoded, err := proto.Marshal(cfg); err != nil || proto.Unmarshal(encoded, &converted) != nil {
		s.Fail("this is not a valid matcher", "check what produced it")
	}
	return Compile(s, &converted, place)
}

type compiler[Action any] struct {
	*leaves
	place *Place[Action]
	// keeping is true anywhere below keep_matching.
	keeping bool
}

func nothing[Action any](Data, func(Action)) (none Action, result Result) { return none, NoMatch }

func (c compiler[Action]) matcher(s compile.Scope, cfg *xdsmatcherv3.Matcher) step[Action] {
	main := nothing[Action]
	if list := cfg.GetMatcherList(); list != nil {
		main = c.list(s.Field("matcher_list").Field("matchers"), list.GetMatchers())
	} else if tree := cfg.GetMatcherTree(); tree != nil {
		main = c.tree(s.Field("matcher_tree"), tree)
	}
	if cfg.GetOnNoMatch() == nil {
		return main
	}
	otherwise := c.onMatch(s.Field("on_no_match"), cfg.GetOnNoMatch())
	return func(d Data, kept func(Action)) (Action, Result) {
		if action, result := main(d, kept); result != NoMatch {
			return action, result
		}
		return otherwise(d, kept)
	}
}

func (c compiler[Action]) onMatch(s compile.Scope, cfg *xdsmatcherv3.Matcher_OnMatch) step[Action] {
	if !cfg.GetKeepMatching() {
		return c.outcome(s, cfg)
	}
	if c.place.Keepable == nil {
		s.Field("keep_matching").Fail("only one action can be taken here", "remove this field")
	}
	c.keeping = true
	outcome := c.outcome(s, cfg)
	return func(d Data, kept func(Action)) (Action, Result) {
		action, result := outcome(d, kept)
		if result != Matched {
			return action, result
		}
		if kept != nil {
			kept(action)
		}
		return nothing[Action](d, nil)
	}
}

func (c compiler[Action]) outcome(s compile.Scope, cfg *xdsmatcherv3.Matcher_OnMatch) step[Action] {
	if nested := cfg.GetMatcher(); nested != nil {
		return c.matcher(s.Field("matcher"), nested)
	}
	if cfg.GetAction() == nil {
		s.Fail("a required field is missing", "set action or matcher")
		return nothing[Action]
	}
	at := s.Field("action").Field("typed_config")
	action := c.place.Action(at, cfg.GetAction().GetTypedConfig())
	if c.keeping && c.place.Keepable != nil && !c.place.Keepable(action) {
		at.Fail("this action ends the matching, so it cannot stand under keep_matching", "remove keep_matching")
	}
	return func(Data, func(Action)) (Action, Result) { return action, Matched }
}

func (c compiler[Action]) list(s compile.Scope, list []*xdsmatcherv3.Matcher_MatcherList_FieldMatcher) step[Action] {
	type rule struct {
		holds predicate
		then  step[Action]
	}
	rules, cautious := make([]rule, len(list)), c.place.Cautious
	for i, cfg := range list {
		at := s.Index(i)
		rules[i] = rule{c.predicate(at.Field("predicate"), cfg.GetPredicate()), c.onMatch(at.Field("on_match"), cfg.GetOnMatch())}
	}
	return func(d Data, kept func(Action)) (none Action, result Result) {
		for _, rule := range rules {
			switch rule.holds(d) {
			case NoMatch:
			case Pending:
				return none, Pending
			case Matched:
				if action, result := rule.then(d, kept); result != NoMatch {
					return action, result
				}
			case failed:
				if action, result := rule.then(d, nil); result == Pending || result == Matched && cautious(action) {
					return action, result
				}
			}
		}
		return none, NoMatch
	}
}
