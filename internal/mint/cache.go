package mint

import (
	"crypto/tls"
	"fmt"
	"strings"
	"sync"
	"time"
)

// A wildcard lets clients ask for any number of names.
const (
	mostLeaves = 1024
	// mostOrders bounds the hosts that wait for their turn to be signed.
	mostOrders = 1024
)

var errBusy = fmt.Errorf("%d other hosts are waiting for theirs; try again", mostOrders)

// Cache makes each host's certificate once for half of its life. The zero value is ready.
type Cache struct {
	// signing keeps a flood of names to one core. Hosts that have a certificate do not wait for it.
	signing sync.Mutex

	mu     sync.Mutex
	ca     *tls.Certificate
	leaves map[string]cached
	orders map[order]func() (*tls.Certificate, error)
}

type cached struct {
	leaf  *tls.Certificate
	until time.Time
}

// order is a certificate that is yet to be made.
type order struct {
	ca   *tls.Certificate
	host string
}

// Leaf returns a certificate for host, which is a name or an address.
func (c *Cache) Leaf(ca *tls.Certificate, host string) (*tls.Certificate, error) {
	leaf, await := c.find(order{ca, host})
	if leaf != nil {
		return leaf, nil
	}
	if await == nil {
		return nil, errBusy
	}
	return await()
}

// find returns the certificate, or else what waits for it, or neither if too many are waiting.
func (c *Cache) find(o order) (leaf *tls.Certificate, await func() (*tls.Certificate, error)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ca != o.ca {
		c.ca, c.leaves = o.ca, make(map[string]cached)
	}
	if found := c.leaves[o.host]; time.Now().Before(found.until) {
		return found.leaf, nil
	}
	if c.orders == nil {
		c.orders = make(map[order]func() (*tls.Certificate, error))
	}
	if c.orders[o] == nil && len(c.orders) < mostOrders {
		// The host may be a slice of a block that many requests' heads share.
		own := order{o.ca, strings.Clone(o.host)}
		c.orders[own] = sync.OnceValues(func() (*tls.Certificate, error) { return c.fill(own) })
	}
	return nil, c.orders[o]
}

func (c *Cache) fill(o order) (leaf *tls.Certificate, err error) {
	c.signing.Lock()
	defer c.signing.Unlock()
	defer func() { c.finish(o, leaf) }()
	if leaf, err = newLeaf(o.ca, o.host); err != nil {
		return nil, err
	}
	return leaf, nil
}

// finish takes nil for an order that failed.
func (c *Cache) finish(o order, leaf *tls.Certificate) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.orders, o)
	if leaf == nil || c.ca != o.ca {
		return
	}
	for other := range c.leaves {
		if len(c.leaves) < mostLeaves {
			break
		}
		delete(c.leaves, other)
	}
	// By the wall clock, which goes on while the machine sleeps.
	c.leaves[o.host] = cached{leaf: leaf, until: leaf.Leaf.NotAfter.Add(-time.Until(leaf.Leaf.NotAfter) / 2)}
}
