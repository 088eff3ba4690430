package message

import (
	"crypto/tls"
	"maps"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/types/known/structpb"
)

// Info is what the proxy knows about a request, or about a proxied TCP connection,
// beyond what is on the wire. Apart from its atomic fields, it belongs to the goroutine
// that runs the filter chain.
type Info struct {
	// Start, Protocol, the byte counts and RequestEnded are kept by the server codec.
	Start    time.Time
	Protocol Protocol
	// The byte counts cover bodies only.
	BytesReceived, BytesSent atomic.Int64
	// RequestEnded is set once the client has sent its whole request.
	RequestEnded atomic.Bool

	// Conn is the client's connection. It is nil for the proxy's own requests.
	Conn *Conn
	// ClientIP is the peer's address, or the one that trusted proxies reported.
	ClientIP netip.Addr
	// Internal is true if the client may steer the proxy with x-envoy-* headers.
	Internal bool
	// StatedScheme is true if the request had a scheme when it came, as an absolute URL has.
	StatedScheme bool
	// SchemeFollowsUpstream has the cluster set the scheme by whether it speaks TLS.
	SchemeFollowsUpstream bool
	// HealthCheck marks a request that the health check filter took for one.
	HealthCheck bool
	// BufferLimit is the most of a body that may be held in memory, as for a retry.
	BufferLimit int

	Routes RouteTable
	// Route is nil if none matched.
	Route Route
	// VirtualCluster is the name of the one that the router counts the request in, if any.
	VirtualCluster string
	// RequestDuration is nil unless a log asks for it. It holds the nanoseconds from Start
	// to the request's end, and 0 until then.
	RequestDuration *atomic.Int64

	Upstream UpstreamInfo
	Flags    Flags
	// Details says why the reply was what it was, as %RESPONSE_CODE_DETAILS%.
	Details string
	// Metadata is Envoy's dynamic metadata, by namespace. Its values may be shared
	// between requests, and so are replaced rather than changed.
	Metadata map[string]*structpb.Struct
	// State starts out as the connection's.
	State State
	// Preferred is nil unless a session asks for one endpoint.
	Preferred *PreferredHost
	// Trace is nil unless the connection manager has a tracer.
	Trace Trace
	// Observers may be shared between requests, and so is replaced rather than changed. A clone has none.
	Observers []Observer
	// ALPN is nil unless a filter chooses what is offered to the upstream.
	ALPN *ALPNOverride
}

// ALPNOverride lists, with commas between them, the protocols to offer an upstream that is to
// speak each version of HTTP. An empty list leaves the cluster's own.
type ALPNOverride struct{ HTTP1, HTTP2 string }

// PreferredHost is an endpoint that a cluster picks ahead of its balancer.
type PreferredHost struct {
	Address string
	// Strict fails the request if the endpoint cannot be used.
	Strict bool
	// Missing is set by the cluster if it has no such endpoint, healthy or not.
	Missing bool
}

// Trace is a request's place in a distributed trace.
type Trace interface {
	TraceID() string
	Sampled() bool
	// Propagate writes the headers by which a service that we call joins the trace.
	Propagate(header *Header)
}

// Clone returns a copy that another goroutine may read and change. It has no Routes, since
// matching a copy would make the request's random choices anew.
func (i *Info) Clone() *Info {
	clone := &Info{
		Start: i.Start, Protocol: i.Protocol, Conn: i.Conn, ClientIP: i.ClientIP, Internal: i.Internal,
		StatedScheme: i.StatedScheme, SchemeFollowsUpstream: i.SchemeFollowsUpstream, HealthCheck: i.HealthCheck,
		BufferLimit: i.BufferLimit, Route: i.Route, Upstream: i.Upstream, Flags: i.Flags, Details: i.Details,
		Metadata: maps.Clone(i.Metadata), State: i.State, Trace: i.Trace,
		VirtualCluster: i.VirtualCluster, RequestDuration: i.RequestDuration, ALPN: i.ALPN,
	}
	clone.BytesReceived.Store(i.BytesReceived.Load())
	clone.BytesSent.Store(i.BytesSent.Load())
	clone.RequestEnded.Store(i.RequestEnded.Load())
	for namespace, values := range clone.Metadata {
		clone.Metadata[namespace] = &structpb.Struct{Fields: maps.Collect(maps.All(values.GetFields()))}
	}
	if i.Preferred != nil {
		clone.Preferred = new(*i.Preferred)
	}
	return clone
}

// SetMetadata sets one key of a namespace of dynamic metadata.
func (i *Info) SetMetadata(namespace, key string, value *structpb.Value) {
	if i.Metadata == nil {
		i.Metadata = make(map[string]*structpb.Struct)
	}
	if i.Metadata[namespace] == nil {
		i.Metadata[namespace] = &structpb.Struct{Fields: make(map[string]*structpb.Value)}
	}
	i.Metadata[namespace].Fields[key] = value
}

// UpstreamInfo describes the latest attempt to reach an upstream.
type UpstreamInfo struct {
	Cluster string
	// Host is the endpoint's address, and Hostname its DNS name if it has one.
	Host, Hostname string
	LocalAddr      net.Addr
	Protocol       Protocol
	// TLS is nil unless the connection to the endpoint is secured.
	TLS SecuredConn
	// Presenter is nil unless the endpoint's transport socket has TLS.
	Presenter Presenter
	// State is nil unless the cluster's network filters have something to say of the connection.
	State *LateState
	// TransportFailure says why no connection could be made.
	TransportFailure string
	Attempts         int
	// Answered is when the response's headers arrived.
	Answered time.Time
	// Unreachable is why a dynamic forward proxy cluster dialled nothing, or nil.
	Unreachable *DestinationError
	// The filter_metadata of the endpoint, its locality and the cluster are only read.
	HostMetadata, LocalityMetadata, ClusterMetadata map[string]*structpb.Struct
}

// SecuredConn is a connection whose TLS handshake is over, such as a *tls.Conn.
type SecuredConn interface {
	ConnectionState() tls.ConnectionState
}

// Presenter is our side of an upstream's TLS.
type Presenter interface {
	// Certificate returns the client certificate that is configured now, or nil.
	Certificate() *tls.Certificate
}

// RouteTable picks a request's route.
type RouteTable interface {
	// Match returns nil if no route matches.
	Match(req *Request) Route
}

// Route is a matched route, as filters and logs see it.
type Route interface {
	Name() string
	VirtualHostName() string
	// Metadata returns the route's filter_metadata, which is only read.
	Metadata() map[string]*structpb.Struct
	// FilterDisabled reports whether the route turns the named filter off or on, and
	// whether it says anything about that.
	FilterDisabled(filter string) (disabled, decided bool)
	// FilterConfig returns the most specific configuration for the named filter, or nil.
	FilterConfig(filter string) FilterConfig
}

// FilterConfig is a filter's compiled typed_per_filter_config. Only that filter knows its type.
type FilterConfig interface {
	IsFilterConfig()
}
