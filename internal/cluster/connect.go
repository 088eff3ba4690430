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
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/transport"
)

const defaultConnectTimeout = 5 * time.Second

// connector opens a cluster's connections.
type connector struct {
	log *slog.Logger
	// timeout covers the TLS handshake too.
	timeout   time.Duration
	keepalive net.KeepAliveConfig
	// source is nil to let the system choose.
	source net.Addr
	// tls is nil for plaintext.
	tls *transport.Client
}

// compileConnector binds to source, which may be nil, unless the cluster says otherwise.
func compileConnector(s compile.Scope, cfg *clusterv3.Cluster, deps transport.Deps, source net.Addr) *connector {
	if own := cfg.GetUpstreamBindConfig(); own != nil {
		source = compileSource(s.Field("upstream_bind_config"), own)
	}
	return &connector{
		log:       deps.Log,
		timeout:   compile.Duration(cfg.GetConnectTimeout(), defaultConnectTimeout),
		keepalive: compileKeepalive(cfg.GetUpstreamConnectionOptions().GetTcpKeepalive()),
		source:    source,
		tls:       transport.CompileClient(s.Field("transport_socket"), deps, cfg.GetTransportSocket()),
	}
}

// compileKeepalive leaves what is unset to the system. As in Envoy, a zero turns it all off.
func compileKeepalive(cfg *corev3.TcpKeepalive) net.KeepAliveConfig {
	orSystem := func(v *wrapperspb.UInt32Value) int {
		if v == nil {
			return -1
		}
		return int(v.GetValue())
	}
	idle, interval, probes := orSystem(cfg.GetKeepaliveTime()), orSystem(cfg.GetKeepaliveInterval()), orSystem(cfg.GetKeepaliveProbes())
	return net.KeepAliveConfig{
		Enable:   cfg != nil && idle != 0 && interval != 0 && probes != 0,
		Idle:     time.Duration(idle) * time.Second,
		Interval: time.Duration(interval) * time.Second,
		Count:    probes,
	}
}

func compileSource(s compile.Scope, cfg *corev3.BindConfig) net.Addr {
	source := cfg.GetSourceAddress()
	if source == nil {
		return nil
	}
	address, ok := ipAddress(source)
	if !ok {
		s.Field("source_address").Field("address").Failf("write one of this machine's IP addresses", "%q is not an IP address", source.GetAddress())
	}
	return address
}

func (c *connector) scheme() string {
	if c.tls != nil {
		return "https"
	}
	return "http"
}

// connect returns a *tls.Conn if the cluster has TLS, for which alone names matter.
func (c *connector) connect(ctx context.Context, addresses []net.Addr, names transport.Target) (net.Conn, error) {
	deadline := time.Now().Add(c.timeout)
	bounded, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()

	conn, err := c.dialAny(bounded, deadline, addresses)
	if err == nil && c.tls != nil {
		conn, err = c.tls.Handshake(bounded, conn, names)
	}
	switch {
	case err == nil:
		return conn, nil
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case !time.Now().Before(deadline):
		err = &message.UpstreamError{Reason: message.ConnectTimeout}
	}
	c.log.Debug("upstream connection failed", "upstream", addresses[0].String(), "error", err)
	return nil, err
}

// dialAny gives each address an equal part of the time that is left.
func (c *connector) dialAny(ctx context.Context, deadline time.Time, addresses []net.Addr) (conn net.Conn, err error) {
	for i, address := range addresses {
		// Go turns keepalive on unless it is told not to.
		dialer := net.Dialer{KeepAlive: -1, KeepAliveConfig: c.keepalive}
		if left := len(addresses) - i; left > 1 {
			dialer.Timeout = time.Until(deadline) / time.Duration(left)
		}
		if address.Network() == "tcp" {
			dialer.LocalAddr = c.source
		}
		if conn, err = dialer.DialContext(ctx, address.Network(), address.String()); err == nil {
			return socket.Wrap(conn), nil
		}
	}
	return nil, connectFailure(err, addresses[len(addresses)-1].Network())
}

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
	case ok && (call.Syscall == "bind" || call.Syscall == "socket"):
		failure.Reason, failure.Transport = message.LocalConnectFailure, call.Syscall+" error: "+text
	case network == "unix" || errno == syscall.ENETUNREACH || errno == syscall.EADDRNOTAVAIL:
		failure.Transport = "immediate connect error: " + text
	default:
		failure.Transport = "delayed connect error: " + text
	}
	return failure
}
