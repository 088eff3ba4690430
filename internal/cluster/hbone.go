package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/transport"
	"github.com/sendling/sendling/internal/tunnel"
)

const tunnelWarningInterval = 10 * time.Second

// hbone opens a cluster's connections as tunnels through a peer.
type hbone struct {
	connector *connector
	tunnels   *tunnel.Pool
	// id keeps this socket's connections apart from the others in the pool.
	id string

	tls *transport.Client
	// peer is what each handshake expects.
	peer transport.Target
	// token is nil if none is configured.
	token *secret.Handle[secret.Token]

	// peerAddress is empty if each endpoint is its own peer, at peerPort.
	peerAddress, peerPort string
	// authority is empty if CONNECT asks for the endpoint.
	authority   string
	useHostname bool

	connections, opened, refused, tokenMissing *stats.Counter
	warnings                                   logging.Throttle

	mu sync.Mutex
	// secrets are the certificate and bundle that new tunnels must have, and rotations counts their changes.
	secrets   transport.Generation
	rotations uint64
}

// open returns a tunnel to the endpoint at address, which is a TCP one. hostname may be empty.
func (h *hbone) open(ctx context.Context, address net.Addr, hostname string) (net.Conn, error) {
	ip, port, err := net.SplitHostPort(address.String())
	if err != nil || address.Network() != "tcp" {
		return nil, &message.UpstreamError{Reason: message.LocalConnectFailure, Transport: "HBONE error: the endpoint has no IP address"}
	}
	nextHop := h.peerAddress
	if nextHop == "" {
		nextHop = net.JoinHostPort(ip, h.peerPort)
	}
	req := tunnel.Request{
		Key:       tunnel.Key{Identity: h.id, Generation: h.generation(), NextHop: nextHop},
		Dial:      func(ctx context.Context) (net.Conn, error) { return h.dialPeer(ctx, nextHop) },
		Authority: address.String(),
	}
	if h.authority != "" {
		req.Authority = h.authority
	} else if h.useHostname && hostname != "" {
		req.Authority = net.JoinHostPort(hostOf(hostname), port)
	}
	conn, err := h.connect(ctx, req)
	if err != nil {
		return nil, h.explain(err, &req)
	}
	h.opened.Inc()
	return &renamedConn{Conn: conn, remote: address}, nil
}

// connect tries once more if the peer refuses a token that its source then replaces.
func (h *hbone) connect(ctx context.Context, req tunnel.Request) (*tunnel.Conn, error) {
	if h.token == nil {
		return h.tunnels.Open(ctx, req)
	}
	token, ok := h.token.Load()
	if !ok {
		h.tokenMissing.Inc()
		h.warn("no tunnel is opened while its bearer token is missing or expired", "secret", h.token.Name())
		return nil, &message.UpstreamError{Reason: message.LocalConnectFailure, Transport: "HBONE error: the bearer token is missing or expired"}
	}
	req.Header = bearing(token)
	conn, err := h.tunnels.Open(ctx, req)
	if refusal, ok := errors.AsType[*tunnel.RefusedError](err); !ok || refusal.Status != 401 {
		return conn, err
	}
	if fetched := h.token.Refresh(token); fetched != nil {
		select {
		case <-fetched:
		case <-ctx.Done():
		}
	}
	if latest, ok := h.token.Load(); ok && latest.Value() != token.Value() {
		req.Header = bearing(latest)
		return h.tunnels.Open(ctx, req)
	}
	return nil, err
}

func bearing(token *secret.Token) (header message.Header) {
	// A secret that credential_injector shares may have the scheme already.
	const scheme = "Bearer "
	value := token.Value()
	if len(value) < len(scheme) || !strings.EqualFold(value[:len(scheme)], scheme) {
		value = scheme + value
	}
	header.AddField(message.Field{Name: "authorization", Value: value, Secrecy: message.Credential})
	return header
}

// generation retires the connections that were made with an earlier certificate or bundle.
func (h *hbone) generation() uint64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	if latest := h.tls.Generation(); latest != h.secrets {
		h.secrets = latest
		h.rotations++
		h.retire()
	}
	return h.rotations
}

// retire closes the connections that there are now, as their tunnels end.
func (h *hbone) retire() { h.tunnels.Retire(func(key tunnel.Key) bool { return key.Identity == h.id }) }

func (h *hbone) dialPeer(ctx context.Context, address string) (net.Conn, error) {
	raw, err := h.connector.dial(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	conn, err := h.tls.Handshake(ctx, raw, h.peer)
	if err != nil {
		return nil, err
	}
	h.connections.Inc()
	return conn, nil
}

// explain makes a failure to connect of whatever went wrong, since nothing has reached the endpoint.
func (h *hbone) explain(err error, req *tunnel.Request) *message.UpstreamError {
	if refusal, ok := errors.AsType[*tunnel.RefusedError](err); ok {
		h.refused.Inc()
		h.warn("the HBONE peer refused a tunnel", "peer", req.Key.NextHop, "authority", req.Authority, "status", refusal.Status)
		return &message.UpstreamError{Reason: message.ConnectFailure, Transport: fmt.Sprintf("HBONE error: the peer answered %d", refusal.Status)}
	}
	if failure, ok := errors.AsType[*message.UpstreamError](err); ok {
		switch failure.Reason {
		case message.ConnectFailure, message.ConnectTimeout, message.LocalConnectFailure:
			return failure
		}
	}
	if refusal := h.tls.Refusal(err, req.Key.NextHop); refusal != nil {
		refusal.Sent = false
		return refusal
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return &message.UpstreamError{Reason: message.ConnectTimeout, Err: err}
	}
	return &message.UpstreamError{Reason: message.ConnectFailure, Transport: "HBONE error: the peer gave no answer", Err: err}
}

func (h *hbone) warn(text string, about ...any) {
	if h.warnings.Allow(tunnelWarningInterval) {
		h.connector.log.Warn(text, about...)
	}
}

// tunnelPools outlive the clusters that use them, whose tunnels may stay open long after
// they are replaced. Only the configuration lock guards them.
type tunnelPools struct {
	byOptions map[tunnel.Options]*tunnel.Pool
	users     uint64
}

// join returns a pool, and a name that none of its other users has.
func (p *tunnelPools) join(options tunnel.Options) (pool *tunnel.Pool, id string) {
	if p.byOptions == nil {
		p.byOptions = make(map[tunnel.Options]*tunnel.Pool)
	}
	if p.byOptions[options] == nil {
		p.byOptions[options] = tunnel.NewPool(options)
	}
	p.users++
	return p.byOptions[options], strconv.FormatUint(p.users, 10)
}

func (p *tunnelPools) close() {
	for _, pool := range p.byOptions {
		pool.Close()
	}
}
