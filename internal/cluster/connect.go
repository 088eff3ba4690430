package cluster

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"strings"
	"syscall"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"

	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/socket/sockopt"
	"github.com/sendling/sendling/internal/transport"
)

const defaultConnectTimeout = 5 * time.Second

// connector opens a cluster's connections.
type connector struct {
	log *slog.Logger
	// timeout covers any tunnel and TLS handshake too.
	timeout   time.Duration
	keepalive net.KeepAliveConfig
	binding   binding
	// services has the internal listeners.
	services *extension.Services
	// system opens a socket. Tests replace it.
	system func(dialer *net.Dialer, ctx context.Context, network, address string) (net.Conn, error)
}

// compileConnector binds as the cluster manager does, unless the cluster says otherwise.
func compileConnector(ctx extension.Context, cfg *clusterv3.Cluster, log *slog.Logger, inherited binding) *connector {
	return &connector{
		log:       log,
		timeout:   compile.Duration(cfg.GetConnectTimeout(), defaultConnectTimeout),
		keepalive: sockopt.Keepalive(cfg.GetUpstreamConnectionOptions().GetTcpKeepalive()),
		binding:   compileBinding(ctx.Scope.Field("upstream_bind_config"), cfg.GetUpstreamBindConfig(), inherited),
		services:  ctx.Services,
		system:    (*net.Dialer).DialContext,
	}
}

// course is where one connection goes, and by what means.
type course struct {
	socket *transportSocket
	// proxy is the parent that the endpoint names, if any.
	proxy string
	// addresses are tried in turn. With races, one that is slow does not hold up the next.
	addresses []net.Addr
	races     bool
	// names matter only with TLS or a tunnel, and handover only to an internal listener.
	names    transport.Target
	handover extension.Handover
	// preamble is the client's PROXY header, if the socket sends one.
	preamble string
}

// connect returns a *tls.Conn if the transport socket has TLS.
func (c *connector) connect(ctx context.Context, to course) (conn net.Conn, err error) {
	defer c.services.Panics.Recover(func(fault error) { conn, err = nil, dialPanicked(fault) })
	deadline := time.Now().Add(c.timeout)
	bounded, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()

	conn, err = c.dialAny(bounded, deadline, to)
	if err == nil && to.socket.header != nil {
		err = to.socket.header.send(conn, to.preamble, deadline)
	}
	if err == nil && to.socket.tls != nil && !to.names.QUIC {
		conn, err = to.socket.tls.Handshake(bounded, conn, to.names)
	}
	switch {
	case err == nil:
		return conn, nil
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case !time.Now().Before(deadline):
		err = &message.UpstreamError{Reason: message.ConnectTimeout}
	}
	c.log.Debug("upstream connection failed", "upstream", to.addresses[0].String(), "error", err)
	return nil, err
}

func dialPanicked(fault error) error {
	return &message.UpstreamError{Reason: message.LocalConnectFailure, Transport: "internal error", Err: fault}
}

// dialAny gives each address an equal part of the time that is left.
func (c *connector) dialAny(ctx context.Context, deadline time.Time, to course) (conn net.Conn, err error) {
	if to.races && len(to.addresses) > 1 {
		return c.dialFirst(ctx, to)
	}
	for i, address := range to.addresses {
		share, cancel := context.WithTimeout(ctx, time.Until(deadline)/time.Duration(len(to.addresses)-i))
		conn, err = c.open(share, address, to)
		cancel()
		if err == nil {
			break
		}
	}
	return conn, err
}

func (c *connector) open(ctx context.Context, address net.Addr, to course) (_ net.Conn, err error) {
	// In a race, each address has a goroutine.
	defer c.services.Panics.Recover(func(fault error) { err = dialPanicked(fault) })
	if to.names.QUIC {
		return c.dialQUIC(ctx, address, to)
	}
	if to.socket.tunnel != nil {
		return to.socket.tunnel.open(ctx, address, to.names.Hostname)
	}
	if proxy := to.socket.parent.choose(to.proxy); proxy != "" {
		return to.socket.parent.open(ctx, proxy, address, to.names.Hostname)
	}
	switch address := address.(type) {
	case internalAddress:
		return address.connect(c.services.Internal, to.handover)
	case destination:
		// The system would resolve it, and no guard would see to what.
		return nil, &message.UpstreamError{Reason: message.LocalConnectFailure, Transport: "the destination is not resolved"}
	}
	return c.dial(ctx, address.Network(), address.String())
}

// dial opens a socket of the system's.
func (c *connector) dial(ctx context.Context, network, address string) (net.Conn, error) {
	// Go turns keepalive on unless it is told not to.
	dialer := net.Dialer{KeepAlive: -1, KeepAliveConfig: c.keepalive}
	if network != "unix" {
		c.binding.configure(&dialer, network, address)
	}
	conn, err := c.system(&dialer, ctx, network, address)
	if err != nil {
		return nil, connectFailure(err, network)
	}
	return socket.Wrap(conn), nil
}

// renamedConn is no socket of its own, and goes by its endpoint's address in logs.
type renamedConn struct {
	net.Conn
	remote net.Addr
}

func (c *renamedConn) RemoteAddr() net.Addr { return c.remote }

// CloseWrite ends our half of the connection.
func (c *renamedConn) CloseWrite() error { return socket.CloseWrite(c.Conn) }

// NetConn returns the connection below, as that of a tls.Conn does.
func (c *renamedConn) NetConn() net.Conn { return c.Conn }

// Beneath implements [socket.Passthrough].
func (c *renamedConn) Beneath() net.Conn { return c.Conn }

func alpnFor(protocol pool.Protocol) []string {
	switch protocol {
	case pool.HTTP1:
		return []string{"http/1.1"}
	case pool.HTTP2:
		return []string{"h2"}
	case pool.Negotiated:
		return []string{"h2", "http/1.1"}
	}
	return nil
}

// connectFailure words a failed dial as Envoy does, which tells the errors that connect(2)
// returns at once from those that come later.
func connectFailure(err error, network string) *message.UpstreamError {
	failure := &message.UpstreamError{Reason: message.ConnectFailure, Err: err}
	errno, ok := errors.AsType[syscall.Errno](err)
	if !ok {
		return failure
	}
	text := errno.Error()
	text = strings.ToUpper(text[:1]) + text[1:]
	call, ok := errors.AsType[*os.SyscallError](err)
	switch {
	case ok && (call.Syscall == "bind" || call.Syscall == "socket" || call.Syscall == "setsockopt"):
		failure.Reason, failure.Transport = message.LocalConnectFailure, call.Syscall+" error: "+text
	case network == "unix" || errno == syscall.ENETUNREACH || errno == syscall.EADDRNOTAVAIL:
		failure.Transport = "immediate connect error: " + text
	default:
		failure.Transport = "delayed connect error: " + text
	}
	return failure
}
