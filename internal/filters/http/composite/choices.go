package composite

import (
	"encoding/json"
	"slices"

	xdsmatcherv3 "github.com/cncf/xds/go/xds/type/matcher/v3"
	actionv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/common/matcher/action/v3"
	compositev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/composite/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
)

// choices is a filter's matcher, or a route's in its place.
type choices struct {
	// matcher may be nil.
	matcher *unified.Matcher[*action]
	// aware lists the filters among the actions that have work to do when they are not chosen.
	aware []*member
	// downstreamOnly counts the filters that cannot stand in an upstream chain.
	downstreamOnly int
}

func (*choices) IsFilterConfig() {}

// compileRoute compiles filters for a connection manager, since a route cannot tell what reads it.
func compileRoute(ctx extension.Context, cfg *xdsmatcherv3.Matcher) *choices {
	c := new(choices)
	c.matcher = unified.Compile(ctx.Scope, cfg, c.place(ctx, downstream, unified.RequestInputs, func(compile.Scope, *action) {}))
	return c
}

func (c *choices) passOver(req *message.Request, running chain) {
	for _, m := range c.aware {
		if !slices.Contains(running, m) {
			m.Filter.(message.SkipAware).Skipped(req)
		}
	}
}

// action is a SkipFilter or an ExecuteFilterAction.
type action struct {
	skip bool
	// Either filters or chainName is set.
	filters        chain
	chainName      string
	downstreamOnly bool
	sample         runtimekeys.FractionValue
	// matched is a JSON object that gives the action's name under the filter's.
	matched string
}

// place has each action checked once it is compiled.
func (c *choices) place(ctx extension.Context, s side, inputs unified.Inputs, check func(compile.Scope, *action)) unified.Place[*action] {
	return unified.Place[*action]{
		Inputs: inputs, Stats: ctx.RootStats, Node: ctx.Node,
		Action: func(at compile.Scope, packed *anypb.Any) *action {
			a := &action{skip: packed.MessageIs(&actionv3.SkipFilter{})}
			if cfg := new(compositev3.ExecuteFilterAction); !a.skip && compile.Unpack(at, packed, cfg) {
				ctx := ctx
				ctx.Scope = at
				a = c.compileExecution(ctx, s, cfg)
			}
			check(at, a)
			return a
		},
	}
}

func (c *choices) compileExecution(ctx extension.Context, s side, cfg *compositev3.ExecuteFilterAction) *action {
	a := &action{chainName: cfg.GetFilterChainName(), sample: runtimekeys.FractionOr(ctx.Scope.Field("sample_percent"), cfg.GetSamplePercent(), "", 100)}
	name, forms, before := a.chainName, 0, c.downstreamOnly
	if name != "" {
		forms++
	}
	if single := cfg.GetTypedConfig(); single != nil {
		name, forms = single.GetName(), forms+1
		a.filters = chain{c.compileMember(ctx.Field("typed_config").Field("typed_config"), s, single.GetTypedConfig())}
	}
	if cfg.GetFilterChain() != nil {
		name, forms = "filter_chain", forms+1
		a.filters = c.compileChain(ctx.Field("filter_chain"), s, cfg.GetFilterChain())
	}
	if dynamic := cfg.GetDynamicConfig(); dynamic != nil {
		name, forms = dynamic.GetName(), forms+1
		a.filters = chain{c.discoverMember(ctx.Field("dynamic_config"), s, dynamic)}
	}
	if forms != 1 {
		ctx.Fail("an action runs one filter or one chain", "set just one of typed_config, dynamic_config, filter_chain and filter_chain_name")
	}
	matched, _ := json.Marshal(map[string]string{ctx.FilterName: name}) // Text always encodes.
	a.matched, a.downstreamOnly = string(matched), c.downstreamOnly > before
	return a
}

func (c *choices) compileChain(ctx extension.Context, s side, cfg *compositev3.FilterChainConfiguration) (filters chain) {
	if len(cfg.GetTypedConfig()) == 0 {
		ctx.Fail("there are no filters", "list them under typed_config")
	}
	for i, filter := range cfg.GetTypedConfig() {
		filters = append(filters, c.compileMember(ctx.Field("typed_config").Index(i).Field("typed_config"), s, filter.GetTypedConfig()))
	}
	return filters
}

func (c *choices) compileMember(ctx extension.Context, s side, packed *anypb.Any) *member {
	if !upstream.nested(ctx).Knows(packed) {
		c.downstreamOnly++
	}
	return c.add(s.nested(ctx).Compile(ctx, packed))
}

func (c *choices) discoverMember(ctx extension.Context, s side, cfg *compositev3.DynamicConfig) *member {
	if cfg.GetConfigDiscovery() == nil {
		ctx.Fail("there is no source to discover the filter from", "set config_discovery")
		return c.add(nil)
	}
	if s == downstream {
		c.downstreamOnly++
	}
	ctx.FilterName = cfg.GetName()
	return c.add(s.nested(ctx).Discover(ctx.Field("config_discovery"), cfg.GetConfigDiscovery()))
}

func (c *choices) add(filter message.Filter) *member {
	m := &member{filter}
	if _, aware := filter.(message.SkipAware); aware {
		c.aware = append(c.aware, m)
	}
	return m
}

const matchedActionsKey = "envoy.extensions.filters.http.composite.matched_actions"

// record adds the action to those of earlier composite filters.
func (a *action) record(info *message.Info) {
	matched := a.matched
	if earlier, found := info.State.Lookup(matchedActionsKey); found && earlier != matched {
		var all map[string]string
		if json.Unmarshal([]byte(earlier), &all) == nil && json.Unmarshal([]byte(matched), &all) == nil {
			merged, _ := json.Marshal(all) // Text always encodes.
			matched = string(merged)
		}
	}
	info.State = info.State.With(message.StateEntry{Key: matchedActionsKey, Value: matched})
}

// member gives a filter an identity, which its own type may lack.
type member struct{ message.Filter }

// chain is filters whose next handler is known only when they run.
type chain []*member

func (c chain) run(req *message.Request, next message.Handler) (*message.Response, error) {
	switch len(c) {
	case 0:
		return next.RoundTrip(req)
	case 1:
		return c[0].RoundTrip(req, next)
	}
	return c[0].RoundTrip(req, message.HandlerFunc(func(req *message.Request) (*message.Response, error) { return c[1:].run(req, next) }))
}
