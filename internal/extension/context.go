package extension

import (
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/overload"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/activity"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/telemetry/tracing"
	"github.com/sendling/sendling/internal/xds"
)

// Services are the parts of one proxy that outlive any listener or cluster.
type Services struct {
	Env       compile.Env
	Checker   *support.Checker
	Node      *corev3.Node
	Registry  *Registry
	Clusters  Clusters
	Discovery *xds.Client
	// Calls reaches control planes, and Callouts the servers of filters and telemetry.
	Calls, Callouts *controlplane.Dialer
	Secrets         *secret.Store
	KeySets         *jwks.Cache
	LogSinks        *accesslog.Sinks
	Tracers         *tracing.Tracers
	// HealthCheckFailed reports whether the admin port has had the proxy fail its health checks.
	HealthCheckFailed func() bool
	// Discovered holds the routes and filters that come from Discovery.
	Discovered Discovered
	// LiveRoutes is nil unless the proxy serves a short file.
	LiveRoutes LiveRoutes
	// Activity is nil unless the proxy has an admin port.
	Activity *activity.Log
	// Internal is where an endpoint with an envoy_internal_address leads.
	Internal InternalListeners
	Overload overload.Manager
	// RootStats has no prefix.
	RootStats stats.Scope
	Notes     Notes
	// Panics is for each goroutine that works for a request or a connection.
	Panics *panics.Reporter
	// LocalIPv6 has the proxy name its own host by an IPv6 address.
	LocalIPv6 bool
	// StatsEviction is the bootstrap's stats_eviction_interval, or zero.
	StatsEviction time.Duration

	// started is false until the proxy starts, and for good if it is only validated.
	started   bool
	unstarted []admitted

	facilities []Facility

	// httpFilterNames holds the name of every HTTP filter compiled so far.
	httpFilterNames map[string]bool
}

// HasHTTPFilter reports whether a downstream or upstream filter of this name has been compiled.
func (s *Services) HasHTTPFilter(name string) bool { return s.httpFilterNames[name] }

// Context is a position in the configuration, with all that an extension can use there.
type Context struct {
	compile.Scope
	*Services
	// Stats is where a filter's statistics go: below its connection manager's prefix,
	// its cluster's for an upstream filter, or its listener's for a network filter.
	Stats stats.Scope
	// FilterName is the name that the configuration gives the filter being compiled.
	FilterName string
	// Chain is nil outside a listener's filter chain.
	Chain jwks.Chain
	// InInternalListener is true for what an internal listener holds.
	InInternalListener bool
	// Inbound and Outbound are true for what a listener of that traffic_direction holds.
	Inbound, Outbound bool
	// InQUICListener is true for what a QUIC listener's filter chains hold.
	InQUICListener bool
	// Witness is where an HTTP filter may leave one. It is nil outside a connection manager.
	Witness *Witness
}

// Witness sees each request that a connection manager refuses before any filter runs, and
// returns that reply or a better one. The request may be only partly read.
type Witness func(req *message.Request, reply *message.Response) *message.Response

// HoldStats returns scope, whose statistics are now dropped once no resource holds them.
func (c Context) HoldStats(scope stats.Scope) stats.Scope {
	held, release := scope.Hold()
	c.OnRelease(release)
	return held
}

// Field descends into a field.
func (c Context) Field(name string) Context {
	c.Scope = c.Scope.Field(name)
	return c
}

// Index descends into an element of a list.
func (c Context) Index(i int) Context {
	c.Scope = c.Scope.Index(i)
	return c
}

// Key descends into an entry of a map.
func (c Context) Key(key string) Context {
	c.Scope = c.Scope.Key(key)
	return c
}
