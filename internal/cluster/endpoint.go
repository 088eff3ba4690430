package cluster

import (
	"context"
	"net"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/message"
)

// endpoint is one upstream server, with its connections.
type endpoint struct {
	cluster  *Cluster
	hostname string
	// location changes only in a LOGICAL_DNS cluster.
	location     atomic.Pointer[location]
	pool         *pool.Pool
	normal, high sender
}

// location is where an endpoint is: one address, or several to try in turn.
type location struct {
	addresses []net.Addr
	text      string
}

func (c *Cluster) newEndpoint(hostname string, addresses ...net.Addr) *endpoint {
	e := &endpoint{cluster: c, hostname: hostname}
	e.moveTo(addresses)
	e.pool = pool.New(c.pools, e.dial)
	e.normal, e.high = sender{endpoint: e}, sender{endpoint: e, highPriority: true}
	return e
}

// moveTo affects new connections only.
func (e *endpoint) moveTo(addresses []net.Addr) {
	e.location.Store(&location{addresses: addresses, text: addresses[0].String()})
}

// Load implements the balancer's Host.
func (e *endpoint) Load() int64 { return e.pool.Load() }

func (e *endpoint) dial(ctx context.Context, key pool.Key) (conn net.Conn, http2 bool, err error) {
	return e.cluster.connector.connect(ctx, e.location.Load(), e.hostname, key)
}

// sender is the end of an upstream filter chain. What a filter answers by itself never
// reaches it, and so takes no connection and is not counted.
type sender struct {
	*endpoint
	highPriority bool
}

func (s *sender) RoundTrip(req *message.Request) (*message.Response, error) {
	if limit := s.cluster.http.maxStreamDuration; limit > 0 {
		return s.sendWithin(limit, req)
	}
	return s.send(req)
}

func (s *sender) send(req *message.Request) (*message.Response, error) {
	c := s.cluster
	key := pool.Key{Protocol: c.http.protocolFor(req), HighPriority: s.highPriority}
	if c.connector.tls != nil {
		if err := c.http.names.fill(&key, req); err != nil {
			recordFailure(req.Info, err)
			return nil, err
		}
		c.renewIfRotated()
	}
	start := time.Now()
	resp, err := s.pool.RoundTrip(req, key)
	if err != nil {
		recordFailure(req.Info, err)
		return nil, err
	}
	took := time.Since(start)
	req.Info.Upstream.Answered = start.Add(took)
	c.stats.countResponse(resp.Status, took)
	return resp, nil
}
