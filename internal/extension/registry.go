// Package extension is how filters plug in: what a filter package registers, what it is
// given when its configuration is compiled, and how chains of filters are built.
package extension

import (
	"fmt"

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
	r.listenerFilters.noun = "a listener filter"
	r.datagramFilters.noun = "a UDP listener's filter"
	r.networkFilters.noun, r.networkFilters.kind = "a network filter", "network_filter"
	r.httpFilters.noun, r.httpFilters.kind = "an HTTP filter", "http_filter"
	r.upstreamFilters.noun, r.upstreamFilters.kind = "an upstream HTTP filter", "upstream_http_filter"
	r.upstreamNetworkFilters.noun = "a cluster's network filter"
	r.routeConfigs.noun = "a route's filter configuration"
	r.facilities.noun = "a bootstrap extension"
	for _, e := range extensions {
		r.tables = append(r.tables, e.Tables...)
		r.listenerFilters.add(e.ListenerFilter, standing{})
		r.datagramFilters.add(e.DatagramFilter, standing{})
		r.networkFilters.add(e.NetworkFilter, standing{e.Terminal, e.OutermostOnConnections})
		r.httpFilters.add(e.HTTPFilter, standing{e.Terminal, e.Outermost})
		r.upstreamFilters.add(e.UpstreamHTTPFilter, standing{terminal: e.Terminal})
		r.upstreamNetworkFilters.add(e.UpstreamNetworkFilter, standing{})
		r.routeConfigs.add(e.RouteConfig, standing{})
		r.facilities.add(e.Bootstrap, standing{})
	}
	return r
}

// Tables returns the tables of every extension, and of the chains that hold them.
func (r *Registry) Tables() []support.Table { return append(chainTables(), r.tables...) }

// CompileRouteConfig compiles one value of typed_per_filter_config, at ctx. It returns
// nil for a type that is unknown and optional.
func (r *Registry) CompileRouteConfig(ctx Context, packed *anypb.Any, optional bool) message.FilterConfig {
	return r.routeConfigs.compile(ctx, packed, optional)
}

// CompileListenerFilter compiles a listener filter's typed_config, at ctx.
func (r *Registry) CompileListenerFilter(ctx Context, packed *anypb.Any) message.ListenerFilter {
	return r.listenerFilters.compile(ctx, packed, false)
}

// place holds the extensions that can stand in one kind of position.
type place[Product any] struct {
	// noun is for errors, and kind for statistics.
	noun, kind string
	byType     map[string]registered[Product]
	// terminalType is suggested when a chain has no end.
	terminalType string
}

type registered[Product any] struct {
	*Factory[Product]
	standing
}

// standing is where in a chain a filter must be.
type standing struct{ terminal, outermost bool }

func (p *place[Product]) add(factory *Factory[Product], at standing) {
	if factory == nil {
		return
	}
	if _, taken := p.byType[factory.typeName]; taken {
		panic(fmt.Sprintf("extension: %s is registered twice as %s", factory.typeName, p.noun))
	}
	if p.byType == nil {
		p.byType = make(map[string]registered[Product])
	}
	p.byType[factory.typeName] = registered[Product]{factory, at}
	if at.terminal && p.terminalType == "" {
		p.terminalType = factory.typeName
	}
}

func (p *place[Product]) compile(ctx Context, packed *anypb.Any, optional bool) (product Product) {
	if found, ok := p.find(ctx, packed, optional); ok {
		product = found.compile(ctx, packed)
	}
	return product
}

func (p *place[Product]) find(ctx Context, packed *anypb.Any, optional bool) (registered[Product], bool) {
	name := compile.TypeName(packed)
	found, ok := p.byType[name]
	switch {
	case ok:
	case optional:
		ctx.Warn(fmt.Sprintf("type %s is not supported as %s, and is skipped because it is optional", name, p.noun))
	case name == "":
		ctx.Fail("no type is given", `add typed_config with an "@type": an extension is chosen by its type, not its name`)
	default:
		ctx.Failf("remove it; docs/compatibility.md lists what is supported", "type %s is not supported as %s", name, p.noun)
	}
	return found, ok
}
