package xds

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
)

// topic is the resources of one type on one feed, and those who watch them.
type topic struct {
	feed *feed
	kind Type

	audience
	// hadWildcard is true once any subscription was one.
	hadWildcard bool

	held map[string]*holding
	// whole is true once held is the answer to a wildcard.
	whole bool
	// incremental is true once a delta response has come.
	incremental bool
	// version is the last one accepted, and latestVersion the last one offered to the consumers.
	version, latestVersion string
	// round is the latest response that was shared out. The board's lock guards it too.
	round      round
	stopExpiry func()
	// leased is true while anything held may have a time to live.
	leased bool
	// demand is nil unless the type is asked for on demand, which counts as a wildcard otherwise.
	demand *demand

	// askedBefore is true once any stream has asked for the type.
	askedBefore bool
	talk        conversation
}

// holding is a resource as the server last sent it.
type holding struct {
	latest *Resource
	// good is the last one that no consumer rejected. It may be nil.
	good *Resource
	// leftOut hides the resource from a wildcard, while a watch of its name keeps it.
	leftOut bool
	// ends is zero without a time to live. An expired resource is kept for a heartbeat to revive.
	ends    time.Time
	expired bool
}

func (h *holding) confirmed() bool { return h.good == h.latest }

func newTopic(f *feed, kind Type) *topic {
	return &topic{feed: f, kind: kind, audience: newAudience(), held: make(map[string]*holding), stopExpiry: func() {}}
}

func (t *topic) add(sub *Subscription) {
	t.join(sub)
	t.talk.stale, t.hadWildcard = true, t.hadWildcard || sub.wildcard()
}

func (t *topic) remove(sub *Subscription) {
	t.leave(sub)
	t.talk.stale = true
}

// keeps reports whether a resource is to be held. One that nobody watches is, until the
// server has been told so: were it watched again before that, it would not be sent again.
func (t *topic) keeps(name string) bool {
	return t.hasWildcard() || t.watches(name) || t.talk.asked.covers(name)
}

func (t *topic) prune() {
	maps.DeleteFunc(t.held, func(name string, _ *holding) bool { return !t.keeps(name) })
	if !t.hasWildcard() && !t.talk.asked.wildcard {
		t.whole = false
	}
}

// receive takes a response, and returns the reason to reject it.
func (t *topic) receive(resp *response) error {
	if resp.err == nil {
		resp.resources = slices.DeleteFunc(resp.resources, func(r Resource) bool {
			// A delta server would not report the removal of what it no longer takes us to have.
			return !t.keeps(r.Name) || resp.incremental && !t.talk.asked.covers(r.Name)
		})
		resp.err = t.checkHeartbeats(resp)
	}
	if resp.err != nil {
		for _, sub := range t.everyone() {
			sub.reject(resp.version, resp.err)
		}
		return resp.err
	}
	news := t.store(resp)
	refused, err := t.share(news)
	if err == nil {
		t.version = resp.version
	}
	t.settle(resp, refused)
	return err
}

// checkHeartbeats refuses one that vouches for another version than is held.
func (t *topic) checkHeartbeats(resp *response) error {
	for _, resource := range resp.resources {
		if resource.Message != nil || t.kind.foreign() {
			continue
		}
		want := t.version
		if resp.incremental {
			h := t.held[resource.Name]
			if h == nil {
				// This is how a server says that an alias leads nowhere.
				continue
			}
			want = h.latest.Version
		}
		if resource.Version != want {
			return fmt.Errorf("resource %q has no body; a heartbeat must keep version %q", resource.Name, want)
		}
	}
	return nil
}

// news is what one response means for the subscriptions.
type news struct {
	version     string
	incremental bool
	// changed is in the server's order.
	changed []string
	// isChanged and isRemoved are by name. mentioned has heartbeats too.
	isChanged, isRemoved, mentioned map[string]bool
	// isLeftOut has what a state-of-the-world response removes by not listing it.
	isLeftOut map[string]bool
	// forAll is true if a wildcard must be told even of no change.
	forAll bool
}

