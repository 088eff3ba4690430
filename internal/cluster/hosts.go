package cluster

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

// onDemand takes the balancer's place in a cluster whose clients say where they are going.
type onDemand interface {
	// pick is given no req for a proxied TCP connection. The cookies are those that a hash policy has made.
	pick(life lifetime, info *message.Info, req *message.Request, sel extension.Selection) (e *endpoint, cookies []string, err error)
	forEach(do func(*endpoint))
}

// lifetime bounds a wait. A request makes its context only when asked, and few picks wait.
type lifetime interface{ Context() context.Context }

type within struct{ ctx context.Context }

func (w within) Context() context.Context { return w.ctx }

// refuseListing reports what has no place in a cluster of this kind, whose clients say where they are going.
func (c *Cluster) refuseListing(s compile.Scope, cfg *clusterv3.Cluster, kind string) {
	unlisted := kind + " has only the endpoints that its clients ask for"
	if cfg.GetLoadAssignment() != nil {
		s.Field("load_assignment").Fail(unlisted, "remove it")
	}
	if cfg.GetEdsClusterConfig() != nil {
		s.Field("eds_cluster_config").Fail(unlisted, "remove it")
	}
	if len(cfg.GetHealthChecks()) > 0 {
		s.Field("health_checks").Fail(unlisted, "remove them")
	}
	if c.outliers != nil {
		s.Field("outlier_detection").Harmless(kind + " has no other endpoint to turn to")
		c.outliers = nil
	}
}

// hostTable holds an endpoint for each destination that is in use. A Key is whatever
// names a destination, such as an address or a host name.
type hostTable[Key comparable] struct {
	cluster *Cluster
	limit   int
	// create is called under the lock, and must not wait.
	create func(Key) *endpoint
	// own, if not nil, copies a key that may be a slice of a whole header block.
	own func(Key) Key
	// elastic lets busy hosts go beyond the limit, which leaves them to the circuit breakers,
	// and drops idle ones before their connections would open a breaker.
	elastic bool

	mu       sync.RWMutex
	hosts    map[Key]*host
	released bool
}

type host struct {
	*endpoint
	// picked is true if it has been since the last sweep.
	picked atomic.Bool
}

// newHostTable returns a table that is swept at each interval, from s's start to its release.
func newHostTable[Key comparable](s compile.Scope, c *Cluster, limit int, interval time.Duration, create func(Key) *endpoint) *hostTable[Key] {
	t := &hostTable[Key]{cluster: c, limit: limit, create: create, hosts: make(map[Key]*host)}
	ctx, cancel := context.WithCancel(context.Background())
	var sweeping sync.WaitGroup
	c.stopDiscovery = func() {
		cancel()
		sweeping.Wait()
	}
	s.OnStart(func() error {
		sweeping.Go(func() { t.sweepEvery(ctx, interval) })
		return nil
	})
	s.OnRelease(func() {
		c.stopDiscovery()
		t.release()
	})
	return t
}

// get fails with an overflow if a table that is not elastic is full of hosts that are busy.
func (t *hostTable[Key]) get(key Key) (*endpoint, error) {
	t.mu.RLock()
	h := t.hosts[key]
	if h != nil && !h.picked.Load() {
		h.picked.Store(true)
	}
	t.mu.RUnlock()
	if h != nil {
		return h.endpoint, nil
	}
	return t.add(key)
}

// loadOf makes no host.
func (t *hostTable[Key]) loadOf(key Key) int64 {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if h := t.hosts[key]; h != nil {
		return h.Load()
	}
	return 0
}

func (t *hostTable[Key]) add(key Key) (*endpoint, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if h := t.hosts[key]; h != nil {
		return h.endpoint, nil
	}
	if t.elastic && t.cluster.breakers.For(false).Connections.NearlyFull() {
		t.drop(func(h *host) bool { return h.Load() == 0 })
	}
	if len(t.hosts) >= t.limit && !t.makeRoom() && !t.elastic {
		t.cluster.stats.scope.Counter("upstream_cx_overflow").Inc()
		return nil, &message.UpstreamError{Reason: message.Overflow}
	}
	if t.own != nil {
		key = t.own(key)
	}
	h := &host{endpoint: t.create(key)}
	if t.released {
		// The request found the cluster a moment too late. It is served, and nothing is kept.
		h.retire()
		return h.endpoint, nil
	}
	h.picked.Store(true)
	t.hosts[key] = h
	t.cluster.members.countHosts(len(t.hosts))
	return h.endpoint, nil
}

// makeRoom drops up to an eighth of the hosts, so that the next ones need no search. Idle
// connections do not save a host here.
func (t *hostTable[Key]) makeRoom() bool {
	goal := t.limit - max(t.limit/8, 1)
	t.drop(func(h *host) bool { return len(t.hosts) > goal && !h.picked.Load() && h.Load() == 0 })
	t.drop(func(h *host) bool { return len(t.hosts) > goal && h.Load() == 0 })
	return len(t.hosts) < t.limit
}

func (t *hostTable[Key]) sweepEvery(ctx context.Context, interval time.Duration) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			t.sweep()
		case <-ctx.Done():
			return
		}
	}
}

// sweep drops the hosts that have no connection, and were not picked for a whole interval.
func (t *hostTable[Key]) sweep() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.drop(func(h *host) bool { return !h.picked.Swap(false) && h.pool.Usage().OpenConnections == 0 })
}

func (t *hostTable[Key]) release() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.released = true
	t.drop(func(*host) bool { return true })
}

// drop needs the lock.
func (t *hostTable[Key]) drop(unwanted func(*host) bool) {
	before := len(t.hosts)
	for key, h := range t.hosts {
		if unwanted(h) {
			delete(t.hosts, key)
			h.retire()
		}
	}
	if len(t.hosts) != before {
		t.cluster.members.countHosts(len(t.hosts))
	}
}

func (t *hostTable[Key]) forEach(do func(*endpoint)) {
	t.mu.RLock()
	hosts := slices.Collect(maps.Values(t.hosts))
	t.mu.RUnlock()
	for _, h := range hosts {
		do(h.endpoint)
	}
}
