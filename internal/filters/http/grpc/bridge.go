package grpc

import (
	"strings"

	bridgev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/grpc_http1_bridge/v3"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// HTTP1Bridge registers the grpc_http1_bridge filter.
func HTTP1Bridge() extension.Extension {
	return extension.Extension{
		Tables:     []support.Table{support.Honour(&bridgev3.Config{}, "upgrade_protobuf_to_grpc", "ignore_query_parameters")},
		HTTPFilter: extension.NewFactory(func(_ extension.Context, cfg *bridgev3.Config) message.Filter { return bridge{cfg} }),
	}
}

type bridge struct{ cfg *bridgev3.Config }

// RoundTrip holds a response until its status is known, for a client that cannot read trailers.
func (f bridge) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	unframed := f.cfg.GetUpgradeProtobufToGrpc() && req.Header.Get("content-type") == "application/x-protobuf"
	if req.IsTunnel() || !unframed && (req.Info.Protocol >= message.HTTP2 || !req.IsGRPC()) {
		return next.RoundTrip(req)
	}
	if f.cfg.GetIgnoreQueryParameters() {
		req.Path, _ = req.SplitPath()
	}
	if unframed {
		data, err := bodyedit.Collect(req.Body, req.Info.BufferLimit)
		if err != nil {
			return bodyedit.ReplyToRequestFailure(req, err)
		}
		req.Body = message.BytesBody(appendFrame(nil, 0, data))
		bodyedit.SetLength(&req.ContentLength, &req.Header, message.UnknownLength)
		req.Header.Set("content-type", "application/grpc")
		req.Reroute()
	}
	req.Header.Set("te", "trailers")
	resp, err := next.RoundTrip(req)
	if err != nil || resp.Body == nil {
		return resp, err
	}
	data, err := bodyedit.Collect(resp.Body, req.Info.BufferLimit)
	if err != nil {
		resp.Close()
		return bodyedit.ReplyToResponseFailure(req, err)
	}
	if unframed && strings.HasPrefix(resp.Header.Get("content-type"), "application/grpc") {
		data = data[min(bodyedit.GRPCFrameHead, len(data)):]
	}
	if trailer := resp.Body.Trailer(); trailer != nil {
		for _, name := range []string{"grpc-status", "grpc-message"} {
			if value, found := trailer.Lookup(name); found {
				resp.Header.Set(name, value)
			}
		}
		if status, found := trailer.Lookup("grpc-status"); found && status != "0" {
			resp.Status = 503
		}
	}
	bodyedit.SetLength(&resp.ContentLength, &resp.Header, int64(len(data)))
	resp.Body = replace(resp.Body, data)
	return resp, nil
}
