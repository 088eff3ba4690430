package http1

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/due"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

// server runs a connection's exchanges one after another, on the goroutine of Serve.
type server struct {
	conn    net.Conn
	opts    *codec.Options
	svc     codec.Service
	src     source
	in      reader
	out     writer
	turn    turn
	monitor monitor
	guard   writeGuard
	interim func(status int, header *message.Header)

	// req and body serve every exchange, unless one leaves them in another's hands.
	req      *message.Request
	body     *requestBody
	requests int
}

// NewServer returns the server's side of conn, from which preread was already taken.
func NewServer(conn net.Conn, preread []byte, opts *codec.Options, svc codec.Service) codec.ServerConn {
	s := &server{conn: conn, opts: opts, svc: svc, turn: newTurn(), req: new(message.Request)}
	stream := socket.Batched(conn)
	s.src.input, s.src.lender = stream, socket.LenderOf(conn)
	s.src.conn, s.src.ahead, s.src.free.L = conn, bytes.Clone(preread), &s.src.mu
	s.in.src, s.in.keepsCase = &s.src, opts.HTTP1.PreserveCase != nil
	s.out = writer{dst: stream, turn: &s.turn, properCase: opts.HTTP1.ProperCase}
	s.monitor.init(&s.src, opts)
	s.guard.conn = conn
	s.interim = s.writeInterim
	s.req.Reset()
	return s
}

func (s *server) Drain() { s.monitor.drain() }

func (s *server) Serve() error {
	defer s.stop()
	for {
		if err := s.awaitRequest(); err != nil {
			if isEOF(err) || errors.Is(err, os.ErrDeadlineExceeded) {
				return nil
			}
			return err
		}
		if again, err := s.serveRequest(); !again {
			s.linger()
			return err
		}
	}
}

func (s *server) stop() {
	s.req.Cancel(message.ErrExchangeOver)
	s.monitor.stop()
	s.in.release()
	s.out.discard()
}

// awaitRequest waits for a request's first byte, skipping the empty lines that may precede it.
func (s *server) awaitRequest() error {
	s.monitor.idle()
	for {
		for bytes.HasPrefix(s.in.data, []byte(crlf)) {
			s.in.take(len(crlf))
		}
		if len(s.in.data) > 0 && string(s.in.data) != "\r" {
			return nil
		}
		if err := s.awaitInput(); err != nil {
			return err
		}
	}
}

// awaitInput holds no buffer while it waits, if the connection allows.
func (s *server) awaitInput() error {
	if len(s.in.data) > 0 {
		return s.in.fill(smallBuffer)
	}
	s.in.release()
	buf, err := s.src.lend(smallBuffer)
	s.in.adopt(buf)
	return err
}

// serveRequest runs one exchange, and reports whether the connection can carry another.
func (s *server) serveRequest() (again bool, err error) {
	req := s.req
	req.Info.Start, req.Info.Protocol = time.Now(), message.HTTP11
	s.requests++

	var h head
	if err := s.readRequest(req, &h); err != nil {
		s.monitor.busy()
		if why, ok := errors.AsType[*codec.BadRequest](err); ok {
			_, _ = s.conclude(req, s.svc.Reject(req, why), nil, false) // the breach says more
			return false, why
		}
		return false, message.ErrClientClosed
	}

	hasBody := req.Body != nil
	s.monitor.serving(req, h.framing == byClose, hasBody && s.body.Ready())
	resp, err := s.svc.RoundTrip(req)
	again, err = s.conclude(req, resp, err, h.persistent && (h.framing != byClose || s.endForChallenge(req, resp)))
	s.monitor.busy()
	if hasBody && !s.body.closed.Load() {
		s.abandonBody()
	}
	s.req.Reset()
	return again, err
}

// endForChallenge ends a CONNECT that we answer with 407, so that the client can try again on
// this connection. It does not if any of the tunnel has come, which could pass for a request.
func (s *server) endForChallenge(req *message.Request, resp *message.Response) bool {
	if req.Method != "CONNECT" || resp == nil || !resp.Local || resp.Status != 407 || req.Info.BytesReceived.Load() > 0 || s.body.inProgress.Load() {
		return false
	}
	req.Info.RequestEnded.Store(true)
	return true
}

func (s *server) readRequest(req *message.Request, h *head) error {
	block, err := s.in.takeBlock(headBlock, s.opts.MaxRequestHeaderBytes)
	if block == "" && err == nil {
		block, err = s.awaitHead(req.Info.Start)
	}
	if err != nil {
		return err
	}
	if s.in.keepsCase {
		block, req.Header.Spelling = respell(block, s.opts)
	}
	if err := h.parseRequest(block, req, s.opts); err != nil {
		return err
	}
	if !h.http10 {
		req.Interim = s.interim
	}
	if h.framing == noBody {
		req.Info.RequestEnded.Store(true)
		if len(s.in.data) == 0 {
			s.in.release()
		}
		return nil
	}
	if s.body == nil {
		s.body = new(requestBody)
	}
	if err := s.body.start(s, h); err != nil {
		return err
	}
	req.Body = s.body
	return nil
}

// awaitHead reads the rest of a head that did not arrive at once. That is rare enough to
// afford deadlines.
func (s *server) awaitHead(start time.Time) (block string, err error) {
	s.monitor.busy()
	defer setReadDeadline(s.conn, time.Time{})
	overall := after(start, s.opts.RequestHeadersTimeout)
	for block == "" && err == nil {
		deadline := due.Earlier(overall, after(time.Now(), s.opts.StreamIdleTimeout))
		setReadDeadline(s.conn, deadline)
		switch err = s.in.fill(smallBuffer); {
		case err == nil:
			block, err = s.in.takeBlock(headBlock, s.opts.MaxRequestHeaderBytes)
		case !errors.Is(err, os.ErrDeadlineExceeded):
		case deadline.Equal(overall):
			err = errHeadersTimeout
		default:
			err = errHeadersStalled
		}
	}
	return block, err
}

// conclude sends what the service came up with, and ends the exchange with it.
func (s *server) conclude(req *message.Request, resp *message.Response, err error, persistent bool) (bool, error) {
	if resp == nil {
		s.svc.Finish(req, nil, err)
		return false, err
	}
	again, err := s.respond(req, resp, persistent)
	s.svc.Finish(req, resp, err)
	s.opts.CloseResponse(req, resp)
	return again, err
}

// abandonBody cuts the connection loose from a body whose consumer may still be running,
// and from everything that it can reach.
func (s *server) abandonBody() {
	s.req.Cancel(message.ErrExchangeOver)
	s.body.detach()
	s.in.disown()
	s.req, s.body = new(message.Request), nil
}

// linger lets the client read our last reply, which closing on unread input could destroy.
func (s *server) linger() {
	if s.opts.DelayedClose <= 0 || s.out.err != nil {
		return
	}
	if err := socket.CloseWrite(s.conn); err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return
	}
	s.in.release()
	setReadDeadline(s.conn, time.Now().Add(s.opts.DelayedClose))
	_, _ = io.Copy(io.Discard, &s.src) // however it ends, the connection is over
}

// Setting a deadline fails only on a closed connection, which its next use reports.

func setReadDeadline(conn net.Conn, at time.Time)  { _ = conn.SetReadDeadline(at) }
func setWriteDeadline(conn net.Conn, at time.Time) { _ = conn.SetWriteDeadline(at) }
