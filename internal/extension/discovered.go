package extension

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/message"
)

// Discovered gives listeners and clusters the parts that change without them. Each
// method is given the position of its configuration, and ctx is released to let go.
type Discovered interface {
	Routes(ctx Context, cfg *hcmv3.Rds) RouteSource
	ScopedRoutes(ctx Context, cfg *hcmv3.ScopedRoutes) RouteSource
	HTTPFilter(ctx Context, slot Slot[message.Filter]) message.Filter
	NetworkFilter(ctx Context, slot Slot[message.NetworkFilter]) message.NetworkFilter
}

// RouteSource is where a connection manager's routes come from.
type RouteSource interface {
	// For takes no lock, and returns the routes that req keeps until it ends.
	For(req *message.Request) RouteTable
}

// RouteTable is routes that no update changes.
type RouteTable interface {
	message.RouteTable
	// InternalOnlyHeaders returns, in lower case, the headers that external requests must lose.
	InternalOnlyHeaders() []string
}

// Slot is a position in a chain whose filter is discovered, under the Context's FilterName.
type Slot[Filter any] struct {
	Config *corev3.ExtensionConfigSource
	// Kind is the kind of chain, as statistics name it: http_filter, for one.
	Kind string
	// Refusals says, for each type in type_urls, why it cannot stand here, or "" if it can.
	Refusals map[string]string
	// Compile builds a filter for any chain of this kind.
	Compile func(Context, *anypb.Any) Filter
}
