package proxy

import (
	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// configDump returns the sections of /config_dump in Envoy's order. The admin port redacts them.
func (p *Proxy) configDump() []proto.Message {
	cfg, loaded := p.bootstrap.Proto(), timestamppb.New(p.started)
	clusters, listeners, routes := &adminv3.ClustersConfigDump{}, &adminv3.ListenersConfigDump{}, &adminv3.RoutesConfigDump{}
	for _, c := range cfg.GetStaticResources().GetClusters() {
		clusters.StaticClusters = append(clusters.StaticClusters,
			&adminv3.ClustersConfigDump_StaticCluster{Cluster: pack(c), LastUpdated: loaded})
	}
	for _, l := range cfg.GetStaticResources().GetListeners() {
		listeners.StaticListeners = append(listeners.StaticListeners,
			&adminv3.ListenersConfigDump_StaticListener{Listener: pack(l), LastUpdated: loaded})
		for _, table := range routeTables(l) {
			routes.StaticRouteConfigs = append(routes.StaticRouteConfigs,
				&adminv3.RoutesConfigDump_StaticRouteConfig{RouteConfig: table, LastUpdated: loaded})
		}
	}
	return []proto.Message{
		&adminv3.BootstrapConfigDump{Bootstrap: cfg, LastUpdated: loaded},
		clusters, listeners, routes, p.services.Secrets.Dump(),
	}
}

func routeTables(l *listenerv3.Listener) (tables []*anypb.Any) {
	for _, chain := range append([]*listenerv3.FilterChain{l.GetDefaultFilterChain()}, l.GetFilterChains()...) {
		for _, filter := range chain.GetFilters() {
			if manager := new(hcmv3.HttpConnectionManager); filter.GetTypedConfig().UnmarshalTo(manager) == nil {
				tables = append(tables, pack(manager.GetRouteConfig()))
			}
		}
	}
	return tables
}

func pack(msg proto.Message) *anypb.Any {
	// Marshalling fails only on invalid UTF-8, which decoding has refused.
	packed, _ := anypb.New(msg)
	return packed
}
