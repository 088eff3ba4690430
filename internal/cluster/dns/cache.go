package dns

import (
	"container/list"
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/message"
)

const (
	// An answer that is due is renewed behind the request that finds it so. If it has been due
	// for longer than overdue, requests give its renewal renewalWait before they use it.
	overdue     = 5 * time.Second
	renewalWait = time.Second
)

// Cache resolves the names that clients ask for, and gives out only the addresses that its
// guard allows. It is safe for concurrent use.
//
// When it is full, the old make way for the new, so that a flood of names shuts nobody out.
type Cache struct {
	// MaxHosts is the most names that are kept, and HostTTL how long one is kept unused.
	MaxHosts int
	HostTTL  time.Duration

	owner    *Caches
	resolver resolver
	family   family
	guard    guard
	// met is the demand that guard meets.
	met Demand
	// refresh stands in for a TTL that is not known.
	refresh, minRefresh time.Duration
	renewal             Renewal
	// onFailure is nil if it is not configured.
	onFailure     *backoff.Policy
	retriesAtOnce bool
	// timeout is zero to leave it to the resolver.
	timeout    time.Duration
	maxLookups int
	early      []string
	stats      cacheStats

	mu      sync.Mutex
	entries map[string]*entry
	// Each entry is in one of these, with the latest to be used at the front.
	usable, unusable list.List
	pending          map[string]*lookup
	retired          bool
}

// entry is what is known of a name.
type entry struct {
	name string
	outcome
	used, due time.Time
	// failures counts the look-ups since the last that gave an address.
	failures int

	list  *list.List
	place *list.Element
}

// outcome has either addresses or a failure.
type outcome struct {
	// found is what DNS last said for each of the family's versions, before the guard.
	found     [2][]netip.Addr
	addresses []netip.Addr
	failure   *message.DestinationError
}

// Resolve returns the addresses to try, in order, which the caller must not change. It fails
// with a *message.DestinationError or with ctx's cause.
func (c *Cache) Resolve(ctx context.Context, host Host) ([]netip.Addr, error) {
	if host.IsAddress() {
		if err := c.Vet(host); err != nil {
			return nil, err
		}
		return []netip.Addr{host.address}, nil
	}
	known, awaited := c.consult(host.name)
	if awaited == nil {
		return known.result()
	}
	var impatient <-chan time.Time
	if known.addresses != nil {
		impatient = time.After(renewalWait - time.Since(awaited.started))
	}
	select {
	case <-awaited.ready:
		if awaited.first.addresses == nil && awaited.first.failure.Fault == message.LookupOverflow && known.addresses != nil {
			return known.result()
		}
		return awaited.first.result()
	case <-impatient:
		return known.result()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case <-c.owner.ctx.Done():
		return nil, &message.DestinationError{Fault: message.NameUnresolved, Host: host.name, Err: c.owner.ctx.Err()}
	}
}

func (o *outcome) result() ([]netip.Addr, error) {
	if o.failure != nil {
		return nil, o.failure
	}
	return o.addresses, nil
}

// Vet is [Cache.Resolve] for a host that someone else will resolve. Any name passes.
func (c *Cache) Vet(host Host) error {
	switch {
	case !host.IsAddress():
	case c.guard.refuses(host.address):
		c.stats.refused.Inc()
		return &message.DestinationError{Fault: message.AddressRefused, Host: host.String(), Address: host.address}
	case host.address.Zone() != "":
		// A client does not choose our interface.
		return &message.DestinationError{Fault: message.HostInvalid, Host: host.String()}
	}
	return nil
}

// consult returns what is known of a name, and the look-up to wait for if that will not do.
func (c *Cache) consult(name string) (known outcome, awaited *lookup) {
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.expire(now)
	e := c.entries[name]
	if e == nil {
		return outcome{}, c.lookUp(name, outcome{})
	}
	e.used = now
	e.list.MoveToFront(e.place)
	if now.Before(e.due) {
		return e.outcome, nil
	}
	renewal := c.lookUp(e.name, e.outcome)
	if e.addresses != nil && (e.failures > 0 || now.Sub(e.due) < overdue) {
		return e.outcome, nil
	}
	return e.outcome, renewal
}

func (c *Cache) preresolve() {
	for _, name := range c.early {
		c.consult(name)
	}
}

// The rest need the lock, except retire.

// store returns nil if there is no room: a name without an address never displaces one that has some.
func (c *Cache) store(name string, o outcome) *entry {
	e := c.entries[name]
	if e != nil {
		e.list.Remove(e.place)
	} else if e = c.add(name, o.addresses != nil); e == nil {
		return nil
	}
	if e.list = &c.usable; o.addresses == nil {
		e.list = &c.unusable
	}
	e.outcome, e.used, e.place = o, time.Now(), e.list.PushFront(e)
	return e
}

func (c *Cache) add(name string, usable bool) *entry {
	if c.retired {
		return nil
	}
	if len(c.entries) >= c.MaxHosts {
		c.stats.evicted.Inc()
		oldest := c.unusable.Back()
		if oldest == nil && usable {
			oldest = c.usable.Back()
		}
		if oldest == nil {
			return nil
		}
		c.remove(oldest.Value.(*entry))
	}
	e := &entry{name: name}
	c.entries[name] = e
	c.stats.added.Inc()
	c.stats.hosts.Add(1)
	return e
}

func (c *Cache) remove(e *entry) {
	e.list.Remove(e.place)
	delete(c.entries, e.name)
	c.stats.removed.Inc()
	c.stats.hosts.Add(-1)
}

func (c *Cache) expire(now time.Time) {
	for _, l := range [...]*list.List{&c.usable, &c.unusable} {
		for l.Len() > 0 && now.Sub(l.Back().Value.(*entry).used) > c.HostTTL {
			c.remove(l.Back().Value.(*entry))
		}
	}
}

// retire keeps nothing from now on. A request that still comes is served.
func (c *Cache) retire() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.retired = true
	for _, e := range c.entries {
		c.remove(e)
	}
	c.stats.release()
}
