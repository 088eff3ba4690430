package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"os"
	"slices"
	"syscall"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	quicv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/quic/v3"
	"github.com/quic-go/quic-go"

	"github.com/sendling/sendling/internal/compile"
)

const alpnHTTP3 = "h3"

// CompileQUICServer compiles the transport socket, at s, of a QUIC listener's filter chain.
func CompileQUICServer(s compile.Scope, deps Deps, socket *corev3.TransportSocket) *Server {
	var cfg quicv3.QuicDownstreamTransport
	if !socket.GetTypedConfig().MessageIs(&cfg) {
		s.Fail("a QUIC listener's filter chain needs a QuicDownstreamTransport", "set one, with the TLS context in its downstream_tls_context")
		return nil
	}
	if s = s.Field("typed_config"); !compile.Unpack(s, socket.GetTypedConfig(), &cfg) {
		return nil
	}
	at := s.Field("downstream_tls_context")
	srv := compileServer(at, deps, cfg.GetDownstreamTlsContext())
	at = at.Field("common_tls_context")
	srv.params.requireTLS13(at)
	if len(srv.params.alpn) > 0 && !slices.Contains(srv.params.alpn, alpnHTTP3) {
		at.Field("alpn_protocols").Fail("only h3 is spoken over QUIC", "add h3, or remove the list")
	}
	if srv.minter != nil {
		at.Field("custom_tls_certificate_selector").Fail("no tunnel leads to a QUIC listener", "set tls_certificates instead")
	}
	if !compile.Bool(cfg.GetEnableResumption(), !srv.bundle.configured()) {
		srv.tickets.disabled = true
	}
	return srv
}

// IsQUICUpstream reports whether socket is for [CompileQUICClient].
func IsQUICUpstream(socket *corev3.TransportSocket) bool {
	return socket.GetTypedConfig().MessageIs(new(quicv3.QuicUpstreamTransport))
}

// CompileQUICClient compiles a cluster's QuicUpstreamTransport, at s. As in Envoy, the result secures TCP connections too.
func CompileQUICClient(s compile.Scope, deps Deps, socket *corev3.TransportSocket) *Client {
	var cfg quicv3.QuicUpstreamTransport
	if s = s.Field("typed_config"); !compile.Unpack(s, socket.GetTypedConfig(), &cfg) {
		return nil
	}
	at := s.Field("upstream_tls_context")
	c := compileClient(at, deps, cfg.GetUpstreamTlsContext())
	c.params.requireTLS13(at.Field("common_tls_context"))
	return c
}

func (p *params) requireTLS13(common compile.Scope) {
	if p.maxVersion < tls.VersionTLS13 {
		common.Field("tls_params").Field("tls_maximum_protocol_version").Fail("QUIC needs TLS 1.3", "write TLSv1_3, or remove it")
	}
}

// QUICHandshake is a server's handshake that quic-go carries out.
type QUICHandshake struct{ serverHandshake }

// NewQUICHandshake is followed by Configure, and then by Succeeded or Failed.
func (srv *Server) NewQUICHandshake() *QUICHandshake {
	return &QUICHandshake{serverHandshake{server: srv, chosen: srv.certificates}}
}

// Configure returns the settings for the client that sent hello.
func (h *QUICHandshake) Configure(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	var f *failure
	if h.state, f = h.server.currentState(); f != nil {
		return nil, f
	}
	cfg, err := h.configure(hello)
	if err == nil {
		cfg.NextProtos = []string{alpnHTTP3}
	}
	return cfg, err
}

// Failed logs and counts the handshake of a connection that ended with err.
func (h *QUICHandshake) Failed(err error, peer net.Addr) {
	h.report(diagnoseQUIC(context.Background(), err, client), peer.String())
}

// DialQUIC has dial make a QUIC connection with the settings for target. An error of the socket's
// is returned as it is. Any other is logged and counted, and is a *message.UpstreamError.
func (c *Client) DialQUIC(ctx context.Context, address net.Addr, target Target, dial func(*tls.Config) (tls.ConnectionState, error)) error {
	target.QUIC = true
	cfg, f := c.configure(target, new(bool))
	if f == nil {
		cfg.NextProtos = []string{alpnHTTP3}
		state, err := dial(cfg)
		if err == nil {
			c.reporter.succeeded(state)
			return nil
		}
		if _, ofSocket := errors.AsType[syscall.Errno](err); ofSocket {
			return err
		}
		f = diagnoseQUIC(ctx, err, upstream)
	}
	return c.fail(f, slog.String("upstream", address.String()), nameAttr("sni", c.ServerName(target)))
}

// diagnoseQUIC looks beneath the errors of quic-go, which all claim to be net.ErrClosed.
func diagnoseQUIC(ctx context.Context, err error, peer role) *failure {
	_, ours := errors.AsType[*failure](err)
	ended, byTransport := errors.AsType[*quic.TransportError](err)
	timeout, mayBeTimeout := errors.AsType[net.Error](err)
	switch {
	case ours, byTransport && ended.Remote && ended.ErrorCode.IsCryptoError():
	case byTransport && ended.Remote:
		return &failure{kind: hungUp, refusedBy: peer, cause: err, reason: "the " + string(peer) + " closed the connection with " + ended.ErrorCode.String()}
	case byTransport && ended.ErrorCode != quic.ConnectionRefused:
		err = errors.New(ended.Error())
	case mayBeTimeout && timeout.Timeout():
		err = os.ErrDeadlineExceeded
	}
	return diagnose(ctx, err, peer)
}
