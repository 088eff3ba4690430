package cluster

import (
	"context"
	"net"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

// connect opens a connection through the cluster's network filters. The state is nil if there are none.
func (e *endpoint) connect(ctx context.Context, to course) (net.Conn, *message.LateState, error) {
	if len(e.cluster.filters) > 0 {
		return e.connectFiltered(ctx, to)
	}
	conn, err := e.cluster.connector.connect(ctx, to)
	return conn, nil, err
}

func (e *endpoint) connectFiltered(ctx context.Context, to course) (net.Conn, *message.LateState, error) {
	c := e.cluster
	upstream := &extension.Upstream{
		HostMetadata: e.placement.Load().metadata, ClusterMetadata: c.metadata, State: new(message.LateState),
	}
	connect := func() (net.Conn, error) {
		if upstream.ShareState {
			to.handover.Caller = upstream.State
		}
		return c.connector.connect(ctx, to)
	}
	// The first filter is the first to read, and so lies nearest to the socket.
	for _, filter := range c.filters {
		next := connect
		connect = func() (net.Conn, error) { return filter.Connect(upstream, next) }
	}
	conn, err := connect()
	return conn, upstream.State, err
}

// refusesALPNOverride reports whether istiod has marked a cluster as having its user's own TLS settings.
func refusesALPNOverride(metadata map[string]*structpb.Struct) bool {
	return metadata["istio"].GetFields()["alpn_override"].GetStringValue() == "false"
}

// overriddenALPN returns what a filter would have a connection offer, or "" for the cluster's own.
func (c *Cluster) overriddenALPN(override *message.ALPNOverride, protocol pool.Protocol) string {
	switch {
	case protocol == pool.HTTP3 || refusesALPNOverride(c.metadata):
		return ""
	case protocol == pool.HTTP1:
		return override.HTTP1
	}
	return override.HTTP2
}
