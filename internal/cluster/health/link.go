package health

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/transport"
)

const userAgent = "Envoy/HC"

// exchange is a check that is one HTTP request, as a gRPC check is too.
type exchange struct {
	cluster      *Cluster
	tls          transport.Target
	http2, http3 bool
	// followALPN lets the handshake overrule http2.
	followALPN bool

	method, authority, path string
	header                  message.Header
	edits                   headeredit.Edits
	body                    []byte
	// judge reads the response. It fails if that is cut short.
	judge func(*message.Response) (result, error)
}

func headerAdvice() headeredit.Advice {
	return headeredit.Advice{
		Reserved: "use the check's own field, such as host, authority or path",
		Framing:  "reuse_connection: false closes connections",
	}
}

func (e *exchange) newProbe(target Target) probe { return &link{exchange: e, target: target} }

// offer returns the TLS parameters, in which tls_options come first.
func (e *exchange) offer() transport.Target {
	switch {
	case e.http3:
		return transport.Target{QUIC: true}
	case e.tls.OverrideALPN:
		return e.tls
	case e.followALPN:
		return transport.Target{ALPN: []string{"h2", "http/1.1"}}
	case e.http2:
		return transport.Target{ALPN: []string{"h2"}}
	}
	return transport.Target{ALPN: []string{"http/1.1"}}
}

func (e *exchange) speaksHTTP2(conn net.Conn) bool {
	if secured, ok := conn.(interface{ ConnectionState() tls.ConnectionState }); ok && e.followALPN {
		if agreed := secured.ConnectionState().NegotiatedProtocol; agreed == "h2" || agreed == "http/1.1" {
			return agreed == "h2"
		}
	}
	return e.http2
}

// link carries exchanges to one endpoint.
type link struct {
	*exchange
	target Target

	// client is nil without a connection.
	client   codec.ClientConn
	closed   closeSignal
	protocol message.Protocol
}

// closeSignal is the owner of a connection that carries one request at a time.
type closeSignal chan struct{}

func (closeSignal) StreamEnded()     {}
func (closeSignal) CapacityChanged() {}
func (c closeSignal) Closed(error)   { close(c) }

func (l *link) check(ctx context.Context) (result, error) {
	if l.client != nil && l.client.Reserve() {
		r, err := l.ask(ctx)
		// A kept connection that the endpoint closed just then says nothing of its health.
		if failure, ok := errors.AsType[*message.UpstreamError](err); !ok || !failure.Replayable {
			return r, err
		}
	}
	l.disconnect()
	if err := l.connect(ctx); err != nil {
		return result{}, err
	}
	if !l.client.Reserve() {
		return result{}, &message.UpstreamError{Reason: message.ConnectionTerminated}
	}
	return l.ask(ctx)
}

func (l *link) connect(ctx context.Context) error {
	conn, err := l.target.Dial(ctx, l.target.addresses(), l.offer())
	if err != nil {
		return err
	}
	l.protocol = message.HTTP11
	if l.http3 {
		l.protocol = message.HTTP3
	} else if l.speaksHTTP2(conn) {
		l.protocol = message.HTTP2
	}
	l.closed = make(closeSignal)
	l.client = l.cluster.NewClient(conn, l.protocol == message.HTTP2, l.closed)
	return nil
}

func (l *link) disconnect() {
	if l.client != nil {
		l.client.Close()
		<-l.closed
		l.client = nil
	}
}

// ask uses up a reservation.
func (l *link) ask(ctx context.Context) (result, error) {
	resp, err := l.client.RoundTrip(l.newRequest(ctx))
	if err != nil {
		return result{}, err
	}
	defer resp.Close()
	return l.judge(resp)
}

func (l *link) newRequest(ctx context.Context) *message.Request {
	req := message.NewRequest(ctx, l.method, cmp.Or(l.target.Override.hostname, l.authority, l.target.host()), l.path)
	req.Scheme = cmp.Or(l.target.Scheme, l.cluster.Scheme)
	req.Info.Protocol = l.protocol
	req.Info.Upstream = message.UpstreamInfo{Cluster: l.cluster.Name, Host: l.target.name(), Protocol: l.protocol}
	req.Header = l.header.Clone()
	l.edits.Apply(&req.Header, format.Input{Request: req, Info: req.Info})
	if len(l.body) > 0 {
		req.Body, req.ContentLength = message.BytesBody(l.body), int64(len(l.body))
	}
	return req
}

// consume reads a body, which may be nil, to its end, and shows take at most limit bytes of it.
func consume(body message.Body, limit uint64, take func([]byte)) error {
	for body != nil {
		chunk, err := body.Next()
		chunk = chunk[:min(uint64(len(chunk)), limit)]
		limit -= uint64(len(chunk))
		take(chunk)
		if bodyedit.IsEnd(err) {
			break
		}
		if err != nil {
			return err
		}
	}
	return nil
}
