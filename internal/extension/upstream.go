package extension

import (
	"net"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/message"
)

// UpstreamNetworkFilter is one of a cluster's filters. It sees each connection that the cluster makes.
type UpstreamNetworkFilter interface {
	// Connect calls next once, for the connection after any TLS handshake. It returns that, or a
	// wrapper which has CloseWrite, NetConn and any ConnectionState of what it wraps.
	Connect(to *Upstream, next func() (net.Conn, error)) (net.Conn, error)
}

// Upstream is a connection that a cluster is about to make.
type Upstream struct {
	// The filter_metadata of the endpoint and of the cluster are only read.
	HostMetadata, ClusterMetadata map[string]*structpb.Struct
	// State is what requests on the connection will see as their upstream's.
	State *message.LateState
	// ShareState lets an internal listener add to State. It counts if set before next is called.
	ShareState bool
}

// CompileUpstreamNetworkChain compiles a cluster's filters. ctx is the list's position.
func (r *Registry) CompileUpstreamNetworkChain(ctx Context, filters []*clusterv3.Filter) (chain []UpstreamNetworkFilter) {
	for i, cfg := range filters {
		at := ctx.Index(i).Field("typed_config")
		at.FilterName = cfg.GetName()
		if filter := compileAt(at, &r.upstreamNetworkFilters, cfg.GetTypedConfig(), false); filter != nil {
			chain = append(chain, filter)
		}
	}
	return chain
}
