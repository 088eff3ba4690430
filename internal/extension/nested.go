package extension

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// Nested compiles HTTP filters that stand within another filter, and so neither start nor end a chain.
type Nested struct{ place *place[message.Filter] }

// NestedFilters is for a filter of a connection manager.
func (r *Registry) NestedFilters() Nested { return Nested{&r.httpFilters} }

// NestedUpstreamFilters is for an upstream filter.
func (r *Registry) NestedUpstreamFilters() Nested { return Nested{&r.upstreamFilters} }

// Knows reports whether a filter of this type can stand in this kind of chain.
func (n Nested) Knows(packed *anypb.Any) bool {
	_, known := n.place.roster.standings[compile.TypeName(packed)]
	return known
}

// Compile compiles a filter's typed_config, at ctx. It returns nil if the type is refused.
func (n Nested) Compile(ctx Context, packed *anypb.Any) message.Filter {
	found, ok := n.place.roster.find(ctx, packed, false)
	if !ok {
		return nil
	}
	if found != (standing{}) {
		ctx.Failf("list it in http_filters, and turn it on or off by route", "type %s cannot stand within another filter", compile.TypeName(packed))
	}
	return compileAt(ctx, n.place, packed, false)
}

// Discover returns the filter that the source at ctx sends under ctx.FilterName, or nil if that is refused.
func (n Nested) Discover(ctx Context, source *corev3.ExtensionConfigSource) message.Filter {
	slot, ok := slotFor(ctx, n.place, source, false, false)
	if n.place.roster.onlyOutermost(source) {
		ctx.Field("type_urls").Fail("this type cannot stand within another filter", "list it in http_filters, and turn it on or off by route")
	}
	if !ok {
		return nil
	}
	return ctx.Discovered.HTTPFilter(ctx, slot)
}
