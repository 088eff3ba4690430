package cluster

import (
	"net"
	"slices"

	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

// choice is one attempt's search for an endpoint.
type choice struct {
	balancer.Request
	info *message.Info
	// req is nil for a proxied TCP connection.
	req *message.Request
	sel extension.Selection
	// avoid is nil unless this is a retry that minds where the attempts in tried went.
	avoid *extension.Avoidance
	tried []extension.TriedHost
	// cookies are values of set-cookie that the cluster's own hash policy has made.
	cookies []string
}

// pick starts the record of a new attempt. req is nil for a proxied TCP connection.
func (c *Cluster) pick(life lifetime, info *message.Info, req *message.Request, sel extension.Selection) (*endpoint, error) {
	return c.pickFor(life, &choice{info: info, req: req, sel: sel})
}

func (c *Cluster) pickFor(life lifetime, ch *choice) (e *endpoint, err error) {
	info := ch.info
	info.Upstream = message.UpstreamInfo{Cluster: c.name, ClusterMetadata: c.metadata, Attempts: info.Upstream.Attempts + 1}
	if c.onDemand != nil {
		if e, ch.cookies, err = c.onDemand.pick(life, info, ch.req, ch.sel); err != nil {
			return nil, err
		}
	} else if e = c.choose(ch); e == nil {
		c.stats.noneHealthy.Inc()
		return nil, message.ErrNoHealthyUpstream
	}
	listed := e.placement.Load()
	info.Upstream.Host, info.Upstream.Hostname = e.location.Load().text, e.hostname
	info.Upstream.HostMetadata, info.Upstream.LocalityMetadata = listed.metadata, listed.localityMetadata
	if e.socket.tls != nil {
		info.Upstream.Presenter = e.socket.tls
	}
	if override := e.cluster.members.options.Override; override != nil {
		override.Note(info, info.Upstream.Host)
	}
	if history := ch.sel.History; history != nil {
		history.Record(extension.TriedHost{Cluster: e.cluster.name, Address: info.Upstream.Host, Priority: listed.priority})
	}
	return e, nil
}

// choose returns nil if there is no endpoint to use.
func (c *Cluster) choose(ch *choice) *endpoint {
	info, sel := ch.info, &ch.sel
	// As in Envoy, a retry is free of the session.
	if session := info.Preferred; session != nil && info.Upstream.Attempts == 1 {
		if e := c.preferred(session); e != nil || session.Strict {
			return e
		}
	}
	ch.Hash, ch.Hashed, ch.Criteria[0] = sel.Hash, sel.Hashed, sel.Subset
	if ch.tried = sel.History.Tried(); len(ch.tried) > 0 {
		ch.avoid = sel.History.Avoid
	}
	if c.aggregate != nil {
		return c.aggregate.choose(ch)
	}
	if ch.avoid != nil && ch.avoid.PrioritiesEvery > 0 {
		priorities := make([]uint32, len(ch.tried))
		for i, host := range ch.tried {
			priorities[i] = host.Priority
		}
		ch.Avoid = c.members.balancer.Load().Spent(priorities, ch.avoid.PrioritiesEvery)
	}
	return c.balance(ch)
}

// preferred returns nil unless the session's endpoint is there and fit for it.
func (c *Cluster) preferred(session *message.PreferredHost) *endpoint {
	e := c.members.at(session.Address)
	for member := range c.aggregate.members() {
		if e == nil {
			e = member.members.at(session.Address)
		}
	}
	if session.Missing = e == nil; e == nil || !slices.Contains(c.members.preferable, e.placement.Load().status) {
		return nil
	}
	return e
}

// at returns the listed endpoint that has this address now, or nil.
func (m *membership) at(address string) *endpoint {
	b := m.balancer.Load()
	if !m.logical {
		e, _ := b.Find(address)
		return e
	}
	// The one endpoint moves, and the balancer is not told.
	for _, only := range b.Members() {
		if slices.ContainsFunc(only.Host.location.Load().addresses, func(one net.Addr) bool { return one.String() == address }) {
			return only.Host
		}
	}
	return nil
}

// balance picks among the cluster's own endpoints.
func (c *Cluster) balance(ch *choice) *endpoint {
	options := &c.members.options
	if options.Override != nil {
		if e := c.named(ch.info, ch.req); e != nil {
			return e
		}
	}
	if options.HashPolicies != nil && ch.req != nil {
		ch.Hash, ch.Hashed, ch.cookies = options.HashPolicies.Hash(ch.req)
	}
	if options.UsesCriteria() {
		if conn := ch.info.Conn; conn != nil {
			ch.Criteria[1] = conn.Metadata[balancer.Namespace]
		}
		ch.Criteria[2] = ch.info.Metadata[balancer.Namespace]
	}
	b := c.members.balancer.Load()
	for ch.Reselection = 0; ; ch.Reselection++ {
		e, panicking, ok := b.PickFor(&ch.Request)
		if panicking && ch.Reselection == 0 {
			c.stats.panics.Inc()
		}
		if !ok || ch.avoid == nil || ch.Reselection >= ch.avoid.Reselections || !ch.rejects(e) {
			return e
		}
	}
}

// named gives each attempt the next of the endpoints that the request names, whatever their health.
func (c *Cluster) named(info *message.Info, req *message.Request) *endpoint {
	turn := info.Upstream.Attempts
	for address := range c.members.options.Override.Addresses(info, req) {
		if e := c.members.at(address); e != nil {
			if turn--; turn == 0 {
				return e
			}
		}
	}
	return nil
}

func (ch *choice) rejects(e *endpoint) bool {
	return ch.avoid.Tried && wasTried(ch.tried, e.location.Load().text) || ch.avoid.Rejects != nil && ch.avoid.Rejects(e.placement.Load().metadata)
}

func wasTried(tried []extension.TriedHost, address string) bool {
	return slices.ContainsFunc(tried, func(host extension.TriedHost) bool { return host.Address == address })
}

// Census implements [extension.Cluster].
func (c *Cluster) Census() extension.Census {
	s := c.stats
	census := extension.Census{Total: int(s.members.Value()), Healthy: int(s.healthyMembers.Value()), Degraded: int(s.degradedMembers.Value())}
	for member := range c.aggregate.members() {
		part := member.Census()
		census.Total += part.Total
		census.Healthy += part.Healthy
		census.Degraded += part.Degraded
	}
	return census
}
