package cluster

import (
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

// pick starts the record of a new attempt. req is nil for a proxied TCP connection.
func (c *Cluster) pick(life lifetime, info *message.Info, req *message.Request, sel extension.Selection) (e *endpoint, err error) {
	info.Upstream = message.UpstreamInfo{Cluster: c.name, ClusterMetadata: c.metadata, Attempts: info.Upstream.Attempts + 1}
	if c.onDemand != nil {
		e, err = c.onDemand.pick(life, info, req)
	} else {
		e, err = c.balance()
	}
	if err != nil {
		return nil, err
	}
	listed := e.listing.Load()
	info.Upstream.Host, info.Upstream.Hostname, info.Upstream.HostMetadata = e.location.Load().text, e.hostname, listed.metadata
	if sel.History != nil {
		sel.History.Record(extension.TriedHost{Cluster: e.cluster.name, Address: info.Upstream.Host, Priority: listed.priority})
	}
	return e, nil
}

func (c *Cluster) balance() (*endpoint, error) {
	e, panicking, ok := c.members.balancer.Load().Pick()
	if panicking {
		c.stats.panics.Inc()
	}
	if !ok {
		c.stats.noneHealthy.Inc()
		return nil, message.ErrNoHealthyUpstream
	}
	return e, nil
}

// Census implements [extension.Cluster].
func (c *Cluster) Census() extension.Census {
	s := c.stats
	return extension.Census{Total: int(s.members.Value()), Healthy: int(s.healthyMembers.Value()), Degraded: int(s.degradedMembers.Value())}
}
