// Package extension is how filters plug in: what a filter package registers, what it is
// given when its configuration is compiled, and how chains of filters are built.
package extension

import (
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// Extension is all that a filter package registers.
type Extension struct {
	// Tables cover every message that only this extension reads.
	Tables []support.Table
	// Terminal filters end their chain, and are given no next handler.
	Terminal bool
	// Outermost moves an HTTP filter to the start of its chain, wherever it is listed. There it
	// sees every filter's local replies, and its next handler is the whole chain.
	Outermost bool
	// OutermostOnConnections does the same for a network filter.
	OutermostOnConnections bool

	// Each factory that is set lets the extension stand in that place.
	ListenerFilter     *Factory[message.ListenerFilter]
	DatagramFilter     *Factory[DatagramFilter]
	NetworkFilter      *Factory[message.NetworkFilter]
	HTTPFilter         *Factory[message.Filter]
	UpstreamHTTPFilter *Factory[message.Filter]
	// UpstreamNetworkFilter stands in a cluster's filters.
	UpstreamNetworkFilter *Factory[UpstreamNetworkFilter]
	// RouteConfig compiles the filter's typed_per_filter_config.
	RouteConfig *Factory[message.FilterConfig]
	// Bootstrap compiles one of bootstrap_extensions.
	Bootstrap *Factory[Facility]
}

// Factory compiles one type of message.
type Factory[Product any] struct {
	typeName string
	compile  func(Context, *anypb.Any) Product
}

// NewFactory returns the factory for the type of message that build takes.
func NewFactory[Config proto.Message, Product any](build func(Context, Config) Product) *Factory[Product] {
	var none Config
	messageType := none.ProtoReflect().Type()
	return &Factory[Product]{
		typeName: string(messageType.Descriptor().FullName()),
		compile: func(ctx Context, packed *anypb.Any) (product Product) {
			if cfg := messageType.New().Interface().(Config); compile.Unpack(ctx.Scope, packed, cfg) {
				product = build(ctx, cfg)
			}
			return product
		},
	}
}

// Registry is the set of extensions that a proxy knows.
type Registry struct {
	tables          []support.Table
	listenerFilters place[message.ListenerFilter]
	datagramFilters place[DatagramFilter]
	networkFilters  place[message.NetworkFilter]
	httpFilters     place[message.Filter]
	upstreamFilters place[message.Filter]
	routeConfigs    place[message.FilterConfig]
	facilities      place[Facility]

	upstreamNetworkFilters place[UpstreamNetworkFilter]
}

// NewRegistry panics if two extensions claim one type in one place.
func NewRegistry(extensions ...Extension) *Registry {
	r := &Registry{}
	r.listenerFilters.roster = roster{noun: "a listener filter"}
	r.datagramFilters.roster = roster{noun: "a UDP listener's filter"}
	r.networkFilters.roster = roster{noun: "a network filter", kind: "network_filter"}
	r.httpFilters.roster = roster{noun: "an HTTP filter", kind: "http_filter"}
	r.upstreamFilters.roster = roster{noun: "an upstream HTTP filter", kind: "upstream_http_filter"}
	r.upstreamNetworkFilters.roster = roster{noun: "a cluster's network filter"}
	r.routeConfigs.roster = roster{noun: "a route's filter configuration"}
	r.facilities.roster = roster{noun: "a bootstrap extension"}
	for _, e := range extensions {
		r.tables = append(r.tables, e.Tables...)
		register(&r.listenerFilters, e.ListenerFilter, standing{})
		register(&r.datagramFilters, e.DatagramFilter, standing{})
		register(&r.networkFilters, e.NetworkFilter, standing{e.Terminal, e.OutermostOnConnections})
		register(&r.httpFilters, e.HTTPFilter, standing{e.Terminal, e.Outermost})
		register(&r.upstreamFilters, e.UpstreamHTTPFilter, standing{terminal: e.Terminal})
		register(&r.upstreamNetworkFilters, e.UpstreamNetworkFilter, standing{})
		register(&r.routeConfigs, e.RouteConfig, standing{})
		register(&r.facilities, e.Bootstrap, standing{})
	}
	return r
}

// Tables returns the tables of every extension, and of the chains that hold them.
func (r *Registry) Tables() []support.Table { return append(chainTables(), r.tables...) }

// CompileRouteConfig compiles one value of typed_per_filter_config, at ctx. It returns
// nil for a type that is unknown and optional.
func (r *Registry) CompileRouteConfig(ctx Context, packed *anypb.Any, optional bool) message.FilterConfig {
	return compileAt(ctx, &r.routeConfigs, packed, optional)
}

// CompileListenerFilter compiles a listener filter's typed_config, at ctx.
func (r *Registry) CompileListenerFilter(ctx Context, packed *anypb.Any) message.ListenerFilter {
	return compileAt(ctx, &r.listenerFilters, packed, false)
}
