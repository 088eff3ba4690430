package cluster

import (
	"net"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	proxyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/proxy_protocol/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/proxyproto"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// proxyHeader is a compiled upstream_proxy_protocol transport socket.
type proxyHeader struct {
	*proxyproto.Sender
	oversized *stats.Counter
}

// unwrapProxyHeader compiles cfg if it is that socket, and returns the one within. Otherwise it returns cfg.
func (t *transportSocket) unwrapProxyHeader(s compile.Scope, cfg *corev3.TransportSocket, scope stats.Scope) (compile.Scope, *corev3.TransportSocket) {
	wrapper := new(proxyv3.ProxyProtocolUpstreamTransport)
	if t.header != nil || !cfg.GetTypedConfig().MessageIs(wrapper) {
		return s, cfg
	}
	s = s.Field("typed_config")
	compile.Unpack(s, cfg.GetTypedConfig(), wrapper)
	t.header = &proxyHeader{
		Sender:    proxyproto.CompileSender(s.Field("config"), wrapper.GetConfig()),
		oversized: scope.Sub("upstream.proxyprotocol").Counter("v2_tlvs_exceed_max_length"),
	}
	return s.Field("transport_socket"), wrapper.GetTransportSocket()
}

// preambleFor returns the PROXY header of a client, or "" for the proxy's own traffic. As
// part of the pool's key, it keeps a connection to the client that it names.
func (e *endpoint) preambleFor(info *message.Info) string {
	if info.Conn == nil {
		return ""
	}
	encoded, whole := e.socket.header.ForClient(info, e.tlvs)
	if !whole {
		e.socket.header.oversized.Inc()
	}
	return string(encoded)
}

// send closes conn if it fails.
func (h *proxyHeader) send(conn net.Conn, preamble string, deadline time.Time) error {
	encoded := []byte(preamble)
	if preamble == "" {
		encoded = h.ForSelf(conn)
	}
	_ = conn.SetWriteDeadline(deadline)
	if _, err := conn.Write(encoded); err != nil {
		_ = conn.Close()
		return &message.UpstreamError{Reason: message.ConnectFailure, Transport: "cannot send the PROXY header", Err: err}
	}
	_ = conn.SetWriteDeadline(time.Time{})
	return nil
}
