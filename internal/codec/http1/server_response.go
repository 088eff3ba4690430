package http1

import (
	"net"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

// writeGuard bounds the writes made for a request that is cancelled.
type writeGuard struct {
	conn  net.Conn
	grace time.Duration
}

func (g *writeGuard) Abort(error) { setWriteDeadline(g.conn, time.Now().Add(g.grace)) }

// begin allows grace from when req is cancelled. If it is already, what follows is the
// reply that says so.
func (g *writeGuard) begin(req *message.Request, grace time.Duration) {
	g.grace = grace
	if req.Watch(g) != nil {
		setWriteDeadline(g.conn, time.Now().Add(codec.FinalReplyGrace))
	}
}

func (g *writeGuard) end(req *message.Request) {
	if req.Unwatch(g) != nil {
		setWriteDeadline(g.conn, time.Time{})
	}
}

// writeInterim drops a reply that it cannot send, since the final one does not depend on it.
func (s *server) writeInterim(status int, header *message.Header) {
	req := s.req
	if status >= 200 || status == 101 || req.Err() != nil || s.out.responseStart(status, header, false) != nil {
		s.out.discard()
		return
	}
	s.out.text(crlf)
	s.guard.begin(req, 0)
	err := s.out.flush()
	s.guard.end(req)
	if err != nil {
		req.Cancel(message.ErrClientClosed)
	}
	req.Touch()
}

// respond sends resp, and reports whether the connection can carry another request.
func (s *server) respond(req *message.Request, resp *message.Response, persistent bool) (again bool, err error) {
	tunnel := s.body != nil && s.body.tunnelClosed != nil && req.AcceptsTunnel(resp.Status)
	again = persistent && req.Info.RequestEnded.Load() && !s.monitor.draining.Load() && s.requests != s.opts.MaxRequests

	var framing framing
	if tunnel {
		s.monitor.tunnelOpened()
		framing, err = byClose, s.writeTunnelHead(req, resp)
	} else {
		framing, err = s.writeHead(req, resp, again)
	}
	if err != nil {
		s.out.discard()
		return false, err
	}

	err = s.send(req, resp, framing)
	if tunnel && err == nil && socket.CloseWrite(s.conn) == nil {
		err = s.body.awaitConsumer()
	}
	if s.out.err != nil {
		req.Cancel(message.ErrClientClosed)
		err = req.Err()
	}
	// Any other framing shows by itself that it was cut short.
	if s.out.err != nil || (err != nil && framing == byClose) {
		socket.Reset(s.conn)
	}
	return again && err == nil && framing != byClose, err
}

func (s *server) writeTunnelHead(req *message.Request, resp *message.Response) error {
	err := s.out.responseStart(resp.Status, &resp.Header, s.speaksHTTP10(req))
	if err == nil && req.Upgrade != "" {
		// Of several protocols on offer, only the response knows which was taken.
		protocol := resp.Header.Get("upgrade")
		if protocol == "" || !listHas(req.Upgrade, protocol) {
			protocol = req.Upgrade
		}
		err = s.out.upgrade(protocol)
	}
	s.out.text(crlf)
	return err
}

func (s *server) speaksHTTP10(req *message.Request) bool {
	return req.Info.Protocol == message.HTTP10 && s.opts.HTTP1.AcceptHTTP10
}

func (s *server) writeHead(req *message.Request, resp *message.Response, persistent bool) (framing, error) {
	if resp.Status < 200 {
		return noBody, errUnsafeStart
	}
	if err := s.out.responseStart(resp.Status, &resp.Header, s.speaksHTTP10(req)); err != nil {
		return noBody, err
	}
	http10, framing := req.Info.Protocol == message.HTTP10, noBody
	switch {
	case resp.Status == 204:
	case resp.Status == 304 || req.Method == "HEAD":
		if resp.ContentLength >= 0 {
			s.out.contentLength(resp.ContentLength)
		}
	case resp.Body == nil && resp.ContentLength > 0:
		return noBody, errBodyLength
	case resp.Body == nil:
		s.out.contentLength(0)
	case resp.ContentLength < 0 && http10:
		framing = byClose
	default:
		framing = s.out.declareBody(resp.ContentLength)
	}
	if !persistent || framing == byClose {
		s.out.field("connection", "close")
	} else if http10 {
		s.out.field("connection", "keep-alive")
	}
	s.out.text(crlf)
	return framing, nil
}

// send writes the buffered head and resp's body.
func (s *server) send(req *message.Request, resp *message.Response, framing framing) error {
	var grace time.Duration
	if resp.Local && framing != byClose {
		grace = codec.FinalReplyGrace
	}
	s.guard.begin(req, grace)
	defer s.guard.end(req)
	if framing == noBody || resp.Body == nil {
		return s.out.flush()
	}
	body := encoder{
		out: &s.out, body: resp.Body, framing: framing, length: resp.ContentLength,
		trailers: s.opts.HTTP1.EnableTrailers, served: req,
	}
	err := s.opts.Panics.Do(body.run)
	if err != nil && req.Err() == nil {
		// A client that saw nothing at all might take it that nothing was done, and retry.
		_ = body.flushPart() // the writer keeps the error
	}
	s.out.discard()
	return err
}