// store brings held up to date.
func (t *topic) store(resp *response) *news {
	n := &news{
		version: resp.version, incremental: resp.incremental, forAll: !resp.onlyHeartbeats(),
		isChanged: make(map[string]bool, len(resp.resources)), mentioned: make(map[string]bool, len(resp.resources)),
		isRemoved: make(map[string]bool), isLeftOut: make(map[string]bool),
	}
	n.changed = slices.Grow(n.changed, len(resp.resources))
	for _, resource := range resp.resources {
		n.mentioned[resource.Name] = true
		if t.hold(resource) {
			n.changed, n.isChanged[resource.Name] = append(n.changed, resource.Name), true
		}
	}
	for _, name := range resp.removed {
		if t.demand != nil && t.held[name] != nil {
			t.demand.vanished(name)
		}
		delete(t.held, name)
		n.isRemoved[name] = true
	}
	if !resp.incremental && n.forAll {
		t.dropLeftOut(n)
	}
	t.whole = t.whole || t.hasWildcard() || t.talk.asked.wildcard
	t.latestVersion, t.incremental = resp.version, resp.incremental
	return n
}

// hold reports whether the consumers must see the resource, which a heartbeat's they usually need not.
func (t *topic) hold(resource Resource) bool {
	h := t.held[resource.Name]
	if resource.Message == nil {
		if h == nil || !h.expired {
			return false
		}
		// The server vouches for it again, and will not think to send it.
		if resource.Version != h.latest.Version && h.good != nil {
			h.latest = h.good
		}
		h.expired = false
		return true
	}
	if h == nil || h.expired {
		h = new(holding)
		t.held[resource.Name] = h
	}
	h.latest, h.leftOut = &resource, false
	return true
}

func (t *topic) dropLeftOut(n *news) {
	if !t.kind.complete && !t.hadWildcard && !t.talk.stale {
		// All that is held is asked for by name, and so stays.
		return
	}
	for name, h := range t.held {
		switch {
		case n.mentioned[name]:
		case !t.kind.complete && (t.watches(name) || t.talk.asked.lists(name)):
			h.leftOut = t.hasWildcard() || t.talk.asked.wildcard
		default:
			delete(t.held, name)
			n.isLeftOut[name] = true
		}
	}
}

// share gives each subscription its part of the news. It returns the resources that were
// in an update that was rejected, and every distinct reason.
func (t *topic) share(n *news) (refused map[string]bool, err error) {
	refused = make(map[string]bool)
	var reasons []error
	var bystanders []*Subscription
	said := make(map[string]bool)
	addressees := t.addressees(n)
	if !t.feed.aggregated() {
		// Every response is meant for the one subscription that there is.
		addressees = t.everyone()
	}
	for _, sub := range addressees {
		if sub.ended() {
			continue
		}
		update, concerned := sub.updateFor(n)
		if !concerned {
			bystanders = append(bystanders, sub)
			continue
		}
		if err := sub.deliver(update); err != nil {
			for _, resource := range update.Changed {
				refused[resource.Name] = true
			}
			if !said[err.Error()] {
				reasons, said[err.Error()] = append(reasons, err), true
			}
		}
	}
	for _, sub := range bystanders {
		sub.passOver(n)
	}
	t.feed.client.board.advance(t, n)
	return refused, errors.Join(reasons...)
}

// settle records which resources were accepted, and renews their times to live.
func (t *topic) settle(resp *response, refused map[string]bool) {
	for _, resource := range resp.resources {
		h := t.held[resource.Name]
		if h == nil {
			continue
		}
		if resource.Message != nil && !refused[resource.Name] {
			h.good = h.latest
		}
		// What stays in use after a rejection keeps its own time. But a wildcard's consumer
		// may have applied this very resource, and a heartbeat may be for the one before.
		if h.confirmed() || t.hasWildcard() || resource.Message == nil && !resp.incremental {
			h.renew(resource.TTL)
			t.leased = t.leased || resource.TTL != nil
		}
	}
	if t.leased {
		t.reviewLeases()
	}
}
