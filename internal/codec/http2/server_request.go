package http2

import (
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

	switch v := violation(b.FillRequest(req, b.endStream, e.conn.opts.HTTP2.AllowConnect)); {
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
	if e.tunnel = req.Method == "CONNECT"; !e.tunnel {
		req.ContentLength, e.toReceive = b.ContentLength(), b.ContentLength()
	}
	e.addedKey = b.AdoptUpgrade(req)
	e.carriesTCP = req.Method == "CONNECT"
}

func (v violation) badRequest() *codec.BadRequest {
	if v.isOverLimit() {
		return &codec.BadRequest{Status: 431, Body: "Request Header Fields Too Large", Details: violations[v].details}
	}
	return &codec.BadRequest{Status: 400, Body: "Bad Request", Details: violations[v].details}
}
