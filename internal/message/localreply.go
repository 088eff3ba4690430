package message

import (
	"fmt"
	"strconv"
	"strings"
)

// LocalReply returns the proxy's own answer to req, in Envoy's form: plain text, or
// for a gRPC call a headers-only status. Details go to the access log alone.
func LocalReply(req *Request, status int, body, details string) *Response {
	return LocalReplyWithGRPCStatus(req, status, GRPCStatusFor(status), body, details)
}

// LocalReplyWithGRPCStatus is [LocalReply] for a gRPC status that does not follow from the HTTP one.
func LocalReplyWithGRPCStatus(req *Request, status, grpcStatus int, body, details string) *Response {
	req.Info.Details = details
	resp := NewResponse(status)
	resp.Local, resp.ContentLength, resp.Origin = true, 0, ReplyOrigin{status, body}
	switch {
	case req.IsGRPC():
		resp.Status, resp.ContentLength = 200, UnknownLength
		resp.Header.Add("content-type", "application/grpc")
		resp.Header.Add("grpc-status", strconv.Itoa(grpcStatus))
		if body != "" {
			resp.Header.Add("grpc-message", EncodeGRPCMessage(body))
		}
	case body != "":
		resp.ContentLength = int64(len(body))
		resp.Header.Add("content-type", "text/plain")
		if req.Method != "HEAD" {
			resp.Body = BytesBody([]byte(body))
		}
	}
	return resp
}

// GRPCStatusFor returns the gRPC status that an HTTP one stands for.
func GRPCStatusFor(status int) int {
	const unknown, permissionDenied, unimplemented, internal, unavailable, unauthenticated = 2, 7, 12, 13, 14, 16
	switch status {
	case 400:
		return internal
	case 401:
		return unauthenticated
	case 403:
		return permissionDenied
	case 404:
		return unimplemented
	case 429, 502, 503, 504:
		return unavailable
	}
	return unknown
}

// EncodeGRPCMessage returns text as the value of grpc-message.
func EncodeGRPCMessage(text string) string {
	var encoded strings.Builder
	for _, c := range []byte(text) {
		if c < ' ' || c > '~' || c == '%' {
			fmt.Fprintf(&encoded, "%%%02X", c)
		} else {
			encoded.WriteByte(c)
		}
	}
	return encoded.String()
}
