package dns

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/message"
)

const (
	// otherVersionWait is how long the addresses of one IP version wait for those of the other.
	otherVersionWait = 250 * time.Millisecond
	// failureLife is how long a failure is remembered, unless dns_failure_refresh_rate says.
	failureLife = time.Second
)

// lookup is a [Cache]'s search for one name, shared by all who want that name meanwhile.
type lookup struct {
	name    string
	started time.Time
	cancel  context.CancelFunc
	// first is set when ready closes, which may be before the slower IP version has answered.
	ready chan struct{}
	first outcome
	// settled is true once ready is closed. The cache's lock guards it.
	settled bool
}

func (l *lookup) settle(o outcome) {
	if !l.settled {
		l.first, l.settled = o, true
		close(l.ready)
	}
}

func (l *lookup) overflow() {
	l.settle(outcome{failure: &message.DestinationError{Fault: message.LookupOverflow, Host: l.name}})
}

// lookUp needs the lock. If too many are under way it gives up the oldest, which is the least likely to be answered.
func (c *Cache) lookUp(name string, before outcome) *lookup {
	if l := c.pending[name]; l != nil {
		return l
	}
	l := &lookup{name: strings.Clone(name), started: time.Now(), ready: make(chan struct{})}
	if len(c.pending) >= c.maxLookups {
		c.stats.lookupOverflow.Inc()
		oldest := c.oldestLookup()
		if oldest == nil {
			l.overflow()
			return l
		}
		delete(c.pending, oldest.name)
		oldest.overflow()
		oldest.cancel()
	}
	var ctx context.Context
	ctx, l.cancel = context.WithCancel(c.owner.ctx)
	c.pending[l.name] = l
	c.stats.attempts.Inc()
	c.owner.lookups.Spawn(ctx, func(ctx context.Context) {
		defer l.cancel()
		c.run(ctx, l, before)
	})
	return l
}

func (c *Cache) oldestLookup() (oldest *lookup) {
	for _, l := range c.pending {
		if oldest == nil || l.started.Before(oldest.started) {
			oldest = l
		}
	}
	return oldest
}

// reply is the resolver's for one of the family's versions.
type reply struct {
	index int
	answer
	err error
}

// run asks for both versions at once, so that either can stand in when the other cannot be reached.
func (c *Cache) run(ctx context.Context, l *lookup, before outcome) {
	if c.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.timeout)
		defer cancel()
	}
	asked := c.resolver
	if _, system := asked.(systemResolver); system && isLocalhost(l.name) {
		asked = newClient() // The system might ask DNS, and this does not.
	}
	versions := c.family.versions()
	arrivals := make(chan reply)
	for i, v := range versions {
		go func() {
			found, err := asked.lookup(ctx, l.name, v)
			arrivals <- reply{i, found, err}
		}()
	}

	var replies []reply
	var impatient <-chan time.Time
	for len(replies) < len(versions) {
		select {
		case r := <-arrivals:
			if replies = append(replies, r); slices.ContainsFunc(r.addresses, func(a netip.Addr) bool { return !c.guard.refuses(a) }) {
				impatient = time.After(otherVersionWait)
			}
		case <-impatient:
			c.publish(l, before, replies, false)
		}
	}
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		c.stats.timeouts.Inc()
	}
	c.publish(l, before, replies, true)
}

func (c *Cache) publish(l *lookup, before outcome, replies []reply, final bool) {
	o, refused := c.combine(l.name, before, replies)
	ttl, answered := shortestTTL(replies)
	answered = answered && o.addresses != nil

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pending[l.name] != l {
		return // It was given up.
	}
	// Those who wait go on only once the statistics and the entry say the same as they were told.
	defer l.settle(o)
	if final {
		delete(c.pending, l.name)
		c.stats.refused.Add(uint64(refused))
		if answered {
			c.stats.successes.Inc()
		} else {
			c.stats.failures.Inc()
		}
		if !slices.Equal(before.addresses, o.addresses) {
			c.stats.changed.Inc()
		}
	}
	e := c.store(l.name, o)
	if e == nil {
		return
	}
	if e.failures++; answered {
		e.failures = 0
	}
	life := c.lifeOf(ttl, e.failures)
	if answered && slices.ContainsFunc(replies, func(r reply) bool { return r.err != nil }) {
		life = min(life, c.minRefresh) // The missing version may be the only one that we can reach.
	}
	e.due = time.Now().Add(life)
}

func (c *Cache) lifeOf(ttl time.Duration, failures int) time.Duration {
	switch {
	case failures == 0 && (ttl == 0 || c.renewal.IgnoresTTL):
		return jittered(c.refresh, c.renewal.Jitter)
	case failures == 0:
		return jittered(max(ttl, c.minRefresh), c.renewal.Jitter)
	case c.retriesAtOnce:
		return 0
	case c.onFailure != nil:
		return c.onFailure.Delay(failures)
	}
	return min(c.refresh, failureLife)
}

// shortestTTL also reports whether any reply has an address.
func shortestTTL(replies []reply) (ttl time.Duration, answered bool) {
	for _, r := range replies {
		if len(r.addresses) > 0 && (!answered || r.ttl < ttl) {
			ttl, answered = r.ttl, true
		}
	}
	return ttl, answered
}

// combine keeps the earlier addresses of a version that gave no answer, and all of them if
// there would be none. It also counts the addresses that the guard drops.
func (c *Cache) combine(name string, before outcome, replies []reply) (o outcome, dropped int) {
	var errs []error
	o.found = before.found
	for _, r := range replies {
		if errs = append(errs, r.err); r.err == nil {
			o.found[r.index] = r.addresses
		}
	}
	if len(o.found[0])+len(o.found[1]) == 0 {
		o.found = before.found
	}

	var refused []netip.Addr
	for _, address := range interleave(o.found[0], o.found[1]) {
		if c.guard.refuses(address) {
			refused = append(refused, address)
		} else if !slices.Contains(o.addresses, address) {
			o.addresses = append(o.addresses, address)
		}
	}
	switch err := errors.Join(errs...); {
	case o.addresses != nil:
	case refused != nil:
		o.failure = &message.DestinationError{Fault: message.AddressRefused, Host: name, Address: refused[0]}
	case err != nil:
		o.failure = &message.DestinationError{Fault: message.NameUnresolved, Host: name, Err: err}
	default:
		o.failure = &message.DestinationError{Fault: message.NameUnresolved, Host: name, Err: errNoAddress}
	}
	return o, len(refused)
}

// interleave takes from each in turn. It stops at more than anyone would try, as a client may own the name.
func interleave(first, second []netip.Addr) (all []netip.Addr) {
	const mostOfEach = 16
	for i := range mostOfEach {
		for _, addresses := range [...][]netip.Addr{first, second} {
			if i < len(addresses) {
				all = append(all, addresses[i])
			}
		}
	}
	return all
}
