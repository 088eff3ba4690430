package grpc

import (
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	webv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/grpc_web/v3"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

const (
	webType     = "application/grpc-web"
	webTextType = "application/grpc-web-text"
	// trailerFlag marks the frame that carries a response's trailers.
	trailerFlag = 0x80
	// maxErrorText is how much of a response that is not gRPC becomes the call's message.
	maxErrorText = 16 << 10
)

// Web registers the grpc_web filter.
func Web() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{support.Honour(&webv3.GrpcWeb{})},
		HTTPFilter: extension.NewFactory(func(ctx extension.Context, _ *webv3.GrpcWeb) message.Filter {
			return &webFilter{clusters: ctx.Clusters}
		}),
	}
}

type webFilter struct {
	clusters extension.Clusters
	seen     methodSet
}

func typeIn(header *message.Header, name string) string {
	mediaType, _, _ := strings.Cut(header.Get(name), ";")
	return strings.TrimSuffix(strings.ToLower(strings.TrimSpace(mediaType)), "+proto")
}

// RoundTrip makes a gRPC call of a browser's.
func (f *webFilter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	kind := typeIn(&req.Header, "content-type")
	if kind != webType && kind != webTextType || req.IsTunnel() {
		return next.RoundTrip(req)
	}
	wantsText := typeIn(&req.Header, "accept") == webTextType
	req.Header.Set("content-type", "application/grpc")
	req.Header.Set("te", "trailers")
	if !req.Header.Has("grpc-accept-encoding") {
		req.Header.Add("grpc-accept-encoding", "identity")
	}
	if req.Body != nil {
		bodyedit.SetLength(&req.ContentLength, &req.Header, message.UnknownLength)
		if kind == webTextType {
			req.Body = decodeText(req.Body)
		}
	}
	m, named := methodOf(req) // The route may rewrite the path.
	resp, err := next.RoundTrip(req)
	if bad, ok := errors.AsType[*codec.BadRequest](err); ok && bad.Details == undecodable {
		resp, err = message.LocalReply(req, bad.Status, bad.Body, bad.Details), nil
	}
	if err != nil {
		return nil, err
	}
	if named {
		if scope, found := callScope(f.clusters, req, "grpc-web", m, f.seen.admit(m)); found {
			countOutcome(scope, resp)
		}
	}
	if resp, err = toWeb(resp, wantsText); err == nil {
		return resp, nil
	}
	if resp, err = bodyedit.ReplyToResponseFailure(req, err); err != nil {
		return nil, err
	}
	return toWeb(resp, wantsText)
}

const undecodable = "grpc_base_64_decode_failed"

// decodeText takes four letters at a time, since a client may pad each of its writes.
func decodeText(body message.Body) message.Body {
	var pending []byte
	return bodyedit.Transform(body, func(dst, chunk []byte, last bool) ([]byte, error) {
		text := append(pending, chunk...) //nolint:gocritic // pending is set again below
		var err error
		for ; len(text) >= 4 && err == nil; text = text[4:] {
			dst, err = base64.StdEncoding.AppendDecode(dst, text[:4])
		}
		if err != nil || last && len(text) > 0 {
			return nil, &codec.BadRequest{Status: 400, Body: "Bad gRPC-web request, invalid base64 data.", Details: undecodable}
		}
		pending = append(pending[:0], text...)
		return dst, nil
	})
}

func toWeb(resp *message.Response, asText bool) (*message.Response, error) {
	kind := typeIn(&resp.Header, "content-type")
	isCall := resp.Status == 200 && (kind == webType || kind == "application/grpc" || strings.HasPrefix(kind, "application/grpc+"))
	if resp.Header.Set("content-type", webType+"+proto"); asText {
		resp.Header.Set("content-type", webTextType+"+proto")
	}
	switch {
	case resp.Body == nil:
	case isCall:
		bodyedit.SetLength(&resp.ContentLength, &resp.Header, message.UnknownLength)
		resp.Body = trailerless{frameTrailers(resp.Body, asText)}
	default:
		text, err := io.ReadAll(io.LimitReader(message.BodyReader(resp.Body), maxErrorText))
		if err != nil {
			resp.Close()
			return nil, err
		}
		resp.Header.Set("grpc-status", strconv.Itoa(message.GRPCStatusFor(resp.Status)))
		resp.Header.Set("grpc-message", message.EncodeGRPCMessage(string(text)))
		bodyedit.SetLength(&resp.ContentLength, &resp.Header, 0)
		resp.Body = replace(resp.Body, nil)
	}
	return resp, nil
}

// frameTrailers ends the body with its trailers. Text is padded only between frames, so
// that no frame need be held, and none waits for the next.
func frameTrailers(body message.Body, asText bool) message.Body {
	var frames bodyedit.GRPCFrames
	var pending []byte
	return bodyedit.Transform(body, func(dst, chunk []byte, last bool) ([]byte, error) {
		frames.Count(chunk)
		pending = append(pending, chunk...)
		if last && body.Trailer() != nil && body.Trailer().Len() > 0 {
			var lines []byte
			for _, field := range body.Trailer().Fields() {
				lines = fmt.Appendf(lines, "%s:%s\r\n", field.Name, field.Value)
			}
			pending = appendFrame(pending, trailerFlag, lines)
		}
		ready := len(pending)
		if !asText {
			dst = append(dst, pending...)
		} else {
			if !last && frames.WithinFrame() {
				ready -= ready % 3
			}
			dst = base64.StdEncoding.AppendEncode(dst, pending[:ready])
		}
		pending = append(pending[:0], pending[ready:]...)
		return dst, nil
	})
}

type trailerless struct{ message.Body }

func (trailerless) Trailer() *message.Header { return nil }

// replace returns what stands in for a response's body, which is closed only when the exchange is over.
func replace(body message.Body, data []byte) message.Body {
	return trailerless{bodyedit.Resume(data, true, body)}
}
