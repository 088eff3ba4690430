// Package composite lets a matcher decide which HTTP filters run: ExtensionWithMatcher skips
// the filter that it wraps, and the composite filter chooses among others.
package composite

import (
	"maps"
	"slices"

	matchingv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/matching/v3"
	actionv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/common/matcher/action/v3"
	compositev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/composite/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Extensions registers envoy.filters.http.composite and envoy.filters.http.match_delegate.
func Extensions() []extension.Extension {
	return []extension.Extension{{
		Tables: []support.Table{
			support.Honour(&compositev3.Composite{}, "named_filter_chains", "matcher"),
			support.Honour(&compositev3.CompositePerRoute{}, "matcher"),
			support.Honour(&compositev3.ExecuteFilterAction{}, "typed_config", "dynamic_config", "filter_chain", "filter_chain_name", "sample_percent"),
			support.Honour(&compositev3.FilterChainConfiguration{}, "typed_config"),
			support.Honour(&compositev3.DynamicConfig{}, "name", "config_discovery"),
		},
		HTTPFilter:         extension.NewFactory(downstream.compileComposite),
		UpstreamHTTPFilter: extension.NewFactory(upstream.compileComposite),
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *compositev3.CompositePerRoute) message.FilterConfig {
			return compileRoute(ctx.Field("matcher"), cfg.GetMatcher())
		}),
	}, {
		Tables: []support.Table{
			support.Honour(&matchingv3.ExtensionWithMatcher{}, "matcher", "xds_matcher", "extension_config"),
			support.Honour(&matchingv3.ExtensionWithMatcherPerRoute{}, "xds_matcher"),
			support.Honour(&actionv3.SkipFilter{}),
		},
		HTTPFilter:         extension.NewFactory(downstream.compileWrapper),
		UpstreamHTTPFilter: extension.NewFactory(upstream.compileWrapper),
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *matchingv3.ExtensionWithMatcherPerRoute) message.FilterConfig {
			return compileRoute(ctx.Field("xds_matcher"), cfg.GetXdsMatcher())
		}),
	}}
}

// side is the kind of chain that a filter stands in.
type side bool

const downstream, upstream side = false, true

func (s side) nested(ctx extension.Context) extension.Nested {
	if s == upstream {
		return ctx.Registry.NestedUpstreamFilters()
	}
	return ctx.Registry.NestedFilters()
}

// composite runs the filters that its matcher chooses.
type composite struct {
	name  string
	side  side
	own   *choices
	named map[string]chain

	delegated, failed *stats.Counter
}

func (s side) compileComposite(ctx extension.Context, cfg *compositev3.Composite) message.Filter {
	f := s.newComposite(ctx, cfg)
	f.own.matcher = unified.Compile(ctx.Scope.Field("matcher"), cfg.GetMatcher(), f.place(ctx))
	return f
}

// newComposite leaves the matcher to its caller.
func (s side) newComposite(ctx extension.Context, cfg *compositev3.Composite) *composite {
	scope := ctx.Stats.Sub("composite")
	f := &composite{
		name: ctx.FilterName, side: s, own: new(choices), named: make(map[string]chain),
		delegated: scope.Counter("filter_delegation_success"), failed: scope.Counter("filter_delegation_error"),
	}
	for _, name := range slices.Sorted(maps.Keys(cfg.GetNamedFilterChains())) {
		f.named[name] = f.own.compileChain(ctx.Field("named_filter_chains").Key(name), s, cfg.GetNamedFilterChains()[name])
	}
	return f
}

func (f *composite) place(ctx extension.Context) unified.Place[*action] {
	return f.own.place(ctx, f.side, unified.RequestInputs, func(s compile.Scope, a *action) {
		if a.chainName != "" && f.named[a.chainName] == nil {
			s.Field("filter_chain_name").Failf("add it to the filter's named_filter_chains", "no filter chain is named %q", a.chainName)
		}
	})
}

// RoundTrip refuses a request whose route chooses filters that cannot run here, since they may guard it.
func (f *composite) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	var chosen *action
	var filters chain
	choices := extension.PerRoute(req, f.name, f.own)
	if choices.matcher != nil {
		// A matcher left undecided would run no filter, not even a guard under on_no_match.
		chosen, _ = choices.matcher.Match(unified.Data{Request: req, Final: true})
	}
	if chosen != nil && !chosen.skip && chosen.sample.Draw() {
		if filters = chosen.filters; chosen.chainName != "" {
			filters = f.named[chosen.chainName]
		}
		if filters == nil || f.side == upstream && chosen.downstreamOnly {
			f.failed.Inc()
			return cannotRun(req), nil
		}
		f.delegated.Inc()
		chosen.record(req.Info)
	}
	f.passOver(req, choices, filters)
	return filters.run(req, next)
}

// Skipped implements [message.SkipAware].
func (f *composite) Skipped(req *message.Request) {
	f.passOver(req, extension.PerRoute(req, f.name, f.own), nil)
}

func (f *composite) passOver(req *message.Request, choices *choices, running chain) {
	f.own.passOver(req, running)
	if choices != f.own {
		choices.passOver(req, running)
	}
}

func cannotRun(req *message.Request) *message.Response {
	req.Info.Flags |= message.NoFilterConfigFound
	return message.LocalReply(req, 500, "", "composite_filter_not_found")
}
