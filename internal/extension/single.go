package extension

import (
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/message"
)

// CompileHTTPFilter compiles a filter's typed_config, at ctx, for a caller that makes its own chain.
func (r *Registry) CompileHTTPFilter(ctx Context, packed *anypb.Any) message.Filter {
	return compileAt(ctx, &r.httpFilters, packed, false)
}

// CompileUpstreamFilter is [Registry.CompileHTTPFilter] for an upstream chain.
func (r *Registry) CompileUpstreamFilter(ctx Context, packed *anypb.Any) message.Filter {
	return compileAt(ctx, &r.upstreamFilters, packed, false)
}

// CompileNetworkFilter is [Registry.CompileHTTPFilter] for a listener's chain.
func (r *Registry) CompileNetworkFilter(ctx Context, packed *anypb.Any) message.NetworkFilter {
	return compileAt(ctx, &r.networkFilters, packed, false)
}
