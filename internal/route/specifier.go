package route

import (
	"slices"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	specifierv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/router/cluster_specifiers/matcher/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// matcherTables cover the two places where the matcher API makes a choice: of routes, and of a cluster.
func matcherTables() []support.Table {
	return []support.Table{
		support.Honour(&routev3.RouteList{}, "routes"),
		support.Honour(&routev3.ClusterSpecifierPlugin{}, "extension").
			Harmless("a specifier that is not supported is refused all the same", "is_optional"),
		support.Honour(&specifierv3.MatcherClusterSpecifier{}, "cluster_matcher"),
		support.Honour(&specifierv3.ClusterAction{}, "cluster"),
	}
}

func requestPlace[Action any](ctx extension.Context, action func(extension.Context, *anypb.Any) Action) unified.Place[Action] {
	return unified.Place[Action]{
		Inputs: unified.RequestInputs,
		Stats:  ctx.RootStats,
		Node:   ctx.Node,
		Action: func(s compile.Scope, packed *anypb.Any) Action {
			at := ctx
			at.Scope = s
			return action(at, packed)
		},
	}
}

// ruleTree compiles a virtual host's matcher, whose actions are routes or lists of them. It returns nil for none.
func (c *compiler) ruleTree(ctx extension.Context, cfg *routev3.VirtualHost, in inherited) *unified.Matcher[*ruleIndex] {
	if cfg.GetMatcher() == nil {
		return nil
	}
	if len(cfg.GetRoutes()) > 0 {
		ctx.Field("matcher").Fail("the virtual host also has routes", "keep one of matcher and routes")
	}
	return unified.Compile(ctx.Scope.Field("matcher"), cfg.GetMatcher(), requestPlace(ctx, func(at extension.Context, packed *anypb.Any) *ruleIndex {
		if list := new(routev3.RouteList); packed.MessageIs(list) {
			compile.Unpack(at.Scope, packed, list)
			return c.rules(at, list.GetRoutes(), in)
		}
		if route := new(routev3.Route); compile.Unpack(at.Scope, packed, route) {
			return newRuleIndex([]rule{c.rule(at, route, in)}, []clues{{}})
		}
		return nil
	}))
}

// specifiedEntries makes an entry for each cluster that a route's plugin can choose, so that
// a credential does not follow a request from one to another. ctx is the action's position.
func (c *compiler) specifiedEntries(ctx extension.Context, action *routev3.RouteAction, route *Entry) func(*message.Request) *Entry {
	plugin, at := action.GetInlineClusterSpecifierPlugin(), ctx.Field("inline_cluster_specifier_plugin")
	if name := action.GetClusterSpecifierPlugin(); plugin == nil {
		at = ctx.Field("cluster_specifier_plugin")
		i := slices.IndexFunc(c.plugins, func(p *routev3.ClusterSpecifierPlugin) bool { return p.GetExtension().GetName() == name })
		if i < 0 {
			at.Failf("list it in the route configuration's cluster_specifier_plugins", "no plugin is named %q", name)
			return nil
		}
		plugin = c.plugins[i]
	}
	var cfg specifierv3.MatcherClusterSpecifier
	if at = at.Field("extension").Field("typed_config"); !compile.Unpack(at.Scope, plugin.GetExtension().GetTypedConfig(), &cfg) {
		return nil
	}
	entries := unified.Compile(at.Scope.Field("cluster_matcher"), cfg.GetClusterMatcher(), requestPlace(ctx, func(at extension.Context, packed *anypb.Any) *Entry {
		var chosen specifierv3.ClusterAction
		compile.Unpack(at.Scope, packed, &chosen)
		entry := new(*route)
		entry.forwarding = new(*route.forwarding)
		entry.forwarding.cluster = chosen.GetCluster()
		return entry
	}))
	return func(req *message.Request) *Entry {
		if entry, ok := entries.Match(unified.Data{Request: req}); ok {
			return entry
		}
		return route // It names no cluster.
	}
}
