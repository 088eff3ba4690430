package e2e

import (
	"cmp"
	"strings"
	"testing"

	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
)

const (
	ldsType  = resource.ListenerType
	rdsType  = resource.RouteType
	srdsType = resource.ScopedRouteType
	vhdsType = resource.VirtualHostType
	cdsType  = resource.ClusterType
	edsType  = resource.EndpointType
	sdsType  = resource.SecretType
	ecdsType = resource.ExtensionConfigType
	rtdsType = resource.RuntimeType
)

// xdsMode is a way to reach the control plane. The names are go-control-plane's.
type xdsMode string

const (
	modeADS      xdsMode = "ads"
	modeDeltaADS xdsMode = "delta-ads"
	modeXDS      xdsMode = "xds"
	modeDelta    xdsMode = "delta"
	modeREST     xdsMode = "rest"
)

// forEachMode runs a test in parallel in the modes given, or else in all.
func forEachMode(t *testing.T, test func(t *testing.T, mode xdsMode), modes ...xdsMode) {
	t.Parallel()
	if len(modes) == 0 {
		modes = []xdsMode{modeADS, modeDeltaADS, modeXDS, modeDelta, modeREST}
	}
	for _, mode := range modes {
		t.Run(string(mode), func(t *testing.T) {
			t.Parallel()
			test(t, mode)
		})
	}
}

func (m xdsMode) aggregated() bool { return m == modeADS || m == modeDeltaADS }

// api returns an ApiConfigSource that calls the cluster "xds".
func (m xdsMode) api() string {
	const service = "transport_api_version: V3, grpc_services: [{envoy_grpc: {cluster_name: xds}}]"
	switch m {
	case modeREST:
		return "{api_type: REST, transport_api_version: V3, cluster_names: [xds], refresh_delay: 0.05s, request_timeout: 60s}"
	case modeDelta, modeDeltaADS:
		return mapping("api_type: DELTA_GRPC", service)
	default:
		return mapping("api_type: GRPC", service)
	}
}

// source returns a ConfigSource, with more fields if given.
func (m xdsMode) source(fields ...string) string {
	specifier := "api_config_source: " + m.api()
	if m.aggregated() {
		specifier = "ads: {}"
	}
	return mapping("resource_api_version: V3", specifier, joinNonEmpty(fields))
}

// dynamicResources returns the bootstrap's field for LDS and CDS, which wait for as long as it takes.
func (m xdsMode) dynamicResources() string {
	ads := ""
	if m.aggregated() {
		ads = "ads_config: " + m.api()
	}
	source := m.source("initial_fetch_timeout: 0s")
	return "dynamic_resources: " + mapping(ads, "lds_config: "+source, "cds_config: "+source)
}

// cluster returns the cluster "xds". Give it tls or filters if the control plane demands them.
func (c *controlPlane) cluster(mode xdsMode) cluster {
	if mode == modeREST {
		return cluster{name: "xds", endpoints: []string{c.restAddress}}
	}
	return cluster{name: "xds", endpoints: []string{c.address}, protocol: h2}
}

// bootstrap takes listeners and clusters from the control plane. Its first static cluster is "xds".
func (c *controlPlane) bootstrap(mode xdsMode, static ...cluster) bootstrap {
	return bootstrap{clusters: append([]cluster{c.cluster(mode)}, static...), fields: mode.dynamicResources()}
}

// xdsResource adds a type to a mapping, which makes it a resource for a snapshot or a file.
func xdsResource(typeURL, body string) string {
	return `{"@type": ` + typeURL + ", " + strings.TrimPrefix(body, "{")
}

func (l listener) resource() string { return xdsResource(ldsType, l.String()) }

func (c cluster) resource() string { return xdsResource(cdsType, c.String()) }

// withRDS returns the listener with its routes taken from a ConfigSource.
func (l listener) withRDS(routeConfig, source string) listener {
	l.network = extension("http", "filters.network.http_connection_manager.v3.HttpConnectionManager",
		"stat_prefix: "+cmp.Or(l.name, "in"),
		"rds: "+mapping("route_config_name: "+routeConfig, "config_source: "+source),
		"http_filters: "+list(joinNonEmpty(l.filters), extension("router", "filters.http.router.v3.Router")),
		l.manager)
	return l
}

// routesResource returns a RouteConfiguration with one virtual host.
func routesResource(name string, routes ...string) string {
	return xdsResource(rdsType, mapping("name: "+name, `virtual_hosts: [{name: all, domains: ["*"], routes: `+list(routes...)+"}]"))
}

// withEDS returns the cluster with its endpoints taken from a ConfigSource.
func (c cluster) withEDS(source string) cluster {
	c.endpoints, c.eds = nil, source
	return c
}

// endpointsResource returns a ClusterLoadAssignment.
func endpointsResource(cluster string, addresses ...string) string {
	return xdsResource(edsType, loadAssignment(cluster, addresses))
}
