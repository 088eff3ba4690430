package extension

import (
	"context"
	"net"
	"slices"
	"sync"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Selection is a route's say in which endpoint is picked. The zero value has none.
type Selection struct {
	// Hash counts only if Hashed is set. Without one, a hashing policy draws at random.
	Hash   uint64
	Hashed bool
	// Subset is the envoy.lb namespace of the route's metadata_match, and is only read. A
	// cluster that has subsets lays the connection's and the request's dynamic metadata over it.
	Subset *structpb.Struct
	// History is nil unless retries are to avoid some endpoints. Give every attempt of a request the same one.
	History *History
}

// Avoidance says which endpoints a retry should stay away from.
type Avoidance struct {
	// Reselections is how many more picks may follow one that is rejected. The last stands.
	Reselections int
	// Tried rejects the endpoints of earlier attempts.
	Tried bool
	// Rejects, if not nil, judges an endpoint by its filter_metadata.
	Rejects func(metadata map[string]*structpb.Struct) bool
	// PrioritiesEvery is after how many attempts the priorities tried so far are left out. Zero is never.
	PrioritiesEvery int
}

// History is where one request's attempts went. The cluster keeps it up to date.
type History struct {
	Avoid *Avoidance

	// mu is for hedged attempts, which overlap.
	mu    sync.Mutex
	tried []TriedHost
}

// TriedHost is the endpoint of one attempt.
type TriedHost struct {
	Cluster, Address string
	Priority         uint32
}

// Record adds an attempt.
func (h *History) Record(host TriedHost) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.tried = append(h.tried, host)
}

// Tried returns the attempts so far, in order. h may be nil.
func (h *History) Tried() []TriedHost {
	if h == nil {
		return nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clip(h.tried)
}

// DatagramHost is an endpoint to which the caller sends datagrams from a socket of its own.
// Two are equal if they are the same endpoint.
type DatagramHost interface {
	// Dial returns a connected UDP socket, bound as the cluster's upstream_bind_config says.
	Dial(ctx context.Context) (net.Conn, error)
	// Stats is the cluster's scope.
	Stats() stats.Scope
	// Gone is true once the endpoint has left its cluster.
	Gone() bool
	// Usable is false while the endpoint is unhealthy, and once it has left its cluster.
	Usable() bool
	// Reserve asks max_connections for room for a session. Call release when that has ended.
	Reserve() (release func(), ok bool)
}

// Census counts a cluster's endpoints.
type Census struct{ Total, Healthy, Degraded int }
