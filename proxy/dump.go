package proxy

import (
	"slices"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sendling/sendling/internal/compile"
)

// configDump returns the sections of /config_dump in Envoy's order, empty ones too, since
// scripts read them by position. The admin port redacts them.
func (p *Proxy) configDump(includeEndpoints bool) []proto.Message {
	var bootstrap *bootstrapv3.Bootstrap
	p.services.Discovery.Update(func() { bootstrap = proto.CloneOf(p.bootstrap.Proto()) })
	bootstrap.Node = p.services.Node
	sections := []proto.Message{&adminv3.BootstrapConfigDump{Bootstrap: bootstrap, LastUpdated: timestamppb.New(p.started)}, p.clustersDump()}
	if filters := p.discovered.ExtensionsDump(); proto.Size(filters) > 0 {
		sections = append(sections, filters)
	}
	if includeEndpoints {
		sections = append(sections, p.clusters.EndpointsDump())
	}
	listeners := p.listeners.Dump()
	routes := p.discovered.RoutesDump()
	routes.StaticRouteConfigs = inlineRoutes(listeners)
	return append(sections, listeners, p.discovered.ScopedRoutesDump(), routes, p.services.Secrets.Dump())
}

// inlineRoutes returns the route tables that are written inside the listeners in service.
func inlineRoutes(listeners *adminv3.ListenersConfigDump) (tables []*adminv3.RoutesConfigDump_StaticRouteConfig) {
	add := func(packed *anypb.Any, updated *timestamppb.Timestamp) {
		l := new(listenerv3.Listener)
		if packed.UnmarshalTo(l) != nil {
			return
		}
		for _, chain := range slices.Concat(l.GetFilterChains(), []*listenerv3.FilterChain{l.GetDefaultFilterChain()}) {
			for _, filter := range chain.GetFilters() {
				if manager := new(hcmv3.HttpConnectionManager); filter.GetTypedConfig().UnmarshalTo(manager) == nil && manager.GetRouteConfig() != nil {
					tables = append(tables, &adminv3.RoutesConfigDump_StaticRouteConfig{RouteConfig: compile.Pack(manager.GetRouteConfig()), LastUpdated: updated})
				}
			}
		}
	}
	for _, l := range listeners.GetStaticListeners() {
		add(l.GetListener(), l.GetLastUpdated())
	}
	for _, l := range listeners.GetDynamicListeners() {
		add(l.GetActiveState().GetListener(), l.GetActiveState().GetLastUpdated())
	}
	return tables
}
