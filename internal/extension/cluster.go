package extension

import (
	"context"
	"net"

	dfpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/dynamic_forward_proxy/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Clusters finds clusters by name.
type Clusters interface {
	// Get takes no lock. Call it for each request, since a cluster may be replaced.
	Get(name string) (Cluster, bool)
	// Require fails s unless the cluster is known by now: the bootstrap defines it, before
	// or after s, or CDS has sent it.
	Require(s compile.Scope, name string)
	// Expect is Require for a reference that a later CDS push may satisfy, and so fails
	// only in a proxy that has no CDS.
	Expect(s compile.Scope, name string)
	// Handler carries the proxy's own requests, such as for SDS, keys and tokens. It
	// waits for the cluster to arrive and be warm, and fills in a missing scheme.
	Handler(name string) message.Handler
	// DNSCache holds the cache at s until s's release. It fails s if others configure that name differently.
	// With a nil cfg, each cluster's own is used.
	DNSCache(s compile.Scope, cfg *dfpv3.DnsCacheConfig) DNSCache
}

// DNSCache is what a filter shares with dynamic forward proxy clusters.
type DNSCache interface {
	// For reports false unless the named cluster is such a one.
	For(cluster string) (DestinationCheck, bool)
}

// DestinationCheck does with a filter's cache what a cluster is about to do with its own.
type DestinationCheck interface {
	// Check resolves the host that state names, or else req's. It fails with a
	// *message.DestinationError, or with the cause of req's end.
	Check(req *message.Request, state message.State) error
}

// Cluster is a group of upstream endpoints.
type Cluster interface {
	Name() string
	// Send makes one attempt: it picks an endpoint, runs the upstream filters, and uses
	// a pooled connection. It records the endpoint in req.Info.Upstream and counts the
	// response. Besides a codec's errors, it fails with message.ErrNoHealthyUpstream or a
	// *message.DestinationError.
	Send(req *message.Request, opts SendOptions) (*message.Response, error)
	// Dial opens a connection, which has CloseWrite, and records the endpoint in
	// info.Upstream. It fails as Send does. The destination may depend on the metadata and
	// filter state of info or of info.Conn, and on that connection's Local and Hops.
	Dial(ctx context.Context, info *message.Info, sel Selection) (net.Conn, error)
	// DialFor is Dial within a request's lifetime, where a header may name the destination.
	DialFor(req *message.Request, sel Selection) (net.Conn, error)
	// PickDatagramHost picks as Dial does, and opens nothing. It also fails for an endpoint that has no IP address.
	PickDatagramHost(ctx context.Context, info *message.Info, sel Selection) (DatagramHost, error)
	// Metadata returns the cluster's filter_metadata, which is only read.
	Metadata() map[string]*structpb.Struct
	// Stats returns the scope cluster.NAME., for filters that count by cluster.
	Stats() stats.Scope
	// Census takes no lock.
	Census() Census
	// ReserveRetry asks the circuit breaker for room. Call release when the retry has ended.
	ReserveRetry(highPriority bool) (release func(), ok bool)
	// Count records an event that only the router can see.
	Count(event RouterEvent)
	// CountFailure records the status with which the router answered in an upstream's place.
	CountFailure(status int)
}

// SendOptions are a route's say in an attempt.
type SendOptions struct {
	Selection
	HighPriority bool
	// AutoHostRewrite sets the authority to the endpoint's host name, if it has one.
	AutoHostRewrite bool
	// Quiet keeps x-envoy-* headers out of a reply that the cluster makes itself.
	Quiet bool
	// Filters is the router's upstream chain, or nil. A cluster's own takes its place.
	Filters message.Handler
}

// RouterEvent is the name of a cluster's counter.
type RouterEvent string

// The events that the router counts.
const (
	RetryStarted       RouterEvent = "upstream_rq_retry"
	RetrySucceeded     RouterEvent = "upstream_rq_retry_success"
	RetryLimitExceeded RouterEvent = "upstream_rq_retry_limit_exceeded"
	RetryAbandoned     RouterEvent = "retry_or_shadow_abandoned"
	RouteTimedOut      RouterEvent = "upstream_rq_timeout"
	PerTryTimedOut     RouterEvent = "upstream_rq_per_try_timeout"
	PerTryIdleTimedOut RouterEvent = "upstream_rq_per_try_idle_timeout"
)
