package cluster

import (
	"context"
	"errors"
	"net"
	"slices"

	"github.com/sendling/sendling/internal/cluster/breaker"
	"github.com/sendling/sendling/internal/cluster/health"
	"github.com/sendling/sendling/internal/cluster/outlier"
	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/warmup"
)

// Cluster is one version of a cluster.
type Cluster struct {
	manager *Manager
	// serviceName is empty unless EDS knows the endpoints by another name.
	name, statName, serviceName string
	discovered                  bool

	metadata  metadata
	http      httpOptions
	connector *connector
	sockets   transportSockets
	limits    breaker.Limits
	// breakers is empty until the cluster is in service.
	breakers breaker.Set
	members  *membership
	stats    *clusterStats

	// Each of these is nil in a cluster that has no use for it.
	eds           *edsFeed
	onDemand      onDemand
	stopDiscovery func()
	checker       *health.Checker
	// checkSocket takes the place of each endpoint's own in health checks.
	checkSocket *transportSocket
	outliers    *outlier.Detector

	gates       []*warmup.Gate
	credentials []compile.Credential
}

var _ extension.Cluster = (*Cluster)(nil)

// Name returns the name by which routes refer to the cluster.
func (c *Cluster) Name() string { return c.name }

// MarkDiscovered records that CDS sent the cluster. Call it before [Manager.Add].
func (c *Cluster) MarkDiscovered() { c.discovered = true }

// enterService takes over the gauges, and what is under way, from previous, which may be nil.
func (c *Cluster) enterService(previous *Cluster) {
	c.breakers = breaker.NewSet()
	if previous != nil {
		previous.leaveService()
		c.breakers = previous.breakers
	}
	c.breakers.Apply(c.limits, c.stats.scope)
	for _, s := range c.sockets {
		s.pools.Breakers = c.breakers
	}
	c.checker.SetInService(true)
	c.members.enterService(previous)
}

func (c *Cluster) leaveService() {
	c.checker.SetInService(false)
	c.members.leaveService()
}

// unverifiedTLS reports whether the cluster speaks TLS to some endpoints and accepts any certificate.
func (c *Cluster) unverifiedTLS() bool {
	return slices.ContainsFunc(c.sockets, (*transportSocket).unverified)
}

// goesAnywhere reports whether clients choose the endpoint, and nothing checks who that is.
func (c *Cluster) goesAnywhere() bool {
	return c.onDemand != nil && !c.sockets.match(nil, nil).secured()
}

// forEach visits the endpoints, whether they are listed or were made on demand.
func (c *Cluster) forEach(do func(*endpoint)) {
	c.members.forEach(do)
	if c.onDemand != nil {
		c.onDemand.forEach(do)
	}
}

// Send implements [extension.Cluster].
func (c *Cluster) Send(req *message.Request, opts extension.SendOptions) (*message.Response, error) {
	e, err := c.pick(req, req.Info, req, opts.Selection)
	if err != nil {
		return nil, err
	}
	return c.sendTo(e, req, opts)
}

func (c *Cluster) sendTo(e *endpoint, req *message.Request, opts extension.SendOptions) (*message.Response, error) {
	if opts.AutoHostRewrite && e.hostname != "" {
		req.Authority = e.hostname
	}
	req.Endpoint = &e.normal
	if opts.HighPriority {
		req.Endpoint = &e.high
	}
	switch {
	case c.http.filters != nil:
		return c.http.filters.RoundTrip(req)
	case opts.Filters != nil:
		return opts.Filters.RoundTrip(req)
	}
	return req.Endpoint.RoundTrip(req)
}

// Dial implements [extension.Cluster].
func (c *Cluster) Dial(ctx context.Context, info *message.Info, sel extension.Selection) (net.Conn, error) {
	return c.dial(ctx, info, nil, sel)
}

// DialFor implements [extension.Cluster].
func (c *Cluster) DialFor(req *message.Request, sel extension.Selection) (net.Conn, error) {
	return c.dial(req.Context(), req.Info, req, sel)
}

func (c *Cluster) dial(ctx context.Context, info *message.Info, req *message.Request, sel extension.Selection) (net.Conn, error) {
	e, err := c.pick(within{ctx}, info, req, sel)
	if err != nil {
		return nil, err
	}
	key := pool.Key{Protocol: pool.Opaque}
	if e.internal {
		e.describeCaller(&key, info)
	}
	conn, err := e.pool.Open(ctx, key)
	if err != nil {
		recordFailure(info, err)
		e.record.Observe(outlier.Failed(err))
		return nil, err
	}
	e.record.Observe(outlier.Connected)
	info.Upstream.Host, info.Upstream.LocalAddr = conn.RemoteAddr().String(), conn.LocalAddr()
	return conn, nil
}

// ReserveRetry implements [extension.Cluster].
func (c *Cluster) ReserveRetry(highPriority bool) (release func(), ok bool) {
	breakers := c.breakers.For(highPriority)
	if !breakers.TakeRetry() {
		c.stats.retryOverflow.Inc()
		return nil, false
	}
	return breakers.ReleaseRetry, true
}

// Count implements [extension.Cluster].
func (c *Cluster) Count(event extension.RouterEvent) { c.stats.event(event).Inc() }

// CountFailure implements [extension.Cluster].
func (c *Cluster) CountFailure(status int) { c.stats.countStatus(status) }

func recordFailure(info *message.Info, err error) {
	if failure, ok := errors.AsType[*message.UpstreamError](err); ok {
		info.Upstream.TransportFailure = failure.Transport
	} else if unreachable, ok := errors.AsType[*message.DestinationError](err); ok {
		unreachable.Record(info)
	}
}
