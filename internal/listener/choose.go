package listener

import (
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// ChooseChain returns the index in filter_chains of the one that a connection would get. If
// that is -1, orDefault says whether default_filter_chain is next.
func ChooseChain(ctx extension.Context, cfg *listenerv3.Listener, a *message.Arrival) (index int, orDefault bool) {
	l := &listener{fallback: new(chain), matcher: compileChainMatcher(ctx, cfg)}
	for _, c := range cfg.GetFilterChains() {
		l.chains = append(l.chains, &chain{match: compileMatch(ctx.Scope, c.GetFilterChainMatch())})
	}
	chosen := l.choose(a)
	return slices.Index(l.chains, chosen), chosen == l.fallback
}

// choose returns nil if no chain takes the connection.
func (l *listener) choose(a *message.Arrival) *chain {
	if l.matcher == nil {
		if best := bestMatch(l.chains, a); best != nil {
			return best
		}
		return l.fallback
	}
	name, matched := l.matcher.Match(unified.Data{Arrival: a})
	if !matched {
		return l.fallback
	}
	if i, exists := l.matcher.indexOf[name(a)]; exists {
		return l.chains[i]
	}
	return nil
}

// chainMatcher is a compiled filter_chain_matcher.
type chainMatcher struct {
	*unified.Matcher[chainName]
	indexOf map[string]int
}

type chainName func(*message.Arrival) string

// compileChainMatcher returns nil if the listener has none.
func compileChainMatcher(ctx extension.Context, cfg *listenerv3.Listener) *chainMatcher {
	if cfg.GetFilterChainMatcher() == nil {
		return nil
	}
	m := &chainMatcher{indexOf: make(map[string]int)}
	for i, c := range cfg.GetFilterChains() {
		at := ctx.Field("filter_chains").Index(i)
		if _, taken := m.indexOf[c.GetName()]; taken || c.GetName() == "" {
			at.Field("name").Fail("filter_chain_matcher chooses a chain by its name", "give each chain a name of its own")
		}
		if c.GetFilterChainMatch() != nil {
			at.Field("filter_chain_match").Warn("filter_chain_matcher takes its place, as in Envoy; move these conditions there")
		}
		m.indexOf[c.GetName()] = i
	}
	m.Matcher = unified.Compile(ctx.Scope.Field("filter_chain_matcher"), cfg.GetFilterChainMatcher(),
		unified.Place[chainName]{Inputs: unified.ArrivalInputs, Stats: ctx.RootStats, Action: m.compileAction})
	return m
}

func (m *chainMatcher) compileAction(s compile.Scope, packed *anypb.Any) chainName {
	if cfg := new(corev3.SubstitutionFormatString); packed.MessageIs(cfg) && compile.Unpack(s, packed, cfg) {
		template := format.CompileBody(s, cfg)
		return func(a *message.Arrival) string {
			return string(template.Append(nil, format.Input{Info: describe(a.Conn)}))
		}
	}
	name := new(wrapperspb.StringValue)
	if compile.Unpack(s, packed, name) {
		if _, exists := m.indexOf[name.GetValue()]; !exists {
			s.Warn("no filter chain has this name, so a connection that matches is closed")
		}
	}
	return func(*message.Arrival) string { return name.GetValue() }
}
