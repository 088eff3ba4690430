// Package setfilterstate is the set_filter_state filter, for HTTP and for connections. It
// leaves text for format strings, the clusters whose clients choose the endpoint, and internal listeners.
package setfilterstate

import (
	"slices"
	"time"

	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/common/set_filter_state/v3"
	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/set_filter_state/v3"
	networkv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/set_filter_state/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// Extension registers the filter.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&httpv3.Config{}, "on_request_headers", "clear_route_cache"),
			support.Honour(&networkv3.Config{}, "on_new_connection", "on_downstream_tls_handshake").
				Refused("use on_new_connection, which runs after any TLS handshake", "on_downstream_data"),
			support.Honour(&commonv3.FilterStateValue{},
				"object_key", "factory_key", "format_string", "read_only", "shared_with_upstream", "skip_if_empty"),
		},
		HTTPFilter:    extension.NewFactory(newHTTPFilter),
		NetworkFilter: extension.NewFactory(newNetworkFilter),
	}
}

type httpFilter struct {
	setters  setters
	reroutes bool
}

func newHTTPFilter(ctx extension.Context, cfg *httpv3.Config) message.Filter {
	return &httpFilter{
		setters:  compileSetters(ctx.Scope.Field("on_request_headers"), cfg.GetOnRequestHeaders()),
		reroutes: cfg.GetClearRouteCache(),
	}
}

// RoundTrip sets the request's state, and leaves its connection's as it is.
func (f *httpFilter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	f.setters.apply(format.Input{Request: req, Info: req.Info})
	if f.reroutes {
		req.Reroute()
	}
	return next.RoundTrip(req)
}

type networkFilter struct{ setters setters }

// newNetworkFilter joins the two lists, since the handshake is over before any filter runs.
func newNetworkFilter(ctx extension.Context, cfg *networkv3.Config) message.NetworkFilter {
	return &networkFilter{slices.Concat(
		compileSetters(ctx.Scope.Field("on_new_connection"), cfg.GetOnNewConnection()),
		compileSetters(ctx.Scope.Field("on_downstream_tls_handshake"), cfg.GetOnDownstreamTlsHandshake()),
	)}
}

// Serve sets the connection's state.
func (f *networkFilter) Serve(conn *message.Conn, next message.ConnHandler) {
	info := &message.Info{Start: time.Now(), Conn: conn, State: conn.State}
	f.setters.apply(format.Input{Info: info})
	conn.State = info.State
	next.Serve(conn)
}
