package discovered

import (
	"fmt"
	"slices"
	"sync/atomic"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
	"github.com/sendling/sendling/internal/xds"
)

// routeFeed follows one route configuration over RDS.
type routeFeed struct {
	*feed
	name string
	// managerStats is the scope of the first connection manager that asked for it.
	managerStats stats.Scope
	hostFeeds    map[feedKey]*hostFeed
	warmth       *waiter
	dump         *line[*adminv3.RoutesConfigDump_DynamicRouteConfig]

	// accepted is the latest good version. It serves once its virtual hosts have come.
	accepted *member[baseTable]
	version  string

	// serving is nil until there is a table.
	serving   atomic.Pointer[route.Table]
	noRoutes  route.Table
	followers map[*scope]struct{}
}

// baseTable is a route configuration without what VHDS adds to it.
type baseTable struct {
	table *route.Table
	// hosts is nil without vhds.
	hosts *hostFeed
}

// Routes implements [extension.Discovered].
func (s *Set) Routes(ctx extension.Context, cfg *hcmv3.Rds) extension.RouteSource {
	if cfg.GetRouteConfigName() == "" {
		ctx.Field("route_config_name").Fail("no name is given", "name the route configuration to ask for")
		return nil
	}
	ctx = ctx.Field("config_source")
	source, ok := sourceKey(ctx, cfg.GetConfigSource())
	if !ok {
		return nil
	}
	return s.shareRoutes(ctx, feedKey{name: cfg.GetRouteConfigName(), source: source}, cfg.GetConfigSource())
}

// shareRoutes keeps user warming until there is a table. user.Stats is a connection manager's.
func (s *Set) shareRoutes(user extension.Context, key feedKey, source *corev3.ConfigSource) *routeFeed {
	from := origin{
		key: key, source: source, kind: xds.RouteType(), names: []string{key.name},
		stats: user.Stats.Sub("rds").Labelled("envoy_rds_route_config", key.name),
	}
	r := share(s, user, s.routes, from, func(f *feed) *routeFeed {
		f.ready = warmup.NewGate(fmt.Sprintf("what route configuration %q refers to", key.name))
		f.ctx.Stats.Counter("config_reload")
		r := &routeFeed{
			feed: f, name: key.name, managerStats: user.Stats, warmth: f.newWaiter(), dump: s.routeDumps.reserve(f.ctx.Scope, key.name),
			hostFeeds: make(map[feedKey]*hostFeed), followers: make(map[*scope]struct{}),
		}
		f.ctx.OnRelease(func() { r.accepted.release() })
		return r
	})
	r.warm(user)
	return r
}

// For implements [extension.RouteSource].
func (r *routeFeed) For(*message.Request) extension.RouteTable {
	if table := r.serving.Load(); table != nil {
		return table
	}
	return &r.noRoutes
}

// Apply implements [xds.Consumer]. As in Envoy, a table that is removed goes on serving.
func (r *routeFeed) Apply(update xds.Update) error {
	for _, resource := range update.Changed {
		r.answered = true
		if err := r.accept(resource); err != nil {
			r.review()
			return err
		}
	}
	r.review()
	return nil
}

func (r *routeFeed) accept(resource xds.Resource) (err error) {
	cfg := resource.Message.(*routev3.RouteConfiguration)
	next := &member[baseTable]{packed: pack(cfg)}
	if r.accepted.is(next.packed) {
		return nil
	}
	next.resource, err = r.ctx.Admit("route configuration", r.name, cfg, func(ctx extension.Context) {
		ctx.Stats = r.ctx.Stats
		next.value.table = route.Compile(ctx, cfg, route.Options{CallerFollowsVHDS: true})
		if cfg.GetVhds() != nil {
			next.value.hosts = r.shareHosts(ctx.Field("vhds").Field("config_source"), cfg.GetVhds().GetConfigSource(), next.value.table)
		}
	})
	if err != nil {
		return err
	}
	if hosts := next.value.hosts; hosts != nil {
		if err := hosts.rebase(next.value.table); err != nil {
			next.release()
			return fmt.Errorf("route configuration %q does not fit the virtual hosts that VHDS has sent: %w", r.name, err)
		}
	}
	previous := r.accepted
	r.accepted, r.version = next, resource.Version
	r.countReload()
	r.publish()
	previous.release()
	return nil
}

func (r *routeFeed) gates() []*warmup.Gate {
	if r.accepted == nil {
		return nil
	}
	return slices.Clone(r.accepted.resource.Gates())
}

func (r *routeFeed) review() { r.whenAnswered(r.warmth, r.gates(), r.ready.Open) }

// publish puts the accepted version in service, unless it still waits for its virtual hosts.
func (r *routeFeed) publish() {
	if r.accepted == nil {
		return
	}
	table, hosts := r.accepted.value.table, members[*route.Host](nil)
	if f := r.accepted.value.hosts; f != nil {
		if !f.complete {
			return
		}
		table, hosts = f.merged, f.members
	}
	if r.serving.Swap(table) == table {
		return
	}
	for follower := range r.followers {
		follower.setTable(table)
	}
	packed, version, updated := r.accepted.packed, r.version, timestamppb.Now()
	r.dump.set(func() *adminv3.RoutesConfigDump_DynamicRouteConfig {
		return &adminv3.RoutesConfigDump_DynamicRouteConfig{VersionInfo: version, RouteConfig: withHosts(packed, hosts), LastUpdated: updated}
	})
}

// withHosts returns a packed route configuration that lists the hosts too.
func withHosts(packed *anypb.Any, hosts members[*route.Host]) *anypb.Any {
	if len(hosts) == 0 {
		return packed
	}
	cfg := unpack(packed, &routev3.RouteConfiguration{})
	_, packedHosts := hosts.sorted()
	for _, host := range packedHosts {
		cfg.VirtualHosts = append(cfg.VirtualHosts, unpack(host, &routev3.VirtualHost{}))
	}
	return pack(cfg)
}
