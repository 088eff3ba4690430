// Package upstreamcodec is the filter that ends every upstream chain. It hands the request
// to the endpoint that the cluster picked.
package upstreamcodec

import (
	upstreamcodecv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/upstream_codec/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// Extension registers envoy.filters.http.upstream_codec.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:   []support.Table{support.Honour(&upstreamcodecv3.UpstreamCodec{})},
		Terminal: true,
		UpstreamHTTPFilter: extension.NewFactory(func(extension.Context, *upstreamcodecv3.UpstreamCodec) message.Filter {
			return filter{}
		}),
	}
}

type filter struct{}

func (filter) RoundTrip(req *message.Request, _ message.Handler) (*message.Response, error) {
	return req.Endpoint.RoundTrip(req)
}
