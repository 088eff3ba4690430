package manager

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/http1"
	"github.com/sendling/sendling/internal/codec/http2"
	"github.com/sendling/sendling/internal/codec/http3"
	"github.com/sendling/sendling/internal/message"
)

// connection serves the requests of one client connection. It is a codec.Service.
type connection struct {
	*Manager
	conn *message.Conn
	peer peer

	server codec.ServerConn
	// drained is set by the first response that asks the client to go away.
	drained atomic.Bool
}

// peer is what headers say about a connection, worked out once.
type peer struct {
	// ip is invalid on a Unix socket.
	ip        netip.Addr
	localPort uint16
	scheme    string
	// forwardedFor is the entry that we append to x-forwarded-for.
	forwardedFor string
	// clientCert is our element of x-forwarded-client-cert.
	clientCert    string
	hasClientCert bool
}

// Serve speaks HTTP on conn until it ends.
func (m *Manager) Serve(conn *message.Conn, _ message.ConnHandler) {
	m.stats.connections.open()
	defer m.stats.connections.close()

	isHTTP2, preread, err := m.detectProtocol(conn)
	if err != nil {
		return
	}
	service := &connection{Manager: m, conn: conn, peer: m.inbound.describePeer(conn)}
	newServer, usage := http1.NewServer, m.stats.http1Connections
	if isHTTP2 {
		newServer, usage = http2.NewServer, m.stats.http2Connections
	} else if m.codecType == hcmv3.HttpConnectionManager_HTTP3 {
		newServer, usage = http3.NewServer, m.stats.http3Connections
	}
	usage.open()
	defer usage.close()

	service.server = newServer(conn.Conn, preread, &m.options, service)
	defer context.AfterFunc(conn.Draining, service.server.Drain)()
	if err := service.server.Serve(); err != nil {
		if errors.Is(err, codec.ErrBreach) {
			m.stats.protocolErrors.Inc()
		}
		m.log.Debug("connection ended", "peer", conn.RemoteAddr(), "error", err)
	}
}

var _ codec.Service = (*connection)(nil)

// drainIfAsked comes just before a response is written. HTTP/1 then says "connection:
// close" in it, so that the close cannot cross with the client's next request.
func (c *connection) drainIfAsked() {
	if c.shedding != nil {
		c.dropKeepalive()
	}
	if c.conn.ShouldDrain != nil && c.conn.ShouldDrain() && c.drained.CompareAndSwap(false, true) {
		c.stats.drainCloses.Inc()
		c.server.Drain()
	}
}

// detectProtocol goes by the configuration, then by ALPN, and last by the client's first
// bytes, which it returns for the codec.
func (m *Manager) detectProtocol(conn *message.Conn) (isHTTP2 bool, preread []byte, err error) {
	if m.codecType != hcmv3.HttpConnectionManager_AUTO {
		return m.codecType == hcmv3.HttpConnectionManager_HTTP2, nil, nil
	}
	if conn.TLS != nil && conn.TLS.NegotiatedProtocol != "" {
		return conn.TLS.NegotiatedProtocol == "h2", nil, nil
	}

	if m.options.IdleTimeout > 0 {
		_ = conn.SetReadDeadline(time.Now().Add(m.options.IdleTimeout))
		defer func() { _ = conn.SetReadDeadline(time.Time{}) }()
	}
	defer context.AfterFunc(conn.Draining, func() { _ = conn.Close() })()
	// No HTTP/1 request that we accept starts like this.
	const telltale = "PRI * HTTP/2"
	preread = make([]byte, 0, len(telltale))
	for len(preread) < len(telltale) {
		n, err := conn.Read(preread[len(preread):cap(preread)])
		preread = preread[:len(preread)+n]
		if !strings.HasPrefix(telltale, string(preread)) {
			return false, preread, nil
		}
		if err != nil {
			return false, nil, err
		}
	}
	return true, preread, nil
}
