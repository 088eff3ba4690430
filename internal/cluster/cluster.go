package cluster

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"

	"github.com/sendling/sendling/internal/cluster/breaker"
	"github.com/sendling/sendling/internal/cluster/health"
	"github.com/sendling/sendling/internal/cluster/outlier"
	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/transport"
	"github.com/sendling/sendling/internal/warmup"
)

// Cluster is one version of a cluster.
type Cluster struct {
	manager *Manager
	// serviceName is empty unless EDS knows the endpoints by another name.
	name, statName, serviceName string
	discovered                  bool

	http      httpOptions
	connector *connector
	limits    breaker.Limits
	// pools lacks its Breakers until the cluster is in service.
	pools   *pool.Config
	members *membership
	stats   *clusterStats

	// Each of these is nil in a cluster that has no use for it.
	eds           *edsFeed
	stopResolving func()
	checker       *health.Checker
	outliers      *outlier.Detector

	gates       []*warmup.Gate
	credentials []compile.Credential

	// generation is that of the certificate and CA bundle behind the pooled connections.
	generation atomic.Pointer[transport.Generation]
	renewing   sync.Mutex
}

var _ extension.Cluster = (*Cluster)(nil)

// Name returns the name by which routes refer to the cluster.
func (c *Cluster) Name() string { return c.name }

// MarkDiscovered records that CDS sent the cluster. Call it before [Manager.Add].
func (c *Cluster) MarkDiscovered() { c.discovered = true }

// enterService takes over the gauges, and what is under way, from previous, which may be nil.
func (c *Cluster) enterService(previous *Cluster) {
	c.pools.Breakers = breaker.NewSet()
	if previous != nil {
		previous.leaveService()
		c.pools.Breakers = previous.pools.Breakers
	}
	c.pools.Breakers.Apply(c.limits, c.stats.scope)
	c.checker.SetInService(true)
	c.members.enterService(previous)
}

func (c *Cluster) leaveService() {
	c.checker.SetInService(false)
	c.members.leaveService()
}

// unverifiedTLS reports whether the cluster speaks TLS and accepts any certificate.
func (c *Cluster) unverifiedTLS() bool {
	return c.connector.tls != nil && !c.connector.tls.VerifiesPeer()
}

// Send implements [extension.Cluster].
func (c *Cluster) Send(req *message.Request, opts extension.SendOptions) (*message.Response, error) {
	e, err := c.pick(req.Info)
	if err != nil {
		return nil, err
	}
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
func (c *Cluster) Dial(ctx context.Context, info *message.Info) (net.Conn, error) {
	e, err := c.pick(info)
	if err != nil {
		return nil, err
	}
	conn, err := e.pool.Open(ctx)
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
	breakers := c.pools.Breakers.For(highPriority)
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

// pick starts the record of a new attempt.
func (c *Cluster) pick(info *message.Info) (*endpoint, error) {
	info.Upstream = message.UpstreamInfo{Cluster: c.name, Attempts: info.Upstream.Attempts + 1}
	e, panicking, ok := c.members.balancer.Load().Pick()
	if panicking {
		c.stats.panics.Inc()
	}
	if !ok {
		c.stats.noneHealthy.Inc()
		return nil, message.ErrNoHealthyUpstream
	}
	info.Upstream.Host, info.Upstream.Hostname = e.location.Load().text, e.hostname
	return e, nil
}

func recordFailure(info *message.Info, err error) {
	if failure, ok := errors.AsType[*message.UpstreamError](err); ok {
		info.Upstream.TransportFailure = failure.Transport
	}
}

// renewIfRotated retires the connections that were made with an earlier certificate or
// CA bundle. Requests that notice the change together all wait until that is done.
func (c *Cluster) renewIfRotated() {
	if c.isCurrent(c.connector.tls.Generation()) {
		return
	}
	c.renewing.Lock()
	defer c.renewing.Unlock()
	if latest := c.connector.tls.Generation(); !c.isCurrent(latest) {
		c.members.forEach(func(e *endpoint) { e.pool.Renew() })
		c.generation.Store(&latest)
	}
}

func (c *Cluster) isCurrent(generation transport.Generation) bool {
	pooled := c.generation.Load()
	return pooled != nil && *pooled == generation
}
