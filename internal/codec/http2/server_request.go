package http2

import (
	"strings"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

// parse fills in the request, or as much of it as is valid, and decides whether it is rejected.
func (e *serverExchange) parse(b *headerBlock) {
	req := &e.req
	if req.Info.Start = b.firstPause; b.firstPause.IsZero() {
		req.Info.Start = time.Now()
	}
	e.started = req.Info.Start
	req.Info.Protocol = message.HTTP2
	req.Info.RequestEnded.Store(b.endStream)
	req.Method, req.Scheme, req.Authority, req.Path = b.method, strings.ToLower(b.scheme), b.authority, b.path
	if req.Authority == "" {
		req.Authority = b.host
	}
	b.copyFields(&req.Header)

	switch v := checkRequest(b, e.conn.opts.HTTP2.AllowConnect); {
	case v.isOverLimit():
		e.rejection = v.badRequest()
	case v != noViolation:
		e.rejection, e.malformed = v.badRequest(), v
	case req.Authority == "":
		e.rejection = &codec.BadRequest{Status: 400, Details: "missing_host_header"}
	default:
		e.accept(b)
	}
}

func (e *serverExchange) accept(b *headerBlock) {
	req := &e.req
	req.Interim = e.interim
	if !b.endStream {
		req.Body, e.hasBody = e, true
	}
	if e.tunnel = b.method == "CONNECT"; !e.tunnel {
		req.ContentLength, e.toReceive = b.contentLength, b.contentLength
	}
	if b.protocol == "" {
		e.carriesTCP = e.tunnel
		return
	}
	req.Method, req.Upgrade = "GET", b.protocol
	addUpgradeFields(&req.Header, b.protocol)
	if e.addedKey = isWebSocket(b.protocol) && !req.Header.Has(websocketKey); e.addedKey {
		req.Header.Add(websocketKey, newWebSocketKey())
	}
}

func checkRequest(b *headerBlock, allowConnect bool) violation {
	const ordinary = hasMethod | hasScheme | hasPath
	var complete bool
	switch {
	case b.violation != noViolation:
		return b.violation
	case b.method != "CONNECT":
		complete = b.present&^hasAuthority == ordinary
	case b.protocol == "":
		complete = b.present == hasMethod|hasAuthority
	default:
		complete = allowConnect && b.present == ordinary|hasAuthority|hasProtocol
	}
	switch {
	case !complete, b.path == "*" && b.method != "OPTIONS":
		return badPseudoHeader
	case b.hasHost && b.authority != "" && !strings.EqualFold(b.host, b.authority):
		return badHost
	case b.endStream && b.contentLength > 0:
		return badContentLength
	}
	return noViolation
}

func (v violation) badRequest() *codec.BadRequest {
	if v.isOverLimit() {
		return &codec.BadRequest{Status: 431, Body: "Request Header Fields Too Large", Details: violations[v].details}
	}
	return &codec.BadRequest{Status: 400, Body: "Bad Request", Details: violations[v].details}
}
