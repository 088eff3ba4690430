// Package buffer is the filter that holds a request until all of it has come.
package buffer

import (
	bufferv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/buffer/v3"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// Extension registers the filter.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&bufferv3.Buffer{}, "max_request_bytes"),
			support.Honour(&bufferv3.BufferPerRoute{}, "disabled", "buffer"),
		},
		HTTPFilter: extension.NewFactory(func(ctx extension.Context, cfg *bufferv3.Buffer) message.Filter {
			return filter{ctx.FilterName, limit(cfg.GetMaxRequestBytes().GetValue())}
		}),
		RouteConfig: extension.NewFactory(func(_ extension.Context, cfg *bufferv3.BufferPerRoute) message.FilterConfig {
			return limit(cfg.GetBuffer().GetMaxRequestBytes().GetValue())
		}),
	}
}

// limit is zero where the filter is off.
type limit int64

func (limit) IsFilterConfig() {}

type filter struct {
	name string
	own  limit
}

// RoundTrip refuses a body that is over the limit.
func (f filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	most := int64(extension.PerRoute(req, f.name, f.own))
	if most == 0 || req.Body == nil || req.IsTunnel() {
		return next.RoundTrip(req)
	}
	if req.ContentLength > most {
		return bodyedit.ReplyToRequestFailure(req, message.ErrBodyTooLarge)
	}
	data, err := bodyedit.Collect(req.Body, int(most))
	if err != nil {
		return bodyedit.ReplyToRequestFailure(req, err)
	}
	// HTTP/1 has no place for trailers after a body of known length.
	if bodyedit.CopyTrailer(req.Body) == nil {
		bodyedit.SetLength(&req.ContentLength, &req.Header, int64(len(data)))
	}
	// What is held anyway can be sent again.
	req.Body, req.Info.BufferLimit = bodyedit.Resume(data, true, req.Body), max(req.Info.BufferLimit, len(data))
	return next.RoundTrip(req)
}
