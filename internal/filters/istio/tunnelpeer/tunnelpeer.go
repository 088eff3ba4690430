// Package tunnelpeer is Istio's pair of network peer metadata filters. One reads the baggage with which an
// HBONE peer answers an internal listener's CONNECT, and the other gives it to the cluster that called that
// listener. Envoy's two write to each other within the byte stream. Ours share memory, and leave the bytes alone.
package tunnelpeer

import (
	"net"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/istio/istiopb/tunnelpeerpb"
	"github.com/sendling/sendling/internal/istio/peer"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// Extension registers both filters.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&tunnelpeerpb.Config{}, "baggage_key"),
			support.Honour(&tunnelpeerpb.UpstreamConfig{}),
		},
		NetworkFilter: extension.NewFactory(build),
		UpstreamNetworkFilter: extension.NewFactory(func(extension.Context, *tunnelpeerpb.UpstreamConfig) extension.UpstreamNetworkFilter {
			return clusterFilter{}
		}),
	}
}

type listenerFilter struct {
	// baggage has no key if ours is not to be sent.
	baggage message.StateEntry
}

func build(ctx extension.Context, cfg *tunnelpeerpb.Config) message.NetworkFilter {
	local := peer.Local(ctx.Node)
	return &listenerFilter{message.StateEntry{Key: cfg.GetBaggageKey(), Value: local.Baggage()}}
}

// Serve leaves our baggage for the TCP proxy to send, and has that report the answer's.
func (f *listenerFilter) Serve(conn *message.Conn, next message.ConnHandler) {
	if f.baggage.Key != "" {
		conn.State = conn.State.With(f.baggage)
	}
	if conn.Caller != nil && !disablesDiscovery(conn.Metadata) {
		conn.WatchUpstream(report)
	}
	next.Serve(conn)
}

// report leaves alone a peer that the caller has found by its address, since that is istiod's word.
func report(info *message.Info, answer message.Header) {
	caller := info.Conn.Caller
	_, named := caller.Load().Lookup(peer.UpstreamKey)
	upstream := peer.FromBaggage(answer.Get("baggage"))
	if named || upstream == (peer.Peer{}) {
		return
	}
	if secured := info.Upstream.TLS; secured != nil {
		if chain := secured.ConnectionState().PeerCertificates; len(chain) > 0 && len(chain[0].URIs) > 0 {
			upstream.Identity = chain[0].URIs[0].String()
		}
	}
	caller.Set(message.StateEntry{Key: peer.UpstreamKey, Value: string(upstream.Text())})
}

type clusterFilter struct{}

// Connect implements [extension.UpstreamNetworkFilter].
func (clusterFilter) Connect(to *extension.Upstream, next func() (net.Conn, error)) (net.Conn, error) {
	to.ShareState = !disablesDiscovery(to.HostMetadata) && !disablesDiscovery(to.ClusterMetadata)
	return next()
}

func disablesDiscovery(metadata map[string]*structpb.Struct) bool {
	return metadata["istio.peer_metadata"].GetFields()["disable_baggage_discovery"].GetBoolValue()
}
