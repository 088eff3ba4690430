package traffic

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/mesh/report"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/transport"
	"github.com/sendling/sendling/internal/tunnel"
	"github.com/sendling/sendling/internal/tunnel/peering"
)

// credentials are what we show to one kind of peer, and check it against.
type credentials struct {
	certificate *secret.Handle[secret.Certificate]
	trust       *secret.Handle[secret.Trust]
	// token is nil for the mesh's own workloads.
	token *secret.Handle[secret.Token]
}

// tunnelClient opens tunnels with one set of credentials.
type tunnelClient struct {
	mesh *Mesh
	// id keeps its connections apart from the others in the pool.
	id    string
	tls   *transport.Client
	token *secret.Handle[secret.Token]

	mu sync.Mutex
	// secrets and lists are what new tunnels' connections must be made with, and rotations counts their changes.
	secrets   transport.Generation
	lists     *secret.Trust
	rotations uint64
}

// hop is a tunnel to ask a peer for.
type hop struct {
	address, authority string
	peer               transport.Target
	header             message.Header
}

func (m *Mesh) newTunnelClient(ctx extension.Context, with credentials) *tunnelClient {
	return &tunnelClient{
		mesh: m, id: string(ctx.Path()), token: with.token,
		tls: transport.NewHBONEClient(transport.Deps{Stats: ctx.Stats, Log: m.log}, with.certificate, with.trust),
	}
}

func (c *tunnelClient) open(ctx context.Context, to hop) (*tunnel.Conn, error) {
	conn, err := peering.Open(ctx, c.mesh.tunnels, tunnel.Request{
		Key:       tunnel.Key{Identity: c.id, Generation: c.generation(), Peers: tunnel.JoinPeers(to.peer.Identities...), NextHop: to.address},
		Dial:      func(ctx context.Context) (net.Conn, error) { return c.dial(ctx, to) },
		Authority: to.authority, Header: to.header,
	}, c.token)
	switch {
	case err == nil:
		return conn, nil
	case errors.Is(err, peering.ErrNoToken):
		return nil, &failure{report.IdentityError, fmt.Errorf("secret %q: %w", c.token.Name(), err)}
	case flagOf(err, "") == "":
		if alert := c.tls.Refusal(err, to.address); alert != nil {
			err = handshakeFailure(alert)
		}
	}
	return nil, fmt.Errorf("HBONE peer %s: %w", to.address, err)
}

func (c *tunnelClient) dial(ctx context.Context, to hop) (net.Conn, error) {
	raw, err := c.mesh.dialer.dial(ctx, to.address)
	if err != nil {
		return nil, err
	}
	conn, err := c.tls.Handshake(ctx, raw, to.peer)
	if err != nil {
		return nil, handshakeFailure(err)
	}
	if err := c.mesh.revocations.check(conn.ConnectionState().PeerCertificates); err != nil {
		_ = conn.Close()
		return nil, err
	}
	c.mesh.connections.Inc()
	return conn, nil
}

// handshakeFailure prefers the cause in our own words to Envoy's.
func handshakeFailure(err error) error {
	if upstream, ok := errors.AsType[*message.UpstreamError](err); ok && upstream.Err != nil {
		err = upstream.Err
	}
	return &failure{report.TLSFailed, fmt.Errorf("TLS: %w", err)}
}

// generation retires the connections that were made with earlier secrets. Their tunnels go on.
func (c *tunnelClient) generation() uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	if secrets, lists := c.tls.Generation(), c.mesh.revocations.current(); secrets != c.secrets || lists != c.lists {
		c.secrets, c.lists = secrets, lists
		c.rotations++
		c.mesh.tunnels.Retire(func(key tunnel.Key) bool { return key.Identity == c.id })
	}
	return c.rotations
}
