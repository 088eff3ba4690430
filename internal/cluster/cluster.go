package cluster

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync/atomic"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/cluster/breaker"
	"github.com/sendling/sendling/internal/cluster/health"
	"github.com/sendling/sendling/internal/cluster/outlier"
	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
)

// Cluster is one version of a cluster.
type Cluster struct {
	manager *Manager
	// serviceName is empty unless EDS knows the endpoints by another name.
	name, statName, serviceName string
	discovered                  bool
	// superseded is true once it has left service.
	superseded atomic.Bool

	metadata  metadata
	http      httpOptions
	connector *connector
	filters   []extension.UpstreamNetworkFilter
	sockets   transportSockets
	limits    breaker.Limits
	// breakers is empty until the cluster is in service.
	breakers breaker.Set
	members  *membership
	stats    *clusterStats

	// Each of these is nil in a cluster that has no use for it.
	eds           *edsFeed
	onDemand      onDemand
	aggregate     *aggregate
	ledger        *ledger
	weighing      *weighing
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

// Metadata implements [extension.Cluster].
func (c *Cluster) Metadata() map[string]*structpb.Struct { return c.metadata }

// Stats implements [extension.Cluster].
func (c *Cluster) Stats() stats.Scope { return c.stats.scope }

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
	c.superseded.Store(true)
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
	if flag := c.shed(req.Info); flag != 0 {
		return dropReply(req, flag, opts.Quiet), nil
	}
	ch := choice{info: req.Info, req: req, sel: opts.Selection}
	e, err := c.pickFor(req, &ch)
	if err != nil {
		return nil, err
	}
	resp, err := e.forward(req, opts)
	if err == nil && !resp.Local {
		for _, cookie := range ch.cookies {
			resp.Header.Add("set-cookie", cookie)
		}
	}
	return resp, err
}

// forward goes by the settings of e's own cluster, which need not be the one that picked it.
func (e *endpoint) forward(req *message.Request, opts extension.SendOptions) (*message.Response, error) {
	c := e.cluster
	if req.Info.SchemeFollowsUpstream {
		req.Scheme = e.socket.scheme()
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
func (c *Cluster) Dial(ctx context.Context, info *message.Info, sel extension.Selection) (net.Conn, error) {
	return c.dial(ctx, info, nil, sel)
}

// DialFor implements [extension.Cluster].
func (c *Cluster) DialFor(req *message.Request, sel extension.Selection) (net.Conn, error) {
	if c.shed(req.Info) != 0 {
		return nil, &message.UpstreamError{Reason: message.Overflow}
	}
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
	if e.socket.header != nil {
		key.Preamble = e.preambleFor(info)
	}
	conn, err := e.pool.Open(ctx, key)
	if err != nil {
		recordFailure(info, err)
		e.record.Observe(outlier.Failed(err))
		return nil, err
	}
	e.record.Observe(outlier.Connected)
	info.Upstream.Host, info.Upstream.LocalAddr = conn.RemoteAddr().String(), conn.LocalAddr()
	info.Upstream.State = pool.StateOf(conn)
	if e.socket.tls != nil {
		info.Upstream.TLS = securedBelow(conn)
	}
	return conn, nil
}

// securedBelow returns the outermost TLS connection within conn, or nil.
func securedBelow(conn net.Conn) message.SecuredConn {
	for {
		switch layer := conn.(type) {
		case message.SecuredConn:
			return layer
		case interface{ NetConn() net.Conn }:
			conn = layer.NetConn()
		default:
			return nil
		}
	}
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
