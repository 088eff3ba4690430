package e2e

import (
	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

// servingDump is the discovered resources that /config_dump shows in service, by type URL.
type servingDump struct {
	resources map[string]map[string]proto.Message
	// versions has those of LDS and CDS.
	versions map[string]string
}

func (p *proxy) dump() servingDump {
	p.t.Helper()
	var page adminv3.ConfigDump
	if err := protojson.Unmarshal([]byte(p.admin("/config_dump?include_eds").body), &page); err != nil {
		p.t.Fatal(err)
	}
	d := servingDump{make(map[string]map[string]proto.Message), make(map[string]string)}
	add := func(resources ...*anypb.Any) {
		for _, packed := range resources {
			if packed == nil {
				continue
			}
			if d.resources[packed.GetTypeUrl()] == nil {
				d.resources[packed.GetTypeUrl()] = make(map[string]proto.Message)
			}
			message := must(packed.UnmarshalNew())(p.t)
			d.resources[packed.GetTypeUrl()][cache.GetResourceName(message)] = message
		}
	}
	for _, packed := range page.GetConfigs() {
		switch section := must(packed.UnmarshalNew())(p.t).(type) {
		case *adminv3.ListenersConfigDump:
			d.versions[ldsType] = section.GetVersionInfo()
			for _, entry := range section.GetDynamicListeners() {
				add(entry.GetActiveState().GetListener())
			}
		case *adminv3.ClustersConfigDump:
			d.versions[cdsType] = section.GetVersionInfo()
			for _, entry := range section.GetDynamicActiveClusters() {
				add(entry.GetCluster())
			}
		case *adminv3.RoutesConfigDump:
			for _, entry := range section.GetDynamicRouteConfigs() {
				add(entry.GetRouteConfig())
			}
		case *adminv3.ScopedRoutesConfigDump:
			for _, entry := range section.GetDynamicScopedRouteConfigs() {
				add(entry.GetScopedRouteConfigs()...)
			}
		case *adminv3.EndpointsConfigDump:
			for _, entry := range section.GetDynamicEndpointConfigs() {
				add(entry.GetEndpointConfig())
			}
		case *adminv3.SecretsConfigDump:
			for _, entry := range section.GetDynamicActiveSecrets() {
				add(entry.GetSecret())
			}
		}
	}
	return d
}
