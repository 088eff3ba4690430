package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"strconv"
	"sync"
	"time"
	"weak"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/transport"
	"github.com/sendling/sendling/internal/tunnel"
	"github.com/sendling/sendling/internal/tunnel/peering"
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
	conn, err := peering.Open(ctx, h.tunnels, req, h.token)
	if err != nil {
		return nil, h.explain(err, &req)
	}
	h.opened.Inc()
	return &renamedConn{Conn: conn, remote: address}, nil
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
	if errors.Is(err, peering.ErrNoToken) {
		h.tokenMissing.Inc()
		h.warn("no tunnel is opened while its bearer token is missing or expired", "secret", h.token.Name())
		return &message.UpstreamError{Reason: message.LocalConnectFailure, Transport: "HBONE error: " + err.Error()}
	}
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
	// byOptions is weak, so that a pool goes once no cluster and no connection refers to it.
	byOptions map[tunnel.Options]weak.Pointer[tunnel.Pool]
	users     uint64
}

// join returns a pool, and a name that none of its other users has.
func (p *tunnelPools) join(options tunnel.Options) (pool *tunnel.Pool, id string) {
	if p.byOptions == nil {
		p.byOptions = make(map[tunnel.Options]weak.Pointer[tunnel.Pool])
	}
	if pool = p.byOptions[options].Value(); pool == nil {
		maps.DeleteFunc(p.byOptions, func(_ tunnel.Options, held weak.Pointer[tunnel.Pool]) bool { return held.Value() == nil })
		pool = tunnel.NewPool(options)
		p.byOptions[options] = weak.Make(pool)
	}
	p.users++
	return pool, strconv.FormatUint(p.users, 10)
}

func (p *tunnelPools) close() {
	for _, held := range p.byOptions {
		if pool := held.Value(); pool != nil {
			pool.Close()
		}
	}
}
