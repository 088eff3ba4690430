package discovered

import (
	"fmt"
	"sync/atomic"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
	"github.com/sendling/sendling/internal/xds"
)

// ScopedRoutes implements [extension.Discovered].
func (s *Set) ScopedRoutes(ctx extension.Context, cfg *hcmv3.ScopedRoutes) extension.RouteSource {
	rules := &scopeRules{
		set:         s,
		builder:     compileKeyBuilder(ctx.Scope.Field("scope_key_builder"), cfg.GetScopeKeyBuilder()),
		routeSource: cfg.GetRdsConfigSource(),
	}
	if rules.routeSource != nil {
		var ok bool
		if rules.routeSourceKey, ok = sourceKey(ctx.Field("rds_config_source"), rules.routeSource); !ok {
			return nil
		}
	}
	if cfg.GetScopedRds() == nil {
		list := cfg.GetScopedRouteConfigurationsList().GetScopedRouteConfigurations()
		return s.inlineScopes(ctx.Field("scoped_route_configurations_list").Field("scoped_route_configurations"), cfg.GetName(), list, rules)
	}
	ctx = ctx.Field("scoped_rds").Field("scoped_rds_config_source")
	sourceConfig := cfg.GetScopedRds().GetScopedRdsConfigSource()
	source, ok := sourceKey(ctx, sourceConfig)
	if !ok {
		return nil
	}
	variant := fmt.Sprintf("%q %q", rules.routeSourceKey, pack(cfg.GetScopeKeyBuilder()).GetValue())
	return s.shareScopes(ctx, feedKey{cfg.GetName(), source, variant}, sourceConfig, rules)
}

func (s *Set) inlineScopes(ctx extension.Context, name string, list []*routev3.ScopedRouteConfiguration, rules *scopeRules) extension.RouteSource {
	entry := &adminv3.ScopedRoutesConfigDump_InlineScopedRouteConfigs{Name: name, LastUpdated: timestamppb.Now()}
	var scopes []*scope
	seen := make(map[string]bool, len(list))
	for i, cfg := range list {
		if seen[cfg.GetName()] {
			ctx.Index(i).Field("name").Fail("another scope has this name", "give each scope a name of its own")
		}
		seen[cfg.GetName()] = true
		scopes = append(scopes, rules.compileScope(ctx.Index(i), cfg))
		entry.ScopedRouteConfigs = append(entry.ScopedRouteConfigs, pack(cfg))
	}
	index, err := rules.newIndex(scopes, nil)
	if err != nil {
		ctx.Fail(err.Error(), distinctKeysFix)
		return nil
	}
	dump := s.inlineScopeDumps.reserve(ctx.Scope, name)
	ctx.OnStart(func() error {
		dump.set(func() *adminv3.ScopedRoutesConfigDump_InlineScopedRouteConfigs { return entry })
		return nil
	})
	return index
}

// scopeFeed follows a set of scopes over SRDS.
type scopeFeed struct {
	*feed
	name  string
	rules *scopeRules
	// managerStats is the scope of the first connection manager that asked for it.
	managerStats stats.Scope
	warmth       *waiter
	dump         *line[*adminv3.ScopedRoutesConfigDump_DynamicScopedRouteConfigs]

	members members[*scope]
	serving atomic.Pointer[scopeIndex]
}

func (s *Set) shareScopes(user extension.Context, key feedKey, source *corev3.ConfigSource, rules *scopeRules) *scopeFeed {
	from := origin{
		key: key, source: source, kind: xds.ScopedRouteType(),
		stats: user.Stats.Sub("scoped_rds").Labelled("envoy_scoped_rds_config", key.name),
	}
	c := share(s, user, s.scopes, from, func(f *feed) *scopeFeed {
		f.ready = warmup.NewGate(fmt.Sprintf("the route configurations of scoped routes %q", key.name))
		f.ctx.Stats.Counter("config_reload")
		c := &scopeFeed{
			feed: f, name: key.name, rules: rules, managerStats: user.Stats,
			warmth: f.newWaiter(), dump: s.dynamicScopeDumps.reserve(f.ctx.Scope, key.name),
		}
		c.serving.Store(rules.emptyIndex())
		f.ctx.OnRelease(func() {
			c.members.releaseAllBut(nil)
			c.countScopes(-len(c.members))
		})
		return c
	})
	c.warm(user)
	return c
}

// For implements [extension.RouteSource].
func (c *scopeFeed) For(req *message.Request) extension.RouteTable { return c.serving.Load().find(req) }

// Apply implements [xds.Consumer].
func (c *scopeFeed) Apply(update xds.Update) error {
	next, changed, err := c.members.apply(update, c.admit, c.serve)
	if changed {
		c.countReload()
		c.countScopes(len(next) - len(c.members))
		c.members = next
	}
	if changed || err == nil {
		version, updated := update.Version, timestamppb.Now()
		c.dump.set(func() *adminv3.ScopedRoutesConfigDump_DynamicScopedRouteConfigs {
			_, packed := next.sorted()
			return &adminv3.ScopedRoutesConfigDump_DynamicScopedRouteConfigs{
				Name: c.name, VersionInfo: version, ScopedRouteConfigs: packed, LastUpdated: updated,
			}
		})
	}
	c.answered = true
	c.review()
	return err
}

func (c *scopeFeed) admit(name string, msg proto.Message) (s *scope, resource *compile.Resource, err error) {
	resource, err = c.ctx.Admit("scope", name, msg, func(ctx extension.Context) {
		ctx.Stats = c.managerStats
		s = c.rules.compileScope(ctx, msg.(*routev3.ScopedRouteConfiguration))
	})
	return s, resource, err
}

func (c *scopeFeed) serve(next members[*scope]) error {
	scopes, _ := next.sorted()
	index, err := c.rules.newIndex(scopes, c.serving.Load())
	if err != nil {
		return fmt.Errorf("%w; %s", err, distinctKeysFix)
	}
	c.serving.Store(index)
	return nil
}

func (c *scopeFeed) countScopes(change int) {
	c.ctx.Stats.Gauge("all_scopes").Add(int64(change))
	c.ctx.Stats.Gauge("active_scopes").Add(int64(change))
}

func (c *scopeFeed) gates() (gates []*warmup.Gate) {
	for _, m := range c.members {
		gates = append(gates, m.resource.Gates()...)
	}
	return gates
}

func (c *scopeFeed) review() {
	if !c.ready.IsOpen() {
		c.whenAnswered(c.warmth, c.gates(), c.ready.Open)
	}
}
