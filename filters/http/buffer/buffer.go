// Package buffer is the filter that holds a request until all of it has come.
package buffer

import (
	"errors"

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
		return tooLarge(req), nil
	}
	whole, err := bodyedit.Collect(req.Body, most)
	if errors.Is(err, message.ErrBodyTooLarge) {
		return tooLarge(req), nil
	} else if err != nil {
		return nil, err
	}
	// HTTP/1 has no place for trailers after a body of known length.
	if whole.Trailers == nil {
		bodyedit.SetLength(&req.ContentLength, &req.Header, int64(len(whole.Data)))
	}
	// What is held anyway can be sent again.
	req.Body, req.Info.BufferLimit = whole, max(req.Info.BufferLimit, len(whole.Data))
	return next.RoundTrip(req)
}

func tooLarge(req *message.Request) *message.Response {
	return message.LocalReply(req, 413, "Payload Too Large", "request_payload_too_large")
}
