package cluster

import (
	"context"
	"crypto/tls"
	"errors"
	"net"

	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/upstreams/http/v3"

	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/http3"
	"github.com/sendling/sendling/internal/codec/protocol"
	"github.com/sendling/sendling/internal/message"
)

// compileHTTP3 follows the options of the other versions.
func (o *httpOptions) compileHTTP3(cfg *httpv3.HttpProtocolOptions) {
	if explicit := cfg.GetExplicitHttpConfig().GetHttp3ProtocolOptions(); explicit != nil {
		o.protocol, o.http3, o.codec.HTTP3 = pool.HTTP3, true, protocol.CompileHTTP3(explicit)
	} else if followed := cfg.GetUseDownstreamProtocolConfig().GetHttp3ProtocolOptions(); followed != nil {
		o.http3, o.codec.HTTP3 = true, protocol.CompileHTTP3(followed)
	}
}

// matchQUIC sees that the cluster's sockets suit its HTTP options.
func (c *Cluster) matchQUIC() {
	for _, s := range c.sockets {
		switch {
		case c.http.http3 && s.quic == nil:
			s.scope.Fail("HTTP/3 needs a QuicUpstreamTransport, with no other socket around it", "set one, with the TLS context in its upstream_tls_context")
		case s.quic != nil && !c.http.http3:
			s.scope.Warn("the cluster has no http3_protocol_options, so it uses TLS over TCP")
		}
	}
}

// dialQUIC includes the handshake.
func (c *connector) dialQUIC(ctx context.Context, address net.Addr, to course) (net.Conn, error) {
	if _, isIP := address.(*net.TCPAddr); !isIP || to.socket.quic == nil {
		return nil, &message.UpstreamError{Reason: message.LocalConnectFailure, Transport: "HTTP/3 needs an IP address and a QUIC transport socket"}
	}
	var conn *http3.Conn
	err := to.socket.tls.DialQUIC(ctx, address, to.names, func(secure *tls.Config) (state tls.ConnectionState, err error) {
		if conn, err = c.openQUIC(ctx, address, secure, to.socket.quic); err == nil {
			state = conn.ConnectionState()
		}
		return state, err
	})
	if err == nil {
		return conn, nil
	}
	if _, explained := errors.AsType[*message.UpstreamError](err); !explained {
		err = connectFailure(err, "udp")
	}
	return nil, err
}

func (c *connector) openQUIC(ctx context.Context, address net.Addr, secure *tls.Config, opts *codec.QUICOptions) (*http3.Conn, error) {
	var dialer net.Dialer
	c.binding.configure(&dialer, "udp", address.String())
	socket, err := dialer.DialContext(ctx, "udp", address.String())
	if err != nil {
		return nil, err
	}
	return http3.Dial(ctx, socket.(*net.UDPConn), socket.RemoteAddr(), secure, opts)
}
