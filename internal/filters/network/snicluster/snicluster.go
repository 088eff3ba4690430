// Package snicluster is the network filter that has a TCP proxy use the cluster that the client names by SNI.
package snicluster

import (
	sniv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/sni_cluster/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// Extension registers envoy.filters.network.sni_cluster.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:        []support.Table{support.Honour(&sniv3.SniCluster{})},
		NetworkFilter: extension.NewFactory(func(extension.Context, *sniv3.SniCluster) message.NetworkFilter { return filter{} }),
	}
}

type filter struct{}

func (filter) Serve(conn *message.Conn, next message.ConnHandler) {
	if conn.ServerName != "" {
		conn.State = conn.State.With(message.StateEntry{Key: message.TCPProxyClusterKey, Value: matcher.LowerASCII(conn.ServerName)})
	}
	next.Serve(conn)
}
