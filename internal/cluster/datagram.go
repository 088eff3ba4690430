package cluster

import (
	"context"
	"net"

	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// PickDatagramHost implements [extension.Cluster].
func (c *Cluster) PickDatagramHost(ctx context.Context, info *message.Info, sel extension.Selection) (extension.DatagramHost, error) {
	e, err := c.pick(within{ctx}, info, nil, sel)
	if err != nil {
		return nil, err
	}
	if _, isIP := e.location.Load().addresses[0].(*net.TCPAddr); !isIP {
		return nil, &message.UpstreamError{Reason: message.LocalConnectFailure, Transport: "the endpoint has no IP address to send datagrams to"}
	}
	if e.socket.secured() || e.socket.header != nil || e.socket.parent.choose(e.proxy) != "" {
		return nil, &message.UpstreamError{Reason: message.LocalConnectFailure, Transport: "datagrams cannot go through the cluster's TLS, HBONE, PROXY protocol or parent proxy"}
	}
	return datagramHost{e}, nil
}

type datagramHost struct{ e *endpoint }

func (h datagramHost) Dial(ctx context.Context) (net.Conn, error) {
	return h.e.cluster.connector.dial(ctx, "udp", h.e.location.Load().addresses[0].String())
}

func (h datagramHost) Stats() stats.Scope { return h.e.cluster.stats.scope }

// Gone is also true once the cluster has been replaced or removed, which retires no endpoint.
func (h datagramHost) Gone() bool { return h.e.placement.Load().gone || h.e.cluster.superseded.Load() }

func (h datagramHost) Usable() bool {
	return !h.Gone() && h.e.placement.Load().health <= balancer.Degraded
}

func (h datagramHost) Reserve() (release func(), ok bool) {
	c := h.e.cluster
	connections := &c.breakers.For(false).Connections
	if connections.Full() {
		c.stats.scope.Counter("upstream_cx_overflow").Inc()
		return nil, false
	}
	connections.Take()
	return connections.Release, true
}
