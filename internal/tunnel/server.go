package tunnel

import (
	"context"
	"crypto/tls"
	"net"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/http2"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
)

// Handler decides on a request. It calls Accept, or else returns the status to refuse with,
// for which anything outside 400 to 599 becomes 503. It has a goroutine to itself, which
// Serve waits for; it may carry the tunnel there, or hand it on and return.
type Handler func(in *Incoming) (refusal int)

// Incoming is a well-formed request for a tunnel. It is valid until its Handler returns.
type Incoming struct {
	// Authority is the target, as host:port.
	Authority string
	Header    *message.Header
	// TLS is nil if the connection has none.
	TLS *tls.ConnectionState

	req      *message.Request
	accepted bool
}

// Context ends if the client gives up before it is answered. It says nothing of an accepted tunnel.
func (in *Incoming) Context() context.Context { return in.req.Context() }

// Accept answers 200 with header, which may be nil. It fails if the client has given up.
// The caller closes the tunnel.
func (in *Incoming) Accept(header *message.Header) (*Conn, error) {
	stream, err := http2.AcceptTunnel(in.req, header)
	if err != nil {
		return nil, err
	}
	in.accepted = true
	return &Conn{Tunnel: stream, Header: in.Header.Clone(), TLS: in.TLS}, nil
}

// NewServer returns the server's side of sock, whose TLS handshake is over. Anything but a
// CONNECT to host:port is answered with 400.
func NewServer(sock net.Conn, opts Options, handler Handler) codec.ServerConn {
	state := tlsState(sock)
	return server{http2.NewServer(sock, nil, opts.forCodec(200, time.Hour), &service{handler: handler, tls: state, panics: opts.Panics}), state}
}

type server struct {
	codec.ServerConn
	tls *tls.ConnectionState
}

func (s server) Serve() error {
	defer drainAtExpiry(s.tls, s.Drain)()
	return s.ServerConn.Serve()
}

type service struct {
	handler Handler
	panics  *panics.Reporter
	tls     *tls.ConnectionState
}

func (s *service) RoundTrip(req *message.Request) (*message.Response, error) {
	if req.Method != "CONNECT" || req.Body == nil || !isTarget(req.Authority) {
		return message.NewResponse(400), nil
	}
	in := &Incoming{Authority: req.Authority, Header: &req.Header, TLS: s.tls, req: req}
	status := s.decide(in)
	switch {
	case in.accepted:
		return nil, http2.ErrTakenOver
	case status < 400 || status > 599:
		status = 503
	}
	return message.NewResponse(status), nil
}

func (s *service) decide(in *Incoming) (refusal int) {
	defer s.panics.Recover(nil)
	return s.handler(in)
}

func (*service) Reject(_ *message.Request, why *codec.BadRequest) *message.Response {
	return message.NewResponse(why.Status)
}

func (*service) Finish(*message.Request, *message.Response, error) {}
